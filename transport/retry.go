package transport

import (
	"cmp"
	"context"
	"errors"
	"net"
	"net/http"
	"strings"
	"time"

	"github.com/cenkalti/backoff/v4"

	"github.com/sluice/sluice/internal/retrywait"
	"github.com/sluice/sluice/internal/sched"
)

const (
	defaultAttempts = 5
	keyHeader       = "Idempotency-Key"
	xKeyHeader      = "X-Idempotency-Key"
)

// retry reports whether to go round again. If so it has ended this attempt, and
// kept its outcome in case no better one comes.
func (c *call) retry(ctx context.Context, o *outcome, v Verdict) bool {
	if !v.Retry || !c.mayRepeat(ctx, o) {
		return false
	}
	delay := c.nextBackOff(o.resp)
	if delay == backoff.Stop {
		return false
	}
	event := sched.Event{Kind: sched.EventRetry, Wait: max(delay, v.After, 0)}
	if o.resp != nil {
		event.Status = o.resp.StatusCode
	} else if op, ok := errors.AsType[*net.OpError](o.err); ok {
		event.Err = op // any other error may quote the URL
	}
	// Being turned away is no failure: the pause or the pace already limits those.
	failure := o.resp == nil || !v.Rejected
	if !c.Retry(ctx, event.Wait, failure) || !o.keep(ctx, c.req.Method) {
		return false
	}
	if c.Finish(); o.outranks(&c.kept) {
		c.kept = *o
	}
	*o = outcome{}
	c.Emit(ctx, event)
	return true
}

// mayRepeat applies the rules that no verdict can overrule.
func (c *call) mayRepeat(ctx context.Context, o *outcome) bool {
	req := c.req
	switch {
	case c.Attempts >= c.maxAttempts() || ctx.Err() != nil:
		return false
	case hasBody(req) && req.GetBody == nil:
		return false
	case hasHeader(req, "DPoP") && (o.acted || o.resp != nil):
		return false // the server has seen this single-use proof
	case o.acted && !c.safe():
		return false
	}
	return c.sender.retrier.allows(ctx, o)
}

func (c *call) maxAttempts() int {
	if r := c.sender.retrier; r != nil {
		return min(r.attempts, cmp.Or(c.host.MaxAttempts, r.attempts))
	}
	return cmp.Or(c.host.MaxAttempts, defaultAttempts)
}

// safe reports whether the call may be repeated after it may have been acted on.
func (c *call) safe() bool {
	req := c.req
	switch {
	case c.billed():
		return false
	case isRead(req.Method):
		return true
	case hasHeader(req, "If-Match") || hasHeader(req, "If-None-Match") || hasHeader(req, "If-Unmodified-Since"):
		return false // a repeat would turn its own success into a 412
	}
	return req.Method == http.MethodPut || req.Method == http.MethodDelete || c.keyed()
}

func (c *call) keyed() bool {
	if c.host.Idempotent != nil && c.host.Idempotent(c.req) {
		return true
	}
	if name := c.host.IdempotencyHeader; name != "" {
		return hasHeader(c.req, name)
	}
	return hasHeader(c.req, keyHeader) || hasHeader(c.req, xKeyHeader)
}

func isRead(method string) bool {
	switch method {
	case "", http.MethodGet, http.MethodHead, http.MethodOptions, http.MethodTrace:
		return true
	}
	return false
}

func hasHeader(req *http.Request, name string) bool {
	return strings.TrimSpace(headerValue(req, name)) != ""
}

func (c *call) nextBackOff(resp *http.Response) time.Duration {
	if r := c.sender.retrier; r != nil && r.backoff != nil && c.host.Backoff == nil {
		return max(0, r.backoff(r.waitMin, r.waitMax, c.Attempts-1, resp))
	}
	if c.schedule == nil {
		if c.host.Backoff != nil {
			c.schedule = c.host.Backoff()
		}
		if c.schedule == nil {
			c.schedule = retrywait.Schedule{}.New()
		}
		c.schedule.Reset()
	}
	return c.schedule.NextBackOff()
}
