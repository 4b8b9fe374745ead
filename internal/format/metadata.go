package format

import (
	"encoding/json"
	"strconv"
	"time"

	"github.com/distlock/distlock/driver"
)

type head struct {
	Version int    `json:"v"`
	Label   string `json:"owner"`
	Host    string `json:"host"`
	PID     int    `json:"pid"`
}

// A MetadataWriter writes the metadata of one owner.
type MetadataWriter struct {
	owner driver.Owner
	head  string
}

// NewMetadataWriter encodes once the fields that all of owner's claims share.
func NewMetadataWriter(owner driver.Owner) MetadataWriter {
	text, _ := json.Marshal(head{1, owner.Label, owner.Host, owner.PID}) // strings and ints always encode
	return MetadataWriter{owner: owner, head: string(text[:len(text)-1])}
}

// For returns the metadata of a claim that is made now.
func (w MetadataWriter) For(request driver.Request) string {
	if request.Label != "" {
		w = NewMetadataWriter(driver.Owner{Label: request.Label, Host: w.owner.Host, PID: w.owner.PID})
	}
	mode := `"exclusive"`
	if request.Permits > 0 {
		mode = `"shared","permits":` + strconv.Itoa(request.Permits)
	} else if request.Shared {
		mode = `"shared"`
	}
	return w.head + `,"mode":` + mode + `,"since":` + strconv.FormatInt(time.Now().UnixMilli(), 10) + "}"
}

// WithHold adds to a claim's metadata when it was granted, and its sequence unless that is 0.
func WithHold(metadata string, sequence int64, granted time.Time) string {
	metadata = metadata[:len(metadata)-1]
	if sequence != 0 {
		metadata += `,"sequence":` + strconv.FormatInt(sequence, 10)
	}
	return metadata + `,"held":` + strconv.FormatInt(granted.UnixMilli(), 10) + "}"
}

// ReadMetadata returns what the metadata says. Any other text is another library's.
func ReadMetadata(metadata []byte) driver.Claimant {
	var fields struct {
		head
		Mode     string
		Permits  int
		Since    int64
		Held     int64
		Sequence int64
	}
	if json.Unmarshal(metadata, &fields) != nil || fields.Version == 0 || fields.Mode == "" {
		return driver.Claimant{Foreign: true}
	}
	claimant := driver.Claimant{
		Mode:  driver.Mode{Shared: fields.Mode == "shared", Permits: fields.Permits},
		Owner: driver.Owner{Label: fields.Label, Host: fields.Host, PID: fields.PID},
		Since: time.UnixMilli(fields.Since), Sequence: fields.Sequence,
	}
	if fields.Held != 0 {
		claimant.HeldSince = time.UnixMilli(fields.Held)
	}
	return claimant
}
