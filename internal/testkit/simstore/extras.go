package simstore

import (
	"context"
	"iter"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/distlock/distlock/driver"
	"github.com/distlock/distlock/internal/listing"
)

func (s *session) Raise(ctx context.Context, above int64) (int64, error) {
	return send(ctx, s.link.next("raise"), &s.mu, func() (int64, error) {
		s.floor = max(s.floor, above)
		return slices.Max(slices.AppendSeq([]int64{s.floor}, maps.Values(s.sequences))), nil
	})
}

func (s *session) RaiseName(ctx context.Context, held driver.Claim, above int64) error {
	_, err := send(ctx, s.link.next("raise"), &s.mu, func() (struct{}, error) {
		name := held.(*claim).key
		s.sequences[name] = max(s.sequences[name], above)
		return struct{}{}, nil
	})
	return err
}

func (s *session) Load(ctx context.Context, key string) (driver.Result, error) {
	return send(ctx, s.link.next("load"), &s.mu, func() (driver.Result, error) { return s.results[key], nil })
}

func (s *session) Save(ctx context.Context, result driver.Result) error {
	_, err := send(ctx, s.link.next("save"), &s.mu, func() (struct{}, error) {
		if s.results[result.Key].Token <= result.Token {
			s.results[result.Key] = result
			after(result.Keep, func() {
				s.mu.Lock()
				defer s.mu.Unlock()
				if s.results[result.Key].Token == result.Token {
					delete(s.results, result.Key)
				}
			})
		}
		return struct{}{}, nil
	})
	return err
}

func (s *session) Delete(ctx context.Context, key string, token int64) error {
	_, err := send(ctx, s.link.next("save"), &s.mu, func() (struct{}, error) {
		if s.results[key].Token <= token {
			delete(s.results, key)
		}
		return struct{}{}, nil
	})
	return err
}

func (*session) Sweep(context.Context) (time.Duration, error) { return 0, nil }

func (s *session) Inspect(ctx context.Context, name string) ([]driver.Claimant, error) {
	return send(ctx, s.link.next("inspect"), &s.mu, func() (line []driver.Claimant, _ error) {
		for _, c := range s.removeLocked(key{name: name}, nil) {
			line = append(line, c.Claimant)
		}
		return line, nil
	})
}

func (s *session) List(ctx context.Context, prefix string) iter.Seq2[driver.Line, error] {
	return listing.Lines(ctx, s, func(page func([]string) bool) error {
		names, err := send(ctx, s.link.next("list"), &s.mu, func() (names []string, _ error) {
			for k := range s.queues {
				if !k.once && strings.HasPrefix(k.name, prefix) {
					names = append(names, k.name)
				}
			}
			return names, nil
		})
		page(names)
		return err
	})
}

func (s *session) Break(ctx context.Context, name string, holder driver.Claimant) error {
	_, err := send(ctx, s.link.next("break"), &s.mu, func() (struct{}, error) {
		for _, c := range s.removeLocked(key{name: name}, nil) {
			if c.ID == holder.ID {
				c.link.notify(c.listener.Lost)
				s.removeLocked(c.key, c)
				return struct{}{}, nil
			}
		}
		return struct{}{}, driver.ErrLost
	})
	return err
}
