package simstore

import (
	"context"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/distlock/distlock/driver"
	"github.com/distlock/distlock/internal/leases"
)

// Rows is a store that applies edits itself, as a SQL server does. Set its exported fields before use.
type Rows struct {
	// Subscriptions is how long one lasts before it fails, or 0 if the store wakes nobody.
	Subscriptions time.Duration
	// Until FaultsEnd, some edits find their rows locked, and some that need not
	// be durable are undone after their notices have been sent, as by a crash.
	FaultsEnd time.Time

	mu          sync.Mutex // guards the fields below
	rows        map[string]string
	counter     int64
	subscribers subscribers[leases.Notice]
}

// Connector opens the store through link.
func (s *Rows) Connector(link *Link) func(context.Context, driver.Config) (driver.Driver, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.rows == nil {
		s.rows = map[string]string{}
	}
	var options leases.Options
	if s.Subscriptions > 0 {
		options.Listen = func(ctx context.Context, notify func(leases.Notice)) error {
			return s.subscribers.listen(ctx, link, s.Subscriptions, notify)
		}
	}
	return func(ctx context.Context, config driver.Config) (driver.Driver, error) {
		return leases.New(ctx, rowClient{s, link}, config, options)
	}
}

// Count returns how many rows there are.
func (s *Rows) Count() int {
	s.mu.Lock()
	defer s.mu.Unlock()
	return len(s.rows)
}

type rowClient struct {
	*Rows
	link *Link
}

// answer gives one record for each of the items that a request finds.
func answer[T any](
	ctx context.Context, c rowClient, operation string, items func() []T, record func(T) leases.Record,
) (leases.Reply, error) {
	return send(ctx, c.link.next(operation), &c.mu, func() (reply leases.Reply, _ error) {
		for _, item := range items() {
			reply.Records = append(reply.Records, record(item))
		}
		reply.Now = time.Now()
		return reply, nil
	})
}

func (c rowClient) readLocked(key string) leases.Record {
	return leases.Record{Key: key, Value: c.rows[key]}
}

func (c rowClient) Read(ctx context.Context, keys []string) (leases.Reply, error) {
	return answer(ctx, c, "read", func() []string { return keys }, c.readLocked)
}

func (c rowClient) List(ctx context.Context, prefix, _ string) (leases.Reply, error) {
	return answer(ctx, c, "list", func() []string {
		keys := slices.Sorted(maps.Keys(c.rows))
		return slices.DeleteFunc(keys, func(key string) bool { return !strings.HasPrefix(key, prefix) })
	}, c.readLocked)
}

func (c rowClient) Edit(ctx context.Context, edits []leases.Edit) (leases.Reply, error) {
	return answer(ctx, c, "write", func() []leases.Edit { return edits }, c.editLocked)
}

func (c rowClient) editLocked(edit leases.Edit) leases.Record {
	c.counter++
	faulty := time.Now().Before(c.FaultsEnd)
	if faulty && c.counter%7 == 0 {
		return leases.Record{Outcome: leases.Locked}
	}
	result := edit.Apply(c.rows[edit.Key], time.Now().UnixMicro())
	switch {
	case faulty && !edit.Durable && c.counter%13 == 0:
	case result.Value == "":
		delete(c.rows, edit.Key)
	default:
		c.rows[edit.Key] = result.Value
	}
	for _, entry := range result.Woken {
		notice := leases.Notice{ID: entry.ID}
		if !entry.Mode.Shared {
			notice.Deadline, notice.Sequence = entry.Deadline, c.counter
		}
		c.subscribers.publish(notice)
	}
	for _, id := range edit.Broken {
		c.subscribers.publish(leases.Notice{ID: id})
	}
	return leases.Record{Value: result.Value, Found: result.Found, Sequence: c.counter}
}

func (rowClient) Close(context.Context) error { return nil }
