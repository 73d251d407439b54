package transport

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"net/http"
	"reflect"
	"sync"
	"sync/atomic"
	"time"
)

// A request body that has no GetBody is copied into memory within these bounds.
const (
	maxBodyCopy   = 1 << 20  // for one request
	maxBodyCopies = 64 << 20 // for all of a Transport's calls
	// A body that gives nothing for this long may be waiting for the response.
	bodyStall = time.Second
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

// keepBody gives the call a request that has GetBody, if its body can be kept.
func (c *call) keepBody(ctx context.Context) error {
	req := c.req
	if !hasBody(req) || req.GetBody != nil {
		return nil
	}
	size := req.ContentLength
	if size <= 0 || size > maxBodyCopy || !c.sender.t.reserveCopy(size) {
		return nil
	}
	c.copied = size
	body := startCopy(req.Body, size)
	c.body = nil
	err := body.await(ctx, req.Cancel) //nolint:staticcheck // it is all that some callers set
	if err != nil {
		_ = body.Close()
		return err
	}
	if body.stalled() {
		c.replaceBody(body, nil) // it is sent once, as it comes
		return nil
	}
	_ = body.Close()
	data := body.last.data
	get := func() (io.ReadCloser, error) { return io.NopCloser(bytes.NewReader(data)), nil }
	c.replaceBody(io.NopCloser(bytes.NewReader(data)), get)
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

// A copiedBody is a request body that a goroutine copies into memory, since a Read
// cannot be interrupted. It can be read while the copy is still being made.
type copiedBody struct {
	source  io.ReadCloser
	updates chan copyState
	closed  chan struct{}
	closing sync.Once
	ended   atomic.Bool // the goroutine has made its last Read

	last copyState // the latest update that the reader has taken
	read int       // how much of last.data has been read
}

// A copyState is all that has been copied so far, and the error that ended the copy.
type copyState struct {
	data []byte
	err  error // io.EOF if the body was whole
}

func startCopy(source io.ReadCloser, size int64) *copiedBody {
	b := &copiedBody{source: source, updates: make(chan copyState), closed: make(chan struct{})}
	go b.fill(int(size))
	return b
}

func (b *copiedBody) fill(size int) {
	buf := make([]byte, size+1) // the extra byte shows a body that is too long
	for filled := 0; ; {
		n, err := b.source.Read(buf[filled:])
		filled += n
		ended := err == io.EOF //nolint:errorlint // an EOF inside a wrapper is a failure
		switch {
		case filled > size:
			err = fmt.Errorf("sluice: the request body is longer than its ContentLength of %d", size)
		case ended && filled < size:
			err = fmt.Errorf("sluice: the request body has %d bytes, but its ContentLength is %d", filled, size)
		case err != nil && !ended:
			err = fmt.Errorf("sluice: reading the request body: %w", err)
		}
		b.ended.Store(err != nil)
		select {
		case b.updates <- copyState{buf[:min(filled, size)], err}:
		case <-b.closed:
			return
		}
		if err != nil {
			return
		}
	}
}

// await returns nil once the body is whole or has stalled.
func (b *copiedBody) await(ctx context.Context, cancel <-chan struct{}) error {
	patience := bodyStall
	if deadline, ok := ctx.Deadline(); ok {
		patience = min(patience, time.Until(deadline)/4) // most of the time is for the call itself
	}
	stalled := time.NewTimer(patience)
	defer stalled.Stop()
	for b.last.err == nil {
		select {
		case update := <-b.updates:
			if len(update.data) > len(b.last.data) {
				stalled.Reset(patience)
			}
			b.last = update
		case <-stalled.C:
			return nil
		case <-ctx.Done():
			return ctx.Err()
		case <-cancel:
			return context.Canceled
		}
	}
	if b.last.err == io.EOF { //nolint:errorlint // an EOF inside a wrapper is a failure
		return nil
	}
	return b.last.err
}

// stalled reports, after await, whether the copy is still under way.
func (b *copiedBody) stalled() bool { return b.last.err == nil }

func (b *copiedBody) Read(p []byte) (int, error) {
	for b.read == len(b.last.data) && b.last.err == nil {
		select {
		case b.last = <-b.updates:
		case <-b.closed:
			return 0, http.ErrBodyReadAfterClose
		}
	}
	n := copy(p, b.last.data[b.read:])
	b.read += n
	if b.read < len(b.last.data) {
		return n, nil
	}
	return n, b.last.err
}

// Close does not wait for a Read that is under way. Some bodies, such as those that a
// server gives its handlers, cannot be closed until that returns.
func (b *copiedBody) Close() (err error) {
	b.closing.Do(func() {
		close(b.closed)
		if b.ended.Load() {
			err = b.source.Close()
		} else {
			go b.source.Close()
		}
	})
	return err
}
