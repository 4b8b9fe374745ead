package turn_test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/distlock/distlock/internal/turn"
)

func TestOnlyTheFirstPermitSetsTheNumber(t *testing.T) {
	for ahead, want := range map[string]string{
		"s3":       "[] false",
		"s5":       "[] true",
		"x s5 s3":  "[] true",
		"s3 s5":    "[s5] false",
		"s3 s5 s3": "[s5] false",
	} {
		blockers, err := turn.Blockers(turn.ParseTag("s3"), strings.Fields(ahead), turn.ParseTag)
		if got := fmt.Sprint(blockers, err != nil); got != want {
			t.Errorf("behind %s: got the blockers and refusal %s, want %s", ahead, got, want)
		}
	}
}
