package idempotency

import (
	"cmp"
	"crypto/aes"
	"crypto/cipher"
	"crypto/sha256"
	"encoding/base64"
	"encoding/binary"
	"encoding/hex"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strconv"
	"strings"
)

// Everything in this file is a stored format.
const (
	namePrefix    = "distlock.idempotency:"
	recordVersion = 1
	// These marks begin the header edits that carry a digest, in this order. Earlier releases refuse
	// a record with another field, but take such an edit as the removal of an absent header.
	uploadMark  = ":upload:"
	contentMark = ":content:"
	callerMark  = ":caller:"
)

var (
	errOtherCaller  = errors.New("sealed for another caller")
	errOtherRequest = errors.New("made for another request")
	errUnreadable   = errors.New("not a record that this release can read: upgrade, or remove it from the store")
)

// A response is what a handler did to its ResponseWriter.
type response struct {
	status          int
	header, trailer headerEdits
	body            []byte
	tooLarge        bool // if set, only the status is stored
}

// An entry has the name under which one request's record is stored, and the means to decrypt and check it.
//
// The store sees only a digest of the key. The record is encrypted under the key
// and the caller together, because a response may carry credentials of its own.
type entry struct {
	name        string
	cipher      cipher.AEAD
	fingerprint string
	// Each of these is "" if it does not apply.
	upload  string // the fingerprint without the boundary of a multipart body
	content string // the fingerprint without the choices of a serialiser
	caller  string // the digest of what tells callers apart, besides the credentials in the cipher's key
}

// newEntry takes the identity from WithCaller, and the result of uploadContent.
func newEntry(key, identity string, r *http.Request, body, upload []byte) entry {
	e := entry{
		name:        fmt.Sprintf("%s%x", namePrefix, digest("name", key, identity)),
		fingerprint: string(fingerprint(r, body)),
		content:     contentFingerprint(r, body, upload),
	}
	if upload != nil {
		e.upload = hex.EncodeToString(fingerprint(r, upload))
	}
	secret := []string{"secret", key, identity}
	if identity == "" {
		secret, e.caller = append(secret, credentials(r)...), shortDigest(callerSigns(r)...)
	}
	// Neither fails with a key of 32 bytes.
	block, _ := aes.NewCipher(digest(secret...))
	e.cipher, _ = cipher.NewGCMWithRandomNonce(block)
	return e
}

// fingerprint includes PostForm for a body that earlier middleware has consumed.
func fingerprint(r *http.Request, body []byte) []byte {
	return digest(r.Method, requestTarget(r), string(body), r.PostForm.Encode())
}

// requestTarget prefers RequestURI because http.StripPrefix does not change it.
func requestTarget(r *http.Request) string { return cmp.Or(r.RequestURI, r.URL.RequestURI()) }

// seal encrypts r as a record of at most limit bytes. If r does not fit, only its status is stored.
func (e entry) seal(r response, limit int) []byte {
	status := strconv.Itoa(r.status)
	header := slices.Concat(marked(uploadMark, e.upload), marked(contentMark, e.content), marked(callerMark, e.caller), r.header)
	plain := join(e.fingerprint, status, string(join(header...)), string(join(r.trailer...)), string(r.body))
	if r.tooLarge || 1+e.cipher.Overhead()+len(plain) > limit {
		request := cmp.Or(e.content, e.upload, e.fingerprint)
		if e.caller != "" {
			request += callerMark + e.caller
		}
		plain = join(request, status)
	}
	return e.cipher.Seal([]byte{recordVersion}, nil, plain, nil)
}

func marked(mark, sum string) headerEdits {
	if sum == "" {
		return nil
	}
	return headerEdits{mark + sum}
}

// cutMarked removes the first edit if it has that mark, and returns its digest.
func cutMarked(edits headerEdits, mark string) (sum string, rest headerEdits) {
	if len(edits) == 0 || !strings.HasPrefix(edits[0], mark) {
		return "", edits
	}
	return edits[0][len(mark):], edits[1:]
}

func (e entry) open(record []byte) (response, error) {
	if len(record) <= e.cipher.Overhead() || record[0] != recordVersion {
		return response{}, errUnreadable
	}
	plain, err := e.cipher.Open(nil, nil, record[1:], nil)
	if err != nil {
		return response{}, errOtherCaller
	}
	fields := split(string(plain))
	if len(fields) != 2 && len(fields) != 5 {
		return response{}, errUnreadable
	}
	status, err := strconv.Atoi(fields[1])
	if err != nil {
		return response{}, errUnreadable
	}
	kept := response{status: status, tooLarge: true}
	request, caller, _ := strings.Cut(fields[0], callerMark)
	var upload, content string
	if len(fields) == 5 {
		kept = response{status: status, trailer: split(fields[3]), body: []byte(fields[4])}
		upload, kept.header = cutMarked(split(fields[2]), uploadMark)
		content, kept.header = cutMarked(kept.header, contentMark)
		caller, kept.header = cutMarked(kept.header, callerMark)
	}
	if caller != "" && caller != e.caller { // the records of earlier releases have none
		return response{}, errOtherCaller
	}
	if !e.matches(cmp.Or(upload, request)) && !e.matches(content) {
		return response{}, errOtherRequest
	}
	return kept, nil
}

// matches reports whether sum is one of the request's fingerprints.
func (e entry) matches(sum string) bool {
	return sum != "" && (sum == e.fingerprint || sum == e.upload || sum == e.content)
}

// shortDigest has 96 bits, to leave room for the response. That is enough, because it is stored encrypted.
func shortDigest(fields ...string) string {
	return base64.StdEncoding.EncodeToString(digest(fields...)[:12])
}

func digest(fields ...string) []byte {
	sum := sha256.Sum256(join(fields...))
	return sum[:]
}

// join puts each field after its length, so that no two lists give the same bytes.
func join(fields ...string) []byte { return appendFields(nil, fields...) }

func appendFields(joined []byte, fields ...string) []byte {
	for _, field := range fields {
		joined = append(binary.AppendUvarint(joined, uint64(len(field))), field...)
	}
	return joined
}

// split is the inverse of join. It returns nil for malformed input.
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
