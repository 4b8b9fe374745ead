package harness

import (
	"context"
	"math/rand/v2"
	"net/url"
	"regexp"
	"strconv"
	"time"

	"github.com/distlock/distlock"
	"github.com/distlock/distlock/conformance"
	"github.com/distlock/distlock/driver"
	"github.com/distlock/distlock/internal/testkit/locktest"
)

var leaseEntry = regexp.MustCompile(`(?m)^[0-9a-f.]{32,} (\d{16}) `)

func recordKey(prefix, name string) []byte { return []byte(prefix + "/lock/" + name) }

// An sqlServer looks into Postgres or MySQL.
type sqlServer struct {
	// record returns a nil value if there is no row. locked reports that someone has the companion lock.
	record func(ctx context.Context, prefix, name string) (value []byte, locked bool, err error)
	count  func(ctx context.Context, prefix string) (int, error)
	forget func(ctx context.Context, prefix string) error
	// delete deletes the row, and ends the connection of the companion lock.
	delete func(ctx context.Context, prefix, name string) (rows int64, _ error)
}

// harness serves only prefixes that need no escaping, and servers on this machine, whose clock it shares.
func (l sqlServer) harness(address string) conformance.Harness {
	return conformance.Harness{
		URL: address,
		TTL: TTL,
		Claims: func(ctx context.Context, prefix, name string) (claims int, err error) {
			value, locked, err := l.record(ctx, prefix, name)
			for _, entry := range leaseEntry.FindAllSubmatch(value, -1) {
				if deadline, _ := strconv.ParseInt(string(entry[1]), 10, 64); deadline > time.Now().UnixMicro() {
					claims++
				}
			}
			if locked {
				claims = max(claims, 1)
			}
			return claims, err
		},
		Stored: l.count,
		Forget: l.forget,
		Drop: func(ctx context.Context, prefix, name string) error {
			deleted, err := l.delete(ctx, prefix, name)
			if err == nil && deleted == 0 {
				return errNotHeld
			}
			return err
		},
	}
}

// InRandomModes gives each Locker of an SQL harness one of the modes. The one from which the suite
// reads the guarantees has the default prefix, and gets the default mode, which promises least.
func InRandomModes(h conformance.Harness) conformance.Harness {
	h.URL = "modes://random?of=" + url.QueryEscape(h.URL)
	return h
}

func init() {
	distlock.Register("modes", func(target driver.URL, config driver.Config) (*driver.Connector, error) {
		inner := target.Params.Get("of")
		if config.Prefix != "distlock" {
			inner += []string{"", "&mode=row", "&mode=lease"}[rand.N(3)]
		}
		return locktest.Opener(locktest.Through(inner))(config)
	})
}
