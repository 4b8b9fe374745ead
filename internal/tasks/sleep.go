package tasks

import (
	"context"
	"time"
)

// Sleep pauses until the time has passed or ctx has ended. It reports false if ctx has ended.
func Sleep(ctx context.Context, pause time.Duration) bool {
	select {
	case <-time.After(pause):
	case <-ctx.Done():
	}
	return ctx.Err() == nil
}
