package transport

import (
	"context"
	"net/http"
	"net/url"
	"strings"
	"time"

	"github.com/hashicorp/go-retryablehttp"

	"github.com/sluice/sluice/internal/answer"
	"github.com/sluice/sluice/internal/header"
	"github.com/sluice/sluice/queue"
	"github.com/sluice/sluice/throttle"
)

// An Answer is what an attempt came to, as Host.Classify sees it.
//
// For a gRPC call, Response is a 200 with no body, whose Header has the answer's metadata
// and trailers. If the call ended in an error, Err is set as well.
type Answer struct {
	Request *http.Request
	// Response is nil if the attempt failed with Err. Read its body only through Peek.
	Response *http.Response
	Err      error
	// Attempt counts from 1.
	Attempt int
}

// A Verdict decides two things apart: whether to send a call again, and whom to
// slow. The zero Verdict returns the answer and slows nobody.
type Verdict struct {
	// Retry asks for another attempt. Unless Rejected is set too, that is made only
	// if the call is safe to repeat, and it draws on the retry budget.
	Retry bool
	// Rejected says that the downstream did nothing with the call, as with a 429.
	// Then any method may be sent again, and its units are refunded.
	Rejected bool
	// Slow says whom to pause for After or, if that is zero, to slow down.
	Slow Scope
	// After is the server's hint. The call is never sent again sooner. If it is
	// zero, Slow is set and the headers show a spent quota, its reset serves.
	After time.Duration
}

// A Scope is whom a [Verdict] slows.
type Scope uint8

const (
	// SlowNobody leaves other calls alone.
	SlowNobody Scope = iota
	// SlowRoute slows the call's route, or its queue if it has no route.
	SlowRoute
	// SlowQueue slows the call's host, or its key if the host has keys. In a default
	// verdict it is an upper bound: only as much is slowed as the evidence reaches.
	SlowQueue
)

// judge turns an attempt's result into an outcome, and reports that.
func (c *call) judge(ctx context.Context, r *result) {
	o := queue.Outcome{Err: r.err}
	if r.resp != nil {
		o.Status = r.resp.StatusCode
	}
	switch {
	case r.resp == nil, c.admitted.Layout == 0 && header.IsSilent(r.resp.Header):
		c.conclude(ctx, r, false, &o)
		c.Report(ctx, o, nil)
	case c.admitted.Layout == 0:
		c.judgeInFull(ctx, r, false, &o)
	default:
		c.judgeByCounts(ctx, r, &o)
	}
}

// judgeByCounts is judge while an answer's quotas are far from spent. Of a success whose headers
// look like the last one's, it reads only the remaining counts.
func (c *call) judgeByCounts(ctx context.Context, r *result, o *queue.Outcome) {
	h := r.resp.Header
	counts, isUsual := header.Layout(c.admitted.Layout).Counts(h, make([]int64, 0, header.MaxQuotas))
	isUsual = isUsual && o.Status < http.StatusBadRequest && (!c.host.mayObject(c.req) || !header.HasHint(h))
	if isUsual {
		c.conclude(ctx, r, false, o)
		if o.Result == queue.ResultDone && !o.Slow && c.ReportCounts(counts) {
			return
		}
	}
	c.judgeInFull(ctx, r, isUsual, o)
}

// judgeInFull is judge for an answer whose headers all have to be read.
func (c *call) judgeInFull(ctx context.Context, r *result, isConcluded bool, o *queue.Outcome) {
	quotas, layout, hasHint := header.Read(r.resp.Header, time.Now, make([]throttle.Quota, 0, header.MaxQuotas))
	if !isConcluded {
		c.conclude(ctx, r, hasHint, o)
	}
	o.Layout = uint64(layout)
	c.Report(ctx, *o, quotas)
}

// conclude completes o, which comes with its Status and Err.
func (c *call) conclude(ctx context.Context, r *result, hasHint bool, o *queue.Outcome) {
	if r.err == nil && o.Status < http.StatusBadRequest && !hasHint && !c.host.mayObject(c.req) {
		return // it is a plain success
	}
	v := c.defaultVerdict(ctx, r, hasHint)
	if o.Status >= http.StatusBadRequest {
		v.Retry = serverSays(r.resp.Header, v.Retry)
	}
	c.decide(r, v, c.admitted.Number, o)
	o.Retry = o.Retry && (!hasBody(c.req) || c.req.GetBody != nil) // a body that was streamed is gone
	if o.Retry && c.hook != nil {
		plan := c.hook(ctx, c.host, c.admitted.Counted, r.resp, r.err)
		o.Retry, o.MaxAttempts, o.Backoff, c.prepareRetry = plan.retry, plan.maxAttempts, plan.backoff, plan.prepare
	}
}

// decide gives the host's classifier its say on a default verdict. It then sets r.acted,
// and completes o, which comes with its Status and Err.
func (c *subject) decide(r *result, v Verdict, attempt int, o *queue.Outcome) {
	guessed := v.Slow
	if c.host.Classify != nil {
		v = c.host.Classify(&Answer{Request: c.req, Response: r.resp, Err: r.err, Attempt: attempt}, v)
		v.Retry = v.Retry && (r.resp == nil || serverSays(r.resp.Header, true))
	}
	stated := v.Slow != guessed
	r.acted = !v.Rejected || r.replayed
	o.After = max(v.After, 0)
	o.Slow, o.OnRoute, o.OnQueue = v.Slow != SlowNobody, v.Slow == SlowRoute, v.Slow == SlowQueue && stated
	switch {
	case !r.acted && o.Err != nil:
		o.Result = queue.ResultNotSent
	case !r.acted:
		o.Result = queue.ResultThrottled
	case o.Err != nil || v.Retry || o.Status >= http.StatusInternalServerError:
		o.Result = queue.ResultFailed
	}
	o.Busy = o.Status == http.StatusServiceUnavailable && v.Retry && !o.Slow
	o.Retry = v.Retry && c.mayRepeat(r)
}

// throttledScope returns whom a throttle slows by default.
func (c *subject) throttledScope() Scope {
	if c.route.TakesThrottles() {
		return SlowRoute
	}
	return SlowQueue
}

func (c *call) defaultVerdict(ctx context.Context, r *result, hasHint bool) Verdict {
	if r.err != nil {
		// The policy spots permanent errors only inside a *url.Error.
		transient, _ := retryablehttp.DefaultRetryPolicy(ctx, nil, &url.Error{Err: r.err})
		return Verdict{Retry: transient && !isRefusal(r.err) && !isInvalid(r.err), Rejected: !r.acted}
	}
	status := r.resp.StatusCode
	if status < http.StatusBadRequest {
		var v Verdict
		if hasHint && c.host.Classify != nil { // only a classifier has a use for a success's hint
			v.After, _ = header.RetryAfter(r.resp.Header, time.Now)
		}
		return v
	}
	said := answer.Read(r.resp, time.Now(), func() []byte { return glance(ctx, r.resp) })
	v := Verdict{Rejected: said.Rejected, After: said.Wait}
	switch {
	case said.Kind == answer.Final:
	case said.Kind == answer.Throttled:
		v.Retry, v.Slow = true, c.throttledScope()
	case said.Kind == answer.Locked, status == http.StatusRequestTimeout:
		v.Retry = true
	case status == http.StatusConflict:
		// After an attempt that may have arrived, this is that attempt still running.
		v.Retry = (c.kept.acted || r.replayed) && c.keyed()
	default:
		v.Retry, _ = retryablehttp.DefaultRetryPolicy(context.Background(), r.resp, nil)
	}
	return v
}

// serverSays returns a server's own word on retrying, if it has one.
func serverSays(h http.Header, otherwise bool) bool {
	for _, name := range [...]string{"Stripe-Should-Retry", "X-Should-Retry"} {
		if value := h.Get(name); strings.EqualFold(value, "true") || strings.EqualFold(value, "false") {
			return strings.EqualFold(value, "true")
		}
	}
	return otherwise
}
