package partition

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"
)

// planned plans for members with those lists, and returns the plan and the member of each key.
func planned(t *testing.T, lists map[string][]string, earlier string) (string, map[string]string, []*member) {
	t.Helper()
	var members []*member
	for id, list := range lists {
		members = append(members, &member{id: id, list: list})
	}
	slices.SortFunc(members, func(a, b *member) int { return slices.Compare([]byte(a.id), []byte(b.id)) })
	plan, owners := replan(members, earlier), map[string]string{}
	for _, m := range members {
		for _, key := range m.share {
			if owners[key] != "" || !slices.Contains(m.list, key) {
				t.Fatalf("%s has %s, which is another's or not on its list", m.id, key)
			}
			owners[key] = m.id
		}
	}
	for _, m := range members {
		if slices.ContainsFunc(m.list, func(key string) bool { return owners[key] == "" }) {
			t.Fatalf("a name of %s is nobody's", m.id)
		}
	}
	return plan, owners, members
}

// leastSquares tries every way to give out keys. The most even one has the least sum of squared loads.
func leastSquares(members []*member, keys []string, loads []int) int {
	least := 1 << 30
	if len(keys) == 0 {
		least = 0
		for _, load := range loads {
			least += load * load
		}
		return least
	}
	for i, m := range members {
		if slices.Contains(m.list, keys[0]) {
			loads[i]++
			least = min(least, leastSquares(members, keys[1:], loads))
			loads[i]--
		}
	}
	return least
}

func TestPlanIsAsEvenAsAnyAndThenStaysPut(t *testing.T) {
	random, lists, plan := rand.New(rand.NewPCG(1, 2)), map[string][]string{}, ""
	for step := range 400 {
		for id := range lists {
			if len(lists) == 4 {
				delete(lists, id)
			}
		}
		list := slices.DeleteFunc([]string{"a", "b", "c", "d", "e", "f", "g"}, func(string) bool { return random.IntN(2) == 0 })
		lists[fmt.Sprintf("%03d", step)] = list
		next, owners, members := planned(t, lists, plan)
		var keys []string
		for key := range owners {
			keys = append(keys, key)
		}
		squares := 0
		for _, m := range members {
			squares += len(m.share) * len(m.share)
		}
		if best := leastSquares(members, keys, make([]int, len(members))); squares != best {
			t.Fatalf("lists %v: %v is less even than it could be", lists, owners)
		}
		if plan, _, _ = planned(t, lists, next); plan != next {
			t.Fatalf("with no change, %s became %s", next, plan)
		}
	}
}

func TestPlanMovesOnlyWhatItMust(t *testing.T) {
	var keys []string
	for i := range 1000 {
		keys = append(keys, fmt.Sprintf("%04d", i))
	}
	random, lists := rand.New(rand.NewPCG(3, 4)), map[string][]string{}
	plan, owners := "", map[string]string{}
	var ids []string
	for step := range 60 {
		changed, joins := fmt.Sprintf("%03d", step), len(ids) < 2 || random.IntN(3) > 0
		if joins {
			ids, lists[changed] = append(ids, changed), keys
		} else {
			i := random.IntN(len(ids))
			changed = ids[i]
			ids = slices.Delete(ids, i, i+1)
			delete(lists, changed)
		}
		before := owners
		var members []*member
		plan, owners, members = planned(t, lists, plan)
		for key, owner := range owners {
			if owner != before[key] && owner != changed && before[key] != changed {
				t.Fatalf("%s moved from %s to %s because of %s", key, before[key], owner, changed)
			}
		}
		for _, m := range members {
			extra := len(m.share) - len(keys)/len(members)
			if extra < 0 || extra > 1 || m.id == changed && extra > 0 {
				t.Fatalf("one of %d members has %d names", len(members), len(m.share))
			}
		}
	}
}

func TestPlanSurvivesNonsense(t *testing.T) {
	for _, earlier := range []string{"", "null", "[1]", `{"1":[-1,0,0,9],"2":[0],"3":"x"}`} {
		if _, owners, _ := planned(t, map[string][]string{"1": {"a", "b"}, "2": {"a", "b"}}, earlier); owners["a"] == owners["b"] {
			t.Errorf("after %q: %v", earlier, owners)
		}
	}
}
