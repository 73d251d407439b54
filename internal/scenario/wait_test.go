package scenario

import (
	"context"
	"errors"
	"net/http"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sluice/sluice/queue"
	"github.com/sluice/sluice/throttle"
	"github.com/sluice/sluice/transport"
)

const defaultWait = 90 * time.Second

var oneASecond = throttle.Leaky(1, time.Second)

// allAtOnce starts n calls to distinct URLs, and returns every call of the run once all have ended.
func (r *run) allAtOnce(n int) []*call {
	for i := range n {
		r.start(request{role: limited, target: withID("GET /v1/items", i)})
	}
	return r.wait()
}

// servedOrRefused returns how many calls were served, and checks that the rest were refused, unsent, for that reason.
func servedOrRefused(t *testing.T, calls []*call, reason error) (served int) {
	t.Helper()
	for _, c := range calls {
		switch {
		case c.served():
			served++
		case len(c.attempts) > 0 || !errors.Is(c.err, reason):
			t.Fatalf("want a call that fails to be refused unsent with %q: %v", reason, c)
		}
	}
	return served
}

func allServed(t *testing.T, r *run) {
	t.Helper()
	f := r.figures()
	if f.Failed > 0 {
		t.Errorf("want no call to fail: %v", f)
	}
}

func withMaxWait(d time.Duration) credential {
	return withContext(func(ctx context.Context, _ *call) context.Context { return queue.WithMaxWait(ctx, d) })
}

// dueIn gives each call a deadline, after signing it.
func dueIn(t *testing.T, d time.Duration, sign credential) credential {
	return func(req *http.Request, c *call) {
		sign(req, c)
		ctx, cancel := context.WithTimeout(req.Context(), d)
		t.Cleanup(cancel)
		*req = *req.WithContext(ctx)
	}
}

// fromAHandler gives each call the context of a request that an http.Server is serving.
var fromAHandler = withContext(func(ctx context.Context, _ *call) context.Context {
	return context.WithValue(ctx, http.ServerContextKey, &http.Server{})
})

const amzDate = "20060102T150405Z"

func signedInHeaders(req *http.Request, c *call) {
	req.Header.Set("X-Amz-Date", time.Now().UTC().Format(amzDate))
	req.Header.Set("Authorization", "AWS4-HMAC-SHA256 Credential=AKIDEXAMPLE/20000101/us-east-1/s3/aws4_request, "+
		"SignedHeaders=host;x-amz-date, Signature="+token("sig", c.id))
}

func signedInQuery(req *http.Request, c *call) {
	addQuery(req, "X-Amz-Algorithm", "AWS4-HMAC-SHA256")
	addQuery(req, "X-Amz-Credential", "AKIDEXAMPLE/20000101/us-east-1/s3/aws4_request")
	addQuery(req, "X-Amz-Date", time.Now().UTC().Format(amzDate))
	addQuery(req, "X-Amz-Expires", "900")
	addQuery(req, "X-Amz-Signature", token("sig", c.id))
}

// Each backlog here takes about 200 s to clear.
func TestTheDefaultWaitOutlastsABacklogThatMoves(t *testing.T) {
	slow := func(_ *call, a *answer) { a.latency = time.Second }
	for name, c := range map[string]struct {
		host  transport.Host
		rules []rule
	}{
		"a limit":                       {host: transport.Host{Limit: oneASecond}},
		"a limit with gaps of a minute": {host: transport.Host{Limit: throttle.Window(50, time.Minute)}},
		"a route's limit":               {host: transport.Host{Routes: map[string]transport.Route{"GET /v1/items/{id}": {Limit: oneASecond}}}},
		"MaxInFlight":                   {transport.Host{MaxInFlight: 1}, []rule{slow}},
		"a published quota":             {rules: []rule{limit{algorithm: fixedWindow, size: 50, period: time.Minute, hint: true, headers: gitHubHeaders}.rule()}},
		"a learned pace":                {rules: []rule{limit{algorithm: bucket, size: 10, period: 10 * time.Second}.rule()}},
	} {
		inBubble(t, name, func(t *testing.T) {
			r := newRun(sluice(t, c.host), Conditions{})
			r.provide(c.rules...)
			r.allAtOnce(200)
			allServed(t, r)
			assert.Greater(t, r.now(), defaultWait)
		})
	}
}

func TestTheDefaultWaitEndsNinetySecondsIntoAStall(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const stallsAt = 50 * time.Second
		r := newRun(sluice(t, transport.Host{MaxInFlight: 1}), Conditions{})
		r.provide(func(_ *call, a *answer) {
			a.latency = time.Second
			if r.now() >= stallsAt {
				a.latency = 4 * time.Minute
			}
		})
		calls := r.allAtOnce(100)

		assert.Equal(t, 51, servedOrRefused(t, calls, queue.ErrTooLate))
		for _, c := range calls {
			if !c.served() {
				require.InDelta(t, (stallsAt + defaultWait).Seconds(), c.end.Seconds(), 1, "%v", c)
			}
		}
	})
}

func TestACallIsRefusedAtOnceIfAStallIsCertain(t *testing.T) {
	for name, c := range map[string]struct {
		host  transport.Host
		rules []rule
	}{
		"the next call may go in two minutes":   {host: transport.Host{Limit: throttle.Leaky(1, 2*time.Minute)}},
		"the provider says to wait two minutes": {rules: []rule{refuse(http.StatusTooManyRequests, 2*time.Minute)}},
	} {
		inBubble(t, name, func(t *testing.T) {
			r := newRun(sluice(t, c.host), Conditions{})
			r.provide(c.rules...)
			r.do(request{target: "GET /v1/report"})
			second := r.do(request{target: "GET /v1/report"})
			assert.ErrorIs(t, second.err, queue.ErrTooLate)
			assert.Equal(t, second.start, second.end)
		})
	}
}

func TestCallsOfAHigherPriorityDoNotExtendTheDefaultWait(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRun(sluice(t, transport.Host{Limit: oneASecond}), Conditions{})
		r.credential = withContext(func(ctx context.Context, c *call) context.Context {
			if isDoomed(c) {
				return queue.WithPriority(ctx, queue.Low)
			}
			return ctx
		})
		r.pool(5, 4*time.Minute, same(request{role: limited, target: "GET /v1/orders"}))
		r.sleepUntil(time.Second)
		starved := r.do(request{role: doomed, target: "GET /v1/report"})

		assert.ErrorIs(t, starved.err, queue.ErrTooLate)
		assert.LessOrEqual(t, starved.end-starved.start, defaultWait)
		allServed(t, r)
	})
}

// Sluice keeps sending calls to test a host that refuses them all. If those
// counted as progress, the backlog would wait until every call had been a test.
func TestTestsOfAHostDoNotExtendTheDefaultWait(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRun(unconfigured(t), Conditions{})
		r.provide(bare429)
		for _, c := range r.allAtOnce(200) {
			require.Less(t, c.end, 2*defaultWait, "%v", c)
		}
	})
}

func TestCapacityBoundsABacklogThatMoves(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRun(sluice(t, transport.Host{Limit: oneASecond, Capacity: 150}), Conditions{})
		assert.Equal(t, 150, servedOrRefused(t, r.allAtOnce(200), queue.ErrFull))
	})
}

func TestSomeCallsKeepAPlainBoundInABacklogThatMoves(t *testing.T) {
	for name, c := range map[string]struct {
		maxWait time.Duration
		sign    credential
		bound   time.Duration
	}{
		"a MaxWait of 90 s":            {defaultWait, bearer, defaultWait},
		"a shorter MaxWait":            {30 * time.Second, bearer, 30 * time.Second},
		"a longer MaxWait":             {150 * time.Second, bearer, 150 * time.Second},
		"a MaxWait in the context":     {0, withMaxWait(defaultWait), defaultWait},
		"a request signed with a time": {0, signedInHeaders, defaultWait},
		"a URL signed with a time":     {0, signedInQuery, defaultWait},
		"a server's handler":           {0, fromAHandler, defaultWait},
		"a handler with a MaxWait":     {150 * time.Second, fromAHandler, 150 * time.Second},
	} {
		inBubble(t, name, func(t *testing.T) {
			r := newRun(sluice(t, transport.Host{Limit: oneASecond, MaxWait: c.maxWait}), Conditions{})
			r.credential = c.sign
			served := servedOrRefused(t, r.allAtOnce(200), queue.ErrTooLate)
			assert.Equal(t, int(c.bound/time.Second), served)
			assert.Less(t, r.now(), c.bound)
		})
	}
}

func TestADeadlineIsTheOnlyBoundInABacklogThatMoves(t *testing.T) {
	for name, sign := range map[string]credential{"a job": bearer, "a server's handler": fromAHandler} {
		inBubble(t, name, func(t *testing.T) {
			r := newRun(sluice(t, transport.Host{Limit: oneASecond}), Conditions{})
			r.credential = dueIn(t, 149500*time.Millisecond, sign)
			assert.Equal(t, 150, servedOrRefused(t, r.allAtOnce(200), context.DeadlineExceeded))
		})
	}
}

// ordinaryBackoff is more than the four waits of the default schedule, with their jitter, and five answers.
const ordinaryBackoff = 7 * time.Second

// lastAttempt checks that a call had its five attempts and got the last answer. It returns how long after the first the last left.
func lastAttempt(t *testing.T, c *call) time.Duration {
	t.Helper()
	require.Len(t, c.attempts, 5, "%v", c)
	require.NoError(t, c.err)
	return c.attempts[4].sent - c.attempts[0].sent
}

func TestALoneCallSpreadsItsAttemptsOverTheWait(t *testing.T) {
	for name, d := range map[string]dialect{"429": only429, "Google's 403": google403("rateLimitExceeded"), "AWS's 400": awsJSON("ThrottlingException")} {
		for _, target := range []string{"GET /v1/report", "POST /v1/reports"} {
			inBubble(t, name+", "+target[:4], func(t *testing.T) {
				r, spent := newRun(worded(unconfigured(t)), Conditions{}), newCounter(limit{algorithm: fixedWindow, size: 1, period: time.Hour, spent: 1})
				r.provide(func(_ *call, a *answer) { d.say(spent.take(), a) })
				last := lastAttempt(t, r.do(request{target: target}))
				assert.Greater(t, last, time.Minute)
				assert.LessOrEqual(t, last, defaultWait)
			})
		}
	}
}

func TestALoneCallsAttemptsStayWithinItsOwnBound(t *testing.T) {
	const bound = 20 * time.Second
	for name, sign := range map[string]func(*testing.T) credential{
		"a MaxWait":  func(*testing.T) credential { return withMaxWait(bound) },
		"a deadline": func(t *testing.T) credential { return dueIn(t, bound, bearer) },
	} {
		inBubble(t, name, func(t *testing.T) {
			r := newRun(unconfigured(t), Conditions{})
			r.credential = sign(t)
			r.provide(bare429)
			assert.LessOrEqual(t, lastAttempt(t, r.do(request{target: "GET /v1/report"})), bound)
		})
	}
}

func TestAHandlersAttemptsAreNotSpread(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRun(unconfigured(t), Conditions{})
		r.credential = fromAHandler
		r.provide(bare429)
		assert.Less(t, lastAttempt(t, r.do(request{target: "GET /v1/report"})), ordinaryBackoff)
	})
}

func TestACallsAttemptsAreNotSpreadWhileOthersPass(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRun(unconfigured(t), Conditions{})
		r.provide(only(isDoomed, bare429))
		r.steady(10, 20*time.Second, func(i int) request { return request{target: withID("GET /v1/items", i)} })
		r.sleepUntil(time.Second)
		assert.Less(t, lastAttempt(t, r.do(request{role: doomed, target: "GET /v1/items/7"})), ordinaryBackoff)
		allServed(t, r)
	})
}
