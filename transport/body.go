package transport

import (
	"context"
	"errors"
	"io"
	"net/http"

	"github.com/sluice/sluice/queue"
)

// A watchedBody is a response body that frees its attempt's slot and context once it has
// been read to the end or closed, or its context has ended.
type watchedBody struct {
	io.ReadCloser
	slot queue.Slot
	end  context.CancelFunc // may be nil
}

// watchBody makes the attempt last as long as its response body.
func (c *call) watchBody(ctx context.Context, r *result) {
	if r.resp.Body == http.NoBody {
		if r.end != nil {
			r.end()
		}
		return
	}
	b := &watchedBody{ReadCloser: r.resp.Body, end: r.end}
	w, isUpgraded := r.resp.Body.(io.Writer)
	if c.HandOver(ctx, &b.slot) {
		// net/http holds on to its response until the body ends, so a body that the caller
		// forgets would never be collected. The caller gets a copy.
		original := r.resp
		r.resp = new(*original)
		b.ReadCloser = &trailerCopier{original.Body, original, r.resp}
	}
	if isUpgraded {
		r.resp.Body = upgradedBody{b, w}
	} else {
		r.resp.Body = b
	}
}

func (b *watchedBody) Read(p []byte) (int, error) {
	n, err := b.ReadCloser.Read(p)
	if err != nil {
		b.finish()
	}
	return n, err
}

func (b *watchedBody) Close() error {
	defer b.finish()
	return b.ReadCloser.Close()
}

func (b *watchedBody) finish() {
	b.slot.Free()
	if b.end != nil {
		b.end()
	}
}

// A trailerCopier is a body that gives its trailer to a copy of its response.
type trailerCopier struct {
	io.ReadCloser
	original, copied *http.Response
}

func (b *trailerCopier) Read(p []byte) (int, error) {
	n, err := b.ReadCloser.Read(p)
	if err == io.EOF {
		b.copied.Trailer = b.original.Trailer
	}
	return n, err
}

// An upgradedBody is the body of a 101, which is the connection itself.
type upgradedBody struct {
	*watchedBody
	io.Writer
}

func (b upgradedBody) CloseWrite() error {
	if c, ok := b.Writer.(interface{ CloseWrite() error }); ok {
		return c.CloseWrite()
	}
	return errors.ErrUnsupported
}
