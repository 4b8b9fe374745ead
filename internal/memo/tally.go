package memo

import "time"

const (
	// After a sweep, the sweeper rests restFactor times as long as the sweep took. It rests less
	// if results would pile up, but then sweeps for at most saveFactor times as long as saving takes.
	restFactor = 100
	saveFactor = 10

	shortestRest = time.Second
	longestRest  = time.Hour
)

// A saveTally sums up a Locker's recent saves.
type saveTally struct {
	since       time.Time
	count       int
	took, keeps time.Duration
}

// rest returns the pause after a sweep that followed these saves, and ran from began to ended.
//
// A sweep takes longer the more has expired, so a pause in proportion to it can grow without end.
// A pause that is no longer than the mean time for which results are kept lets no more expire than are live.
func (t saveTally) rest(began, ended time.Time) time.Duration {
	sweep := ended.Sub(began)
	rest := min(sweep*restFactor, longestRest)
	if t.took > 0 {
		affordable := float64(began.Sub(t.since)) * float64(sweep) / float64(t.took*saveFactor)
		rest = time.Duration(min(float64(rest), max(affordable, float64(t.keeps)/float64(t.count))))
	}
	return max(rest, shortestRest)
}
