package format_test

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/distlock/distlock/driver"
	"github.com/distlock/distlock/internal/format"
)

func TestHoldIsAddedToTheMetadataOnce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var hold format.Hold
		asked, metadata := time.Now(), format.NewMetadataWriter(driver.Owner{}).For(driver.Request{})
		if _, due := hold.Take(metadata); due || !format.ReadMetadata([]byte(metadata)).HeldSince.IsZero() {
			t.Error("a waiter has a hold")
		}
		time.Sleep(time.Minute)
		hold.Grant(7)
		time.Sleep(time.Second)
		for range 2 {
			text, _ := hold.Take(metadata)
			got := format.ReadMetadata([]byte(text))
			if got.Sequence != 7 || !got.Since.Equal(asked) || !got.HeldSince.Equal(asked.Add(time.Minute)) {
				t.Errorf("got %+v", got)
			}
			if _, due := hold.Take(metadata); due {
				t.Error("the hold is due twice")
			}
			hold.Retry()
		}
	})
}
