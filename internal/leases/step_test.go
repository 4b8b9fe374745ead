package leases

import (
	"errors"
	"testing"
	"time"

	"github.com/distlock/distlock/driver"
)

// A crash has undone the release that handed the hold over, and the replies to its renewals overtake each other.
func TestLateReplyDoesNotEndAHandedHold(t *testing.T) {
	const deadline = 1000
	d := &Driver{config: driver.Config{TTL: time.Minute}}
	c := &claim{driver: d, id: "handed", deadline: deadline, expires: time.Now().Add(time.Minute)}
	c.offer = Notice{ID: c.id, Deadline: deadline, Sequence: 1}
	if status, _ := c.tryWithoutRequestLocked(true); !status.Held {
		t.Fatal("the hold was not accepted")
	}
	own, released := Entry{ID: c.id, Deadline: deadline}, Entry{ID: "released", Deadline: deadline}
	renewal := func(now int64, entries ...Entry) error {
		s := &step{claim: c, action: renew}
		d.finishLocked(part{step: s}, &snapshot{queue: queue{entries: entries}, now: now}, time.Now())
		return s.err
	}
	if err := errors.Join(renewal(2, own), renewal(1, released, own)); err != nil {
		t.Errorf("a reply from before the hold was confirmed: %v", err)
	}
	if err := renewal(3, released, own); !errors.Is(err, driver.ErrLost) {
		t.Errorf("a store that has gone back since: %v", err)
	}
}
