package transport

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"reflect"
	"strings"
	"time"
)

// A request body that has no GetBody is copied into memory within these bounds.
const (
	maxBodyCopy   = 1 << 20  // for one request
	maxBodyCopies = 64 << 20 // for all of a Transport's calls
	// A body that gives nothing for this long may be waiting for the response.
	bodyStall = time.Second
	// A body that takes longer than this is copied as it is sent, so that the server can refuse it early.
	bodyGrace = 10 * time.Millisecond
)

func hasBody(req *http.Request) bool { return req.Body != nil && req.Body != http.NoBody }

func newBody(req *http.Request) (io.ReadCloser, error) {
	body, err := req.GetBody()
	if err != nil {
		return nil, fmt.Errorf("sluice: GetBody: %w", err)
	}
	return body, nil
}

// io.NopCloser returns one of two types.
var (
	plainNopCloser    = reflect.TypeOf(io.NopCloser(nil))
	writerToNopCloser = reflect.TypeOf(io.NopCloser(new(bytes.Reader)))
)

func isNopCloser(body io.ReadCloser) bool {
	t := reflect.TypeOf(body)
	return t == writerToNopCloser || t == plainNopCloser
}

// unwrapped returns the reader inside an io.NopCloser, or else the body itself.
func unwrapped(body io.ReadCloser) any {
	if isNopCloser(body) {
		return reflect.ValueOf(body).Field(0).Interface()
	}
	return body
}

// sparingBody has f, which may be nil, leave a request's Body at the offset where it was. Many a
// GetBody rewinds and returns the very reader that is the Body, which would then be sent empty.
// The result must not be called while the base may be reading the body.
func sparingBody[T any](f func(*http.Request) T) func(*http.Request) T {
	if f == nil {
		return nil
	}
	return func(req *http.Request) T {
		body, canSeek := unwrapped(req.Body).(io.Seeker)
		if !canSeek || req.GetBody == nil {
			return f(req)
		}
		if offset, err := body.Seek(0, io.SeekCurrent); err == nil {
			defer body.Seek(offset, io.SeekStart) //nolint:errcheck // the body has just shown that it can seek
		}
		return f(req)
	}
}

// needsCopy reports whether a request's body can be read twice only from a copy, and is small enough for one.
func needsCopy(req *http.Request) bool {
	return hasBody(req) && req.GetBody == nil && req.ContentLength > 0 && req.ContentLength <= maxBodyCopy
}

// keepBody gives the call a request that has GetBody, if its body can be kept.
func (c *call) keepBody(ctx context.Context) error {
	req := c.req
	size := req.ContentLength
	if !needsCopy(req) || !c.sender.t.reserveCopy(size) {
		return nil
	}
	c.copied = size
	kept := newBodyCopy(ctx, req, int(size))
	c.replaceBody(kept.open(), kept.openWhole)
	c.copy = kept
	if strings.EqualFold(headerValue(req, "Expect"), "100-continue") {
		return nil // the caller wants the server's word before the body is read
	}
	data, err := kept.await(bodyGrace, false)
	switch {
	case errors.Is(err, errBodyStalled):
		return nil
	case err != nil:
		return err
	}
	// net/http sends a body that it knows to be in memory in fewer writes.
	_ = c.body.Close()
	get := func() (io.ReadCloser, error) { return io.NopCloser(bytes.NewReader(data)), nil }
	c.replaceBody(io.NopCloser(bytes.NewReader(data)), get)
	c.copy = nil
	kept.release()
	return nil
}

// replaceBody leaves the caller's request as it is.
func (c *call) replaceBody(body io.ReadCloser, get func() (io.ReadCloser, error)) {
	req := *c.req
	req.Body, req.GetBody = body, get
	c.req, c.body = &req, body
}

// reserveCopy reports whether there is room for a copy of a body, and if so takes it.
func (t *Transport) reserveCopy(size int64) bool {
	for {
		held := t.copied.Load()
		if held+size > maxBodyCopies {
			return false
		}
		if t.copied.CompareAndSwap(held, held+size) {
			return true
		}
	}
}
