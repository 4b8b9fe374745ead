package redislock

import (
	"context"
	"crypto/rand"
	"encoding/hex"
	"sync"

	"github.com/redis/go-redis/v9"

	"github.com/distlock/distlock/driver"
)

// noListener marks the claims of a Locker that may not use channels. Whoever waits behind one polls.
const noListener = "----------------"

// wakeups passes the messages on a Locker's channel to its claims: a waiter's turn has come, or a hold was broken.
type wakeups struct {
	subscription *redis.PubSub
	listener     string

	mu     sync.Mutex
	claims map[string]driver.Listener
}

func (s *store) listen(ctx context.Context) error {
	w := &s.wakeups
	id := make([]byte, len(noListener)/2)
	_, _ = rand.Read(id) // never fails
	w.listener, w.claims = hex.EncodeToString(id), map[string]driver.Listener{}

	channel := s.layout.channels + w.listener
	err := s.client.Publish(ctx, channel, "").Err()
	if err == nil {
		err = w.subscription.Subscribe(ctx, channel)
	}
	if err == nil {
		_, err = w.subscription.ReceiveTimeout(ctx, s.config.Timeout)
	}
	if hasPrefix(err, "NOPERM", "unknown command") {
		s.config.Logger.Warn("distlock: waiters will poll, because this Redis user may not publish and subscribe",
			"channels", s.layout.channels+"*")
		w.listener = noListener
		_ = w.subscription.Close()
		return nil
	}
	if err == nil {
		events := w.subscription.ChannelWithSubscriptions(redis.WithChannelHealthCheckInterval(s.config.TTL))
		s.tasks.Go(func() { w.dispatch(events) })
	}
	return classify(err)
}

func (w *wakeups) dispatch(events <-chan any) {
	for event := range events {
		w.mu.Lock()
		if message, ok := event.(*redis.Message); !ok {
			// The subscription was made again, and messages in the gap are lost.
			for _, listener := range w.claims {
				listener.Wake()
			}
		} else if listener := w.claims[message.Payload]; listener != nil {
			listener.Wake()
		}
		w.mu.Unlock()
	}
}

func (w *wakeups) add(id string, listener driver.Listener) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.claims[id] = listener
}

func (w *wakeups) remove(id string) {
	w.mu.Lock()
	defer w.mu.Unlock()
	delete(w.claims, id)
}
