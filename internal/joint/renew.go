package joint

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/distlock/distlock/driver"
	"github.com/distlock/distlock/internal/tasks"
)

// Renew implements [driver.Driver]. Each store gets one request for all the claims.
func (d *Driver) Renew(ctx context.Context, claims []driver.Claim) []driver.Renewal {
	type arrival struct {
		member   int
		renewals []driver.Renewal
	}
	// ask does not serve here, because each claim has a majority of its own, and a store still answers when its time is up.
	arrivals := make(chan arrival, len(d.members))
	for i := range d.members {
		bounded, cancel := context.WithTimeout(d.life, d.info.TTL/3)
		defer context.AfterFunc(ctx, cancel)()
		if !d.tasks.Go(func() { defer cancel(); arrivals <- arrival{i, d.renewOn(bounded, i, claims)} }) {
			cancel()
			return slices.Repeat([]driver.Renewal{{Err: tasks.ErrClosed}}, len(claims))
		}
	}

	expiries, results := make([]answers[time.Time], len(claims)), make([]driver.Renewal, len(claims))
	for i := range expiries {
		expiries[i] = slices.Repeat(answers[time.Time]{{err: errNoAnswer}}, len(d.members))
	}
	for pending, undecided := len(d.members), true; pending > 0 && undecided; pending-- {
		a := <-arrivals
		undecided = false
		for i, renewal := range a.renewals {
			expiries[i][a.member] = answer[time.Time]{renewal.Expires, d.members[a.member].explain(renewal.Err)}
			results[i] = d.judge(expiries[i])
			undecided = undecided || results[i].Err != nil && !errors.Is(results[i].Err, driver.ErrLost)
		}
	}
	for i, c := range claims {
		if d.spare > 0 && !errors.Is(results[i].Err, driver.ErrLost) {
			c.(*claim).complete()
		}
	}
	return results
}

// judge combines the renewals of one claim's parts.
func (d *Driver) judge(expiries answers[time.Time]) driver.Renewal {
	lost, unknown := 0, errNoAnswer
	for _, a := range expiries {
		if errors.Is(a.err, driver.ErrLost) {
			lost++
		} else if a.err != nil && !errors.Is(a.err, errNoAnswer) {
			unknown = a.err
		}
	}
	switch {
	case expiries.count(always) >= d.need:
		return driver.Renewal{Expires: earliest(expiries)}
	case lost > d.spare:
		return driver.Renewal{Err: driver.ErrLost}
	}
	return driver.Renewal{Err: unknown}
}

// renewOn renews the claims' parts in one store. A part that is not confirmed counts as lost.
func (d *Driver) renewOn(ctx context.Context, member int, claims []driver.Claim) []driver.Renewal {
	results := slices.Repeat([]driver.Renewal{{Err: driver.ErrLost}}, len(claims))
	var stored []driver.Claim
	var places []int
	for i, c := range claims {
		if confirmed := c.(*claim).parts[member].confirmed.Load(); confirmed != nil {
			stored, places, results[i].Err = append(stored, *confirmed), append(places, i), nil
		}
	}
	if store := d.members[member].Conn.Current(); len(stored) > 0 && store.TTL > 0 {
		for i, renewal := range store.Driver.Renew(ctx, stored) {
			results[places[i]] = renewal
			if errors.Is(renewal.Err, driver.ErrLost) {
				claims[places[i]].(*claim).parts[member].confirmed.Store(nil)
			}
		}
	}
	return results
}
