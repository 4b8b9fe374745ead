package tasks

import (
	"context"
	"time"
)

// Ended reports whether ctx has ended, to explain a call that failed under it.
// A socket's deadline can fire just before the context's, so it waits for one that is due.
func Ended(ctx context.Context) bool {
	if deadline, limited := ctx.Deadline(); limited && !time.Now().Before(deadline) {
		<-ctx.Done()
	}
	return ctx.Err() != nil
}
