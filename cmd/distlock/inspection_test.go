//go:build unix

package main

import (
	"encoding/base64"
	"fmt"
	"os"
	"regexp"
	"strings"
	"testing"
	"time"
	"unicode"

	"github.com/distlock/distlock"
	"github.com/distlock/distlock/internal/testkit/locktest"
)

func (u *user) matches(script, pattern string) {
	u.Helper()
	if got := strings.Join(strings.Fields(u.run(script, 0).output()), " "); !regexp.MustCompile("^" + pattern + "$").MatchString(got) {
		u.Errorf("%s: got\n%s\nwant\n%s", script, got, pattern)
	}
}

func TestTablesAndJSON(t *testing.T) {
	t.Parallel()
	u := newUser(t, "file://"+t.TempDir())
	u.gives("distlock ls --json", 0, "[]\n")
	u.run("distlock ls", 0, "no locks in "+u.url)
	u.matches("distlock show --json job", `{ "name": "job", "holders": \[\], "waiters": \[\] }`)

	locker := locktest.Open(t, u.url, distlock.WithOwner("billing"))
	token := locktest.Lock(t, locker, "job").Token()
	locktest.UnlockAtClose(locktest.Succeeds(locker.RWMutex("catalogue").RLock(t.Context()))(t))
	locktest.Start(t.Context(), locktest.Open(t, u.url, distlock.WithOwner("next")), "job")
	u.awaitWaiter("job")

	host := regexp.QuoteMeta(locktest.Succeeds(os.Hostname())(t))
	where, since := fmt.Sprintf(`%s %d \w+s`, host, os.Getpid()), `\d{4}-\S+`
	job := fmt.Sprintf(`job exclusive billing %s %d 1`, where, token)
	u.matches("distlock ls", `NAME MODE OWNER HOST PID AGE TOKEN WAITERS catalogue shared billing `+where+` - 0 `+job)
	u.matches("distlock ls jo", `NAME MODE OWNER HOST PID AGE TOKEN WAITERS `+job)
	u.matches("distlock show job", fmt.Sprintf(
		`STATE MODE OWNER HOST PID AGE TOKEN SINCE holds exclusive billing %s %d %s waits exclusive next %[1]s - %[3]s`, where, token, since))

	details := fmt.Sprintf(`"host": "%s", "pid": %d, "since": "%sZ"`, host, os.Getpid(), since)
	holders := fmt.Sprintf(`\[ { "mode": "exclusive", "owner": "billing", %s, "held_since": "%sZ", "token": "%d" } \]`, details, since, token)
	line := `{ "name": "job", "holders": ` + holders + `, "waiters": \[ { "mode": "exclusive", "owner": "next", ` + details + ` } \] }`
	u.matches("distlock show job --json", line)
	u.matches("distlock ls --json jo", `\[ `+line+` \]`)
	u.matches("distlock break --json job", `{ "name": "job", "broken": `+holders+` }`)
}

func TestNamesAndLabelsCannotCommandATerminal(t *testing.T) {
	t.Parallel()
	const text, name = "é\x1b[2J\n\t\r\x7f\u009b\u202e\U000e0001", "a\x1b\n\xff"
	u := newUser(t, "file://"+t.TempDir())
	locker := locktest.Open(t, u.url, distlock.WithOwner(text))
	for _, held := range []string{name, text, "trailing "} {
		locktest.Lock(t, locker, held)
	}
	listed := decode[listReport](u.run("distlock ls --json", 0, base64.StdEncoding.EncodeToString([]byte(name))))
	if last := listed[2]; last.Name != text || last.Holders[0].Owner != text || time.Since(last.Holders[0].Since) > time.Hour {
		t.Errorf("JSON gives %+v", last)
	}
	if rows := u.run("distlock ls", 0, `"a\x1b\n\xff"`, `"trailing "`, `"é\x1b[2J\n\t`).output(); strings.Count(rows, "\n") != 4 {
		t.Errorf("the table is %q", rows)
	}
	all := u.run(`distlock ls --json; distlock ls; name=$(printf 'a\033\n\377'); distlock show "$name"; distlock "-$name"; distlock break "$name"`, 0, "broke the hold")
	if output := all.output(); strings.ContainsFunc(output, func(r rune) bool { return r != '\n' && !unicode.IsPrint(r) }) {
		t.Errorf("the output is %q", output)
	}
}

func TestOnlyTheTableOfLocksCutsALongOwnerShort(t *testing.T) {
	t.Parallel()
	owner, u := strings.Repeat("é", 100), newUser(t, "file://"+t.TempDir())
	locktest.Lock(t, locktest.Open(t, u.url, distlock.WithOwner(owner)), "job")
	u.run("distlock ls", 0, " "+strings.Repeat("é", widestOwner-1)+"… ")
	u.run("distlock ls --json", 0, owner)
	u.run("distlock show job", 0, owner)
}

func TestBreakHitsOnlyWhatWasMeant(t *testing.T) {
	locktest.Slow(t)
	t.Parallel()
	u := newFileUser(t)
	u.run("distlock break job", 1, "nobody holds")
	locker := locktest.Open(t, u.url)
	earlier, lease := locktest.Cycle(t, locker, "job"), locktest.Lock(t, locker, "job")
	for _, flags := range []string{fmt.Sprint("--token ", earlier), "--token 0", "--pid 0", "--host ''"} {
		u.run("distlock break --yes job "+flags, 1, "do not match")
	}
	locktest.Refused(t, locktest.Open(t, u.url), "job")
	u.run(fmt.Sprintf(`distlock break job --token %d --pid %d --host "$(uname -n | tr a-z A-Z)"`, lease.Token(), os.Getpid()), 0, "broke the hold")
	locktest.Lost(t, lease, locktest.Timeout)

	first, second := u.hold("-s job"), u.hold("-s job")
	command := fmt.Sprint("distlock break job --pid ", first.Process.Pid)
	u.run(command, 1, "also ends 1 other lock", "--yes")
	u.run("distlock run -n job true", 1)
	u.run(command+" --yes", 0, "also ends 1 other lock")
	first.exits(75)
	second.exits(75)
}

func TestAgeOfAHolderLeavesOutItsWait(t *testing.T) {
	asked := time.Now().Add(-time.Hour)
	lock := newLockReport(nil, distlock.Line{
		Name:    "job",
		Holders: []distlock.Claimant{{Since: asked, HeldSince: asked.Add(55 * time.Minute)}, {Since: asked}},
		Waiters: []distlock.Claimant{{Since: asked}},
	})
	ages := func(r report) string { return fmt.Sprint(regexp.MustCompile(`\w+m`).FindAllString(r.text(), -1)) }
	if listed, shown := ages(listReport{lock}), ages(lock); listed != "[5m]" || shown != "[5m 1h0m]" {
		t.Errorf("ls has the ages %s, and show has %s", listed, shown)
	}
}
