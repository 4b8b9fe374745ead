// Package fence stops the late write of a holder that has lost its lock. Inside
// your own transaction it records the lease's token, and refuses one that is
// older than the newest. The lock may be in any store.
//
// This package is for database/sql, and links no client. Packages pgxfence and
// redisfence do the same for pgx and for Redis. See docs/fencing.md.
package fence

import "github.com/distlock/distlock/fence/internal/guard"

// ErrStale means that a later holder has recorded its token. Roll back: trying
// again cannot succeed without a new lease.
var ErrStale = guard.ErrStale
