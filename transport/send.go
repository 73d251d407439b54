package transport

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"time"
)

// prepare returns the request for the attempt that has just been admitted.
func (c *call) prepare() (*http.Request, error) {
	if c.Policy != &c.host.policy { // an Update came while it waited
		_, c.host = c.sender.t.hosts.Load().find(placeOf(c.req.URL))
	}
	if c.Attempts == 1 {
		return c.req, nil
	}
	// The base may still be reading the last attempt's request.
	req := c.req.Clone(c.req.Context())
	if hasBody(req) {
		body, err := req.GetBody()
		if err != nil {
			return nil, fmt.Errorf("sluice: GetBody: %w", err)
		}
		req.Body, c.body = body, body
	}
	return req, c.sender.retrier.prepare(req)
}

func hasBody(req *http.Request) bool { return req.Body != nil && req.Body != http.NoBody }

func (c *call) billed() bool {
	return c.host.Billed || c.Route != nil && c.Route.Billed
}

// send makes one attempt.
func (c *call) send(ctx context.Context, req *http.Request, o *outcome) {
	var trace *connTrace
	if billed := c.billed(); billed || c.Options.Receipt != nil {
		trace = new(connTrace)
		if billed {
			ctx, o.end = trace.forbidReplay(ctx)
		}
		ctx = trace.attach(ctx)
		if trace.req = *req.WithContext(ctx); billed {
			trace.req.GetBody = nil // so that HTTP/2 says why it would replay, and does not
		}
		req = &trace.req
	}
	if d := c.host.AttemptTimeout; d > 0 {
		o.sendWithin(ctx, d, c.sender.base, req)
	} else {
		o.send(c.sender.base, req)
	}
	c.body = nil // the base has seen to it
	o.acted = o.err == nil || !trace.provesUnsent(c.req, o.err)
	o.replayed = trace != nil && trace.again.Load()
	switch {
	case o.err == nil && req != c.req && o.resp.Request == req:
		o.resp.Request = c.req
	case o.err != nil && o.replayed && errors.Is(context.Cause(ctx), errNoReplay):
		o.err = errNoReplay
	}
}

// send calls base, and holds its results to the RoundTripper contract.
func (o *outcome) send(base http.RoundTripper, req *http.Request) {
	switch o.resp, o.err = base.RoundTrip(req); { //nolint:bodyclose // it is delivered or discarded
	case o.resp == nil && o.err == nil:
		o.err = fmt.Errorf("sluice: the base transport (%T) returned neither response nor error", base)
	case o.resp == nil:
	case o.resp.Body == nil:
		o.resp.Body = http.NoBody
	}
	if o.err != nil && o.resp != nil {
		_ = o.resp.Body.Close()
		o.resp = nil
	}
}

// sendWithin is send with a timeout that ends at the response headers.
func (o *outcome) sendWithin(ctx context.Context, d time.Duration, base http.RoundTripper, req *http.Request) {
	if o.end == nil {
		ctx, o.end = context.WithCancel(ctx)
	}
	timer := time.AfterFunc(d, o.end)
	attempt := req.WithContext(ctx)
	o.send(base, attempt)
	switch late := !timer.Stop(); {
	case o.err == nil && o.resp.Request == attempt:
		// Even if the timer has just fired, the status is news that the caller needs.
		o.resp.Request = req
	case o.err != nil && late:
		o.err = timeoutError(d)
	}
}

type timeoutError time.Duration

func (e timeoutError) Error() string {
	return fmt.Sprintf("sluice: no answer within AttemptTimeout (%v)", time.Duration(e))
}
func (timeoutError) Timeout() bool        { return true }
func (timeoutError) Is(target error) bool { return target == context.DeadlineExceeded }
