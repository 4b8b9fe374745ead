// Package record writes the note that a claim leaves in a store for operators.
// It is a stored format.
package record

import (
	"encoding/json"
	"strconv"
	"time"

	"github.com/distlock/distlock/driver"
)

// A Writer writes the records of one owner.
type Writer struct{ head string }

// NewWriter does once the work that all of owner's records share.
func NewWriter(owner driver.Owner) Writer {
	head, _ := json.Marshal(struct { // strings and ints always encode
		Version int    `json:"v"`
		Label   string `json:"owner"`
		Host    string `json:"host"`
		PID     int    `json:"pid"`
	}{1, owner.Label, owner.Host, owner.PID})
	return Writer{head: string(head[:len(head)-1])}
}

// For returns the JSON record of a claim that is made now.
func (w Writer) For(request driver.Request) string {
	mode := "exclusive"
	if request.Shared {
		mode = "shared"
	}
	return w.head + `,"mode":"` + mode + `","since":` + strconv.FormatInt(time.Now().UnixMilli(), 10) + "}"
}
