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
	"strings"
	"sync"
)

const (
	// maxBody is more than the largest JSON request that the providers take. The whole
	// body has to be read, since their SDKs write "model" after the messages and their images.
	maxBody = 64 << 20
	// maxField bounds the values that are read: names, numbers and tokens.
	maxField = 1 << 10

	// maxNames is the most fields that one pass can look for.
	maxNames = 5

	plainForm     = "application/x-www-form-urlencoded"
	multipartForm = "multipart/form-data"
)

// A summary is what one pass over a request's body found.
type summary struct {
	names  []string // of the fields to look for at the top level
	values [maxNames]string

	// The rest is set only for JSON.
	complete bool // the body was read to the end of its object
	text     int  // bytes in strings, less encoded files
	tokenIDs int  // numbers that stand for a prompt's tokens
	// parts are the parts of a prompt, in the order of their keywords.
	parts [keyMessages - keyTools + 1]part
	// autoCached means that the body has a cache_control at the top level.
	autoCached bool
}

// field returns the value of one of the fields that were looked for.
func (s *summary) field(name string) string {
	if i := slices.Index(s.names, name); i >= 0 {
		return s.values[i]
	}
	return ""
}

// indexOf returns the index of a field that is looked for, or -1.
func (s *summary) indexOf(name []byte) int {
	return slices.IndexFunc(s.names, func(wanted string) bool { return wanted == string(name) })
}

// set notes the value of the field that indexOf has found, if it found one.
func (s *summary) set(index int, value string) {
	if index >= 0 {
		s.values[index] = value
	}
}

// fieldOf returns the value of one field at the top level of a request's body.
func fieldOf(req *http.Request, name string) string {
	s := summarize(req, []string{name})
	return s.values[0]
}

// summarize looks for the named fields in a JSON, form or multipart body. What it
// cannot read it leaves out: rejecting a bad body is the provider's job. It does
// not go by ContentLength, which some SDKs leave at zero.
func summarize(req *http.Request, names []string) summary {
	s := summary{names: names}
	readBody(req, func(body io.Reader) {
		switch {
		case hasType(req, plainForm):
			s.readForm(io.LimitReader(body, maxBody))
		case hasType(req, multipartForm):
			_, params, _ := mime.ParseMediaType(headerOf(req, "Content-Type"))
			s.readParts(multipart.NewReader(io.LimitReader(body, maxBody), params["boundary"]))
		default:
			s.readJSON(body)
		}
	})
	return s
}

func hasType(req *http.Request, mediaType string) bool {
	kind, _, _ := strings.Cut(headerOf(req, "Content-Type"), ";")
	kind = strings.TrimSpace(kind)
	return len(kind) == len(mediaType) && strings.EqualFold(kind, mediaType)
}

// readBody calls read with a copy of the request's body, if a copy can be had.
func readBody(req *http.Request, read func(io.Reader)) {
	if req.GetBody == nil {
		return
	}
	body, err := req.GetBody()
	if err != nil {
		return
	}
	defer rewind(req)
	defer body.Close()
	read(body)
}

// rewind undoes a read of GetBody's reader. Some SDKs' GetBody seeks the very
// reader that is the request's Body, which would otherwise be sent empty.
func rewind(req *http.Request) {
	body, err := req.GetBody()
	if err == nil {
		_ = body.Close()
	}
}

var formReaders = sync.Pool{New: func() any { return bufio.NewReaderSize(nil, 4*maxField) }}

// readForm reads one pair at a time. A pair that overflows the buffer is skipped, in
// as many pieces as it takes.
func (s *summary) readForm(body io.Reader) {
	r := formReaders.Get().(*bufio.Reader)
	defer formReaders.Put(r)
	r.Reset(body)
	defer r.Reset(nil)
	for whole := true; ; {
		pair, err := r.ReadSlice('&')
		full := errors.Is(err, bufio.ErrBufferFull)
		name, value, _ := bytes.Cut(pair, []byte("="))
		if i := s.indexOf(name); whole && !full && i >= 0 {
			s.values[i], _ = url.QueryUnescape(string(bytes.TrimSuffix(value, []byte("&"))))
		}
		whole = !full
		if err != nil && !full {
			return
		}
	}
}

func (s *summary) readParts(r *multipart.Reader) {
	for slices.Contains(s.values[:len(s.names)], "") {
		part, err := r.NextRawPart()
		if err != nil {
			return
		}
		if i := slices.Index(s.names, part.FormName()); i >= 0 {
			value, err := io.ReadAll(io.LimitReader(part, maxField+1))
			if err == nil && len(value) <= maxField {
				s.values[i] = string(value)
			}
		}
	}
}
