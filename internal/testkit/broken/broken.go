// Package broken gives a driver one flaw, to show that the conformance suite, the
// simulation and the torture test notice.
package broken

import (
	"context"
	"errors"
	"net/url"
	"strings"
	"sync/atomic"
	"time"

	"github.com/distlock/distlock"
	"github.com/distlock/distlock/driver"
	"github.com/distlock/distlock/internal/testkit/locktest"
)

// A Flaw is one way to get a lock wrong.
type Flaw string

// The flaws, in the order of the clauses that they break, and then those of the other primitives.
const (
	None               Flaw = "none"
	GrantsWhenBusy     Flaw = "grants-when-busy"
	NeverExpires       Flaw = "never-expires"
	ReleasesAnyHolder  Flaw = "releases-any-holder"
	DoesNotRenew       Flaw = "does-not-renew"
	TrustsSilence      Flaw = "trusts-silence"
	CountsTokensAlone  Flaw = "counts-tokens-alone"
	KeepsWaitersPlaces Flaw = "keeps-waiters-places"
	Polls              Flaw = "polls"
	CallsAnOutageBusy  Flaw = "calls-an-outage-busy"
	LeaksAGoroutine    Flaw = "leaks-a-goroutine"
	FoldsCase          Flaw = "folds-case"
	ReadsApart         Flaw = "reads-apart"
	GivesAnExtraPermit Flaw = "gives-an-extra-permit"
	HidesALoss         Flaw = "hides-a-loss"
	ForgetsResults     Flaw = "forgets-results"
	RoundsTokens       Flaw = "rounds-tokens"
	BreaksAnyHold      Flaw = "breaks-any-hold"
)

// URL opens the store at the URL sound through a driver with that flaw.
func URL(sound string, flaw Flaw) string {
	return "broken://" + string(flaw) + "?sound=" + url.QueryEscape(sound)
}

func init() {
	distlock.Register("broken", func(target driver.URL, config driver.Config) (*driver.Connector, error) {
		return locktest.Opener(Connector(Flaw(target.Hosts[0]), locktest.Through(target.Params.Get("sound"))))(config)
	})
}

// Connector gives the drivers of sound that flaw.
func Connector(flaw Flaw, sound locktest.Connect) locktest.Connect {
	return func(ctx context.Context, config driver.Config) (_ driver.Driver, err error) {
		s := &store{flaw: flaw, config: config}
		switch flaw {
		case NeverExpires:
			config.TTL = time.Hour
		case LeaksAGoroutine:
			go func() { select {} }()
		}
		s.Driver, err = sound(ctx, config)
		return s, err
	}
}

type store struct {
	driver.Driver
	flaw   Flaw
	config driver.Config
	tokens atomic.Int64
}

func (s *store) NewClaim(request driver.Request) (driver.Claim, error) {
	switch {
	case s.flaw == FoldsCase:
		request.Name = strings.ToLower(request.Name)
	case s.flaw == ReadsApart && request.Mode == driver.Mode{Shared: true}:
		request.Name += " for readers"
	case s.flaw == GivesAnExtraPermit && request.Permits > 0:
		request.Permits++
	case s.flaw == HidesALoss:
		request.Listener = ignoresLoss{request.Listener}
	}
	sound, err := s.Driver.NewClaim(request)
	return &claim{Claim: sound, store: s, name: request.Name}, err
}

type ignoresLoss struct{ driver.Listener }

func (ignoresLoss) Lost() {}

func (s *store) Renew(ctx context.Context, claims []driver.Claim) []driver.Renewal {
	sound := make([]driver.Claim, len(claims))
	for i, c := range claims {
		sound[i] = c.(*claim).Claim
	}
	results := make([]driver.Renewal, len(claims))
	if s.flaw != DoesNotRenew {
		results = s.Driver.Renew(ctx, sound)
	}
	for i, result := range results {
		if lost := errors.Is(result.Err, driver.ErrLost); s.flaw == DoesNotRenew || s.flaw == TrustsSilence && !lost || s.flaw == HidesALoss && lost {
			results[i] = driver.Renewal{Expires: time.Now().Add(s.config.TTL)}
		}
	}
	return results
}

type claim struct {
	driver.Claim
	store *store
	name  string
	held  bool
}

func (c *claim) Try(ctx context.Context, wait bool) (driver.Status, error) {
	s := c.store
	status, err := c.Claim.Try(ctx, wait && s.flaw != Polls)
	c.held = status.Held
	switch {
	case s.flaw == GrantsWhenBusy && err == nil && !status.Held:
		return driver.Status{Held: true, Sequence: time.Now().UnixMicro(), Expires: time.Now().Add(s.config.TTL)}, nil
	case s.flaw == CountsTokensAlone && status.Held:
		status.Sequence = s.tokens.Add(1)
	case s.flaw == Polls && !status.Held:
		status.Recheck = 20 * time.Millisecond
	case s.flaw == CallsAnOutageBusy:
		err = nil
	}
	return status, err
}

func (c *claim) Release(ctx context.Context) error {
	s := c.store
	if s.flaw == KeepsWaitersPlaces && !c.held {
		return nil
	}
	err := c.Claim.Release(ctx)
	if s.flaw == ReleasesAnyHolder && (errors.Is(err, driver.ErrLost) || err == nil && !c.held) {
		_ = inspector{s.Driver.Info().Inspector, BreaksAnyHold}.Break(ctx, c.name, driver.Claimant{})
	}
	return err
}

func (s *store) Info() driver.Info {
	info := s.Driver.Info()
	info.Results, info.Inspector = results{info.Results, s.flaw}, inspector{info.Inspector, s.flaw}
	if info.Tokens != nil {
		info.Tokens = tokens{info.Tokens}
	}
	return info
}

// tokens gives the sound driver its own claims.
type tokens struct{ driver.Tokens }

func (t tokens) RaiseName(ctx context.Context, held driver.Claim, above int64) error {
	return t.Tokens.RaiseName(ctx, held.(*claim).Claim, above)
}

type results struct {
	driver.Results
	flaw Flaw
}

func (r results) Save(ctx context.Context, result driver.Result) error {
	switch r.flaw {
	case ForgetsResults:
		return nil
	case RoundsTokens:
		result.Token = int64(float64(result.Token))
	}
	return r.Results.Save(ctx, result)
}

type inspector struct {
	driver.Inspector
	flaw Flaw
}

func (i inspector) Break(ctx context.Context, name string, holder driver.Claimant) error {
	if i.flaw == BreaksAnyHold {
		if line, _ := i.Inspect(ctx, name); len(line) > 0 {
			holder = line[0]
		}
	}
	return i.Inspector.Break(ctx, name, holder)
}
