package main

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/spf13/cobra"

	"github.com/distlock/distlock"
	"github.com/distlock/distlock/internal/lockurl"
)

// settleTime is more than a process of the move needs between its two stores.
const settleTime = time.Second

func newLevel(target *store) *cobra.Command {
	command := &cobra.Command{
		Use: "level", Args: argCount(0, 0),
		Short: "Level the tokens of a move's two stores, and say whether the next deploy is safe",
		Long: `Level the tokens of a move's two stores, and say whether the next deploy is safe.

Run it once every process uses 'OLD -> NEW'. The status is 1 if a lock is held in
only one store, and 66 if a store's locks cannot be listed. A process that holds
no lock at the moment cannot be seen.`,
		Example: `  distlock level --url 'redis://old -> etcd://new'`,
	}
	out := newPrinter(command)
	command.RunE = func(command *cobra.Command, _ []string) error {
		if err := target.resolve(); err != nil {
			return err
		}
		urls := lockurl.SplitMove(target.url)
		if len(urls) != 2 {
			return errors.New("level needs the URL of a move, in quotes: --url 'OLD -> NEW'")
		}
		ctx, from, to := command.Context(), &store{url: urls[0]}, &store{url: urls[1]}
		return from.with(ctx, func(old *distlock.Locker) error {
			return to.with(ctx, func(next *distlock.Locker) error {
				report, err := level(ctx, [2]*distlock.Locker{old, next}, [2]*store{from, to})
				if err != nil {
					return failure(err)
				}
				switch err := out.print(report); {
				case err != nil || report.Safe:
					return err
				case len(report.OneSided) > 0:
					return exit{code: exitRefused}
				}
				return exit{code: exitStore}
			})
		})
	}
	return command
}

func level(ctx context.Context, sides [2]*distlock.Locker, stores [2]*store) (levelReport, error) {
	report := levelReport{OneSided: []oneSidedHold{}, Unchecked: []string{}}
	move, err := distlock.Move(ctx, sides[0], sides[1])
	if err != nil {
		return report, err
	}
	defer func() { _ = move.Close() }() // it holds no lock
	for i, side := range sides {
		lines, err := heldOnlyIn(ctx, side, sides[1-i])
		if errors.Is(err, errors.ErrUnsupported) {
			report.Unchecked = append(report.Unchecked, stores[i].String())
		} else if err != nil {
			return report, err
		}
		for _, line := range lines {
			report.OneSided = append(report.OneSided, oneSidedHold{stores[i].String(), newLockReport(stores[i], line)})
		}
	}
	report.Safe = len(report.OneSided)+len(report.Unchecked) == 0
	return report, move.RaiseTokens(ctx, 0) // on a move, any raise also levels
}

// heldOnlyIn returns the holders that keep a lock in side for settleTime, while their process neither
// holds nor awaits it in other.
func heldOnlyIn(ctx context.Context, side, other *distlock.Locker) (lasting []distlock.Line, _ error) {
	keepOneSided := func(line *distlock.Line) error {
		there, err := other.Inspect(ctx, line.Name)
		line.Holders = slices.DeleteFunc(line.Holders, func(holder distlock.Claimant) bool {
			return slices.ContainsFunc(slices.Concat(there.Holders, there.Waiters), func(c distlock.Claimant) bool {
				return c.Host == holder.Host && c.PID == holder.PID
			})
		})
		return err
	}
	var suspects []distlock.Line
	for line, err := range side.List(ctx, "") {
		if err == nil {
			err = keepOneSided(&line)
		}
		if err != nil {
			return nil, err
		} else if len(line.Holders) > 0 {
			suspects = append(suspects, line)
		}
	}
	if len(suspects) > 0 {
		time.Sleep(settleTime)
	}
	for _, before := range suspects {
		now, err := side.Inspect(ctx, before.Name)
		if err = errors.Join(err, keepOneSided(&now)); err != nil {
			return nil, err
		}
		now.Holders = slices.DeleteFunc(now.Holders, func(holder distlock.Claimant) bool {
			return !slices.ContainsFunc(before.Holders, func(c distlock.Claimant) bool { return c.Since.Equal(holder.Since) })
		})
		if len(now.Holders) > 0 {
			lasting = append(lasting, now)
		}
	}
	return lasting, nil
}

type levelReport struct {
	Safe      bool           `json:"safe"`
	OneSided  []oneSidedHold `json:"one_sided"`
	Unchecked []string       `json:"unchecked"` // the stores whose locks cannot be listed
}

type oneSidedHold struct {
	Store string `json:"store"`
	lockReport
}

func (r levelReport) text() string {
	text := "the tokens of both stores are level\n"
	for _, hold := range r.OneSided {
		text += fmt.Sprintf("%q is held only in %s, by %v\n", hold.Name, hold.Store, hold.Holders[0])
	}
	for _, store := range r.Unchecked {
		text += fmt.Sprintf("the locks in %s cannot be listed\n", store)
	}
	if len(r.OneSided) > 0 {
		return text + "the next deploy is NOT safe: move those processes to 'OLD -> NEW', and run this again\n"
	} else if !r.Safe {
		return text + "this command does not know whether you can go on: " +
			"check by other means that every process uses 'OLD -> NEW'\n"
	}
	return text + "the next deploy is safe, if every process used 'OLD -> NEW' before this command began\n" +
		"to lose no result of once or idempotency, first wait for as long as results are kept\n"
}
