package transport

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptrace"
	"strings"
	"sync/atomic"
	"time"
)

// prepare returns the request for the attempt that has just been admitted.
func (c *call) prepare() (*http.Request, error) {
	if c.Policy != &c.host.policy { // an Update came while it waited
		_, c.host = c.sender.t.hosts.Load().findURL(c.req.URL)
	}
	if c.Attempts == 1 {
		return c.req, nil
	}
	// The base may still be reading the last attempt's request.
	req := c.req.Clone(c.req.Context())
	if hasBody(req) {
		var err error
		if req.Body, err = req.GetBody(); err != nil {
			return nil, fmt.Errorf("sluice: GetBody: %w", err)
		}
	}
	return req, c.sender.retrier.prepare(req)
}

func hasBody(req *http.Request) bool { return req.Body != nil && req.Body != http.NoBody }

func (c *call) billed() bool {
	return c.host.Billed || c.Route != nil && c.host.Routes[c.Route.Pattern].Billed
}

// send makes one attempt.
func (c *call) send(ctx context.Context, req *http.Request, o *outcome) {
	var trace *connTrace
	if billed := c.billed(); billed || c.Options.Receipt != nil {
		trace = new(connTrace)
		ctx = trace.attach(ctx)
		if trace.req = *req.WithContext(ctx); billed {
			trace.forbidReplay(req.URL.Scheme == "http" || c.Queue.Note.Load())
		}
		req = &trace.req
	}
	c.bodyGone = true
	if d := c.host.AttemptTimeout; d > 0 {
		o.sendWithin(ctx, d, c.sender.base, req)
	} else {
		o.send(c.sender.base, req)
	}
	if o.acted = o.err == nil || !trace.provesUnsent(c.req, o.err); o.err != nil {
		return
	}
	if req != c.req && o.resp.Request == req {
		o.resp.Request = c.req
	}
	if trace != nil {
		c.Queue.Note.Store(o.resp.ProtoMajor == 1)
		// net/http may have delivered it once before the attempt that got this answer.
		o.replayed = trace.conns.Load() > 1 && replayable(c.req)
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
	ctx, o.end = context.WithCancel(ctx)
	timer := time.AfterFunc(d, o.end)
	attempt := req.WithContext(ctx)
	o.send(base, attempt)
	switch late := !timer.Stop(); {
	case o.err == nil && o.resp.Request == attempt:
		// Even if the timer has just fired, the status is news that the caller needs.
		o.resp.Request = req
	case o.err != nil && late && req.Context().Err() == nil:
		o.err = timeoutError(d)
	}
}

type timeoutError time.Duration

func (e timeoutError) Error() string {
	return fmt.Sprintf("sluice: no answer within AttemptTimeout (%v)", time.Duration(e))
}
func (timeoutError) Timeout() bool        { return true }
func (timeoutError) Is(target error) bool { return target == context.DeadlineExceeded }

// A connTrace watches whether an attempt ever had a connection to be written to.
type connTrace struct {
	req    http.Request // the attempt's own copy
	hooks  httptrace.ClientTrace
	sought atomic.Bool
	conns  atomic.Int32
	wrote  atomic.Bool
}

func (t *connTrace) attach(ctx context.Context) context.Context {
	t.hooks.GetConn = func(string) { t.sought.Store(true) }
	t.hooks.GotConn = func(httptrace.GotConnInfo) { t.conns.Add(1) }
	return httptrace.WithClientTrace(ctx, &t.hooks)
}

// provesUnsent reports whether an attempt that failed cannot have left. t may be nil.
func (t *connTrace) provesUnsent(req *http.Request, err error) bool {
	if t != nil && (t.sought.Load() || t.conns.Load() > 0) {
		return t.conns.Load() == 0
	}
	// If net/http replays the request, the dial that failed may have followed a delivery.
	op, ok := errors.AsType[*net.OpError](err)
	return ok && (op.Op == "dial" || op.Op == "proxyconnect") && !replayable(req)
}

// replayable reports whether net/http silently sends req again when a reused
// HTTP/1 connection dies.
func replayable(req *http.Request) bool {
	_, keyed := req.Header[keyHeader]
	_, xKeyed := req.Header[xKeyHeader]
	return (!hasBody(req) || req.GetBody != nil) && (isRead(req.Method) || keyed || xKeyed)
}

var errNoReplay = errors.New("sluice: connection lost, and a Billed call is not sent twice")

// forbidReplay changes the request so that net/http cannot replay it.
func (t *connTrace) forbidReplay(http1 bool) {
	req := &t.req
	switch get := req.GetBody; {
	case hasBody(req) && get != nil:
		// A base that signs may need GetBody, but only before anything is written.
		req.GetBody = func() (io.ReadCloser, error) {
			if t.wrote.Load() {
				return nil, errNoReplay
			}
			return get()
		}
		t.hooks.WroteHeaders = func() { t.wrote.Store(true) }
	case hasBody(req) || !replayable(req):
	case !isRead(req.Method):
		// net/http looks for a key only under its canonical name.
		req.Header = req.Header.Clone()
		for _, name := range []string{keyHeader, xKeyHeader} {
			if values, ok := req.Header[name]; ok {
				req.Header[strings.ToLower(name)] = values
				delete(req.Header, name)
			}
		}
	case http1:
		// A body with no GetBody cannot be replayed. On HTTP/1 net/http finds this
		// one empty and sends none; on HTTP/2, which has no such replay, it would show.
		req.Body, req.GetBody = io.NopCloser(strings.NewReader("")), nil
	}
}
