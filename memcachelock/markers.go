package memcachelock

import (
	"context"

	"github.com/bradfitz/gomemcache/memcache"

	"github.com/distlock/distlock/driver"
)

// unknownEpoch is that of a server whose statistics cannot be read.
const unknownEpoch = "unknown"

// markers implements [driver.Markers]. A restart or a flush removes the marker, and the epoch is the count of evictions.
type markers struct{ *store }

func (markers) Shards(context.Context) ([]string, error) { return []string{""}, nil }

func (markers) Continues(earlier, later string) bool {
	return earlier == unknownEpoch || later == unknownEpoch
}

func (s markers) Swap(ctx context.Context, _, old, next string) (driver.Evidence, error) {
	// A look must not wait behind acquisitions.
	return inSlots(ctx, s.store, []chan struct{}{s.renewals}, func() (driver.Evidence, error) {
		item, found, err := s.get(s.markerKey)
		if err != nil && !isConflict(err) {
			return found, err
		} else if found.Marker != old || next == old {
			return found, nil
		}
		if item == nil {
			err = s.client.Add(&memcache.Item{Key: s.markerKey, Value: []byte(next)})
		} else {
			item.Value = []byte(next)
			err = s.compareAndSwap(item)
		}
		if err == nil || isConflict(err) {
			_, found, err = s.get(s.markerKey)
		}
		if isConflict(err) {
			err = nil
		}
		return found, err
	})
}

// get reads an item and the evidence in one round trip. A "cas" of that item fails if the server has lost it since.
func (s *store) get(key string) (*memcache.Item, driver.Evidence, error) {
	keys := []string{key}
	if s.markerKey != "" {
		keys = append(keys, s.markerKey, evictionsKey)
	}
	items, err := s.client.GetMulti(keys)
	found := driver.Evidence{Epoch: unknownEpoch}
	if marker := items[s.markerKey]; marker != nil {
		found.Marker = string(marker.Value)
	}
	if evictions := items[evictionsKey]; evictions != nil {
		found.Epoch = string(evictions.Value)
	}
	if err == nil && items[key] == nil {
		err = memcache.ErrCacheMiss
	}
	return items[key], found, err
}
