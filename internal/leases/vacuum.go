package leases

import (
	"context"
	"time"

	"github.com/distlock/distlock/internal/tasks"
)

const (
	editsPerVacuum = 10_000
	// vacuumRest is the pause after a vacuum, as a multiple of the time that it took.
	// While an old transaction is open, each vacuum frees nothing and takes longer than the last.
	vacuumRest = 20
)

// countEdits starts a vacuum if one is due.
func (d *Driver) countEdits(count int) {
	if d.options.Vacuum != nil && d.edits.Add(int64(count)) >= editsPerVacuum && d.vacuuming.CompareAndSwap(false, true) {
		d.tasks.Go(d.vacuum)
	}
}

func (d *Driver) vacuum() {
	defer d.vacuuming.Store(false)
	d.edits.Store(0)
	ctx, cancel := context.WithTimeout(d.life, d.config.Timeout)
	defer cancel()
	began := time.Now()
	if err := d.options.Vacuum(ctx); err != nil {
		d.config.Logger.Debug("distlock: a vacuum failed", "error", err)
	}
	tasks.Sleep(d.life, vacuumRest*time.Since(began))
}
