package joint

import (
	"cmp"
	"context"
	"errors"
	"time"

	"github.com/distlock/distlock/driver"
	"github.com/distlock/distlock/internal/lazy"
	"github.com/distlock/distlock/internal/tasks"
)

const (
	// The stores are levelled every levelInterval, or less often if that would take more than one part in levelRest.
	levelInterval = 10 * time.Second
	levelRest     = 100
	levelTimeout  = time.Minute
)

// RaiseName implements [driver.Tokens], for a quorum that is one side of a move.
func (d *Driver) RaiseName(ctx context.Context, held driver.Claim, above int64) error {
	_, err := held.(*claim).grant(ctx, above, 0)
	return err
}

// Raise implements [driver.Tokens]. It also raises each store above the others.
func (d *Driver) Raise(ctx context.Context, above int64) (highest int64, err error) {
	found := askStores(ctx, d, nil, func(ctx context.Context, store *lazy.Store, _ int) (int64, error) {
		return store.Tokens.Raise(ctx, 0)
	})
	highestExcept := func(skipped int) int64 {
		highest := above
		for i, a := range found {
			if i != skipped && a.err == nil {
				highest = max(highest, a.value)
			}
		}
		return highest
	}
	highest = highestExcept(-1)
	if err := cmp.Or(found.failure(d), d.checkRange(highest)); err != nil {
		return 0, err
	}
	return highest, askStores(ctx, d, nil, func(ctx context.Context, store *lazy.Store, i int) (int64, error) {
		return store.Tokens.Raise(ctx, highestExcept(i))
	}).failure(d)
}

func (d *Driver) checkRange(sequence int64) error {
	if d.info.MaxSequence > 0 && sequence >= d.info.MaxSequence {
		return errors.New("one store's tokens have been raised beyond what the other can count: move to another kind of store")
	}
	return nil
}

// level gives every store the highest sequence. Grants alone would miss the tokens that
// a process on one store takes afterwards, and a server of a quorum that has come back empty.
func (d *Driver) level(ctx context.Context) error {
	if err := d.policy.refresh(ctx); err != nil {
		return err
	}
	_, err := d.Raise(ctx, 0)
	return err
}

func (d *Driver) keepLevel() {
	for pause := levelInterval; tasks.Sleep(d.life, pause); {
		began := time.Now()
		ctx, cancel := context.WithTimeout(d.life, levelTimeout)
		err := d.level(ctx)
		cancel()
		pause = levelInterval
		if err == nil {
			pause = min(max(pause, levelRest*time.Since(began)), levelTimeout)
		} else if d.life.Err() == nil {
			d.config.Logger.Warn("distlock: the stores' tokens could not be levelled, which will be tried again", "error", err)
		}
	}
}
