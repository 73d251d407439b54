package transport

import (
	"context"
	"net/http"
	"net/url"
	"strings"
	"time"

	"github.com/hashicorp/go-retryablehttp"

	"github.com/sluice/sluice/internal/header"
	"github.com/sluice/sluice/internal/learn"
	"github.com/sluice/sluice/internal/sched"
)

// An Answer is what an attempt came to, as Host.Classify sees it.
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
	SlowNobody = Scope(sched.SlowNobody)
	// SlowRoute slows the call's route, or its queue if it has no route.
	SlowRoute = Scope(sched.SlowRoute)
	// SlowQueue slows the call's host, or its key if the host has keys.
	SlowQueue = Scope(sched.SlowQueue)
)

// judge reaches the verdict on an attempt, and tells the queue.
func (c *call) judge(ctx context.Context, o *outcome) Verdict {
	var (
		room     [8]learn.Reading
		readings []learn.Reading
		hint     time.Duration
		hinted   bool
		spentFor time.Duration
	)
	if o.resp != nil {
		readings = header.Quotas(o.resp.Header, time.Now, room[:0])
		if o.resp.StatusCode >= http.StatusBadRequest || c.host.Classify != nil {
			hint, hinted = header.RetryAfter(o.resp.Header, time.Now())
			spentFor = header.SpentFor(readings)
		}
	}
	v := c.defaultVerdict(ctx, o, hint, hinted)
	if o.resp != nil && o.resp.StatusCode >= http.StatusBadRequest {
		v.Retry = serverSays(o.resp.Header, v.Retry)
	}
	if c.host.Classify != nil {
		v = c.host.Classify(&Answer{Request: c.req, Response: o.resp, Err: o.err, Attempt: c.Attempts}, v)
		v.After = max(v.After, 0)
		v.Retry = v.Retry && (o.resp == nil || serverSays(o.resp.Header, true))
	}

	a := sched.Answer{Heard: o.resp != nil, Slow: sched.Scope(v.Slow), After: v.After, Readings: readings}
	if v.Slow != SlowNobody && spentFor > 0 {
		// What is learned of the quota holds back the calls that spend it, and no
		// others. Only without learning is its reset a pause.
		if a.Explained = true; v.After == 0 {
			if v.After = spentFor; c.host.NoLearning {
				a.After = spentFor
			}
		}
	}
	o.acted = !v.Rejected || o.replayed
	if a.Acted = o.acted; a.Heard {
		a.Status = o.resp.StatusCode
		a.Target = hash(c.req.Method, c.req.URL.Path, c.req.URL.RawQuery)
	}
	c.Answered(ctx, &a)
	return v
}

func (c *call) defaultVerdict(ctx context.Context, o *outcome, hint time.Duration, hinted bool) Verdict {
	if o.err != nil {
		// The policy spots permanent errors only inside a *url.Error.
		transient, _ := retryablehttp.DefaultRetryPolicy(ctx, nil, &url.Error{Err: o.err})
		return Verdict{Retry: transient && !isRefusal(o.err), Rejected: !o.acted}
	}
	switch status := o.resp.StatusCode; {
	case status < http.StatusBadRequest:
		return Verdict{After: hint}
	case status == http.StatusTooManyRequests, status == http.StatusForbidden && hinted:
		v := Verdict{Retry: true, Rejected: true, Slow: SlowQueue, After: hint}
		if c.Route != nil && !c.Route.Limit.IsZero() {
			v.Slow = SlowRoute
		}
		return v
	case status == http.StatusRequestTimeout:
		return Verdict{Retry: true, After: hint}
	case status == http.StatusConflict:
		// After an attempt that may have arrived, this is that attempt still running.
		return Verdict{Retry: (c.kept.acted || o.replayed) && c.keyed(), After: hint}
	}
	transient, _ := retryablehttp.DefaultRetryPolicy(context.Background(), o.resp, nil)
	return Verdict{Retry: transient, After: hint}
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
