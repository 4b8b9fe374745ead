package harness

import (
	"context"
	"regexp"
	"strconv"
	"strings"
	"time"

	"github.com/distlock/distlock/conformance"
)

func inLeaseMode(url string) bool { return strings.Contains(url, "mode=lease") }

var leaseEntry = regexp.MustCompile(`(?m)^[0-9a-f.]{32,} (\d{16}) `)

// leaseTables looks into the tables of lease mode. Its keys are bytes.
type leaseTables struct {
	value  func(ctx context.Context, key []byte) ([]byte, error) // nil if there is no row
	count  func(ctx context.Context, keyPrefix, prefix []byte) (int, error)
	delete func(ctx context.Context, key []byte) (int64, error)
}

// harness serves only prefixes that need no escaping, and servers on this machine, whose clock it shares.
func (l leaseTables) harness(url string) conformance.Harness {
	return conformance.Harness{
		URL: url,
		TTL: TTL,
		Claims: func(ctx context.Context, prefix, name string) (claims int, err error) {
			value, err := l.value(ctx, []byte(prefix+"/lock/"+name))
			for _, entry := range leaseEntry.FindAllSubmatch(value, -1) {
				if deadline, _ := strconv.ParseInt(string(entry[1]), 10, 64); deadline > time.Now().UnixMicro() {
					claims++
				}
			}
			return claims, err
		},
		Stored: func(ctx context.Context, prefix string) (int, error) {
			return l.count(ctx, []byte(prefix+"/"), []byte(prefix))
		},
		Drop: func(ctx context.Context, prefix, name string) error {
			deleted, err := l.delete(ctx, []byte(prefix+"/lock/"+name))
			if err == nil && deleted == 0 {
				return errNotHeld
			}
			return err
		},
	}
}
