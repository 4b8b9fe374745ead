// Package listing makes a driver's List out of a scan for names.
package listing

import (
	"context"
	"errors"
	"fmt"
	"iter"

	"github.com/distlock/distlock/driver"
)

// ErrNoPrefix is for stores in which only the prefix tells locks from other data.
var ErrNoPrefix = fmt.Errorf("%w: with an empty prefix, locks cannot be told from other data; inspect them by name", errors.ErrUnsupported)

// Lines inspects each name that scan passes to page, once even if it comes
// again. scan should return when page reports false.
func Lines(ctx context.Context, inspector driver.Inspector, scan func(page func(names []string) bool) error) iter.Seq2[driver.Line, error] {
	return func(yield func(driver.Line, error) bool) {
		seen, wanted := map[string]bool{}, true
		err := scan(func(names []string) bool {
			if len(names) == 0 {
				wanted = wanted && yield(driver.Line{}, nil)
			}
			for _, name := range names {
				if wanted && !seen[name] {
					seen[name] = true
					claimants, err := inspector.Inspect(ctx, name)
					wanted = yield(driver.Line{Name: name, Claimants: claimants}, err) && err == nil
				}
			}
			return wanted
		})
		if err != nil && wanted {
			yield(driver.Line{}, err)
		}
	}
}
