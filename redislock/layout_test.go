package redislock

import (
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/distlock/distlock/driver"
	"github.com/distlock/distlock/internal/testkit/locktest"
	"github.com/distlock/distlock/internal/testkit/testserver"
)

func TestNamesShareNoKeyAndAuxiliaryKeysShareTheSlot(t *testing.T) {
	client := testserver.RedisClient(t, testserver.Redis(t, "--cluster-enabled", "yes", "--cluster-port", testserver.UnusedPort(t)))
	pieces := []string{"{", "}", "%", "%{", "0", "}:", ":", "queue:", "waiters:", "sequence", "once:", "result:", "p:", "distlock:", "a", "\x00", "\xff"}
	random := rand.New(rand.NewPCG(1, 2))
	for _, prefix := range []string{"p", ""} {
		layout, owners := locktest.Succeeds(newLayout(prefix, true))(t), map[string]string{}
		for range 500 {
			var built strings.Builder
			for range 1 + random.IntN(6) {
				built.WriteString(pieces[random.IntN(len(pieces))])
			}
			name := built.String()
			k, err := layout.keys(driver.Request{Name: name, ID: "id"})
			if prefix == "" && err != nil && strings.HasPrefix(name, "distlock:%{") {
				continue
			}
			locktest.Must(t, err)
			guard := locktest.Succeeds(layout.keys(driver.Request{Name: name, Once: true}))(t)
			if found := layout.names([]string{k.hold, k.queue, guard.hold, layout.result(name)}); prefix != "" && !slices.Equal(found, []string{name}) {
				t.Fatalf("the keys of %q are listed as %q", name, found)
			}
			for key, owner := range map[string]string{guard.hold: "once " + name, layout.result(name): "result " + name, k.sharers: "sharers " + name,
				k.hold: "hold " + name, k.queue: "queue " + name, k.waiters: "waiters " + name, k.tombstone: "withdrawn", k.counter(): "counter"} {
				if other, taken := owners[key]; taken && other != owner {
					t.Fatalf("%q is both %q and %q", key, owner, other)
				}
				owners[key] = owner
			}
			want := locktest.Succeeds(client.ClusterKeySlot(t.Context(), k.hold).Result())(t)
			for _, aux := range []string{k.sharers, k.queue, k.waiters, k.tombstone, k.counter()} {
				if got := client.ClusterKeySlot(t.Context(), aux).Val(); got != want {
					t.Fatalf("%q is in slot %d, and %q in %d", k.hold, want, aux, got)
				}
			}
		}
	}
}
