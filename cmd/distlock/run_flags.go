package main

import (
	"cmp"
	"errors"
	"math"
	"regexp"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/pflag"

	"github.com/distlock/distlock"
	"github.com/distlock/distlock/internal/lockurl"
)

type runFlags struct {
	nonblock, shared, exclusive, verbose bool
	wait                                 *time.Duration
	conflictCode                         uint8
	script                               string
	killAfter, period                    time.Duration
	zone                                 *time.Location
}

func (f *runFlags) declare(flags *pflag.FlagSet) {
	f.killAfter, f.zone = math.MaxInt64, time.UTC
	flags.SetInterspersed(false)
	flags.SetNormalizeFunc(func(_ *pflag.FlagSet, name string) pflag.NormalizedName {
		spellings := map[string]string{"nb": "nonblock", "nonblocking": "nonblock", "wait": "timeout", "tz": "timezone", "time-zone": "timezone"}
		return pflag.NormalizedName(cmp.Or(spellings[name], name))
	})
	flags.BoolVarP(&f.nonblock, "nonblock", "n", false, "give up at once if the lock is taken")
	flags.FuncP("timeout", "w", "give up after this `time`: seconds, or with a unit", f.setWait)
	flags.BoolVarP(&f.shared, "shared", "s", false, "share the lock with other readers")
	flags.BoolVarP(&f.exclusive, "exclusive", "x", false, "hold the lock alone, which is the default")
	flags.Uint8VarP(&f.conflictCode, "conflict-exit-code", "E", exitRefused, "the exit `code` for giving up")
	flags.StringVarP(&f.script, "command", "c", "", "run this `text` through the shell")
	flags.BoolVar(&f.verbose, "verbose", false, "say how long the wait took, or why it failed")
	flags.Func("kill-after", "kill the command's process group this `time` after a signal has asked it to end", func(text string) (err error) {
		f.killAfter, err = parseSeconds(text)
		return err
	})
	flags.Func("once-per", "skip the command if it has succeeded in the current `period` of the clock, such as 1h", f.setPeriod)
	flags.Func("timezone", "the `zone` whose clock --once-per follows, such as Europe/Berlin or Local (default UTC)", f.setZone)
}

func (f *runFlags) setWait(text string) error {
	wait, err := parseSeconds(text)
	f.wait = &wait
	return err
}

func (f *runFlags) setZone(name string) (err error) {
	name = strings.TrimSpace(name)
	spellings := map[string]string{"utc": "UTC", "local": "Local"}
	if f.zone, err = time.LoadLocation(cmp.Or(spellings[strings.ToLower(name)], name)); err != nil || name == "" {
		return errors.New("this machine has no such zone: give a name like Europe/Berlin, with its capital letters, " +
			"and check that tzdata is installed")
	}
	return nil
}

// parseSeconds is parseDuration that also takes a number of seconds, as flock(1) does.
func parseSeconds(text string) (time.Duration, error) {
	text = strings.TrimSpace(text)
	if _, err := strconv.ParseFloat(text, 64); err == nil {
		text += "s"
	}
	duration, err := parseDuration(text)
	if err == nil && duration < 0 {
		return 0, errors.New("a time cannot be negative")
	}
	return duration, err
}

func (f *runFlags) setPeriod(text string) (err error) {
	if f.period, err = parseDuration(text); err == nil && f.period < time.Second {
		return errors.New("give a period of a second or more")
	}
	return err
}

var days = regexp.MustCompile(`(?i)^([0-9]{1,4})\s*(d|days?)$`)

// parseDuration accepts days, which are common in crontabs, as well as the durations of lock URLs.
func parseDuration(text string) (time.Duration, error) {
	text = strings.TrimSpace(text)
	if match := days.FindStringSubmatch(text); match != nil {
		hours, err := time.ParseDuration(match[1] + "h")
		return 24 * hours, err
	}
	return lockurl.ParseDuration(text)
}

// parse reads the flags between the name and the command, and never the command's own.
func (f *runFlags) parse(flags *pflag.FlagSet, args []string) (name string, argv []string, err error) {
	// After a leading "--" the name may start with a dash, or may have been forgotten.
	if len(args) == 1 || len(args) > 1 && (flags.ArgsLenAtDash() != 0 || args[1] == "--") {
		err = flags.Parse(args[1:])
		name, argv = args[0], flags.Args()
	}
	switch {
	case err != nil:
	case flags.Changed("help"):
		err = pflag.ErrHelp
	case len(args) == 0 || (len(argv) > 0) == flags.Changed("command"):
		err = errors.New("give a lock's name and one command: distlock run NAME -- COMMAND, " +
			"or distlock run NAME -c 'TEXT' with quotes around the text")
	case flags.Changed("timezone") && f.period == 0:
		err = errors.New("--timezone applies only to --once-per")
	case f.shared && (f.exclusive || f.period > 0):
		err = errors.New("-s lets several commands run at once, so it cannot go with -x or --once-per")
	case len(argv) == 0:
		argv = shellCommand(f.script)
	}
	return name, argv, err
}

func (f *runFlags) lockOptions() []distlock.LockOption {
	switch {
	case f.nonblock:
		return []distlock.LockOption{distlock.WithWait(0)}
	case f.wait != nil:
		return []distlock.LockOption{distlock.WithWait(*f.wait)}
	}
	return nil
}
