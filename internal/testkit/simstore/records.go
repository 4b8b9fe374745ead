package simstore

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/distlock/distlock/driver"
	"github.com/distlock/distlock/driver/cas"
)

// Records is a store that has only compare-and-swap. Set its exported fields before use.
type Records struct {
	// Tick is the step of its clock.
	Tick time.Duration
	// Subscriptions is how long one lasts before it fails, or 0 if the store wakes nobody.
	Subscriptions time.Duration
	// NoHints keeps the current record out of the reply to a write that fails.
	NoHints bool

	mu          sync.Mutex // guards the fields below
	offset      time.Duration
	records     map[string]cas.Record
	counter     int64
	subscribers subscribers[string]
}

// Connector opens the store through link, with the driver of package cas.
func (s *Records) Connector(link *Link) func(context.Context, driver.Config) (driver.Driver, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.records == nil {
		s.records = map[string]cas.Record{}
	}
	client, options := recordClient{s, link}, cas.Options{Tick: s.Tick}
	if s.Subscriptions > 0 {
		options.Listen = func(ctx context.Context, wake func(string)) error {
			return s.subscribers.listen(ctx, link, s.Subscriptions, wake)
		}
	}
	return func(ctx context.Context, config driver.Config) (driver.Driver, error) {
		return cas.New(ctx, client, config, options)
	}
}

// StepClock moves the store's clock.
func (s *Records) StepClock(by time.Duration) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.offset += by
}

// Backup returns how many records there are, and a function that restores them.
func (s *Records) Backup() (records int, restore func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	backup := maps.Clone(s.records)
	return len(backup), func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		s.records = backup
	}
}

type recordClient struct {
	*Records
	link *Link
}

func (c recordClient) call(ctx context.Context, operation string, request func(*cas.Reply)) (cas.Reply, error) {
	return send(ctx, c.link.next(operation), &c.mu, func() (reply cas.Reply, _ error) {
		request(&reply)
		reply.Now = time.Now().Add(c.offset).Truncate(c.Tick)
		return reply, nil
	})
}

func (c recordClient) Read(ctx context.Context, keys []string) (cas.Reply, error) {
	return c.call(ctx, "read", func(reply *cas.Reply) {
		for _, key := range keys {
			reply.Records = append(reply.Records, c.records[key])
		}
	})
}

func (c recordClient) Write(ctx context.Context, writes []cas.Write) (cas.Reply, error) {
	return c.call(ctx, "write", func(reply *cas.Reply) {
		for i, w := range writes {
			if i > 0 && writes[i-1].Key >= w.Key || len(writes) > 128 || w.Version == "" && w.Value == nil || w.Grant && !w.Durable {
				panic(fmt.Sprintf("the writes break the contract: %+v", writes))
			}
			reply.Records = append(reply.Records, c.writeLocked(w))
		}
	})
}

func (c recordClient) writeLocked(w cas.Write) cas.Record {
	if current := c.records[w.Key]; current.Version != w.Version && c.NoHints {
		return cas.Record{}
	} else if current.Version != w.Version {
		return current
	}
	c.counter++
	record := cas.Record{Key: w.Key, Value: w.Value, Version: strconv.FormatInt(c.counter, 10)}
	c.records[w.Key] = record
	if w.Value == nil {
		delete(c.records, w.Key)
	}
	for _, id := range w.Wake {
		c.subscribers.publish(id)
	}
	return cas.Record{Version: record.Version, Written: true, Sequence: c.counter}
}

// List has pages of ten records.
func (c recordClient) List(ctx context.Context, prefix, cursor string) (cas.Reply, error) {
	return c.call(ctx, "list", func(reply *cas.Reply) {
		for _, key := range slices.Sorted(maps.Keys(c.records)) {
			if len(reply.Records) == 10 {
				reply.Next = reply.Records[9].Key
			} else if strings.HasPrefix(key, prefix) && key > cursor {
				reply.Records = append(reply.Records, c.records[key])
			}
		}
	})
}

func (recordClient) Close(context.Context) error { return nil }
