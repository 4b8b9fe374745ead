package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"time"

	"github.com/distlock/distlock"
	"github.com/distlock/distlock/internal/format"
	"github.com/distlock/distlock/once"
)

// maxClockSkew is how long a run is remembered after its period, for hosts whose clocks are behind.
const maxClockSkew = time.Hour

// periodKey is a stored format. Periods are aligned to the clock. If they were counted from
// the last run, an hourly crontab would skip every other hour.
func periodKey(name string, period time.Duration, now time.Time, zone *time.Location) string {
	_, seconds := now.In(zone).Zone()
	offset := time.Duration(seconds) * time.Second
	start := now.Add(offset).Truncate(period) // by the zone's clock, read as if it were UTC
	if period <= time.Hour {
		start = start.Add(-offset) // the hour that repeats when summer time ends has periods of its own
	}
	return fmt.Sprintf("distlock-run:%s:%d:%d", format.Digest(name), period.Milliseconds(), start.UnixMilli())
}

var errNotYet = errors.New("it has not run in this period")

// oncePerPeriod calls execute unless it has succeeded in this period. It relies on lease for
// exclusion, and calls execute outside once.Do, whose lock an operator could neither see nor
// break.
func (r *runner) oncePerPeriod(ctx context.Context, lease *distlock.Lease, execute func() error) error {
	held, cancel := context.WithCancel(lease.Context())
	defer cancel()
	defer context.AfterFunc(ctx, cancel)()
	key, keep := periodKey(r.name, r.period, r.began, r.zone), r.period+maxClockSkew
	if r.zone != time.UTC {
		keep += time.Hour // the day on which summer time ends is that much longer
	}

	host, err := once.Do(held, r.locker, key, keep, func(context.Context) ([]byte, error) { return nil, errNotYet })
	if err == nil {
		if r.talks() {
			say("%q has run in this period already, on %s", r.name, quoteIfNeeded(string(host)))
		}
		return nil
	} else if !errors.Is(err, errNotYet) {
		return failure(err)
	}
	if err := execute(); err != nil {
		return err
	}
	_, err = once.Do(held, r.locker, key, keep, func(context.Context) ([]byte, error) {
		host, _ := os.Hostname() // only a label
		return []byte(host), nil
	})
	if err != nil {
		say("the command has ended, but that could not be recorded, so it may run again in this period: %v", err)
	}
	return nil
}
