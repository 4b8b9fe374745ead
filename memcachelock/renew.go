package memcachelock

import (
	"context"
	"slices"

	"github.com/distlock/distlock/driver"
)

// renewers is how many connections one Renew uses at most. The client cannot pipeline.
const renewers = 8

// Renew does not wait behind acquisitions. It uses "cas", since "touch" would prolong anyone's hold.
func (s *store) Renew(ctx context.Context, claims []driver.Claim) []driver.Renewal {
	type answer struct {
		index int
		driver.Renewal
	}
	answers := make(chan answer, len(claims))
	for first := range min(renewers, len(claims)) {
		s.tasks.Go(func() {
			for i := first; i < len(claims) && ctx.Err() == nil; i += renewers {
				expires, err := claims[i].(*claim).prolong(ctx, s.lifetime)
				answers <- answer{i, driver.Renewal{Expires: expires, Err: s.explain(err)}}
			}
		})
	}
	renewals := slices.Repeat([]driver.Renewal{{Err: driver.ErrUnavailable}}, len(claims))
	for range claims {
		select {
		case got := <-answers:
			renewals[got.index] = got.Renewal
		case <-ctx.Done():
			return renewals
		}
	}
	return renewals
}
