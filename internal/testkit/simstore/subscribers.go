package simstore

import (
	"context"
	"sync"
	"time"

	"github.com/distlock/distlock/driver"
)

// subscribers carries a store's notices to its Lockers. The zero value is ready.
type subscribers[T any] struct {
	mu     sync.Mutex
	byLink map[*Link]func(T)
}

func (s *subscribers[T]) publish(notice T) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for link, deliver := range s.byLink {
		link.notify(func() { deliver(notice) })
	}
}

// listen fails after span, and misses what is published until it is called again.
func (s *subscribers[T]) listen(ctx context.Context, link *Link, span time.Duration, deliver func(T)) error {
	ctx, cancel := context.WithTimeout(ctx, span)
	defer cancel()
	subscribed, err := send(ctx, link.next("listen"), &s.mu, func() (none T, _ error) { return none, nil })
	if err != nil {
		return err
	}
	s.mu.Lock()
	if s.byLink == nil {
		s.byLink = map[*Link]func(T){}
	}
	s.byLink[link] = deliver
	s.mu.Unlock()
	deliver(subscribed)
	<-ctx.Done()
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.byLink, link)
	return driver.ErrUnavailable
}
