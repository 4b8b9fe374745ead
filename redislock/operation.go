package redislock

import (
	"strconv"
	"time"

	"github.com/distlock/distlock/driver"
)

type kind uint8

const (
	try kind = iota
	release
	renewal
	forcedRelease
	raise
)

// An operation is one request for one claim.
type operation struct {
	claim *claim
	kind  kind
	wait  bool
	above int64 // of a raise
	node  node
	index int // of a renewal among the claims that Renew was given

	sent     time.Time
	result   int64
	evidence driver.Evidence // of a try
	err      error
}

// step is the operation's argument to steps.lua.
func (op *operation) step() any {
	switch {
	case op.kind == try && op.wait:
		return "wait"
	case op.kind == try:
		return "try"
	case op.kind == forcedRelease:
		return "break"
	case op.kind == raise:
		return ">" + strconv.FormatInt(op.above, 10)
	case op.claim.unanswered.Load() > 0:
		return op.claim.store.tombstoneTTL().Milliseconds()
	}
	return "0"
}
