package main

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/spf13/cobra"

	"github.com/distlock/distlock"
)

func newDoctor(target *store) *cobra.Command {
	command := &cobra.Command{
		Use: "doctor", Args: argCount(0, 0), Short: "Check the store, and say what would weaken a lock there",
	}
	out := newPrinter(command)
	command.RunE = func(command *cobra.Command, _ []string) error {
		d := new(diagnosis)
		err := target.resolve()
		if end, ok := errors.AsType[exit](err); ok {
			err = end.cause
		} else if err == nil {
			err = d.preflight(command.Context(), target)
		}
		if err != nil {
			d.add(levelError, err.Error())
		}
		d.Store = target.String()
		if err := out.print(d); err != nil {
			return err
		}
		switch {
		case d.has(levelError):
			return exit{code: exitStore}
		case d.has(levelWarning):
			return exit{code: exitRefused}
		}
		return nil
	}
	return command
}

const (
	levelOK      = "ok"
	levelNote    = "note"
	levelWarning = "warning"
	levelError   = "error"
)

type finding struct {
	Level   string `json:"level"`
	Message string `json:"message"`
}

type diagnosis struct {
	Store    string     `json:"store"`
	Findings []finding  `json:"findings"`
	mu       sync.Mutex // guards Findings, since the library logs from its own goroutines
}

// preflight opens the store, and takes and releases a lock. The checks that are specific to a
// store are made by its backend, which logs the findings during Open.
func (d *diagnosis) preflight(ctx context.Context, target *store) error {
	locker, err := target.open(ctx, distlock.WithLogger(slog.New(logHandler{add: d.add})))
	if err != nil {
		return err
	}
	defer func() { _ = locker.Close() }() // it logs what it could not release
	d.addMissing(locker.Guarantees())
	// A number is a name that every store can hold, even with an empty prefix.
	name := strconv.FormatInt(rand.Int64(), 10)
	began := time.Now()
	lease, err := locker.Mutex(name).TryLock(ctx)
	if err == nil {
		err = lease.Unlock(ctx)
	}
	if err == nil {
		d.add(levelOK, fmt.Sprintf("a lock was taken and released in %v", time.Since(began).Round(10*time.Microsecond)))
	}
	return err
}

func (d *diagnosis) addMissing(g distlock.Guarantees) {
	for _, clause := range []struct {
		kept    bool
		without string
	}{
		{g.AcrossProcesses, "locks do not exclude other processes"},
		{g.AcrossMachines, "locks do not exclude other machines"},
		{g.Expiry, "a frozen holder keeps its lock"},
		{g.Fencing, "there are no fencing tokens"},
		{g.Fair, "waiters are served in no particular order"},
		{g.Quiet, "waiters poll"},
		{g.SurvivesReconnect || !g.AcrossMachines, "a lock is lost when its connection closes"},
		{g.Readers, "there are no shared locks (run -s)"},
		{g.Permits, "there are no semaphores"},
		{g.Inspection, "locks cannot be inspected (ls, show, break)"},
		{g.ResultBytes > 0, "results cannot be kept (run --once-per)"},
	} {
		if !clause.kept {
			d.add(levelNote, clause.without)
		}
	}
}

func (d *diagnosis) add(level, message string) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if found := (finding{level, strings.TrimPrefix(message, messagePrefix)}); !slices.Contains(d.Findings, found) {
		d.Findings = append(d.Findings, found)
	}
}

func (d *diagnosis) has(level string) bool {
	return slices.ContainsFunc(d.Findings, func(f finding) bool { return f.Level == level })
}

func (d *diagnosis) text() string {
	text := d.Store + "\n"
	for _, f := range d.Findings {
		text += fmt.Sprintf("%-8s %s\n", f.Level, f.Message)
	}
	return text
}
