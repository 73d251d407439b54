package transport

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"time"

	"github.com/sluice/sluice/internal/retry"
)

// nextRequest returns the request for the attempt that has just been admitted.
func (c *call) nextRequest() (*http.Request, error) {
	req := c.req
	if c.copy != nil {
		if err := c.copy.failure(); err != nil {
			return nil, err
		}
		req = req.WithContext(req.Context())
		req.GetBody = c.copy.openStream
	}
	if c.admitted.Number == 1 {
		return req, nil
	}
	// The base may still be reading the last attempt's request.
	req = req.Clone(req.Context())
	if hasBody(req) {
		body, err := newBody(req)
		if err != nil {
			return nil, err
		}
		req.Body, c.body = body, body
	}
	if c.prepareRetry == nil {
		return req, nil
	}
	return req, c.prepareRetry(req)
}

// An attempt is one admitted try at a call. It may take several round trips of the
// base, of which all but the last provably went unprocessed.
type attempt struct {
	base    http.RoundTripper
	direct  bool          // base is net/http's Transport, with nothing in between
	once    bool          // net/http must not replay the request
	guarded bool          // withholding GetBody is not enough for that
	traced  bool          // it matters whether the request ever had a connection
	timeout time.Duration // until the response headers; 0 means none
}

// send makes one attempt.
func (c *call) send(ctx context.Context, req *http.Request, r *result) {
	base, req, err := c.sender.authorize(req)
	if err != nil {
		r.err, c.body = err, nil
		return
	}
	a := attempt{base: base, timeout: c.host.AttemptTimeout}
	// A cap must count each arrival, so under one even a safe call is repeated only through the queue.
	a.once = c.admitted.Capped || !c.safe()
	_, a.direct = a.base.(*http.Transport)
	// The commonest write, a body in memory that goes straight to net/http, is spared the guard's cost.
	a.guarded = a.once && (!a.direct || !isNopCloser(req.Body))
	a.traced = a.once || c.admitted.Tracked
	if a.traced || a.timeout > 0 {
		a.run(ctx, req, r)
	} else { // the commonest read needs no copy, trace or timer
		r.send(ctx, a.base, req)
		r.acted = true
		if r.err != nil {
			a.judgeFailure(req, progress{}, r)
		}
	}
	c.body = nil // the base has seen to it
	if r.resp != nil && r.resp.Request == req && req != c.original {
		r.resp.Request = c.original
	}
}

// run sends req, and makes those of net/http's replays that it has prevented but
// that are harmless. As in net/http they are not retries, so they use up no attempt
// and no retry budget.
func (a *attempt) run(ctx context.Context, req *http.Request, r *result) {
	var (
		resent   [brokenConn + 1]int
		body     = req.Body
		deadline time.Time
	)
	if a.timeout > 0 {
		deadline = time.Now().Add(a.timeout)
	}
	for {
		m := a.roundTrip(ctx, deadline, req, body, r)
		wait, resend := m.resendAfter(resent[m])
		if !resend || !a.once || hasBody(req) && req.GetBody == nil || a.timeout > 0 && wait >= time.Until(deadline) {
			return
		}
		resent[m]++
		r.discard()
		err := sleep(ctx, wait, req.Cancel) //nolint:staticcheck // it is all that some callers set
		if err == nil && hasBody(req) {
			body, err = newBody(req)
		}
		*r = result{err: err}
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
func (a *attempt) roundTrip(ctx context.Context, deadline time.Time, req *http.Request, body io.ReadCloser, r *result) miss {
	var guard context.CancelCauseFunc
	callers := ctx
	if a.guarded || a.timeout > 0 {
		own, stop := context.WithCancelCause(ctx)
		ctx, r.end = own, func() { stop(nil) }
		if a.guarded {
			guard = stop
		}
	}
	var trace *tracedRequest
	sent := req
	switch {
	case a.traced:
		trace = newTracedRequest(ctx, guard, req, a)
		sent = &trace.req
	case a.timeout > 0:
		sent = req.WithContext(ctx)
	}
	if a.once {
		sent.Body, sent.GetBody = body, nil
	}
	var timer *time.Timer
	if a.timeout > 0 {
		timer = time.AfterFunc(time.Until(deadline), r.end)
	}

	r.send(callers, a.base, sent)

	// Even if the timer has just fired, a status is news that the caller needs.
	late := timer != nil && !timer.Stop()
	var seen progress
	if trace != nil {
		seen = trace.finish()
	}
	r.acted, r.replayed = true, seen.replayed
	if r.err == nil {
		if sent != req && r.resp.Request == sent {
			r.resp.Request = req
		}
		return noMiss
	}
	if seen.stopped != notStopped {
		r.err = seen.stopped.err()
	}
	m := a.judgeFailure(req, seen, r)
	if late {
		r.err = timeoutError(a.timeout)
	}
	return m
}

// judgeFailure clears r.acted if the round trip provably went unprocessed, and
// returns the kind of miss if there was a connection.
func (a *attempt) judgeFailure(req *http.Request, seen progress, r *result) miss {
	if seen.replayed {
		return noMiss // the error tells only of the last arrival
	}
	m := missOf(r.err)
	switch {
	case m != noMiss && (a.once || seen.got):
		r.acted = false
		return m
	case seen.got:
		// net/http dials again for such a request, or finds it invalid, only if no connection took any of it.
		untaken := a.once && a.direct && (retry.IsDialError(r.err) || isInvalid(r.err))
		r.acted = !untaken
	case seen.sought, isInvalid(r.err), isRefusal(r.err) && !followsWork(r.err):
		r.acted = false
	case retry.IsDialError(r.err):
		// With no trace to go by, a dial may have been for a replay that followed a delivery.
		withheld := a.once && hasBody(req)
		r.acted = replayable(req) && !withheld
	}
	if a.once {
		r.err = withoutAdvice(r.err)
	}
	return noMiss
}

// send calls base, and holds its results to the RoundTripper contract. ctx is the caller's.
func (r *result) send(ctx context.Context, base http.RoundTripper, req *http.Request) {
	r.resp, r.err = base.RoundTrip(req) //nolint:bodyclose // it is delivered or discarded
	switch {
	case r.resp == nil && r.err == nil:
		r.err = fmt.Errorf("sluice: the base transport (%T) returned neither response nor error", base)
	case r.resp != nil && r.resp.Body == nil:
		r.resp.Body = http.NoBody
	}
	if r.err == nil {
		return
	}
	r.err = sealCause(ctx, r.err)
	if r.resp != nil {
		_ = r.resp.Body.Close()
		r.resp = nil
	}
}

type timeoutError time.Duration

func (e timeoutError) Error() string {
	return fmt.Sprintf("sluice: no answer within AttemptTimeout (%v)", time.Duration(e))
}
func (timeoutError) Timeout() bool        { return true }
func (timeoutError) Is(target error) bool { return target == context.DeadlineExceeded }
