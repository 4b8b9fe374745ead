package mysqllock_test

import (
	"context"
	"fmt"
	"strconv"
	"sync"
	"time"

	"github.com/distlock/distlock"
	"github.com/distlock/distlock/driver"
	"github.com/distlock/distlock/internal/testkit/locktest"
)

// farAhead is a token that the server's clock will not reach.
const farAhead = 1 << 60

func (d database) expectJustAbove(token, above int64) {
	d.Helper()
	if token <= above || token > above+64*100 {
		d.Errorf("the token after a raise above %d is %d", above, token)
	}
}

func raiseCoversWaiters(d database) {
	holder := locktest.Open(d, d.url)
	held := locktest.Lock(d, holder, "job")
	waiter := locktest.Start(d.Context(), locktest.Open(d, d.url), "job")
	d.awaitClaims("job", 2)
	for _, above := range []int64{farAhead, farAhead, 1000} {
		locktest.Must(d, holder.RaiseTokens(d.Context(), above))
		d.expect("SELECT latest FROM distlock_sequence", strconv.Itoa(farAhead/64))
	}
	locktest.Must(d, held.Unlock(d.Context()))
	token := locktest.Granted(d, waiter, locktest.Timeout).Token()
	d.expectJustAbove(token, farAhead)
	if highest := locktest.Succeeds(holder.Driver().Info().Tokens.Raise(d.Context(), 0))(d); highest != token/64 {
		d.Errorf("the highest sequence is %d, want %d", highest, token/64)
	}
}

func raisesDuringGrantsNeverLowerTokens(d database) {
	ctx, stop := context.WithCancel(d.Context())
	var raising sync.WaitGroup
	defer raising.Wait()
	defer stop()
	lockers := []*distlock.Locker{locktest.Open(d, d.url), locktest.Open(d, d.url), locktest.Open(d, d.url)}
	for _, locker := range lockers {
		raising.Go(func() {
			for highest := int64(farAhead / 64); ctx.Err() == nil; {
				above := highest + 3
				var err error
				if highest, err = locker.Driver().Info().Tokens.Raise(d.Context(), above); err != nil || highest < above {
					d.Errorf("a raise above %d gave %d, %v", above, highest, err)
					return
				}
			}
		})
	}
	locktest.Contend(d, lockers, "job", 10)
}

func resultIsLoadedWithItsToken(d database) {
	info := locktest.Open(d, d.url).Driver().Info()
	locktest.Must(d, info.Results.Save(d.Context(), driver.Result{Key: "key", Value: []byte("kept"), Token: 77, Keep: time.Hour}))
	for key, want := range map[string]string{"key": "kept 77", "missing": " 0"} {
		if got := locktest.Succeeds(info.Results.Load(d.Context(), key))(d); fmt.Sprintf("%s %d", got.Value, got.Token) != want {
			d.Errorf("got %+v, want %q", got, want)
		}
	}
}
