package main

import (
	"fmt"
	"slices"
	"time"

	"github.com/spf13/cobra"

	"github.com/distlock/distlock"
)

func newShow(target *store) *cobra.Command {
	command := &cobra.Command{Use: "show NAME", Short: "Show who holds a lock and who waits for it", Args: argCount(1, 1)}
	out := newPrinter(command)
	command.RunE = func(command *cobra.Command, args []string) error {
		return target.inspect(command.Context(), func(locker *distlock.Locker) error {
			found, err := locker.Inspect(command.Context(), args[0])
			if err != nil {
				return failure(err)
			}
			return out.print(newLockReport(target, found))
		})
	}
	return command
}

type lockReport struct {
	lockName
	Holders []claimant `json:"holders"`
	Waiters []claimant `json:"waiters"`
	store   *store
}

func newLockReport(target *store, found distlock.Line) lockReport {
	return lockReport{newLockName(found.Name), newClaimants(found.Holders...), newClaimants(found.Waiters...), target}
}

func (l lockReport) text() string {
	if len(l.Holders)+len(l.Waiters) == 0 {
		return fmt.Sprintf("that lock is free in %v\n", l.store) // its name may be a misplaced URL
	}
	rows := [][]string{slices.Concat([]string{"STATE"}, claimantColumns, []string{"SINCE"})}
	for i, c := range slices.Concat(l.Holders, l.Waiters) {
		state, since, date := "holds", c.HeldSince, unknown
		if i >= len(l.Holders) {
			state, since = "waits", c.Since
		}
		if !since.IsZero() {
			date = since.Local().Format(time.RFC3339)
		}
		rows = append(rows, slices.Concat([]string{state}, c.cells(since), []string{date}))
	}
	return table(rows)
}
