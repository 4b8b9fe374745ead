package idempotency

import (
	"cmp"
	"crypto/aes"
	"crypto/cipher"
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strconv"
	"strings"
)

// Everything in this file is a stored format, which docs/formats.md describes.
const (
	namePrefix    = "distlock.idempotency:"
	recordVersion = 1
)

var (
	errOtherCaller  = errors.New("sealed for another caller")
	errOtherRequest = errors.New("made for another request")
	errUnreadable   = errors.New("not a record that this release can read: upgrade, or remove it from the store")
)

// A response is what a handler did to its ResponseWriter.
type response struct {
	status          int
	header, trailer edits
	body            []byte
	tooLarge        bool // then only the status is kept
}

// A slot is where one request's record is kept, and what opens it.
//
// The store sees only a digest of the key. The record is encrypted under the key
// and the caller together, because a response may carry credentials of its own.
type slot struct {
	name        string
	cipher      cipher.AEAD
	fingerprint string
}

func newSlot(key, caller string, r *http.Request, body []byte) slot {
	secret := []string{"secret", key, caller}
	if caller == "" {
		secret = append(secret, credentials(r)...)
	}
	// Neither fails with a key of 32 bytes.
	block, _ := aes.NewCipher(digest(secret...))
	aead, _ := cipher.NewGCMWithRandomNonce(block)
	// RequestURI is what http.StripPrefix leaves alone. PostForm is all that is left of a body that was parsed earlier.
	fingerprint := digest(r.Method, cmp.Or(r.RequestURI, r.URL.RequestURI()), string(body), r.PostForm.Encode())
	return slot{fmt.Sprintf("%s%x", namePrefix, digest("name", key, caller)), aead, string(fingerprint)}
}

// credentials does not use r.Cookies, which drops the cookies that it finds malformed.
func credentials(r *http.Request) []string {
	if values := r.Header.Values("Authorization"); strings.Join(values, "") != "" {
		return append([]string{"authorization"}, values...)
	}
	var cookies []string
	for cookie := range strings.SplitSeq(strings.Join(r.Header.Values("Cookie"), ";"), ";") {
		if cookie = strings.Trim(cookie, " \t"); cookie != "" {
			cookies = append(cookies, cookie)
		}
	}
	slices.Sort(cookies)
	return append([]string{"cookie"}, cookies...)
}

// seal returns a record of at most limit bytes.
func (s slot) seal(r response, limit int) []byte {
	status := strconv.Itoa(r.status)
	plain := join(s.fingerprint, status, string(join(r.header...)), string(join(r.trailer...)), string(r.body))
	if r.tooLarge || 1+s.cipher.Overhead()+len(plain) > limit {
		plain = join(s.fingerprint, status)
	}
	return s.cipher.Seal([]byte{recordVersion}, nil, plain, nil)
}

func (s slot) open(record []byte) (response, error) {
	if len(record) <= s.cipher.Overhead() || record[0] != recordVersion {
		return response{}, errUnreadable
	}
	plain, err := s.cipher.Open(nil, nil, record[1:], nil)
	if err != nil {
		return response{}, errOtherCaller
	}
	fields := split(string(plain))
	if len(fields) != 2 && len(fields) != 5 {
		return response{}, errUnreadable
	}
	status, err := strconv.Atoi(fields[1])
	switch {
	case err != nil:
		return response{}, errUnreadable
	case fields[0] != s.fingerprint:
		return response{}, errOtherRequest
	case len(fields) == 2:
		return response{status: status, tooLarge: true}, nil
	}
	return response{status: status, header: split(fields[2]), trailer: split(fields[3]), body: []byte(fields[4])}, nil
}

func digest(fields ...string) []byte {
	sum := sha256.Sum256(join(fields...))
	return sum[:]
}

// join puts each field after its length, so that no two lists give the same bytes.
func join(fields ...string) (joined []byte) {
	for _, field := range fields {
		joined = append(binary.AppendUvarint(joined, uint64(len(field))), field...)
	}
	return joined
}

// split undoes join, or returns nil.
func split(joined string) (fields []string) {
	for joined != "" {
		length, width := binary.Uvarint([]byte(joined[:min(len(joined), binary.MaxVarintLen64)]))
		if width <= 0 || length > uint64(len(joined)-width) {
			return nil
		}
		end := width + int(length)
		fields, joined = append(fields, joined[width:end]), joined[end:]
	}
	return fields
}
