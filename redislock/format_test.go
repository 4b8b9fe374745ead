package redislock_test

import (
	"errors"
	"fmt"
	"os/exec"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/distlock/distlock"
	"github.com/distlock/distlock/internal/testkit/harness"
	"github.com/distlock/distlock/internal/testkit/locktest"
	"github.com/distlock/distlock/internal/testkit/testserver"
)

func TestStoredFormat(t *testing.T) {
	server := testserver.Redis(t)
	ctx, client, url := t.Context(), testserver.RedisClient(t, server), "redis://"+server.Address
	lease := locktest.Lock(t, locktest.Open(t, url, distlock.WithOwner("billing")), "job")
	locktest.Start(ctx, locktest.Open(t, url), "job")
	locktest.Claims(t, harness.Redis(url, client).Claims, "job", 2)

	keys := slices.Sorted(slices.Values(client.Keys(ctx, "*").Val()))
	if want := []string{"distlock:%{0}:holds", "distlock:%{0}:queue:distlock:job", "distlock:%{0}:sequence", "distlock:%{0}:waiters:distlock:job", "distlock:job"}; !slices.Equal(keys, want) {
		t.Fatalf("the keys are %q", keys)
	}
	record := client.HGetAll(ctx, keys[0]).Val()
	locktest.Matches(t, []string{record[""], record["distlock:job"]},
		`\{"epoch":"[0-9a-f]{40}:0{40}:[0-9a-f]{40}","count":2,"since":\d{13},"until":\d{13},"uses":\[(,?\{"ttl":30000,"until":\d{13},"owner":"[0-9a-f]{12}"\}){2}\]\}`, `\d{13}:\d{13}:[0-9a-f]{32}`)
	keys = keys[1:]
	claim := `[0-9a-f]{32}:dl1x:[0-9a-f]{16}:` + harness.ExclusivePattern
	if value := client.Get(ctx, "distlock:job").Val(); !regexp.MustCompile(fmt.Sprintf("^%s:%d$", claim, lease.Token()/64)).MatchString(value) || !strings.Contains(value, `"billing"`) {
		t.Errorf("the hold is %q", value)
	}
	id := client.ZRange(ctx, keys[0], 0, 0).Val()[0]
	if waiter := client.HGet(ctx, keys[2], id).Val(); !regexp.MustCompile(`^\d{13}:` + claim + `$`).MatchString(waiter) {
		t.Errorf("the waiter is %q", waiter)
	}
	if sequence, _ := client.Get(ctx, keys[1]).Int64(); lease.Token() != sequence*64 {
		t.Errorf("token %d from sequence %d", lease.Token(), sequence)
	}
	for _, key := range []string{keys[0], keys[2], keys[3]} {
		if left := client.PTTL(ctx, key).Val(); left <= 0 || left > 30*time.Second {
			t.Errorf("%s expires in %v", key, left)
		}
	}
}

func TestStoredFormatOfSharersAndResults(t *testing.T) {
	server := testserver.Redis(t)
	ctx, client := t.Context(), testserver.RedisClient(t, server)
	locktest.StoreOneOfEach(t, locktest.Open(t, "redis://"+server.Address), func() {
		locktest.Matches(t, slices.Sorted(slices.Values(client.Keys(ctx, "*").Val())),
			`distlock:%\{0\}:holds`, `distlock:%\{0\}:sequence`, `distlock:%\{0\}:sharers:distlock:permit`, `distlock:%\{0\}:sharers:distlock:reader`,
			`distlock:%\{\}:once:running`, `distlock:%\{\}:result:done/1`, `distlock:permit`, `distlock:reader`)
		locktest.Matches(t, []string{client.Get(ctx, "distlock:permit").Val(), client.Get(ctx, "distlock:reader").Val(), client.Get(ctx, "distlock:%{}:result:done/1").Val()},
			`dl1s3`, `dl1s`, `\d{19}=value`)
		for name, want := range map[string]string{"permit": `dl1s3:[0-9a-f]{16}:` + harness.PermitPattern, "reader": `dl1s:[0-9a-f]{16}:` + harness.ReaderPattern} {
			sharer := client.ZRangeWithScores(ctx, "distlock:%{0}:sharers:distlock:"+name, 0, -1).Val()[0]
			locktest.Matches(t, []string{sharer.Member.(string)}, `[0-9a-f]{32}:`+want)
			if deadline := client.PExpireTime(ctx, "distlock:"+name).Val().Milliseconds(); deadline != int64(sharer.Score) {
				t.Errorf("the hold expires at %d, and its %s at %f", deadline, name, sharer.Score)
			}
		}
		if left := client.PTTL(ctx, "distlock:%{}:result:done/1").Val(); left.Round(time.Minute) != time.Hour {
			t.Errorf("the result expires in %v", left)
		}
	})
}

func TestLongPermitsAreCountedTogetherWithTheLastRelease(t *testing.T) {
	url := "redis://" + testserver.Redis(t).Address
	program, locker := locktest.BuildAt(t, "..", locktest.Releases[1], "testdata/permits.go"), locktest.Open(t, url)
	lastRelease := func(number int) (taken int) {
		command := exec.Command(program, url, fmt.Sprint(number))
		input, output := locktest.Succeeds(command.StdinPipe())(t), locktest.Succeeds(command.StdoutPipe())(t)
		locktest.Must(t, command.Start())
		t.Cleanup(func() { _, _ = input.Close(), command.Wait() })
		locktest.Succeeds(fmt.Fscan(output, &taken))(t)
		return taken
	}
	current := func(number int) (taken int) {
		for ; taken < 100; taken++ {
			lease, err := locker.Semaphore("pool", number).TryLock(t.Context())
			if errors.Is(err, distlock.ErrLocked) {
				break
			}
			locktest.Must(t, err)
			locktest.UnlockAtClose(lease)
		}
		return taken
	}
	locktest.UnlockAtClose(locktest.Succeeds(locker.Semaphore("pool", 3).Lock(t.Context()))(t))
	taken := []int{lastRelease(3), current(2), current(5), lastRelease(3), lastRelease(5), current(6)}
	if want := []int{2, 0, 2, 0, 0, 1}; !slices.Equal(taken, want) {
		t.Errorf("they took %v permits, want %v", taken, want)
	}
}
