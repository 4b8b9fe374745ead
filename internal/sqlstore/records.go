package sqlstore

import (
	"slices"

	"github.com/distlock/distlock/internal/leases"
)

// PageSize is the most records that one statement lists.
const PageSize = 128

// AllLocked answers edits that the server has rolled back, because another transaction was in their way.
func AllLocked(edits []leases.Edit) leases.Reply {
	return leases.Reply{Records: slices.Repeat([]leases.Record{{Outcome: leases.Locked}}, len(edits))}
}

// InOrder turns the rows that a read found into one record for each key.
func InOrder(found leases.Reply, keys []string) leases.Reply {
	rows := found.Records
	found.Records = make([]leases.Record, len(keys))
	for i, key := range keys {
		if row := slices.IndexFunc(rows, func(r leases.Record) bool { return r.Key == key }); row >= 0 {
			found.Records[i] = rows[row]
		}
	}
	return found
}

// End returns the least key that is greater than all those with the prefix. The
// prefix must have a byte below 0xFF, as the keys of package leases do.
func End(prefix string) string {
	end := []byte(prefix)
	for end[len(end)-1] == 0xFF {
		end = end[:len(end)-1]
	}
	end[len(end)-1]++
	return string(end)
}

// Page sets the cursor of a full page, which is the least key that the next page can have.
func Page(rows leases.Reply) leases.Reply {
	if len(rows.Records) == PageSize {
		for _, record := range rows.Records {
			rows.Next = max(rows.Next, record.Key+"\x00")
		}
	}
	return rows
}
