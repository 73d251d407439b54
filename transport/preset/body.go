package preset

import (
	"bufio"
	"bytes"
	"errors"
	"io"
	"mime"
	"mime/multipart"
	"net/http"
	"net/url"
	"slices"
)

const (
	// maxBody is past the largest JSON request that the providers take. It has to
	// be, since their SDKs write "model" after the messages and their images.
	maxBody = 64 << 20
	// maxField bounds the values that are read: names, numbers and tokens.
	maxField = 1 << 10
)

// A summary is what one pass over a request's body found.
type summary struct {
	fields map[string]string // those asked for, at the top level
	// The rest is set only for JSON.
	text   int  // bytes in strings, less encoded files
	cached bool // some part has a cache_control
}

// summarize looks for the named fields in a JSON, form or multipart body. What it
// cannot read it leaves out: rejecting a bad body is the provider's job. It does
// not go by ContentLength, which some SDKs leave at zero.
func summarize(req *http.Request, names ...string) summary {
	s := summary{fields: map[string]string{}}
	if req.GetBody == nil {
		return s
	}
	body, err := req.GetBody()
	if err != nil {
		return s
	}
	defer rewind(req)
	defer body.Close()

	bounded := io.LimitReader(body, maxBody)
	switch kind, params, _ := mime.ParseMediaType(req.Header.Get("Content-Type")); kind {
	case "application/x-www-form-urlencoded":
		s.readForm(bufio.NewReaderSize(bounded, 4*maxField), names)
	case "multipart/form-data":
		s.readParts(multipart.NewReader(bounded, params["boundary"]), names)
	default:
		s.readJSON(bufio.NewReader(bounded), names)
	}
	return s
}

// rewind undoes a read of GetBody's reader. Some SDKs' GetBody seeks the very
// reader that is the request's Body, which would otherwise be sent empty.
func rewind(req *http.Request) {
	if body, err := req.GetBody(); err == nil {
		_ = body.Close()
	}
}

func (s *summary) readForm(r *bufio.Reader, names []string) {
	for whole := true; ; {
		pair, err := r.ReadSlice('&')
		full := errors.Is(err, bufio.ErrBufferFull)
		if name, value, _ := bytes.Cut(pair, []byte("=")); whole && !full && slices.Contains(names, string(name)) {
			s.fields[string(name)], _ = url.QueryUnescape(string(bytes.TrimSuffix(value, []byte("&"))))
		}
		if whole = !full; err != nil && !full {
			return
		}
	}
}

func (s *summary) readParts(r *multipart.Reader, names []string) {
	for len(s.fields) < len(names) {
		part, err := r.NextRawPart()
		if err != nil {
			return
		}
		if name := part.FormName(); slices.Contains(names, name) {
			if value, err := io.ReadAll(io.LimitReader(part, maxField+1)); err == nil && len(value) <= maxField {
				s.fields[name] = string(value)
			}
		}
	}
}
