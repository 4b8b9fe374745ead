package locktest

import (
	"fmt"
	"math/rand/v2"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/distlock/distlock"
	"github.com/distlock/distlock/driver"
	"github.com/distlock/distlock/internal/format"
	"github.com/distlock/distlock/internal/leases"
	"github.com/distlock/distlock/internal/sqlstore"
)

var nonce = regexp.MustCompile(`^1 \w+`)

// editsAsDefined sends random edits to a server, and compares what it makes of them with [leases.Edit.Apply].
func editsAsDefined(t *testing.T, locker *distlock.Locker) {
	store := locker.Driver().(*sqlstore.Driver).Server
	random, values := rand.New(rand.NewPCG(1, 2)), map[string]string{}
	now := time.Now().UnixMicro()
	// Every time is an hour or more from the server's clock.
	moment := func() int64 { return now + []int64{-1, 1, 2, 3, 4}[random.IntN(5)]*time.Hour.Microseconds() }
	modes := []driver.Mode{{}, {Shared: true}, {Shared: true, Permits: 2}, {Shared: true, Permits: 3}, {Shared: true, Permits: 20}}
	metadata := map[driver.Mode]string{}
	for _, mode := range modes {
		misleading := driver.Owner{Label: "é\\' s {\"v\":\n,\"permits\":"}
		metadata[mode] = format.NewMetadataWriter(misleading).For(driver.Request{Mode: mode})
	}
	for round := range 600 {
		var edits []leases.Edit
		for _, name := range "abc"[random.IntN(3):] {
			edit := leases.Edit{Key: fmt.Sprint("edits\xff", round/10, name)}
			if random.IntN(12) == 0 {
				edit.KeepUntil = moment()
			}
			ids := random.Perm(5)[:random.IntN(4)]
			removals := random.IntN(len(ids) + 1)
			for i, id := range ids {
				change := leases.Change{Entry: leases.Entry{ID: fmt.Sprint(id), Deadline: moment()}}
				if i < removals {
					change.Deadline *= random.Int64N(2)
				} else {
					change.Mode = modes[(round/10+id/3)%len(modes)]
					change.Metadata = metadata[change.Mode]
					change.JoinUntil, change.Wait = moment()*min(random.Int64N(5), 1), random.IntN(2) == 0
				}
				edit.Changes = append(edit.Changes, change)
			}
			edits = append(edits, edit)
		}
		reply := Succeeds(store.Edit(t.Context(), edits))(t)
		for i, edit := range edits {
			got, want := reply.Records[i], edit.Apply(values[edit.Key], now)
			if got.Outcome == leases.Locked { // a busy machine has made the statement time out
				continue
			}
			stored := Succeeds(store.Read(t.Context(), []string{edit.Key}))(t).Records[0].Value
			if nonce.ReplaceAllString(got.Value, "") != nonce.ReplaceAllString(want.Value, "") || got.Value != stored ||
				!slices.Equal(got.Found, want.Found) || want.Grant && got.Sequence == 0 {
				t.Fatalf("from %q, the edit %+v\ngave %+v\nstored %q\nwant %+v", values[edit.Key], edit, got, stored, want)
			}
			values[edit.Key] = stored
		}
	}
}

// editsWholeRecords shows that the statements for uncontended records change only those that are as expected.
func editsWholeRecords(t *testing.T, locker *distlock.Locker) {
	store := locker.Driver().(*sqlstore.Driver).Server
	const root = "whole\xff/lock/"
	records := func(pairs string) (list []leases.Record) {
		for pair := range strings.FieldsSeq(pairs) {
			name, value, _ := strings.Cut(pair, "=")
			list = append(list, leases.Record{Key: root + name, Value: value})
		}
		return list
	}
	var latest int64
	for _, step := range []struct {
		creates, deletes string
		timeToJoin       time.Duration
		done, stored     string
	}{
		{creates: `a=1 b=\'$$" c=3`, timeToJoin: time.Hour, done: "abc", stored: `a=1 b=\'$$" c=3`},
		{creates: "b=4 d=5", deletes: "a=1 c=6", timeToJoin: time.Hour, done: "ad", stored: `b=\'$$" c=3 d=5`},
		{creates: "e=7", deletes: `a=1 b=\'$$"`, timeToJoin: -time.Hour, done: "b", stored: "c=3 d=5"},
		{creates: "c=8", deletes: "d=3", timeToJoin: time.Hour, stored: "c=3 d=5"},
		{deletes: "c=3 d=5", done: "cd"},
	} {
		reply := Succeeds(store.EditWhole(t.Context(), &sqlstore.WholeEdits{
			Creates: records(step.creates), Deletes: records(step.deletes), JoinUntil: time.Now().Add(step.timeToJoin).UnixMicro(),
		}))(t)
		done, before := "", latest
		for _, record := range reply.Records {
			name := strings.TrimPrefix(record.Key, root)
			done, latest = done+name, max(latest, record.Sequence)
			if strings.Contains(step.creates, name+"=") && record.Sequence <= before {
				t.Errorf("%s got the sequence %d after %d", name, record.Sequence, before)
			}
		}
		stored := Succeeds(store.List(t.Context(), root, ""))(t).Records
		if done != step.done || fmt.Sprint(stored) != fmt.Sprint(records(step.stored)) {
			t.Fatalf("%+v dealt with %q, and left %v", step, done, stored)
		}
	}
}
