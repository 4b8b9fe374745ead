package main

import (
	"net/http"
	"strings"
	"testing"

	"github.com/distlock/distlock/internal/testkit/locktest"
	"github.com/distlock/distlock/internal/testkit/testserver"
)

// forceRaces keeps the first and the last sale of a stock of 100 from committing
// until another order waits for it. A strategy that has let that order read
// already then goes wrong every time.
const forceRaces = `CREATE FUNCTION await_rival() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
	WHILE NOT EXISTS (SELECT FROM pg_locks WHERE NOT granted AND locktype = 'transactionid')
		AND NOT EXISTS (SELECT FROM distlock_leases WHERE encode(value, 'escape') LIKE E'%\n%\n%') LOOP
		PERFORM pg_sleep(0.01);
	END LOOP;
	RETURN NULL;
END $$;
CREATE TRIGGER await_rival AFTER UPDATE ON shop_coupons FOR EACH ROW
	WHEN (NEW.stock = 100 AND NEW.remaining IN (99, 0)) EXECUTE FUNCTION await_rival()`

func TestTwoShops(t *testing.T) {
	server := testserver.Postgres(t)
	url, pool := testserver.PostgresURL(server.Address), testserver.PostgresPool(t, server)
	t.Run("StartTogetherOnAnEmptyDatabase", func(t *testing.T) { explainsBadRequests(t, startPair(t, "-db", url, "-strategy", " Lock ")) })
	locktest.Succeeds(pool.Exec(t.Context(), forceRaces))(t)

	for strategy := range strategies {
		t.Run(strategy, func(t *testing.T) {
			shops := startPair(t, "-db", url, "-strategy", strategy)
			servesOneAtATime(t, shops, "/coupons/calm-"+strategy)
			many, one := shops.rush(t, "many-"+strategy, 150, 100, 1000), shops.rush(t, "one-"+strategy, 150, 100, 1)
			t.Logf("a crowd: %+v; one user: %+v", many, one)
			if strategy == "none" {
				if many.Orders <= 100 || one.Orders <= 1 {
					t.Error("with no protection the shops should oversell and double-order")
				}
			} else if many.Orders != 100 || many.Buyers != 100 || one.Orders != 1 {
				t.Error("want 100 orders from 100 buyers, and one from one user")
			}
		})
	}

	t.Run("LockInAnotherStoreIsFenced", func(t *testing.T) {
		shop := program(t.Context(), t, "-db", url, "-listen", "127.0.0.1:0", "-lock-url", "file://"+t.TempDir())
		output := locktest.Succeeds(shop.StdoutPipe())(t)
		locktest.Must(t, shop.Start())
		t.Cleanup(func() { _ = shop.Wait() })
		coupon := readURL(t, output) + "/coupons/fenced"
		ask(t, "PUT", coupon+"?stock=5", http.StatusCreated)
		ask(t, "POST", coupon+"/orders?user=ann", http.StatusCreated)
		locktest.Succeeds(pool.Exec(t.Context(), `UPDATE distlock_fences SET token = 1::bigint << 62 WHERE name = 'coupon:fenced'`))(t)
		ask(t, "POST", coupon+"/orders?user=bob", http.StatusServiceUnavailable)
		if counts := ask(t, "GET", coupon, http.StatusOK); !strings.Contains(counts, `"orders":1,`) {
			t.Errorf("a stale holder's order was kept: %s", counts)
		}
	})

	t.Run("ExplainsBadFlags", func(t *testing.T) {
		for want, arguments := range map[string][]string{
			"choose lock, pessimistic": {"-strategy", "optimist"},
			"leave -lock-url out":      {"-strategy", "none", "-lock-url", "mem://"},
			"fencing tokens":           {"-lock-url", "mem://"},
			"unknown scheme":           {"-lock-url", "reddis://127.0.0.1"},
			"check -db: failed":        {"-db", "postgres://app:" + locktest.Secret + "@" + testserver.UnusedAddress(t)},
			"check -db: cannot parse":  {"-db", "postgres://app:" + locktest.Secret + "@127.0.0.1:port"},
			"check -listen":            {"-listen", "8080"},
			"with -db":                 {url},
		} {
			output, err := program(locktest.Within(t, locktest.Timeout), t, append([]string{"-db", url, "-listen", "127.0.0.1:0"}, arguments...)...).CombinedOutput()
			if err == nil || !strings.Contains(string(output), want) || strings.Contains(string(output), locktest.Secret) {
				t.Errorf("%q: %v: %s", arguments, err, output)
			}
		}
	})
}

func servesOneAtATime(t *testing.T, shops pair, coupon string) {
	here, there := shops[0]+coupon, shops[1]+coupon
	ask(t, "POST", here+"/orders?user=ann", http.StatusNotFound)
	ask(t, "PUT", here+"?stock=2", http.StatusCreated)
	ask(t, "POST", here+"/orders?user=ann", http.StatusCreated)
	ask(t, "POST", there+"/orders?user=Ann+", http.StatusConflict)
	ask(t, "POST", there+"/orders?user=o%27neil%3B--", http.StatusCreated)
	ask(t, "POST", here+"/orders?user=bob", http.StatusGone)
	ask(t, "PUT", there+"?stock=5", http.StatusConflict)
	if counts := ask(t, "GET", there, http.StatusOK); counts != `{"stock":2,"remaining":0,"orders":2,"buyers":2}`+"\n" {
		t.Errorf("the counts are %s", counts)
	}
}

func explainsBadRequests(t *testing.T, shops pair) {
	ask(t, "GET", shops[1]+"/coupons/tea", http.StatusNotFound)
	for request, want := range map[string]string{
		"PUT tea": "?stock=", "PUT tea?stock=-1": "?stock=", "PUT tea?stock=1,000": "?stock=", "PUT tea?stock=3000000000": "?stock=",
		"PUT %ff?stock=1": "name", "PUT " + strings.Repeat("t", 201) + "?stock=1": "name",
		"POST tea/orders": "?user=", "POST tea/orders?user=a%00": "?user=", "POST tea/orders?crowd=0": "?crowd=",
	} {
		method, path, _ := strings.Cut(request, " ")
		if reason := ask(t, method, shops[0]+"/coupons/"+path, http.StatusBadRequest); !strings.Contains(reason, want) {
			t.Errorf("%s: %s", request, reason)
		}
	}
}
