package main

import (
	"errors"
	"fmt"
	"strconv"
	"strings"

	"github.com/spf13/cobra"

	"github.com/distlock/distlock"
)

func newRaise(target *store) *cobra.Command {
	command := &cobra.Command{
		Use: "raise-tokens NUMBER", Args: argCount(1, 1),
		Short: "Make every later token greater than NUMBER, as after a restore",
		Long: `Make every later token greater than NUMBER, on every name of the URL's prefix.

Tokens are never lowered, so a raise cannot be undone. Every process that uses the
store must run a release that can raise tokens.`,
	}
	out := newPrinter(command)
	command.RunE = func(command *cobra.Command, args []string) error {
		above, err := strconv.ParseUint(strings.NewReplacer(",", "", "_", "", " ", "").Replace(args[0]), 10, 63)
		if err != nil {
			return errors.New("give a whole number from 0 to 9223372036854775807 with all its digits, " +
				"such as the highest token in your fences")
		}
		if err := target.choose(); err != nil {
			return err
		}
		return target.with(command.Context(), func(locker *distlock.Locker) error {
			if err := locker.RaiseTokens(command.Context(), int64(above)); err != nil {
				return failure(err)
			}
			return out.print(raiseReport{target.String(), above})
		})
	}
	return command
}

type raiseReport struct {
	Store string `json:"store"`
	Above uint64 `json:"above,string"`
}

func (r raiseReport) text() string {
	return fmt.Sprintf("every later token in %s is greater than %d\n", r.Store, r.Above)
}
