package idempotency_test

import (
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"sync"
	"testing"
	"time"

	_ "github.com/distlock/distlock/all"
	"github.com/distlock/distlock/idempotency"
	"github.com/distlock/distlock/internal/testkit/locktest"
	"github.com/distlock/distlock/internal/testkit/testchild"
	"github.com/distlock/distlock/internal/testkit/testserver"
)

func TestHundredPostsToTwoProcessesRunTheHandlerOnce(t *testing.T) {
	if part := testchild.Part(); part != nil {
		s := serveWith(t, idempotency.Middleware(locktest.Open(t, part[0])), func(w http.ResponseWriter, r *http.Request) {
			work, _ := time.ParseDuration(r.FormValue("work"))
			effect := locktest.Succeeds(os.CreateTemp(part[1], r.Header.Get("Idempotency-Key")+"-"))(t)
			locktest.Must(t, effect.Close())
			time.Sleep(work)
			w.WriteHeader(http.StatusCreated)
			fmt.Fprint(w, effect.Name())
		})
		fmt.Println("serving", s.url)
		select {}
	}

	store, effects := "redis://"+testserver.Redis(t).Address, t.TempDir()
	a, b := testchild.Start(t, store, effects), testchild.Start(t, store, effects)
	services := [2]*service{{t: t, url: a.Says("serving ")}, {t: t, url: b.Says("serving ")}}
	// A slow handler has the repeats arrive while it runs, and a quick one as it ends.
	for round, work := range []string{"200ms", "0s", "20ms"} {
		postTogether(t, services, effects, call{path: "/orders?work=" + work, body: "one coupon", keys: []string{fmt.Sprint(round)}})
	}
}

func postTogether(t *testing.T, services [2]*service, effects string, c call) {
	var (
		answers [100]answer
		posting sync.WaitGroup
	)
	start := make(chan struct{})
	for i := range answers {
		posting.Go(func() {
			<-start
			var err error
			if answers[i], err = c.send(t.Context(), services[i%2].url); err != nil {
				t.Error(err)
			}
		})
	}
	close(start)
	posting.Wait()

	runs := func() []string { return locktest.Succeeds(filepath.Glob(filepath.Join(effects, c.keys[0]+"-*")))(t) }
	made := runs()
	if len(made) != 1 {
		t.Fatalf("the handler ran %d times; the first answer is %+v", len(made), answers[0])
	}
	originals := 0
	for _, got := range answers {
		if got.status != http.StatusCreated || got.body != made[0] {
			got.isProblem(t, http.StatusConflict, "still being processed")
		} else if got.header.Get("Idempotent-Replayed") == "" {
			originals++
		}
	}
	for _, s := range services {
		s.answers(c, http.StatusCreated, made[0])
	}
	if originals != 1 || len(runs()) != 1 {
		t.Errorf("%d responses were not replays, and the handler ran %d times", originals, len(runs()))
	}
}
