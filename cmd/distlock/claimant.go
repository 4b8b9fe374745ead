package main

import (
	"cmp"
	"fmt"
	"strconv"
	"time"

	"github.com/distlock/distlock"
)

// A claimant is a holder or a waiter as it is printed.
type claimant struct {
	Mode      string    `json:"mode"`
	Permits   int       `json:"permits,omitzero"`
	Foreign   bool      `json:"foreign,omitzero"`
	Owner     string    `json:"owner,omitzero"`
	Host      string    `json:"host,omitzero"`
	PID       int       `json:"pid,omitzero"`
	Since     time.Time `json:"since,omitzero"`
	HeldSince time.Time `json:"held_since,omitzero"`
	// Token is a string in JSON, because many parsers would round a 64-bit number.
	Token      int64 `json:"token,omitzero,string"`
	OtherLocks int   `json:"other_locks,omitzero"`
}

func newClaimants(found ...distlock.Claimant) []claimant {
	all := []claimant{}
	for _, c := range found {
		mode := "exclusive"
		if c.Shared {
			mode = "shared"
		}
		all = append(all, claimant{
			mode, c.Permits, c.Foreign, c.Owner, c.Host, c.PID, c.Since.UTC(), c.HeldSince.UTC(), c.Token, c.OtherLocks,
		})
	}
	return all
}

const unknown = "-"

var claimantColumns = []string{"MODE", "OWNER", "HOST", "PID", "AGE", "TOKEN"}

// cells counts the age from since, which is when a holder got the lock or a waiter asked for it.
func (c claimant) cells(since time.Time) []string {
	mode, age := c.Mode, unknown
	if c.Permits > 0 {
		mode = fmt.Sprintf("1-of-%d", c.Permits)
	}
	if !since.IsZero() {
		age = max(time.Since(since), 0).Truncate(time.Second).String()
	}
	return []string{mode, c.owner(), cmp.Or(quoteIfNeeded(c.Host), unknown), number(int64(c.PID)), age, number(c.Token)}
}

func (c claimant) owner() string {
	if c.Foreign {
		return "(another library)"
	}
	return cmp.Or(quoteIfNeeded(c.Owner), unknown)
}

func (c claimant) String() string {
	if c.PID == 0 {
		return c.owner()
	}
	return fmt.Sprintf("%s (pid %d on %s)", c.owner(), c.PID, quoteIfNeeded(c.Host))
}

func number(n int64) string {
	if n == 0 {
		return unknown
	}
	return strconv.FormatInt(n, 10)
}

// describe names the first holder, and counts the others.
func describe(holders []distlock.Claimant) string {
	text := newClaimants(holders[0])[0].String()
	if len(holders) > 1 {
		text += fmt.Sprintf(" and %d more", len(holders)-1)
	}
	return text
}
