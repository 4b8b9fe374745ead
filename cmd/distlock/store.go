package main

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/url"
	"os"
	"path"
	"path/filepath"
	"strings"

	"github.com/distlock/distlock"
	_ "github.com/distlock/distlock/all"
	"github.com/distlock/distlock/driver"
	"github.com/distlock/distlock/internal/lockurl"
)

const urlVariable = "DISTLOCK_URL"

// A store is where the locks are.
type store struct {
	url   string
	local bool // --local was given
}

func (s *store) set(url string) error {
	s.url = url
	if strings.TrimSpace(url) == "" {
		// A script's unset variable must not turn a lock across machines into a local one.
		return errors.New("give a URL, or leave the flag out")
	}
	return nil
}

// choose is resolve for a command that would do harm in the wrong store, and so has no default.
func (s *store) choose() error {
	if _, isSet := os.LookupEnv(urlVariable); !isSet && s.url == "" && !s.local {
		return fmt.Errorf("no store is given: set %s or give --url, or give --local for locks on this machine only",
			urlVariable)
	}
	return s.resolve()
}

// resolve settles the URL. Its error is a usage error.
func (s *store) resolve() error {
	if s.url != "" && s.local {
		return errors.New("give --url or --local, but not both")
	} else if s.url != "" {
		return nil
	}
	if variable, isSet := os.LookupEnv(urlVariable); isSet && !s.local {
		s.url = variable
		if strings.TrimSpace(variable) == "" {
			return fmt.Errorf("%s is empty: set it to the store's URL, or give --local for locks on this machine only",
				urlVariable)
		}
		return nil
	}
	cache, err := os.UserCacheDir()
	if err != nil {
		return failure(fmt.Errorf("there is no cache folder for the locks (%w): give --url or set %s", err, urlVariable))
	}
	s.url, s.local = (&url.URL{Scheme: "file", Path: path.Join("/", filepath.ToSlash(cache), "distlock")}).String(), false
	return nil
}

// open makes the library print its warnings, unless options have another logger.
func (s *store) open(ctx context.Context, options ...distlock.Option) (*distlock.Locker, error) {
	return distlock.Open(ctx, s.url, append([]distlock.Option{distlock.WithLogger(slog.New(logHandler{add: sayWarning}))}, options...)...)
}

// with calls use on the open store.
func (s *store) with(ctx context.Context, use func(*distlock.Locker) error, options ...distlock.Option) error {
	if err := s.resolve(); err != nil {
		return err
	}
	locker, err := s.open(ctx, options...)
	if err != nil {
		return failure(err)
	}
	defer func() { _ = locker.Close() }() // a lock that it cannot release ends with this process, or expires
	return use(locker)
}

// inspect is with for a command that takes no lock, and so must create nothing in the store.
func (s *store) inspect(ctx context.Context, use func(*distlock.Locker) error) error {
	return s.with(ctx, use, distlock.WithSetting(func(config *driver.Config) { config.InspectOnly = true }))
}

// String leaves out the credentials, and every parameter but the prefix.
func (s *store) String() string {
	if sides := lockurl.SplitMove(s.url); len(sides) > 1 {
		for i, side := range sides {
			sides[i] = (&store{url: side}).String()
		}
		return strings.Join(sides, " -> ")
	}
	target, err := lockurl.Parse(s.url)
	if err != nil {
		return "the store"
	}
	text := target.Scheme + "://" + strings.Join(target.Hosts, ",") + target.Path
	if target.Params.Has("prefix") {
		text += "?prefix=" + target.Params.Get("prefix")
	}
	if lockurl.MayShowPassword(s.url, text) {
		return "the store"
	}
	return quoteIfNeeded(text)
}
