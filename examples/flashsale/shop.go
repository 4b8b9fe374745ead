package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"sync"
	"time"

	"github.com/distlock/distlock"
	_ "github.com/distlock/distlock/all"
)

// The results that a worker reports for an attempt.
const (
	bought   = "bought"
	repeated = "repeated"
	soldOut  = "sold-out"
	hanging  = "hanging"
)

const shopVariable = "FLASHSALE_SHOP"

// A shop is one copy of the service.
type shop struct {
	URL, Dir string
	NoLock   bool
}

// purchase is all that the service has to do about locking.
func (s shop) purchase(ctx context.Context, locker *distlock.Locker, user string, say func(string)) error {
	if s.NoLock {
		return s.sell(ctx, user, say)
	}
	return locker.Do(ctx, "flashsale:stock", func(ctx context.Context) error {
		return s.sell(ctx, user, say)
	})
}

// sell reads the ledger and then writes it, so it is correct only under the lock.
func (s shop) sell(ctx context.Context, user string, say func(string)) error {
	buyers, err := s.ledger().buyers()
	switch {
	case err != nil:
		return err
	case slices.Contains(buyers, user):
		say(repeated)
		return nil
	case len(buyers) >= stock:
		say(soldOut)
		return nil
	case len(buyers) == stock/2 && !s.NoLock && os.Mkdir(filepath.Join(s.Dir, "hung-once"), 0o700) == nil:
		say(hanging) // until it is killed
		<-ctx.Done()
	}
	select {
	case <-time.After(3 * time.Millisecond): // the payment
	case <-ctx.Done():
		return context.Cause(ctx)
	}
	if err := s.ledger().add(user); err != nil {
		return err
	}
	say(bought)
	return nil
}

func (s shop) ledger() ledger { return ledger(filepath.Join(s.Dir, "ledger")) }

var ttlParameter = regexp.MustCompile(`(?i)[?&]\s*ttl\s*=`)

func (s shop) open(ctx context.Context) (*distlock.Locker, error) {
	if ttlParameter.MatchString(s.URL) {
		return distlock.Open(ctx, s.URL)
	}
	return distlock.Open(ctx, s.URL, distlock.WithTTL(ttl))
}

// check reports a bad URL once, instead of from every worker.
func (s shop) check(ctx context.Context) error {
	locker, err := s.open(ctx)
	if err != nil {
		return err
	}
	if !locker.Guarantees().AcrossProcesses {
		err = errors.New("this store's locks stay inside one process, and the sale has four: leave out -url, or name a server")
	}
	return errors.Join(err, locker.Close())
}

// serve is a worker process. It makes an attempt for each user, and writes "user result" for each.
func (s shop) serve(users []string, replies io.Writer) error {
	ctx, fail := context.WithCancelCause(context.Background())
	defer fail(nil)
	var locker *distlock.Locker
	if !s.NoLock {
		var err error
		if locker, err = s.open(ctx); err != nil {
			return err
		}
		defer func() { _ = locker.Close() }()
	}
	var serving sync.WaitGroup
	places := make(chan struct{}, concurrency/processes)
	for _, user := range users {
		places <- struct{}{}
		serving.Go(func() {
			defer func() { <-places }()
			if err := s.purchase(ctx, locker, user, func(result string) { fmt.Fprintln(replies, user, result) }); err != nil {
				fail(err)
			}
		})
	}
	serving.Wait()
	return context.Cause(ctx)
}
