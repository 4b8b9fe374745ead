package conformance

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/distlock/distlock"
	"github.com/distlock/distlock/driver"
	"github.com/distlock/distlock/once"
)

func keeping(g distlock.Guarantees) bool { return g.ResultBytes > 0 }

func returning(value string) func(context.Context) ([]byte, error) {
	return func(context.Context) ([]byte, error) { return []byte(value), nil }
}

// gives checks what once.Do returns for key, with a function that would return offered.
func (s *scene) gives(c client, key, offered, want string) {
	s.Helper()
	got, err := once.Do(s.within(patience), c.Locker, key, time.Hour, returning(offered))
	if err != nil || string(got) != want {
		s.Fatalf("the result for %.40q is %.40q, %v; want %.40q", key, got, err, want)
	}
}

var results = property{"Results", []check{
	{"FunctionRunsOnce", keeping, func(s *scene) {
		a, b := s.openPatient(), s.openPatient()
		var runs atomic.Int32
		together([]client{a, a, a, a, b, b, b, b}, func(c client) {
			got, err := once.Do(s.within(patience), c.Locker, name, time.Hour, func(context.Context) ([]byte, error) {
				return fmt.Append(nil, runs.Add(1)), nil
			})
			if err != nil || string(got) != "1" {
				s.Errorf("got %q, %v", got, err)
			}
		})
		s.must(errors.Join(a.Close(), b.Close()))
		s.gives(s.openPatient(), name, "again", "1")
		s.gives(s.open(distlock.WithPrefix(s.prefix+"x")), name, "apart", "apart")
	}},
	{"FailureLeavesTheKeyFree", keeping, func(s *scene) {
		a, b, failure := s.openPatient(), s.openPatient(), errors.New("declined")
		_, err := once.Do(s.Context(), a.Locker, name, time.Hour, func(ctx context.Context) ([]byte, error) {
			_, err := once.TryDo(ctx, b.Locker, name, time.Hour, returning("early"))
			s.expect("TryDo while the function runs", err, distlock.ErrLocked)
			return []byte("partial"), failure
		})
		s.expect("Do", err, failure)
		s.gives(b, name, "", "")
		s.gives(a, name, "again", "")
	}},
	{"KeysAreApartFromEachOtherAndFromLocks", keeping, func(s *scene) {
		a := s.openPatient()
		for _, held := range []string{name, "once:" + name, "%once:" + name, "!once:" + name} {
			s.lock(a, held)
		}
		s.gives(a, name, "kept", "kept")
		for _, key := range awkwardNames {
			s.gives(a, key, key, key)
		}
		for _, key := range awkwardNames {
			s.gives(a, key, "again", key)
		}
		s.cycle(a, awkwardNames[0])
	}},
	{"SizeLimit", keeping, func(s *scene) {
		a := s.openPatient()
		largest := string(bytes.Repeat([]byte{0, 0xff, '\'', '\\'}, s.guarantees.ResultBytes/4))
		s.gives(a, "largest", largest, largest)
		s.gives(a, "largest", "again", largest)
		for _, offered := range []string{largest + "x", "again"} {
			got, err := once.Do(s.Context(), a.Locker, name, time.Hour, returning(offered))
			if s.expect("Do", err, once.ErrTooLarge); string(got) == "again" {
				s.Fatal("the function ran twice")
			}
		}
	}},
	{"OlderTokenDoesNotOverwrite", keeping, func(s *scene) {
		store := s.openPatient().Driver().Info().Results
		const token = 1<<62 + 100 // its neighbours are one float
		for _, step := range []struct {
			token         int64
			offered, want string
		}{{token, "first", "first"}, {token - 1, "older", "first"}, {999, "shorter", "first"}, {token + 1, "newer", "newer"}} {
			s.must(store.Save(s.Context(), driver.Result{Key: name, Value: []byte(step.offered), Token: step.token, Keep: time.Hour}))
			if got, err := store.Load(s.Context(), name); err != nil || string(got) != step.want {
				s.Fatalf("after %q the result is %q, %v", step.offered, got, err)
			}
		}
	}},
	{"ResultsExpireAndAreRemoved", keeping, func(s *scene) {
		a, began := s.open(), time.Now()
		do := func(key, offered string, keep time.Duration) string {
			got, err := once.Do(s.within(patience), a.Locker, key, keep, returning(offered))
			s.must(err)
			return string(got)
		}
		do(name, "first", s.TTL)
		do("never asked for again", "first", s.TTL)
		if stored, err := s.Stored(s.Context(), s.prefix); err != nil || stored == 0 {
			s.Fatalf("the harness does not see a result: %d, %v", stored, err)
		}
		s.eventually("the function runs again", s.recovery()+prompt, func() bool { return do(name, "second", time.Millisecond) == "second" })
		if kept := time.Since(began); kept < s.TTL {
			s.Fatalf("a result for %v was kept for %v", s.TTL, kept)
		}
		s.eventually("the results are removed", 3*patience, func() bool {
			stored, err := s.Stored(s.Context(), s.prefix)
			s.must(err)
			return stored == 0
		})
	}},
	{"ResultIsSavedAfterALostReply", allOf(keeping, network), func(s *scene) {
		a := s.openPatient()
		_, err := once.Do(s.within(patience), a.Locker, name, time.Hour, func(context.Context) ([]byte, error) {
			a.link.LoseReply(0)
			return []byte("first"), nil
		})
		if s.guarantees.SurvivesReconnect || !errors.Is(err, distlock.ErrLost) {
			s.must(err)
		}
		s.gives(s.openPatient(), name, "again", "first")
	}},
	{"OutageRunsNothing", allOf(keeping, network), func(s *scene) {
		a := s.open()
		s.gives(a, name, "first", "first")
		a.link.Blackhole()
		began := time.Now()
		got, err := once.Do(s.within(200*time.Millisecond), a.Locker, name, time.Hour, returning("again"))
		if s.expect("Do", err, distlock.ErrUnavailable, distlock.ErrLocked); got != nil || time.Since(began) > prompt {
			s.Fatalf("it returned %q after %v", got, time.Since(began))
		}
		a.link.Heal()
		s.gives(a, name, "again", "first")
	}},
}}

var declared = property{"Declared", []check{
	{"WhatIsNotOfferedIsRefused", always, func(s *scene) {
		a, g := s.open(), s.guarantees
		_, readErr := a.RWMutex("read").RLock(s.Context())
		_, permitErr := a.Semaphore("permit", 2).Lock(s.Context())
		_, inspectErr := a.Inspect(s.Context(), name)
		_, onceErr := once.Do(s.Context(), a.Locker, name, time.Second, returning(""))
		for _, call := range []struct {
			offered bool
			err     error
		}{{g.Readers, readErr}, {g.Permits, permitErr}, {g.Inspection, inspectErr}, {keeping(g), onceErr}} {
			if call.offered {
				s.must(call.err)
			} else {
				s.expect("a call that is not offered", call.err, errors.ErrUnsupported)
			}
		}
	}},
}}
