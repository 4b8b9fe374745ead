package distlock

import (
	"context"
	"fmt"
	"reflect"
)

var errSelfWait = fmt.Errorf("%w: the caller's context comes from a lease on the same name, so it would wait for itself; "+
	"locks are not re-entrant, and work that should run after that lease needs context.WithoutCancel", ErrLocked)

// waitsForItself reports whether the request for this lease can never succeed,
// because it must wait for a lease whose end also cancels ctx.
func (lease *Lease) waitsForItself(ctx context.Context) bool {
	own, permits := lease.mutex, 0
	for outer := lease.outer; outer != nil; outer = outer.outer {
		held := outer.mutex
		same := held.locker == own.locker && held.once == own.once && outer.partFor(own.name) != nil
		if !same || !cancels(&outer.ctx, ctx) && (!outer.inDo || !cancels(&outer.work, ctx)) {
			continue
		}
		switch {
		case held.mode.Permits > 0 && own.mode.Permits > 0:
			permits++
			if permits == own.mode.Permits {
				return true
			}
		case held.mode != own.mode || !own.mode.Shared:
			return true
		}
	}
	return false
}

// cancels reports whether the end of ancestor is certain to end ctx.
//
// Package context has no call that says so, but each of its types that passes on
// cancellation embeds its parent. Another package's type counts only if it shares its parent's channel.
func cancels(ancestor, ctx context.Context) bool {
	for ctx.Done() != ancestor.Done() {
		value := reflect.Indirect(reflect.ValueOf(ctx))
		if ctx.Done() == nil || value.Kind() != reflect.Struct {
			return false
		}
		field, found := value.Type().FieldByName("Context")
		embedded, err := value.FieldByIndexErr(field.Index)
		if !found || err != nil || !embedded.CanInterface() {
			return false
		}
		parent, _ := reflect.TypeAssert[context.Context](embedded)
		if parent == nil || value.Type().PkgPath() != "context" && parent.Done() != ctx.Done() {
			return false
		}
		ctx = parent
	}
	return true
}
