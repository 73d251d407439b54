package transport

import (
	"context"
	"errors"
	"io"
	"net/http"

	"github.com/sluice/sluice/internal/sched"
)

// A watchedBody ends its attempt when it ends, is closed, or its context ends.
type watchedBody struct {
	io.ReadCloser
	slot sched.Slot
	end  context.CancelFunc // may be nil
}

// watchBody makes the attempt last as long as its response body.
func (c *call) watchBody(ctx context.Context, o *outcome) {
	if o.resp.Body == http.NoBody {
		if o.end != nil {
			o.end()
		}
		return
	}
	b := &watchedBody{ReadCloser: o.resp.Body, end: o.end}
	c.Hand(ctx, &b.slot)
	if w, ok := o.resp.Body.(io.Writer); ok {
		o.resp.Body = upgradedBody{b, w}
	} else {
		o.resp.Body = b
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
	if b.slot.Free(); b.end != nil {
		b.end()
	}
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
