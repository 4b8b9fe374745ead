package idempotency

import (
	"bytes"
	"crypto/sha256"
	"io"
	"maps"
	"mime"
	"mime/multipart"
	"net/http"
	"net/textproto"
	"net/url"
	"slices"
	"strings"
)

// uploadContent identifies a multipart body whatever its boundary, and returns nil for
// any other request, and for one that cannot be parsed. It is a stored format.
func uploadContent(r *http.Request, body []byte) ([]byte, error) {
	mediaType, parameters, _ := mime.ParseMediaType(r.Header.Get("Content-Type"))
	boundary := parameters["boundary"]
	if !strings.HasPrefix(mediaType, "multipart/") || boundary == "" {
		return nil, nil
	}
	delete(parameters, "boundary")
	var values url.Values
	var files []byte
	buffer := make([]byte, 32<<10)            // io.Copy would make one for each part
	if form := r.MultipartForm; form != nil { // earlier middleware has consumed the body
		values = form.Value
		for _, name := range slices.Sorted(maps.Keys(form.File)) {
			for _, file := range form.File[name] {
				sum, err := digestFile(file, buffer)
				if err != nil {
					return nil, err
				}
				files = append(files, sum...)
			}
		}
	}
	parts, valid := digestParts(body, boundary, buffer)
	var rest string
	if !valid {
		if r.MultipartForm == nil {
			return nil, nil
		}
		rest = string(bytes.TrimSpace(body)) // an earlier parser may have left a last line break
	}
	return join("multipart", mime.FormatMediaType(mediaType, parameters), string(parts), rest, values.Encode(), string(files)), nil
}

// digestParts returns the digests of the body's parts, one after another.
func digestParts(body []byte, boundary string, buffer []byte) (sums []byte, valid bool) {
	for reader := multipart.NewReader(bytes.NewReader(body), boundary); ; {
		part, err := reader.NextRawPart()
		if err == io.EOF { //nolint:errorlint // a wrapped EOF means that the body is cut short
			return sums, true
		} else if err != nil {
			return nil, false
		}
		sum, err := digestPart(part.Header, part, buffer)
		if err != nil {
			return nil, false
		}
		sums = append(sums, sum...)
	}
}

func digestFile(file *multipart.FileHeader, buffer []byte) ([]byte, error) {
	content, err := file.Open()
	if err != nil {
		return nil, err
	}
	defer func() { _ = content.Close() }()
	return digestPart(file.Header, content, buffer)
}

// digestPart covers the field's name and the file's name too, because they are in the header.
func digestPart(header textproto.MIMEHeader, content io.Reader, buffer []byte) ([]byte, error) {
	hash := sha256.New()
	hash.Write(join(url.Values(header).Encode()))
	_, err := io.CopyBuffer(hash, content, buffer)
	return hash.Sum(nil), err
}
