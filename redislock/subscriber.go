package redislock

import (
	"context"
	"crypto/rand"
	"encoding/hex"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/redis/go-redis/v9"
)

// noListener is the listener id of a Locker that may not use channels. Its waiters poll, and so does a waiter behind one of its claims.
const noListener = "----------------"

// A subscriber passes the messages on a Locker's channel to its claims. A message means that a waiter's turn has come, or that a hold was broken.
type subscriber struct {
	listener string
	stale    atomic.Bool // the subscription may be on a server that is no longer the primary

	mu           sync.Mutex    // guards the fields below
	subscription *redis.PubSub // nil once it is closed for good
	claims       map[string]*claim
}

// listen subscribes to the Locker's channel, or falls back to polling if the user may not.
func (s *store) listen(ctx context.Context, subscription *redis.PubSub) error {
	w := &s.subscriber
	id := make([]byte, len(noListener)/2)
	_, _ = rand.Read(id) // never fails
	w.listener, w.claims = hex.EncodeToString(id), map[string]*claim{}

	channel := s.layout.channelPrefix + w.listener
	err := s.client.Publish(ctx, channel, "").Err()
	if err == nil {
		err = subscription.Subscribe(ctx, channel)
	}
	if err == nil {
		_, err = subscription.ReceiveTimeout(ctx, s.config.Timeout)
	}
	if hasPrefix(err, "NOPERM", "unknown command") {
		s.config.Logger.Warn("distlock: waiters will poll, because this Redis user may not publish and subscribe",
			"channels", s.layout.channelPrefix+"*")
		w.listener = noListener
		w.replace(nil)
		return nil
	}
	if err == nil {
		s.tasks.Go(func() { w.dispatch(subscription, s.config.TTL) })
	}
	return classify(err)
}

// resubscribe moves the subscription to a new connection.
func (s *store) resubscribe() {
	s.tasks.Go(func() {
		subscription := s.client.Subscribe(context.Background())
		if s.subscriber.replace(subscription) {
			_ = subscription.Subscribe(context.Background(), s.layout.channelPrefix+s.subscriber.listener) // after a failure, go-redis subscribes again
			s.subscriber.dispatch(subscription, s.config.TTL)
		}
	})
}

// replace closes the subscription and keeps next in its place. After a call with nil it does nothing, and reports false.
func (w *subscriber) replace(next *redis.PubSub) bool {
	w.mu.Lock()
	previous := w.subscription
	if previous != nil {
		w.subscription = next
	}
	w.mu.Unlock()
	if previous != nil {
		_ = previous.Close()
	}
	return previous != nil
}

func (w *subscriber) dispatch(subscription *redis.PubSub, pingInterval time.Duration) {
	for event := range subscription.ChannelWithSubscriptions(redis.WithChannelHealthCheckInterval(pingInterval)) {
		w.mu.Lock()
		if message, ok := event.(*redis.Message); !ok {
			// The subscription is new, so any claim may have missed a message.
			for _, c := range w.claims {
				c.resubscribed.Store(true)
				c.listener.Wake()
			}
		} else if id, offer, isOffer := strings.Cut(message.Payload, ":"); w.claims[id] != nil {
			w.claims[id].hear(offer, isOffer)
		}
		w.mu.Unlock()
	}
}

// hear acts on a message. An offer is always followed by a plain message. A second
// plain message means that the hold was broken, so it cancels the offer. The subscriber's mutex must be held.
func (c *claim) hear(offer string, isOffer bool) {
	if isOffer {
		c.announced, _ = strconv.ParseInt(offer, 10, 64) // anything else is 0, which is no offer
		return
	}
	c.offer.Store(c.announced)
	c.announced = 0
	c.listener.Wake()
}

func (w *subscriber) add(c *claim) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.claims[c.id] = c
}

func (w *subscriber) remove(id string) {
	w.mu.Lock()
	defer w.mu.Unlock()
	delete(w.claims, id)
}
