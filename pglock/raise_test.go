package pglock_test

import (
	"context"
	"crypto/rand"
	"fmt"
	"sync"
	"testing"
	"time"

	"github.com/distlock/distlock"
	"github.com/distlock/distlock/driver"
	"github.com/distlock/distlock/internal/testkit/harness"
	"github.com/distlock/distlock/internal/testkit/locktest"
	"github.com/distlock/distlock/internal/testkit/testserver"
)

func tokensOf(locker *distlock.Locker) driver.Tokens { return locker.Driver().Info().Tokens }

// The raisers find a setval that pauses first, as a backend that loses the processor would.
func TestRaisesDuringGrantsNeverLowerTokens(t *testing.T) {
	t.Parallel()
	server := testserver.Postgres(t)
	direct := testserver.PostgresURL(server.Address)
	exec(t, testserver.PostgresPool(t, server), `CREATE FUNCTION setval(regclass, bigint) RETURNS bigint LANGUAGE sql
		AS 'SELECT pg_sleep(0.015); SELECT pg_catalog.setval($1, $2)'`)
	inEveryMode(t, direct, func(t *testing.T, url string) {
		ctx, stop := context.WithCancel(t.Context())
		var raising sync.WaitGroup
		defer raising.Wait()
		defer stop()
		for range 3 {
			tokens := tokensOf(locktest.Open(t, url+"&search_path=public,pg_catalog"))
			raising.Go(func() {
				for highest := int64(0); ctx.Err() == nil; {
					above := highest + 3
					var err error
					if highest, err = tokens.Raise(t.Context(), above); err != nil || highest < above {
						t.Errorf("a raise above %d gave %d, %v", above, highest, err)
						return
					}
				}
			})
		}
		locktest.Contend(t, []*distlock.Locker{locktest.Open(t, url), locktest.Open(t, url), locktest.Open(t, url)}, "job", 15)
	})
}

func TestRaiseTokens(t *testing.T) {
	t.Parallel()
	server := testserver.PostgresPrimary(t, "wal_writer_delay=10s")
	admin, direct := testserver.PostgresPool(t, server), testserver.PostgresURL(server.Address)+"&lock_delay=0s"
	pooled := testserver.PostgresURL(testserver.PgBouncer(t, server, "transaction", 6).Address)
	limited := "postgres://app:" + locktest.Secret + "@" + server.Address + "/postgres?sslmode=disable"
	exec(t, admin, "CREATE ROLE app LOGIN PASSWORD '"+locktest.Secret+"'")
	followAdvice(t, admin, limited)
	// The first step stays under the ceiling. The second passes it, and leaves the clock far behind.
	steps := []int64{64_000_000, 1 << 55}
	justAbove := func(t *testing.T, token, above int64) {
		t.Helper()
		if token <= above || token > above+64*100 {
			t.Fatalf("the token after a raise above %d is %d", above, token)
		}
	}

	for name, url := range map[string]string{
		"advisory": limited, "row": limited + "&mode=row", "lease": limited + "&mode=lease",
		"pooled/row": pooled + "&mode=row", "pooled/lease": pooled + "&mode=lease",
	} {
		t.Run(name+"/CoversWaitersAndOpenConnections", func(t *testing.T) {
			holder, other, idle := locktest.Open(t, url), locktest.Open(t, url), locktest.Open(t, url)
			for _, step := range steps {
				locktest.Cycle(t, idle, "job")
				held := locktest.Lock(t, holder, "job")
				waiter := locktest.Start(t.Context(), other, "job")
				locktest.Claims(t, harness.Postgres(url, admin).Claims, "job", 2)
				above := held.Token() + step
				locktest.Must(t, holder.RaiseTokens(t.Context(), above))
				locktest.Must(t, holder.RaiseTokens(t.Context(), 1000))
				locktest.Must(t, held.Unlock(t.Context()))
				for _, lease := range []*distlock.Lease{
					locktest.Granted(t, waiter, locktest.Timeout), locktest.Succeeds(idle.Mutex("free").TryLock(t.Context()))(t),
				} {
					justAbove(t, lease.Token(), above)
					locktest.Must(t, lease.Unlock(t.Context()))
				}
			}
		})
	}

	t.Run("ReadsWithoutCounting", func(t *testing.T) {
		locker := locktest.Open(t, direct)
		sequence := locktest.Cycle(t, locker, "job") / 64
		for _, above := range []int64{0, 1, sequence, 0} {
			if highest := locktest.Succeeds(tokensOf(locker).Raise(t.Context(), above))(t); highest != sequence {
				t.Errorf("a raise above %d gave %d, want %d", above, highest, sequence)
			}
		}
	})

	t.Run("LoadsAResultWithItsToken", func(t *testing.T) {
		inEveryMode(t, direct, func(t *testing.T, url string) {
			info := locktest.Open(t, url).Driver().Info()
			locktest.Must(t, info.Results.Save(t.Context(), driver.Result{Key: url, Value: []byte("kept"), Token: 77, Keep: time.Hour}))
			for key, want := range map[string]string{url: "kept 77", "missing": " 0"} {
				if got := locktest.Succeeds(info.Results.Load(t.Context(), key))(t); fmt.Sprintf("%s %d", got.Value, got.Token) != want {
					t.Errorf("got %+v, want %q", got, want)
				}
			}
		})
	})

	// Each Locker is new, so that none remembers the number.
	for name, upset := range map[string]func(*testing.T){
		"ACrash": func(*testing.T) { server.Restart(); admin.Reset() },
		"ADumpAndRestore": func(t *testing.T) {
			runProgram(t, admin, "pg_dump --format custom --no-sync -f dump postgres && pg_restore --clean -d postgres dump")
		},
	} {
		t.Run("Outlasts"+name, func(t *testing.T) {
			for _, step := range steps {
				raiser := locktest.Open(t, direct)
				above := locktest.Cycle(t, raiser, rand.Text()) + step
				locktest.Must(t, raiser.RaiseTokens(t.Context(), above))
				locktest.Must(t, raiser.Close())
				upset(t)
				if token := locktest.Cycle(t, locktest.Open(t, direct), rand.Text()); token <= above { // a crash may have lost a release
					t.Errorf("the token after a raise above %d is %d", above, token)
				}
			}
		})
	}

	t.Run("MakesMissingTables", func(t *testing.T) {
		locker := locktest.Open(t, direct)
		exec(t, admin, "DROP SEQUENCE distlock_tokens; DROP TABLE distlock_ceiling, distlock_live")
		locktest.Must(t, locker.RaiseTokens(t.Context(), 1<<62))
		justAbove(t, locktest.Cycle(t, locktest.Open(t, direct), "last"), 1<<62)
	})
}
