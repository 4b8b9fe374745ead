// Package leasemode has what lease mode needs on both SQL servers, on top of package leases.
//
// Lease mode and the other modes do not exclude each other, so each side looks for the
// other and warns. A Locker in lease mode shows itself by a row that it keeps refreshing.
package leasemode

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/distlock/distlock/driver"
	"github.com/distlock/distlock/internal/driverkit/escape"
	"github.com/distlock/distlock/internal/driverkit/result"
	"github.com/distlock/distlock/internal/driverkit/tasks"
)

const (
	// Conns is the most connections that a Locker uses.
	Conns = 3
	// PageSize is the most records that one statement lists.
	PageSize = 128
	// Presence is how long a sign of life counts.
	Presence = time.Minute
)

// Guarantees is what lease mode keeps on any server. It is Quiet only on some.
var Guarantees = driver.Guarantees{
	AcrossProcesses: true, AcrossMachines: true, Expiry: true, Fencing: true, Fair: true, SurvivesReconnect: true,
	Readers: true, Permits: true, Inspection: true, ResultBytes: result.Large,
}

// Advise adds the SQL for lease mode's own objects to an error that ends with the advice for a user who lacks rights.
func Advise(err error, advice, sql string) error {
	if err != nil && strings.HasSuffix(err.Error(), advice) {
		return fmt.Errorf("%w\n%s", err, sql)
	}
	return err
}

// Check refuses the settings that lease mode cannot honour.
func Check(config driver.Config, rowLocks bool) error {
	switch {
	case rowLocks:
		return errors.New("both row mode and lease mode are chosen, and they do not exclude each other: keep one")
	case config.Prefix == "":
		return errors.New("an empty prefix is for sharing locks with plain SQL, which lease mode does not exclude: give a prefix, or use another mode")
	}
	return nil
}

// PresenceKey is the key of the row that shows lease mode to be in use. It is a
// stored format, and lies outside the keys of package leases, which have a slash there.
func PresenceKey(config driver.Config) string { return escape.Segment(config.Prefix) + "#in-use" }

// Warn reports that both kinds of Locker are in use.
func Warn(config driver.Config) {
	config.Logger.Warn("distlock: this prefix is in use both in lease mode and in another mode, and the two DO NOT EXCLUDE EACH OTHER, "+
		"so one lock can have two holders; unless a move between the modes is under way, stop every Locker of one kind, or give lease mode a prefix of its own", "prefix", config.Prefix)
}

// Watch calls announce now, and then in the background until life ends. announce
// refreshes the presence row, and reports whether it sees a Locker in another mode.
func Watch(ctx, life context.Context, group *tasks.Group, config driver.Config, announce func(context.Context) (bool, error)) error {
	check := func(ctx context.Context) error {
		mixed, err := announce(ctx)
		if mixed {
			Warn(config)
		}
		return err
	}
	group.Go(func() {
		for {
			select {
			case <-life.Done():
				return
			case <-time.After(Presence / 3):
				bounded, cancel := context.WithTimeout(life, config.Timeout)
				_ = check(bounded) // the Locker's own requests report an outage
				cancel()
			}
		}
	})
	return check(ctx)
}
