package partition

import (
	"cmp"
	"crypto/sha256"
	"encoding/base64"
	"encoding/json"
	"fmt"
	"slices"
	"strings"

	"github.com/distlock/distlock"
)

// A roster is one member's view of the group's lock, whose readers have these labels:
//
//	member ID LIST         one for each member; IDs sort by age, and LIST is the digest of its list
//	plan DIGEST PAGE TEXT  the latest plan, from the oldest member
//	list DIGEST PAGE TEXT  the sorted digests of a member's names, from the oldest that has them, while lists differ
type roster struct {
	id, list string
	plan     string // the latest that was read, which outlives its publisher
	others   int
}

func digest(text string) string {
	sum := sha256.Sum256([]byte(text))
	return base64.RawURLEncoding.EncodeToString(sum[:8])
}

func (r *roster) label() string { return "member " + r.id + " " + digest(r.list) }

func pages(kind, text string) (labels []string) {
	head := kind + " " + digest(text)
	for page := range slices.Chunk([]byte(text), 230) {
		labels = append(labels, fmt.Sprintf("%s %05d %s", head, len(labels), page))
	}
	return labels
}

// read returns the labels that this member should have, and the digests of its share if that can be told yet.
func (r *roster) read(readers []distlock.Claimant) (labels, share []string, known bool) {
	slices.SortFunc(readers, func(a, b distlock.Claimant) int { return strings.Compare(a.Owner, b.Owner) })
	var members []*member
	texts, oldest := map[string]string{}, map[string]string{}
	for _, reader := range slices.CompactFunc(readers, func(a, b distlock.Claimant) bool { return a.Owner == b.Owner }) {
		switch f := strings.Fields(reader.Owner); {
		case len(f) == 3 && f[0] == "member":
			members = append(members, &member{id: f[1], digest: f[2]})
			oldest[f[2]] = cmp.Or(oldest[f[2]], f[1])
		case len(f) == 4:
			texts[f[1]] += f[3]
			if f[0] == "plan" && digest(texts[f[1]]) == f[1] {
				r.plan = texts[f[1]]
			}
		}
	}
	texts[digest(r.list)], labels, r.others = r.list, []string{r.label()}, len(members)-1
	if len(oldest) > 1 && oldest[digest(r.list)] == r.id {
		labels = append(labels, pages("list", r.list)...)
	}
	self := slices.IndexFunc(members, func(m *member) bool { return m.id == r.id })
	known = self == 0 || self > 0 && r.plan != ""
	for _, m := range members {
		m.list, known = strings.Split(texts[m.digest], ","), known && digest(texts[m.digest]) == m.digest
	}
	next := r.plan
	if known {
		next = replan(members, r.plan)
		share = members[self].share
	}
	if self == 0 {
		labels = append(labels, pages("plan", next)...)
	}
	return labels, share, known
}

// A member has a sorted list, and a share of it. Those that it was given last stand at the end of the share.
type member struct {
	id, digest  string
	list, share []string
}

func (m *member) lists(key string) bool {
	_, found := slices.BinarySearch(m.list, key)
	return found
}

func byLoad(a, b *member) int { return cmp.Compare(len(a.share), len(b.share)) }

// replan fills in even shares that stay close to those of an earlier plan, and returns the new plan.
// A plan is JSON, and has for each member's id the places of its share in its list.
func replan(members []*member, earlier string) string {
	var plan map[string][]int
	_ = json.Unmarshal([]byte(earlier), &plan) // without a plan, nobody has a share yet
	given := map[string]bool{}
	give := func(m *member, key string) { m.share, given[key] = append(m.share, key), true }
	var keys []string
	for _, m := range members {
		keys = append(keys, m.list...)
		for _, place := range plan[m.id] {
			if place >= 0 && place < len(m.list) && !given[m.list[place]] {
				give(m, m.list[place])
			}
		}
	}
	for _, key := range keys {
		if !given[key] {
			able := slices.DeleteFunc(slices.Clone(members), func(m *member) bool { return !m.lists(key) })
			give(slices.MinFunc(able, byLoad), key)
		}
	}
	for open := slices.Clone(members); len(open) > 0; {
		if busiest := slices.MaxFunc(open, byLoad); !relieve(busiest, members) {
			open = slices.DeleteFunc(open, func(m *member) bool { return m == busiest })
		}
	}
	plan = map[string][]int{}
	for _, m := range members {
		for _, key := range slices.Sorted(slices.Values(m.share)) {
			place, _ := slices.BinarySearch(m.list, key)
			plan[m.id] = append(plan[m.id], place)
		}
	}
	text, _ := json.Marshal(plan) // strings and ints always encode
	return string(text)
}

// relieve takes one name from busy, and reports false if that would not make the shares more even.
// Where lists differ, it may take a chain of members that each pass on another name. It finds the shortest.
func relieve(busy *member, members []*member) bool {
	reached, giver, place := []*member{busy}, map[*member]*member{busy: busy}, map[*member]int{}
	for i := 0; i < len(reached); i++ {
		for _, m := range members {
			for at := len(reached[i].share) - 1; at >= 0 && giver[m] == nil; at-- {
				if m.lists(reached[i].share[at]) {
					reached, giver[m], place[m] = append(reached, m), reached[i], at
				}
			}
		}
	}
	idlest := slices.MinFunc(reached, byLoad)
	if len(busy.share)-len(idlest.share) < 2 {
		return false
	}
	for m := idlest; m != busy; m = giver[m] {
		m.share = append(m.share, giver[m].share[place[m]])
		giver[m].share = slices.Delete(giver[m].share, place[m], place[m]+1)
	}
	return true
}
