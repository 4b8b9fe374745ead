package turn_test

import (
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/distlock/distlock/driver"
	"github.com/distlock/distlock/internal/turn"
)

// A claim has no blockers exactly if it holds, and still waits when every claim ahead has left except its blockers.
func TestBlockersAgreeWithTheHolders(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	tags := []string{"x", "s", "s1", "s2", "s2", "s3", "s3", "s5", "s5", "s5"}
	lastHolds := func(queue []driver.Claimant) bool {
		queue = slices.Clone(queue)
		turn.MarkHolders(queue)
		return queue[len(queue)-1].Held
	}
	for range 5000 {
		queue := make([]driver.Claimant, 1+random.IntN(7))
		for i := range queue {
			queue[i].Mode = turn.ParseTag(tags[random.IntN(len(tags))])
		}
		ahead, own := queue[:len(queue)-1], queue[len(queue)-1]
		blockers := turn.Blockers(own.Mode, ahead, func(c driver.Claimant) driver.Mode { return c.Mode })
		if lastHolds(queue) != (len(blockers) == 0) || len(blockers) > 0 && lastHolds(append(slices.Clone(blockers), own)) {
			t.Fatalf("the last of %v has the blockers %v", queue, blockers)
		}
	}
}
