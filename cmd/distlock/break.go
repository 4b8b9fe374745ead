package main

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/distlock/distlock"
)

// A breaker is one call of the break subcommand.
type breaker struct {
	store *store
	out   *printer
	flags *pflag.FlagSet
	token int64
	pid   int
	host  string
	yes   bool
}

func newBreak(target *store) *cobra.Command {
	command := &cobra.Command{
		Use: "break NAME", Args: argCount(1, 1),
		Short: "Take a lock from its holder, so that the next waiter gets it",
		Long: `Take a lock from its holder, so that the next waiter gets it.

The holder is told within a third of its TTL, and may be running until then.
On a terminal, break shows the holder and asks. A hold that begins meanwhile is left alone.`,
	}
	b := &breaker{store: target, out: newPrinter(command), flags: command.Flags()}
	b.flags.Int64Var(&b.token, "token", 0, "only the holder with this token")
	b.flags.IntVar(&b.pid, "pid", 0, "only holders with this process id")
	b.flags.StringVar(&b.host, "host", "", "only holders on this host")
	b.flags.BoolVarP(&b.yes, "yes", "y", false, "do not ask, even if several holders or other locks are affected")
	command.RunE = func(command *cobra.Command, args []string) error {
		return target.inspect(command.Context(), func(locker *distlock.Locker) error {
			return b.run(command.Context(), locker, args[0])
		})
	}
	return command
}

func (b *breaker) filteredOut(holder distlock.Claimant) bool {
	return b.flags.Changed("token") && holder.Token != b.token ||
		b.flags.Changed("pid") && holder.PID != b.pid ||
		b.flags.Changed("host") && !strings.EqualFold(holder.Host, strings.TrimSpace(b.host))
}

func (b *breaker) run(ctx context.Context, locker *distlock.Locker, name string) error {
	found, err := locker.Inspect(ctx, name)
	if err != nil {
		return failure(err)
	}
	if len(found.Holders) == 0 {
		return nothingBroken("nobody holds that lock in %v", b.store)
	}
	holders := slices.DeleteFunc(slices.Clone(found.Holders), b.filteredOut)
	if len(holders) == 0 {
		return nothingBroken("%q is held by %s, which the flags do not match", name, describe(found.Holders))
	}
	if err := b.confirm(name, holders); err != nil {
		return err
	}
	done := breakReport{lockName: newLockName(name)}
	for _, holder := range holders {
		switch err := locker.Break(ctx, holder); {
		case err == nil:
			done.Broken = append(done.Broken, newClaimants(holder)...)
		case errors.Is(err, distlock.ErrLost):
		case len(done.Broken) > 0:
			return errors.Join(b.out.print(done), failure(err))
		default:
			return failure(err)
		}
	}
	if len(done.Broken) == 0 {
		return nothingBroken("that hold on %q has ended meanwhile", name)
	}
	return b.out.print(done)
}

// confirm reports the other locks that would be lost, and asks if there is a terminal. Without
// a terminal, it requires --yes if more than one hold would end.
func (b *breaker) confirm(name string, holders []distlock.Claimant) error {
	wider := len(holders) > 1
	for _, holder := range newClaimants(holders...) {
		if holder.OtherLocks > 0 {
			wider = true
			say("breaking the hold of %v also ends %d other lock(s) on the same connection or file", holder, holder.OtherLocks)
		}
	}
	switch {
	case b.yes:
	case isTerminal(os.Stdin) && isTerminal(os.Stderr):
		fmt.Fprintf(os.Stderr, "%sBreak %q? [y/N] ", newLockReport(b.store, distlock.Line{Holders: holders}).text(), name)
		answer, _ := bufio.NewReader(os.Stdin).ReadString('\n') // a failed read counts as no
		answer = strings.ToLower(strings.TrimSpace(answer))
		if answer != "y" && answer != "yes" {
			return nothingBroken("the answer was not yes")
		}
	case wider:
		return nothingBroken("more than one hold would end, which needs --yes")
	}
	return nil
}

func nothingBroken(format string, args ...any) error {
	return exit{code: exitRefused, cause: fmt.Errorf("nothing was broken: "+format, args...)}
}

type breakReport struct {
	lockName
	Broken []claimant `json:"broken"`
}

func (b breakReport) text() (text string) {
	for _, holder := range b.Broken {
		text += fmt.Sprintf("broke the hold of %v on %q\n", holder, b.Name)
	}
	return text
}
