package mysqllock

import (
	_ "embed"
	"fmt"
	"math"
	"math/rand/v2"
	"os"
	"regexp"
	"strconv"
	"strings"

	"github.com/distlock/distlock/internal/leases"
)

//go:embed sql/edit.sql
var editSQL string

// editParts has the parts of edit.sql by name, without their comments.
var editParts = func() map[string]string {
	parts, comment := map[string]string{}, regexp.MustCompile(`-- .*`)
	for _, part := range strings.Split(editSQL, "-- part: ")[1:] {
		name, text, _ := strings.Cut(part, "\n")
		parts[name] = strings.TrimRight(comment.ReplaceAllString(text, ""), "\n")
	}
	return parts
}()

// scriptValues has the SQL for names in edit.sql. A name that it lacks stands for the part of that name.
type scriptValues map[string]string

func (v scriptValues) expand(name string) string {
	if value, known := v[name]; known {
		return value
	}
	return os.Expand(editParts[name], v.expand)
}

// editScript returns the message for edits. Its one row has two times, the sequence, @found, the evidence, and each record.
// rollback must follow if the message fails.
func (s *store) editScript(edits []leases.Edit) (message, rollback string) {
	v := scriptValues{
		"requirePrimary": onlyOnPrimary, "idleTimeout": s.poolTimeout(), "now": serverMicros,
		"header": leases.NewHeader(), "version": fmt.Sprint(1 + rand.Int64N(math.MaxInt64)),
		"lockWait":  fmt.Sprint(leases.LockWait(s.config.TTL).Milliseconds()),
		"queueWait": fmt.Sprint(edits[0].QueueWait(s.config.TTL).Milliseconds()),
		"evidence":  s.evidence(),
		"queue":     s.digest("edit", edits[0].Key),
	}
	var (
		script, results strings.Builder
		draws           bool
	)
	add := func(part string) { script.WriteString(v.expand(part)) }
	add("begin")
	for i, e := range edits {
		v["key"], v["keepUntil"], v["grants"] = literal(e.Key), fmt.Sprint(e.KeepUntil), ""
		v["result"], v["changes"] = "@result"+strconv.Itoa(i), strconv.Itoa(len(e.Changes))
		if len(edits) == 1 {
			add("wait")
		} else {
			add("skip")
		}
		if e.KeepUntil != 0 {
			add("raise")
		}
		for _, c := range e.Changes {
			add(v.setChange(c))
			if c.Grant() {
				v["grants"], draws = v["grants"]+v.expand("grant"), true
			}
		}
		add("write")
		if len(e.Changes) == 0 || e.Changes[0].Removes() {
			add("delete")
		}
		results.WriteString(", " + v["result"])
	}
	if draws {
		script.WriteString(s.drawSequence(`@draws`))
	}
	add("commit")
	return script.String() + results.String(), v.expand("rollback")
}

// setChange returns the name of the part that makes the change.
func (v scriptValues) setChange(c leases.Change) (part string) {
	v["match"] = literal(c.Match())
	if c.Removes() {
		return "remove"
	}
	rule := c.Admission()
	v["line"], v["joinUntil"] = literal(c.Line()), fmt.Sprint(c.JoinUntil)
	v["field"], v["like"], v["limit"], v["rules"] = literal(rule.Field), literal(rule.Like), strconv.Itoa(rule.Limit), ""
	if c.JoinUntil != 0 && rule.Field != "" {
		v["rules"] += v.expand("onlyLike")
	}
	if c.JoinUntil != 0 && rule.Limit != 0 {
		v["rules"] += v.expand("belowLimit")
	}
	return "extend"
}
