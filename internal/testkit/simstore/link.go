// Package simstore has correct stores in memory, and a network whose faults a test
// chooses. They are for testing the logic that all backends share, on fake time.
package simstore

import (
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	"github.com/distlock/distlock/driver"
)

// A Fault is what happens to one request. With the zero value it is answered at once.
type Fault struct {
	// There and Back delay the request and its reply. A request arrives even if its caller has given up.
	There, Back time.Duration
	// Err takes the place of the reply. The request then takes effect only if Executed is set.
	Err      error
	Executed bool
	// Meanwhile is called for each claim of a Try or a Renew, just before the reply.
	Meanwhile func(driver.Listener)
	// Stale makes a grant rest on a confirmation that is a TTL old.
	Stale bool
}

// Never is a delay that outlasts any test.
const Never = 1000 * time.Hour

// The commonest faults, and the error of a refusal.
var (
	ErrDenied = errors.New("permission denied")

	Outage    = Fault{Err: driver.ErrUnavailable}
	LostReply = Fault{Err: driver.ErrUnavailable, Executed: true}
	Stall     = Fault{There: Never}
	Refusal   = Fault{Err: ErrDenied}
)

// A Link is one Locker's way to one store. The zero value has no faults.
type Link struct {
	mu     sync.Mutex // guards the fields below
	choose func(operation string) Fault
	sent   map[string]int
}

// InjectBy lets choose decide the fault of each request. It is called for one request at a time.
func (l *Link) InjectBy(choose func(operation string) Fault) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.choose = choose
}

// Inject applies f to those operations, or to all if none is named.
func (l *Link) Inject(f Fault, operations ...string) {
	l.InjectBy(func(operation string) Fault {
		if len(operations) > 0 && !slices.Contains(operations, operation) {
			return Fault{}
		}
		return f
	})
}

// InjectOnce applies f to the next request of one operation.
func (l *Link) InjectOnce(f Fault, target string) {
	l.InjectBy(func(operation string) Fault {
		if operation != target {
			return Fault{}
		}
		l.choose = nil
		return f
	})
}

// Heal ends the faults.
func (l *Link) Heal() { l.InjectBy(nil) }

// Count returns how many requests of those operations have been sent, or of all if none is named.
func (l *Link) Count(operations ...string) (total int) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for operation, count := range l.sent {
		if slices.Contains(operations, operation) || len(operations) == 0 && operation != "notice" {
			total += count
		}
	}
	return total
}

func (l *Link) next(operation string) Fault {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.sent == nil {
		l.sent = map[string]int{}
	}
	l.sent[operation]++
	if l.choose == nil {
		return Fault{}
	}
	return l.choose(operation)
}

// notify carries a notice from the store to the Locker.
func (l *Link) notify(deliver func()) {
	if f := l.next("notice"); f.Err == nil {
		after(f.There, deliver)
	}
}

// send carries a request to the store whose mutex is given, and the reply back.
func send[T any](ctx context.Context, f Fault, store *sync.Mutex, execute func() (T, error)) (none T, _ error) {
	var value T
	var err error
	answered := make(chan struct{})
	after(f.There, func() {
		if f.Err == nil || f.Executed {
			store.Lock()
			defer store.Unlock()
			value, err = execute()
		}
		after(f.Back, func() { close(answered) })
	})
	if f.There+f.Back > 0 {
		select {
		case <-answered:
		case <-ctx.Done():
			return none, ctx.Err()
		}
	}
	if f.Err != nil {
		return none, f.Err
	}
	return value, err
}

func after(delay time.Duration, do func()) {
	if delay == 0 {
		do()
	} else if delay < Never {
		time.AfterFunc(delay, do)
	}
}
