package tasks_test

import (
	"context"
	"errors"
	"reflect"
	"testing"
	"testing/synctest"
	"time"

	"github.com/distlock/distlock/internal/tasks"
)

func TestLoneRequestGoesAtOnceAndLaterOnesTogetherWithoutThoseThatLeft(t *testing.T) {
	for _, inline := range []bool{false, true} {
		synctest.Test(t, func(t *testing.T) {
			var sent [][]int
			batcher := tasks.Batcher[int]{Inline: inline, Limit: 3, Tasks: new(tasks.Group), Send: func(_ context.Context, requests []int) {
				sent = append(sent, requests)
				time.Sleep(time.Second)
			}}
			impatient, cancel := context.WithTimeout(t.Context(), time.Second/2)
			defer cancel()
			results := make(chan error)
			for request, ctx := range []context.Context{t.Context(), t.Context(), impatient, t.Context(), t.Context(), t.Context()} {
				go func() { results <- batcher.Do(ctx, request) }()
				synctest.Wait()
			}
			if err := <-results; !errors.Is(err, context.DeadlineExceeded) {
				t.Errorf("the impatient caller: %v", err)
			}
			for range 5 {
				if err := <-results; err != nil {
					t.Error(err)
				}
			}
			if want := [][]int{{0}, {1, 3, 4}, {5}}; !reflect.DeepEqual(sent, want) {
				t.Errorf("sent %v, want %v", sent, want)
			}
		})
	}
}

func TestBatchThatHangsDelaysOthersOnlyUntilItIsOvertaken(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		group := new(tasks.Group)
		defer group.Close(t.Context())
		batcher := tasks.Batcher[time.Duration]{Limit: 1, OvertakeAfter: time.Second, Tasks: group, Send: func(_ context.Context, takes []time.Duration) { time.Sleep(takes[0]) }}
		go func() { _ = batcher.Do(t.Context(), time.Hour) }()
		time.Sleep(2 * time.Second)
		began := time.Now()
		if err := batcher.Do(t.Context(), 0); err != nil || time.Since(began) > 0 {
			t.Errorf("after %v: %v", time.Since(began), err)
		}
	})
}
