package transport

import (
	"context"
	"fmt"
	"io"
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
		body, err := newBody(req)
		if err != nil {
			return nil, err
		}
		req.Body, c.body = body, body
	}
	return req, c.sender.retrier.prepare(req)
}

func (c *call) billed() bool {
	return c.host.Billed || c.Route != nil && c.Route.Billed
}

// An attempt is one admitted try at a call. It may take several round trips of the
// base, of which all but the last provably went unprocessed.
type attempt struct {
	base    http.RoundTripper
	direct  bool          // base is net/http's Transport, with nothing in between
	once    bool          // net/http must not replay the request
	guarded bool          // withholding GetBody is not enough for that
	traced  bool          // the attempt needs a tracedRequest
	timeout time.Duration // until the response headers; 0 means none
}

// send makes one attempt.
func (c *call) send(ctx context.Context, req *http.Request, o *outcome) {
	capped := c.Capped()
	a := attempt{base: c.sender.base, timeout: c.host.AttemptTimeout}
	// A cap must count each arrival, so under one even a safe call is repeated only through the queue.
	a.once = capped || !c.safe()
	_, a.direct = a.base.(*http.Transport)
	// The commonest write, a body in memory that goes straight to net/http, is spared the guard's cost.
	a.guarded = a.once && (!a.direct || !isNopCloser(req.Body))
	a.traced = a.guarded || capped || c.billed() || c.Options.Receipt != nil
	a.run(ctx, req, o)
	c.body = nil // the base has seen to it
	if o.resp != nil && o.resp.Request == req && req != c.original {
		o.resp.Request = c.original
	}
}

// run sends req, and makes those of net/http's replays that it has prevented but
// that are harmless. As in net/http they are not retries, so they use up no attempt
// and no retry budget.
func (a *attempt) run(ctx context.Context, req *http.Request, o *outcome) {
	var (
		resent   [brokenConn + 1]int
		body     = req.Body
		deadline time.Time
	)
	if a.timeout > 0 {
		deadline = time.Now().Add(a.timeout)
	}
	for {
		m := a.roundTrip(ctx, deadline, req, body, o)
		wait, resend := m.resendAfter(resent[m])
		if !resend || !a.once || hasBody(req) && req.GetBody == nil || a.timeout > 0 && wait >= time.Until(deadline) {
			return
		}
		resent[m]++
		o.discard()
		err := sleep(ctx, wait, req.Cancel) //nolint:staticcheck // it is all that some callers set
		if err == nil && hasBody(req) {
			body, err = newBody(req)
		}
		*o = outcome{err: err}
		if err != nil {
			return
		}
		settleOuter(ctx)
	}
}

func sleep(ctx context.Context, d time.Duration, cancel <-chan struct{}) error {
	select {
	case <-time.After(d):
		return ctx.Err()
	case <-ctx.Done():
		return ctx.Err()
	case <-cancel:
		return context.Canceled
	}
}

// roundTrip calls the base once, and works out whether the request may have been acted on.
func (a *attempt) roundTrip(ctx context.Context, deadline time.Time, req *http.Request, body io.ReadCloser, o *outcome) miss {
	var guard context.CancelCauseFunc
	if a.guarded || a.timeout > 0 {
		own, stop := context.WithCancelCause(ctx)
		ctx, o.end = own, func() { stop(nil) }
		if a.guarded {
			guard = stop
		}
	}
	var trace *tracedRequest
	sent := req
	switch {
	case a.traced:
		trace = newTracedRequest(ctx, guard, req, a.direct)
		sent = &trace.req
	case a.once || a.timeout > 0:
		sent = req.WithContext(ctx)
	}
	if a.once {
		sent.Body, sent.GetBody = body, nil
	}
	var timer *time.Timer
	if a.timeout > 0 {
		timer = time.AfterFunc(time.Until(deadline), o.end)
	}

	o.send(a.base, sent)

	// Even if the timer has just fired, a status is news that the caller needs.
	late := timer != nil && !timer.Stop()
	var seen progress
	if trace != nil {
		seen = trace.finish()
	}
	o.acted, o.replayed = true, seen.replayed
	if o.err == nil {
		if sent != req && o.resp.Request == sent {
			o.resp.Request = req
		}
		return noMiss
	}
	if seen.stopped != nil {
		o.err = seen.stopped
	}
	m := a.judgeFailure(req, seen, o)
	if late {
		o.err = timeoutError(a.timeout)
	}
	return m
}

// judgeFailure clears o.acted if the round trip provably went unprocessed, and
// returns the kind of miss if there was a connection.
func (a *attempt) judgeFailure(req *http.Request, seen progress, o *outcome) miss {
	if seen.replayed {
		return noMiss // the error tells only of the last arrival
	}
	m := missOf(o.err)
	switch {
	case m != noMiss && (a.once || seen.got):
		o.acted = false
		return m
	case seen.got:
		// net/http dials again for such a request only if the last connection took none of it.
		redialled := a.once && a.direct && isDialError(o.err)
		o.acted = !redialled
	case seen.sought, isRefusal(o.err):
		o.acted = false
	case isDialError(o.err):
		// With no trace to go by, a dial may have been for a replay that followed a delivery.
		withheld := a.once && hasBody(req)
		o.acted = replayable(req) && !withheld
	}
	if a.once {
		o.err = withoutAdvice(o.err)
	}
	return noMiss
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

type timeoutError time.Duration

func (e timeoutError) Error() string {
	return fmt.Sprintf("sluice: no answer within AttemptTimeout (%v)", time.Duration(e))
}
func (timeoutError) Timeout() bool        { return true }
func (timeoutError) Is(target error) bool { return target == context.DeadlineExceeded }
