package transport

import (
	"context"
	"errors"
	"io"
	"net/http"

	"github.com/sluice/sluice/queue"
)

// A sender is a Transport's queues over one base.
type sender struct {
	t    *Transport
	base http.RoundTripper
	// isOAuth2 is set if base is an oauth2.Transport.
	isOAuth2 bool
}

func (t *Transport) newSender(base http.RoundTripper) *sender {
	return &sender{t: t, base: base, isOAuth2: isOAuth2(base)}
}

// A call is one RoundTrip. It stays on the stack.
type call struct {
	queue.Call
	subject  // its req is original, or a copy whose body Sluice keeps
	sender   *sender
	original *http.Request // the caller's
	copied   int64         // the bytes that the call has reserved for that body
	copy     *bodyCopy     // of that body, unless it was whole before the call queued
	body     io.ReadCloser // a request body that the base has yet to take

	admitted queue.Attempt // the one in hand
	last     result        // of the attempt in hand, until it is delivered or kept
	kept     result        // of the earlier attempt to return if no later one is better

	hook         retryHook // may be nil
	prepareRetry func(*http.Request) error
}

// A result is what the base returned for one attempt: a response or an error.
type result struct {
	resp *http.Response
	err  error
	// acted is whether the downstream may have acted on it.
	acted bool
	// replayed is whether net/http sent it more than once, so that even a 429 is no
	// proof that nothing was done.
	replayed bool
	// end releases the attempt's context, if it has one of its own.
	end context.CancelFunc
}

func (s *sender) RoundTrip(req *http.Request) (*http.Response, error) {
	c := call{sender: s, original: req}
	return c.roundTrip()
}

func (s *sender) CloseIdleConnections() {
	if base, ok := s.base.(interface{ CloseIdleConnections() }); ok {
		base.CloseIdleConnections()
	}
}

func (c *call) roundTrip() (*http.Response, error) {
	c.req, c.body = c.original, c.original.Body
	defer c.cleanUp()
	if c.req.URL == nil {
		return nil, errNoURL
	}
	ctx := c.req.Context()
	if err := c.keepBody(ctx); err != nil {
		return nil, err
	}
	c.To.Scheme, c.To.Host, c.Request = c.req.URL.Scheme, c.req.URL.Host, c.req
	c.Cancel = c.req.Cancel //nolint:staticcheck // deprecated, but it is all that some callers set
	if c.req.Response != nil {
		c.Follows = earlierHops(c.req)
	}

	var resp *http.Response
	err := c.sender.t.engine.Run(ctx, &c.Call, func() error { return c.try(ctx) }, func() bool {
		c.keep(ctx)
		return true // no response stands in a retry's way
	})
	if err == nil {
		resp, err = c.deliver(ctx)
	} else {
		resp, err = c.giveUp(ctx, err)
	}
	if resp != nil && isRedirect(resp) {
		resp.Request = c.handOn(resp)
	}
	return resp, err
}

// try makes the attempt that the engine has admitted, and reports its outcome.
func (c *call) try(ctx context.Context) error {
	c.admitted = c.Attempt()
	c.setHost(c.admitted.Policy, c.admitted.Route)
	req, err := c.nextRequest()
	if err != nil {
		return err
	}
	c.send(ctx, req, &c.last)
	c.judge(ctx, &c.last)
	return nil
}

// keep makes way for a retry, and remembers the attempt in hand in case no better one comes.
func (c *call) keep(ctx context.Context) {
	c.last.detach(ctx)
	if c.last.outranks(&c.kept) {
		c.kept = c.last
	}
	c.last = result{}
}

// deliver returns the better of the attempt in hand and the one that was kept.
func (c *call) deliver(ctx context.Context) (*http.Response, error) {
	r := &c.last
	switch {
	case r.err != nil && errors.Is(ctx.Err(), context.Canceled):
		return nil, cancelled(ctx, r.err)
	case !r.outranks(&c.kept):
		return c.kept.resp, c.kept.err
	case r.err != nil:
		return nil, r.err
	case r.end != nil || c.admitted.HoldsSlot:
		c.watchBody(ctx, r)
	}
	resp := r.resp
	r.resp, r.end = nil, nil // they are the caller's now
	return resp, nil
}

// giveUp returns what there is when no further attempt can leave, because of err.
func (c *call) giveUp(ctx context.Context, err error) (*http.Response, error) {
	refusal, refused := errors.AsType[*queue.Error](err)
	switch {
	case !refused && errors.Is(err, context.Canceled):
	case c.kept.acted || c.kept.resp != nil:
		return c.kept.resp, c.kept.err
	case refused && refusal.Cause == nil && c.kept.err != nil:
		explained := *refusal // the event hook may still have the original
		explained.Cause = c.kept.err
		err = &explained
	}
	if refused {
		return nil, afterEarlierHops(c.req, err)
	}
	return nil, sealCause(ctx, err)
}

// cleanUp covers every way out of roundTrip, a panic in users' code too.
func (c *call) cleanUp() {
	c.last.discard()
	c.Finish()
	if c.copied > 0 {
		c.sender.t.copied.Add(-c.copied)
	}
	if c.body != nil {
		_ = c.body.Close()
	}
	if c.copy != nil {
		c.copy.release()
	}
}

// outranks reports whether r tells a caller at least as much as an earlier result.
func (r *result) outranks(earlier *result) bool {
	return r.acted || !earlier.acted && (r.resp != nil || earlier.resp == nil)
}

func (r *result) discard() {
	if r.resp != nil {
		_ = r.resp.Body.Close()
	}
	if r.end != nil {
		r.end()
	}
}
