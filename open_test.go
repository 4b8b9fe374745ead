package distlock_test

import (
	"context"
	"errors"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/distlock/distlock"
	"github.com/distlock/distlock/driver"
	"github.com/distlock/distlock/internal/testkit/locktest"
)

type configError struct{ driver.Config }

func (configError) Error() string { return "the configuration" }

func init() {
	distlock.Register("echo", func(_ driver.URL, config driver.Config) (*driver.Connector, error) {
		return nil, configError{config}
	})
}

func TestURLAndOptionsConfigureTheDriver(t *testing.T) {
	for _, c := range []struct {
		url     string
		options []distlock.Option
		ttl     time.Duration
		prefix  string
	}{
		{"echo://", nil, 30 * time.Second, "distlock"},
		{" ECHO://host?TTL=2+Minutes&Prefix=Shop\n", nil, 2 * time.Minute, "Shop"},
		{"echo://?prefix=", nil, 30 * time.Second, ""},
		{"echo://?ttl=5s&prefix=a", []distlock.Option{distlock.WithTTL(time.Second), distlock.WithLogger(nil)}, time.Second, "a"},
	} {
		_, err := distlock.Open(t.Context(), c.url, c.options...)
		got, ok := errors.AsType[configError](err)
		if !ok || got.TTL != c.ttl || got.Prefix != c.prefix || got.Logger == nil || !strings.HasPrefix(got.Owner.Label, got.Owner.Host+":") {
			t.Errorf("%q: got %+v, %v", c.url, got.Config, err)
		}
	}
}

func TestOpenExplains(t *testing.T) {
	const user = "me:" + locktest.Secret
	_ = locktest.OpenFails(t, "", "empty")
	_ = locktest.OpenFails(t, user+"@localhost:6379", "scheme")
	_ = locktest.OpenFails(t, "reddis://"+user+"@host", `"reddis"`, "redis+cluster", "echo")
	_ = locktest.OpenFails(t, "etcd://"+user+"@host", `import _ "github.com/distlock/distlock/etcdlock"`)
	_ = locktest.OpenFails(t, "echo://"+user+"@host?ttl=30", "30s", "30ms")
	_ = locktest.OpenFails(t, "echo://?ttl=-1s", "100ms")
	_ = locktest.OpenFails(t, "echo://?ttl=1s&TTL=2s", "twice")
	_ = locktest.OpenFails(t, "echo://me:1/"+locktest.Secret+"@host", "%2F")
}

func TestOpenGivesUpOnASilentStore(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		silent := func(ctx context.Context, _ driver.Config) (driver.Driver, error) { <-ctx.Done(); return nil, ctx.Err() }
		_, err := distlock.New(t.Context(), locktest.Opener(silent))
		expect(t, err, distlock.ErrUnavailable, context.DeadlineExceeded)
		_, err = distlock.New(locktest.Within(t, time.Second), locktest.Opener(silent))
		expect(t, err, distlock.ErrUnavailable)
		expect(t, err, context.DeadlineExceeded)
	})
}
