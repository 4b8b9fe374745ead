//go:build unix

package filelock_test

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/distlock/distlock"
	"github.com/distlock/distlock/internal/testkit/locktest"
	"github.com/distlock/distlock/once"
)

// jobHash is the SHA-256 of "job".
const jobHash = "5e8c9902207afaeb7120430c585a445f21e92932081d64bc99f80e4925bcb002"

// hasFiles waits until the files below dir, each as "path=content", match patterns in order.
func hasFiles(t *testing.T, dir string, patterns ...string) {
	t.Helper()
	want := regexp.MustCompile("^" + strings.Join(patterns, "") + "$")
	var got string
	defer func() {
		if t.Failed() {
			t.Logf("got %q, want %q", got, want)
		}
	}()
	locktest.Eventually(t, "the files are as expected", func() bool {
		got = ""
		for _, path := range locktest.Succeeds(stored(dir))(t) {
			if content, err := os.ReadFile(filepath.Join(dir, path)); err == nil {
				got += path + "=" + string(content)
			}
		}
		return want.MatchString(got)
	})
}

func TestFormatOfClaims(t *testing.T) {
	root := t.TempDir()
	url, dir := "file://"+root+"?prefix=my/app", filepath.Join(root, "my%2Fapp")
	metadataFile := func(kind, mode, sequence string) string {
		return fmt.Sprintf(`\.distlock-claims/%s/%s-[A-Z2-7]{26}=\{"v":1,"owner":"billing","host":"[^"]*","pid":%d,"mode":"%s","since":\d{13}%s\}\njob`,
			jobHash, kind, os.Getpid(), mode, sequence)
	}
	hold := func() string {
		return fmt.Sprint("hold-", locktest.Succeeds(os.Stat(filepath.Join(dir, jobHash+".lock")))(t).Sys().(*syscall.Stat_t).Ino)
	}
	open := func() *distlock.Locker { return locktest.Open(t, url, distlock.WithOwner("billing")) }
	first, reader, writer := open(), open(), open()

	lease := locktest.Lock(t, first, "job")
	held, lock := metadataFile(hold(), "exclusive", fmt.Sprint(`,"sequence":`, lease.Token()/64, `,"held":\d{13}`)), jobHash+`\.lock=`
	hasFiles(t, dir, held, lock)
	if counter := locktest.Succeeds(os.ReadFile(filepath.Join(dir, ".distlock-sequence")))(t); int64(binary.BigEndian.Uint64(counter)) != lease.Token()/64 {
		t.Errorf("the counter is %x", counter)
	}
	reading := make(chan locktest.Outcome, 1)
	go func() {
		lease, err := reader.RWMutex("job").RLock(t.Context())
		reading <- locktest.Outcome{Lease: locktest.UnlockAtClose(lease), Err: err}
	}()
	hasFiles(t, dir, held, metadataFile("wait-s", "shared", ""), lock)
	locktest.Must(t, lease.Unlock(t.Context()))
	locktest.Granted(t, reading, locktest.Timeout)
	locktest.Start(t.Context(), writer, "job")
	hasFiles(t, dir, metadataFile(hold(), "shared", `,"held":\d{13}`), metadataFile("wait-x", "exclusive", ""), lock)
	locktest.Must(t, errors.Join(writer.Close(), reader.Close()))
	hasFiles(t, dir)
}

func TestFormatOfResults(t *testing.T) {
	dir := t.TempDir()
	locker, began := locktest.Open(t, "file://"+dir+"?prefix="), time.Now()
	locktest.Succeeds(once.Do(t.Context(), locker, "job", time.Hour, func(context.Context) ([]byte, error) {
		hasFiles(t, dir, `\.distlock-once-`+jobHash+"=")
		return []byte("done"), nil
	}))(t)
	hasFiles(t, dir, `\.distlock-results/`+jobHash+"=(?s:.*)=done")
	content := locktest.Succeeds(os.ReadFile(filepath.Join(dir, ".distlock-results", jobHash)))(t)
	sequence := binary.BigEndian.Uint64(locktest.Succeeds(os.ReadFile(filepath.Join(dir, ".distlock-sequence")))(t))
	until := time.UnixMilli(int64(binary.BigEndian.Uint64(content[8:])))
	if binary.BigEndian.Uint64(content) != sequence*64 || until.Before(began.Add(time.Hour)) || time.Until(until) > time.Hour+time.Second || string(content[16:]) != "=done" {
		t.Errorf("the result is %q", content)
	}
}

func TestHeldSince(t *testing.T) { locktest.HeldSinceLeavesOutTheWait(t, "file://"+t.TempDir()) }
