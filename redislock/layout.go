package redislock

import (
	"errors"
	"fmt"
	"strings"

	"github.com/distlock/distlock/driver"
	"github.com/distlock/distlock/internal/format"
)

// A layout names the keys. It is a stored format.
//
// A hold is at "prefix:name". The auxiliary keys start with "prefix:%{". No hold
// starts that way, because a name's leading % is doubled.
type layout struct {
	holdPrefix    string // empty if names are used as keys unchanged
	auxPrefix     string
	channelPrefix string // starts the name of each Locker's channel
	clustered     bool
}

func newLayout(prefix string, clustered bool) (layout, error) {
	if strings.ContainsAny(prefix, "{}") {
		return layout{}, errors.New("a brace in the prefix would put every lock in one Cluster slot: leave braces out")
	}
	l := layout{auxPrefix: "distlock:%{", clustered: clustered}
	if prefix != "" {
		l.holdPrefix = strings.TrimSuffix(prefix, ":") + ":"
		l.auxPrefix = l.holdPrefix + "%{"
	}
	l.channelPrefix = l.auxPrefix + "}:wake:"
	return l, nil
}

// keys are the keys of one claim. In a Cluster they are all in one slot.
type keys struct {
	hold, sharers, queue, waiters, tombstone string
	// slot starts the auxiliary keys, two of which all the slot's names share.
	slot string
}

func (k keys) counter() string { return k.slot + "sequence" }
func (k keys) record() string  { return k.slot + "holds" }

func (l layout) hold(name string) string {
	if l.holdPrefix != "" && strings.HasPrefix(name, "%") {
		return l.holdPrefix + "%" + name
	}
	return l.holdPrefix + name
}

// names returns the lock names of those keys that are holds.
func (l layout) names(keys []string) (names []string) {
	for _, key := range keys {
		if name := strings.TrimPrefix(key[len(l.holdPrefix):], "%"); name != "" && l.hold(name) == key {
			names = append(names, name)
		}
	}
	return names
}

// probe returns a key that is never stored, in the slot of tag.
func (l layout) probe(tag string) string { return l.auxPrefix + tag + "}:probe" }

// tags returns the tag of every counter.
func (l layout) tags() []string {
	if l.clustered {
		return format.SlotTags()
	}
	return []string{"0"}
}

// counterKeys returns the keys of a step that concerns only the counter of tag.
func (l layout) counterKeys(tag string) keys {
	unused := l.probe(tag)
	return keys{hold: unused, sharers: unused, queue: unused, waiters: unused, tombstone: unused, slot: l.auxPrefix + tag + "}:"}
}

// result returns a result's key. Empty braces make Cluster hash the whole key, so results spread over the slots.
func (l layout) result(key string) string { return l.auxPrefix + "}:result:" + key }

func (l layout) keys(request driver.Request) (keys, error) {
	hold := l.hold(request.Name)
	if request.Once {
		hold = l.auxPrefix + "}:once:" + request.Name
	} else if strings.HasPrefix(hold, l.auxPrefix) {
		return keys{}, fmt.Errorf("%w: keys that start with %q are taken by the queues", driver.ErrInvalidName, l.auxPrefix)
	}
	// A single server has no slots, so all names share one counter.
	tag := "0"
	if l.clustered {
		tag = format.SlotTag(hold)
	}
	aux := l.auxPrefix + tag + "}:"
	return keys{
		hold: hold, sharers: aux + "sharers:" + hold, queue: aux + "queue:" + hold, waiters: aux + "waiters:" + hold,
		tombstone: aux + "withdrawn:" + request.ID, slot: aux,
	}, nil
}
