package interop

import (
	"context"
	"testing"
	"time"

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
