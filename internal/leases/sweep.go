package leases

import (
	"context"

	"github.com/distlock/distlock/internal/tasks"
)

// sweep removes what dead processes have left under root, starting with a page that
// has been listed. It looks at one page each TTL, or at the next at once if it found something.
func (d *Driver) sweep(root string, page Reply) {
	for {
		var steps []*step
		for _, record := range page.Records {
			c := d.newClaim(record.Key, "")
			c.seen = newSnapshot(record.Key, record, page)
			if c.seen.hasExpired() {
				steps = append(steps, &step{claim: c, action: sweep})
			}
		}
		d.runInBackground(steps)
		if (len(steps) == 0 || page.Next == "") && !tasks.Sleep(d.life, d.config.TTL) {
			return
		}
		ctx, cancel := context.WithTimeout(d.life, d.config.Timeout)
		page, _ = d.list(ctx, root, page.Next) // after an error, the next sweep starts from the first page
		cancel()
	}
}
