package grace

import (
	"context"

	"github.com/distlock/distlock/driver"
)

// A Checker is a driver that also grants locks without a claim. Protect gives it a function
// for those grants, which takes evidence like that of Swap, and fails during a grace period.
type Checker interface {
	CheckWith(func(context.Context, driver.Evidence) error)
}

// check makes no request if the evidence shows a marker whose period is over.
func (g *Guard) check(ctx context.Context, found driver.Evidence) error {
	if m := parse(found.Marker); m.exists() && m.Until <= storeTime(found) && g.continues(m.Epoch, found.Epoch) {
		return nil
	}
	s := g.shard(found.Shard)
	if err := s.look(ctx, keepUse); err != nil {
		return err
	}
	return s.known.Load().refusal()
}
