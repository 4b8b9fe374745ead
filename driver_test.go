package distlock_test

import (
	"context"
	"strings"
	"testing"
	"testing/synctest"

	"github.com/distlock/distlock"
	"github.com/distlock/distlock/driver"
	"github.com/distlock/distlock/internal/testkit/locktest"
)

// A mistakenDriver reports any Info, and forgets the results of its renewals.
type mistakenDriver struct {
	driver.Driver
	info driver.Info
}

func (d mistakenDriver) Info() driver.Info { return d.info }

func (mistakenDriver) Renew(context.Context, []driver.Claim) []driver.Renewal { return nil }

func openMistaken(t *testing.T, info driver.Info, options ...distlock.Option) (*distlock.Locker, error) {
	return distlock.New(t.Context(), locktest.Opener(func(ctx context.Context, config driver.Config) (driver.Driver, error) {
		store := newSimulation()
		sound, err := store.Connector(store.Link)(ctx, config)
		return mistakenDriver{sound, info}, err
	}), options...)
}

func TestInfoThatContradictsItsGuaranteesIsRefused(t *testing.T) {
	for want, guarantees := range map[string]driver.Guarantees{
		"no Results": {ResultBytes: 1}, "TTL of 0s": {Expiry: true},
	} {
		if _, err := openMistaken(t, driver.Info{Guarantees: guarantees}); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}

func TestInspectionFollowsTheInspector(t *testing.T) {
	for _, info := range []driver.Info{{Guarantees: driver.Guarantees{Inspection: true}}, {Inspector: silentStore{}}} {
		locker := locktest.Succeeds(openMistaken(t, info))(t)
		equal(t, "inspection", locker.Guarantees().Inspection, info.Inspector != nil)
		must(t, locker.Close())
	}
}

func TestShortRenewResultIsNamedWhenTheLeaseIsLost(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		locker := locktest.Succeeds(openMistaken(t, driver.Info{TTL: ttl}))(t)
		defer func() { must(t, locker.Close()) }()
		lease := locktest.Lock(t, locker, "job")
		<-lease.Context().Done()
		if err := lease.Unlock(t.Context()); err == nil || !strings.Contains(err.Error(), "Renew returned 0 results for 1 claims") {
			t.Errorf("Unlock returned %v", err)
		}
	})
}
