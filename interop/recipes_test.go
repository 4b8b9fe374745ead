package interop

import (
	"context"
	"crypto/rand"
	"testing"
	"time"

	"github.com/distlock/distlock"
	"github.com/distlock/distlock/internal/testkit/locktest"
	_ "github.com/distlock/distlock/memlock"
	"github.com/distlock/distlock/once"
)

func TestCooldownRecipe(t *testing.T) {
	ctx, locker, alerts := t.Context(), locktest.Open(t, "mem://"), 0
	sendAlert := func() error { alerts++; return ctx.Err() }
	for range 3 {
		_, err := once.TryDo(ctx, locker, "alert:disk-full", 10*time.Minute, func(context.Context) ([]byte, error) {
			return nil, sendAlert()
		})
		if err != nil || alerts != 1 {
			t.Fatalf("%d alerts, %v", alerts, err)
		}
	}
}

func TestSecondTTLRecipe(t *testing.T) {
	ctx, url := t.Context(), "mem://"+rand.Text()
	work := func(ctx context.Context) error {
		locktest.Refused(t, locktest.Open(t, url), "import")
		return ctx.Err()
	}
	locktest.Must(t, func() error {
		quick, err := distlock.Open(ctx, url, distlock.WithTTL(5*time.Second))
		if err != nil {
			return err
		}
		defer func() { _ = quick.Close() }()
		err = quick.Do(ctx, "import", work, distlock.WithMaxHold(time.Hour))
		return err
	}())
}
