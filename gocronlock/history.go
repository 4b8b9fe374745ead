package gocronlock

import (
	"context"
	"errors"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/distlock/distlock/internal/memo"
)

const (
	// maxHistory starts fit in the smallest store's result.
	maxHistory = 190
	// periodSample is how many starts the period is estimated from.
	periodSample = 8
)

var errUnchanged = errors.New("the history has that start already")

// A history is a job's recent starts in Unix nanoseconds, oldest first. It has a key of its
// own, because the last release accepts only one number under the key of the last start.
type history []int64

// addToHistory returns the stored history, after adding started unless that is 0.
// A start is added by the next firing that reads it.
func addToHistory(ctx context.Context, key *memo.Key, started int64, keep time.Duration) (starts history, err error) {
	if started == 0 {
		return nil, nil
	}
	err = key.Update(ctx, keep, func(_ context.Context, kept []byte) ([]byte, error) {
		fields := strings.Fields(string(kept))
		for _, field := range fields {
			if start, err := strconv.ParseInt(field, 10, 64); err == nil {
				starts = append(starts, start)
			}
		}
		if slices.Contains(starts, started) {
			return nil, errUnchanged
		}
		starts, fields = append(starts, started), append(fields, strconv.FormatInt(started, 10))
		return []byte(strings.Join(fields[max(len(fields)-maxHistory, 0):], " ")), nil
	})
	if errors.Is(err, errUnchanged) {
		err = nil
	}
	return starts, err
}

// count returns the number of starts that are later than after, and not later than last.
func (h history) count(after, last int64) (n int) {
	for _, start := range h {
		if after < start && start <= last {
			n++
		}
	}
	return n
}

// period returns the median time between recent starts, or 0 if they do not show it. It leaves out
// times far below their mean or below expected, which come from RunNow or from a backlog.
func (h history) period(expected time.Duration) time.Duration {
	h = h[max(len(h)-periodSample, 0):]
	if len(h) < 2 {
		return 0
	}
	least := max(time.Duration(h[len(h)-1]-h[0])/time.Duration(len(h)), expected) / 3
	var gaps []time.Duration
	for i, start := range h[1:] {
		if gap := time.Duration(start - h[i]); gap > least {
			gaps = append(gaps, gap)
		}
	}
	if len(gaps) == 0 {
		return 0
	}
	slices.Sort(gaps)
	return gaps[len(gaps)/2]
}
