package driver

import (
	"context"
	"time"
)

// Markers is offered by a store that can forget holds, as in a restart, a failover or a restore.
// The driver only keeps a marker for the prefix, and reports [Evidence]. From that, the core
// decides when the store must grant nothing, and withdraws the grants that come too early.
type Markers interface {
	// Shards names the parts of the store that can forget separately. Each has a marker.
	// A store that is one whole has one shard, with an empty name.
	Shards(ctx context.Context) ([]string, error)

	// Swap replaces the shard's marker with next if it is old, and returns the evidence
	// as it is afterwards. If next equals old it only reads. A marker is a line of
	// text that never expires, and the empty string stands for none.
	Swap(ctx context.Context, shard, old, next string) (Evidence, error)

	// Continues reports whether a store in the later epoch has every write that it
	// acknowledged in the earlier one. The two are never equal. It does no I/O.
	Continues(earlier, later string) bool
}

// Evidence is what one reply shows of a shard's past.
type Evidence struct {
	Shard string
	// Epoch is not empty, and changes whenever the shard may have lost writes but kept its marker.
	Epoch  string
	Marker string
	// Position is a number that falls only if writes were lost, such as a revision. A grant
	// may leave it 0. A store that has no such number, or has several shards, always does.
	Position int64

	// The rest is needed only from Swap.

	// Now is the store's clock. If it is zero, the Lockers' own clocks
	// time the grace period, and also keep the store's sequences rising.
	Now time.Time
	// Age, if it is known, is how long the shard has run without losing anything. It is used only if there is no marker.
	Age time.Duration
	// Overlap is how long a former primary may go on renewing holds after this epoch began.
	Overlap time.Duration
}
