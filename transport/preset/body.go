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
	// maxBody is more than the largest JSON request that the providers take. The whole
	// body has to be read, since their SDKs write "model" after the messages and their images.
	maxBody = 64 << 20
	// maxField bounds the values that are read: names, numbers and tokens.
	maxField = 1 << 10

	multipartForm = "multipart/form-data"
)

// A summary is what one pass over a request's body found.
type summary struct {
	fields map[string]string // those asked for, at the top level

	// The rest is set only for JSON.
	complete bool // the body was read to the end of its object
	text     int  // bytes in strings, less encoded files
	tokenIDs int  // numbers that stand for a prompt's tokens
	// parts are the parts of a prompt, in the order of cacheOrder.
	parts [len(cacheOrder)]part
	// autoCached means that the body has a cache_control at the top level.
	autoCached bool
}

// summarize looks for the named fields in a JSON, form or multipart body. What it
// cannot read it leaves out: rejecting a bad body is the provider's job. It does
// not go by ContentLength, which some SDKs leave at zero.
func summarize(req *http.Request, names ...string) summary {
	s := summary{fields: map[string]string{}}
	readBody(req, func(body io.Reader) {
		switch kind, params := mediaType(req); kind {
		case "application/x-www-form-urlencoded":
			s.readForm(bufio.NewReaderSize(body, 4*maxField), names)
		case multipartForm:
			s.readParts(multipart.NewReader(body, params["boundary"]), names)
		default:
			s.readJSON(bufio.NewReader(body), names)
		}
	})
	return s
}

func mediaType(req *http.Request) (kind string, params map[string]string) {
	kind, params, _ = mime.ParseMediaType(req.Header.Get("Content-Type"))
	return kind, params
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
	read(io.LimitReader(body, maxBody))
}

// rewind undoes a read of GetBody's reader. Some SDKs' GetBody seeks the very
// reader that is the request's Body, which would otherwise be sent empty.
func rewind(req *http.Request) {
	body, err := req.GetBody()
	if err == nil {
		_ = body.Close()
	}
}

// readForm reads one pair at a time. A pair that overflows the buffer is skipped, in
// as many pieces as it takes.
func (s *summary) readForm(r *bufio.Reader, names []string) {
	for whole := true; ; {
		pair, err := r.ReadSlice('&')
		full := errors.Is(err, bufio.ErrBufferFull)
		name, value, _ := bytes.Cut(pair, []byte("="))
		if whole && !full && slices.Contains(names, string(name)) {
			s.fields[string(name)], _ = url.QueryUnescape(string(bytes.TrimSuffix(value, []byte("&"))))
		}
		whole = !full
		if err != nil && !full {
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
			value, err := io.ReadAll(io.LimitReader(part, maxField+1))
			if err == nil && len(value) <= maxField {
				s.fields[name] = string(value)
			}
		}
	}
}
