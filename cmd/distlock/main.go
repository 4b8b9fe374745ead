// Command distlock runs commands under distributed locks, and shows and breaks
// the locks in a store. docs/command.md is its manual.
package main

import (
	"errors"
	"fmt"
	"runtime/debug"
	"strings"

	"github.com/spf13/cobra"
)

func main() {
	command, err := newRoot().ExecuteC()
	if err == nil {
		return
	}
	end, ok := errors.AsType[exit](err)
	if !ok {
		end = exit{code: exitUsage, cause: fmt.Errorf("%s\nSee '%s --help'", withoutURL(err.Error()), command.CommandPath())}
	}
	if end.cause != nil {
		say("%v", end.cause)
	}
	end.terminate()
}

func newRoot() *cobra.Command {
	root := &cobra.Command{
		Use:   "distlock",
		Short: "Run commands under distributed locks, and see and break locks",
		Example: `  export DISTLOCK_URL=redis://localhost
  distlock run backup -- ./backup.sh
  distlock ls`,
		SilenceErrors:     true,
		SilenceUsage:      true,
		CompletionOptions: cobra.CompletionOptions{DisableDefaultCmd: true},
	}
	if build, ok := debug.ReadBuildInfo(); ok {
		root.Version = build.Main.Version
	}
	target := new(store)
	root.PersistentFlags().Func("url", "the store's `URL` (default $"+urlVariable+")", target.set)
	root.PersistentFlags().BoolVar(&target.local, "local", false,
		"use files in your cache folder, whose locks exclude only your processes on this machine")
	root.AddCommand(newRun(target), newList(target), newShow(target), newBreak(target), newDoctor(target),
		newRaise(target), newLevel(target))
	root.InitDefaultHelpCmd()
	help, _, _ := root.Find([]string{"help"})
	help.Args = func(_ *cobra.Command, topic []string) error { // by default, help succeeds for an unknown topic
		_, _, err := root.Find(topic)
		return err
	}
	return root
}

// withoutURL truncates an error message where it quotes a misplaced URL, which may contain a password.
func withoutURL(message string) string {
	if before, _, found := strings.Cut(message, "://"); found {
		return before + "://...: a URL goes after --url"
	}
	return message
}

// argCount checks the number of arguments. Its error does not quote them, since one may be a URL.
func argCount(minimum, maximum int) cobra.PositionalArgs {
	return func(command *cobra.Command, args []string) error {
		if len(args) < minimum || len(args) > maximum {
			return fmt.Errorf("wrong number of arguments: write 'distlock %s', "+
				"with quotes around a name that has spaces, and the store after --url", command.Use)
		}
		return nil
	}
}
