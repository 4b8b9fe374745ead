package main

import (
	"slices"
	"strconv"
	"strings"

	"github.com/spf13/cobra"

	"github.com/distlock/distlock"
)

func newList(target *store) *cobra.Command {
	command := &cobra.Command{
		Use: "ls [PREFIX]", Aliases: []string{"list"}, Args: argCount(0, 1),
		Short: "List the locks in use, or those whose names start with PREFIX",
	}
	out := newPrinter(command)
	command.RunE = func(command *cobra.Command, args []string) error {
		return target.inspect(command.Context(), func(locker *distlock.Locker) error {
			all := listReport{}
			for found, err := range locker.List(command.Context(), strings.Join(args, "")) {
				if err != nil {
					return failure(err)
				}
				all = append(all, newLockReport(target, found))
			}
			if len(all) == 0 && !out.asJSON {
				say("found no locks in %v", target)
				return nil
			}
			slices.SortFunc(all, func(a, b lockReport) int { return strings.Compare(a.Name, b.Name) })
			return out.print(all)
		})
	}
	return command
}

// widestOwner keeps one long label from widening every row. show and --json give it whole.
const widestOwner = 64

type listReport []lockReport

// text has a row for each holder, and one for a name that has only waiters.
func (all listReport) text() string {
	rows := [][]string{slices.Concat([]string{"NAME"}, claimantColumns, []string{"WAITERS"})}
	for _, l := range all {
		holders := l.Holders
		if len(holders) == 0 {
			holders = []claimant{{Mode: unknown}}
		}
		for _, holder := range holders {
			if owner := []rune(holder.Owner); len(owner) > widestOwner {
				holder.Owner = string(owner[:widestOwner-1]) + "…"
			}
			cells := append(holder.cells(holder.HeldSince), strconv.Itoa(len(l.Waiters)))
			rows = append(rows, slices.Insert(cells, 0, quoteIfNeeded(l.Name)))
		}
	}
	return table(rows)
}
