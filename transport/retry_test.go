package transport_test

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"testing"
	"testing/synctest"
	"time"

	"github.com/cenkalti/backoff/v4"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sluice/sluice/queue"
	"github.com/sluice/sluice/throttle"
	"github.com/sluice/sluice/transport"
)

var keyed = []string{"Idempotency-Key", "k1"}

func TestWhichOutcomesAreSentAgain(t *testing.T) {
	type row struct {
		first        reply
		safe, unsafe bool // whether a call of that kind is sent again
	}
	rows := map[string]row{
		"429":                   {status(429), true, true},
		"429 with a hint":       {retryAfter("1"), true, true},
		"403 with a hint":       {status(403, "Retry-After", "1"), true, false},
		"503 with a hint":       {status(503, "Retry-After", "1"), true, false},
		"529 with a hint":       {status(529, "Retry-After", "3"), true, false},
		"400 with a hint":       {status(400, "Retry-After", "1"), false, false},
		"202 with a hint":       {status(202, "Retry-After", "1"), false, false},
		"dial refused":          {undialled, true, true},
		"connection reset":      {lost, true, false},
		"connection closed":     {failing(io.EOF), true, false},
		"untrusted certificate": {failing(&tls.CertificateVerificationError{Err: x509.UnknownAuthorityError{}}), false, false},
		"500, do not retry":     {status(500, "Stripe-Should-Retry", "false"), false, false},
		"429, do not retry":     {status(429, "x-should-retry", "false"), false, false},
		"400, retry":            {status(400, "x-should-retry", "true"), true, false},
		"500, retry":            {status(500, "Stripe-Should-Retry", "true"), true, false},
		"200, retry":            {status(200, "x-should-retry", "true"), false, false},
	}
	for _, code := range []int{408, 500, 502, 503, 504} {
		rows[fmt.Sprint(code)] = row{status(code), true, false}
	}
	for _, code := range []int{200, 304, 400, 401, 403, 404, 409, 412, 422, 501} {
		rows[fmt.Sprint(code)] = row{status(code), false, false}
	}
	for name, tc := range rows {
		for line, want := range map[string]bool{"PUT /": tc.safe, "POST /": tc.unsafe} {
			bubble(t, name+"/"+line, func(t *testing.T) {
				r := newRig(t, transport.Config{}, tc.first, status(201))
				assert.Equal(t, want, r.do(t.Context(), line).status == 201)
				assert.Equal(t, want, len(r.attempts) == 2)
				for _, a := range r.attempts {
					assert.Equal(t, "payload", a.body)
					assert.Empty(t, a.Header, "no key is added")
				}
			})
		}
	}
}

func TestWhichCallsAreSafe(t *testing.T) {
	named := transport.Host{IdempotencyHeader: "paypal-request-id"}
	inBody := transport.Host{Idempotent: func(req *http.Request) bool { return req.URL.Path == "/keyed" }}
	billedRoute := transport.Host{Routes: routes{"GET /paid": {Billed: true}}}
	for _, tc := range []struct {
		name   string
		host   transport.Host
		line   string
		header []string
		safe   bool
	}{
		{line: "GET /", safe: true}, {line: "HEAD /", safe: true}, {line: "OPTIONS /", safe: true},
		{line: "TRACE /", safe: true}, {line: "PUT /", safe: true}, {line: "DELETE /", safe: true},
		{line: "POST /"}, {line: "PATCH /"}, {line: "PURGE /"},
		{name: "keyed", line: "POST /", header: keyed, safe: true},
		{name: "keyed", line: "PATCH /", header: []string{"X-Idempotency-Key", "k"}, safe: true},
		{name: "blank key", line: "POST /", header: []string{"Idempotency-Key", " "}},
		{name: "the host's key", host: named, line: "POST /", header: []string{"PayPal-Request-Id", "k"}, safe: true},
		{name: "a key that the host ignores", host: named, line: "POST /", header: keyed},
		{name: "Idempotent", host: inBody, line: "POST /keyed", safe: true},
		{name: "Idempotent", host: inBody, line: "POST /other"},
		{name: "If-None-Match", line: "PUT /", header: []string{"If-None-Match", "*"}},
		{name: "If-Match", line: "DELETE /", header: []string{"If-Match", `"v1"`}},
		{name: "If-Unmodified-Since", line: "PUT /", header: []string{"If-Unmodified-Since", newYear}},
		{name: "If-None-Match", line: "GET /", header: []string{"If-None-Match", `"v1"`}, safe: true},
		{name: "Billed", host: transport.Host{Billed: true}, line: "GET /"},
		{name: "Billed and keyed", host: transport.Host{Billed: true}, line: "POST /", header: keyed},
		{name: "Billed route", host: billedRoute, line: "GET /paid"},
		{name: "Billed route", host: billedRoute, line: "GET /free", safe: true},
	} {
		for failure, first := range map[string]reply{"502": status(502), "lost": lost} {
			bubble(t, tc.line+" "+tc.name+"/"+failure, func(t *testing.T) {
				r := hostRig(t, tc.host, first, ok200)
				r.do(t.Context(), tc.line, tc.header...)
				assert.Equal(t, tc.safe, len(r.sent()) == 2)
			})
		}
	}
}

func TestBilledCallIsSentAgainAfterA429(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := hostRig(t, transport.Host{Billed: true}, retryAfter("2"), ok200)
		r.do(t.Context(), "POST /").answered(t, 200, 2*sec)
		assert.Equal(t, "payload", r.attempts[1].body)
	})
}

func TestConflictIsRetriedOnlyBehindOurOwnAttempt(t *testing.T) {
	for _, tc := range []struct {
		name             string
		script           []reply
		attempts, status int
	}{
		{"after a lost connection", []reply{lost, status(409), ok200}, 3, 200},
		{"after a 504 and a 429", []reply{status(504), retryAfter("1"), status(409), ok200}, 4, 200},
		{"on the first attempt", []reply{status(409), ok200}, 1, 409},
		{"after a 429 alone", []reply{retryAfter("1"), status(409), ok200}, 2, 409},
	} {
		bubble(t, tc.name, func(t *testing.T) {
			r := newRig(t, transport.Config{}, tc.script...)
			assert.Equal(t, tc.status, r.do(t.Context(), "POST /", keyed...).status)
			assert.Len(t, r.attempts, tc.attempts)
			for _, a := range r.attempts {
				assert.Equal(t, headers(keyed...), a.Header)
			}
		})
	}
}

func TestCallerGetsTheLastAttemptThatMayHaveBeenActedOn(t *testing.T) {
	for _, tc := range []struct {
		name      string
		script    []reply
		body      string
		err       error
		maybeSent bool
	}{
		{"always 500", []reply{status(500).saying("db down")}, "db down", nil, true},
		{"502, then 429s", []reply{status(502), retryAfter("1")}, "answer 502", nil, true},
		{"502, 503, then 429s", []reply{status(502), status(503), retryAfter("1")}, "answer 503", nil, true},
		{"502, then no connection", []reply{status(502), lost}, "", errReset, true},
		{"lost, then 429s", []reply{lost, retryAfter("1")}, "", errReset, true},
		{"lost, then a 429 that is too long", []reply{lost, retryAfter("3600")}, "", errReset, true},
		{"502, then 400", []reply{status(502), status(400)}, "answer 400", nil, true},
		{"only 429s", []reply{retryAfter("1"), retryAfter("1").saying("the last")}, "the last", nil, false},
	} {
		bubble(t, tc.name, func(t *testing.T) {
			ctx, receipt := queue.Track(t.Context())
			r := newRig(t, transport.Config{}, tc.script...)
			res := r.do(ctx, "POST /", keyed...)
			assert.ErrorIs(t, res.err, tc.err)
			assert.NoError(t, res.readErr)
			assert.Equal(t, tc.body, res.body)
			assert.Equal(t, tc.maybeSent, receipt.MaybeSent())
			assert.Equal(t, len(r.sent()), receipt.Attempts())
		})
	}
	bubble(t, "a 429 outranks a dial that failed", func(t *testing.T) {
		r := newRig(t, transport.Config{}, retryAfter("1"), undialled)
		assert.Equal(t, "answer 429", r.do(t.Context(), "POST /").body)
		assert.Len(t, r.sent(), 5)
	})
}

func TestRefusedRetryReturnsWhatCameBefore(t *testing.T) {
	bubble(t, "a response", func(t *testing.T) {
		res := hostRig(t, hourly, status(500).saying("db down")).get()
		res.answered(t, 500, 0)
		assert.Equal(t, "db down", res.body)
	})
	bubble(t, "a lost connection", func(t *testing.T) {
		res := hostRig(t, hourly, lost).get()
		assert.ErrorIs(t, res.err, errReset)
		assert.NotErrorIs(t, res.err, queue.ErrTooLate, "a refusal would say that nothing was sent")
	})
	bubble(t, "nothing that left", func(t *testing.T) {
		res := hostRig(t, hourly, undialled).do(t.Context(), "POST /")
		res.refused(t, queue.ErrTooLate, 0)
		assert.ErrorIs(t, res.err, errDial)
	})
}

func TestCallerWhoCancelsGetsTheContextsError(t *testing.T) {
	for name, script := range map[string][]reply{
		"in flight":                   {ok200.after(time.Hour)},
		"in backoff":                  {status(503, "Retry-After", "9")},
		"in the second attempt":       {status(503), ok200.after(time.Hour)},
		"while a body is being saved": {status(503).dripping(time.Hour, "a", "b")},
	} {
		bubble(t, name, func(t *testing.T) {
			ctx, cancel := context.WithCancelCause(t.Context())
			time.AfterFunc(900*ms, func() { cancel(errors.New("the user left")) })
			res := newRig(t, transport.Config{}, script...).do(ctx, "PUT /")
			assert.ErrorIs(t, res.err, context.Canceled)
			assert.Equal(t, 900*ms, res.at)
		})
	}
}

func TestSuccessIsNeverDiscarded(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ctx, cancel := context.WithCancel(t.Context())
		defer cancel()
		r := hostRig(t, transport.Host{MaxInFlight: 1}, status(201).with(func(*http.Response) { cancel() }))
		r.do(ctx, "POST /").answered(t, 201, 0)
	})
}

func TestSingleUseProofIsSentOnce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t, transport.Config{}, retryAfter("5"), ok200)
		r.do(t.Context(), "GET /", "DPoP", "proof").answered(t, 429, 0)
		r.get().answered(t, 200, 5*sec)
	})
}

func TestAttemptsAreBounded(t *testing.T) {
	for setting, want := range map[int]int{0: 5, 1: 1, 2: 2, 8: 8} {
		bubble(t, fmt.Sprint("MaxAttempts ", setting), func(t *testing.T) {
			r := hostRig(t, transport.Host{MaxAttempts: setting}, retryAfter("1"))
			assert.Equal(t, 429, r.get().status)
			assert.Len(t, r.sent(), want)
		})
	}
	bubble(t, "an SDK's own three attempts multiply them", func(t *testing.T) {
		r := newRig(t, transport.Config{}, retryAfter("1"))
		ctx, receipt := queue.Track(t.Context())
		for range 3 {
			r.do(ctx, "GET /")
		}
		assert.Len(t, r.sent(), 15)
		assert.Equal(t, 15, receipt.Attempts())
	})
	bubble(t, "MaxWait counts from the call's arrival", func(t *testing.T) {
		r := hostRig(t, transport.Host{MaxWait: 5 * sec, Backoff: every(sec)}, status(503).after(sec))
		r.get().answered(t, 503, 5*sec)
		assert.Equal(t, times{0, 2 * sec, 4 * sec}, r.sent())
	})
	bubble(t, "NoWait makes no delayed retry", func(t *testing.T) {
		hostRig(t, transport.Host{MaxWait: queue.NoWait}, status(503), ok200).get().answered(t, 503, 0)
	})
}

func TestBackoff(t *testing.T) {
	bubble(t, "by default it doubles up to 30 s, and jitter only adds", func(t *testing.T) {
		r := hostRig(t, transport.Host{MaxAttempts: 10, MaxWait: queue.Forever}, status(503))
		r.get()
		sent := r.sent()
		require.Len(t, sent, 10)
		for i := range 9 {
			least := min(250*ms<<i, 30*sec)
			assert.GreaterOrEqual(t, sent[i+1]-sent[i], least)
			assert.LessOrEqual(t, sent[i+1]-sent[i], least*3/2)
		}
	})
	bubble(t, "calls that fail together spread out", func(t *testing.T) {
		r := hostRig(t, transport.Host{MaxAttempts: 2}, status(503))
		ends := map[time.Duration]bool{}
		for _, res := range r.crowd(t.Context(), 5, "GET /")() {
			ends[res.at] = true
		}
		assert.Greater(t, len(ends), 3)
	})
	bubble(t, "the larger of hint and backoff holds", func(t *testing.T) {
		r := hostRig(t, transport.Host{Backoff: every(3 * sec)}, status(503, "Retry-After", "1"), status(503, "Retry-After", "7"), ok200)
		r.get()
		assert.Equal(t, times{0, 3 * sec, 10 * sec}, r.sent())
	})
	bubble(t, "each call that retries has its own schedule, which may stop it", func(t *testing.T) {
		made := 0
		r := hostRig(t, transport.Host{Backoff: func() backoff.BackOff {
			made++
			return backoff.WithMaxRetries(backoff.NewConstantBackOff(sec), 2)
		}}, ok200, status(503))
		r.get().answered(t, 200, 0)
		r.get().answered(t, 503, 2*sec)
		r.get().answered(t, 503, 4*sec)
		assert.Equal(t, 2, made)
	})
}

func TestEveryAttemptPaysAndGoesAheadOfNewerCalls(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := hostRig(t, transport.Host{Limit: throttle.Leaky(1, sec)}, status(503).after(100*ms), ok200)
		old, newer := r.begin(t.Context(), "GET /old"), r.begin(t.Context(), "GET /newer")
		old().answered(t, 200, sec)
		newer().answered(t, 200, 2*sec)
	})
}

// With learning, the circuit breaker would hold these calls before they had spent the budget.
func TestRetryBudget(t *testing.T) {
	const calls = 500
	for name, failure := range map[string]reply{"500": status(500), "lost": lost} {
		bubble(t, "a tenth of calls and a floor/"+name, func(t *testing.T) {
			r := hostRig(t, transport.Host{NoLearning: true}, failure)
			for range calls {
				r.do(t.Context(), "PUT /")
			}
			assert.InDelta(t, calls/10, len(r.sent())-calls, 10)
		})
	}
	bubble(t, "a call that got no connection draws on none", func(t *testing.T) {
		r := hostRig(t, transport.Host{NoLearning: true}, undialled)
		for range calls {
			r.do(t.Context(), "PUT /")
		}
		assert.Len(t, r.sent(), 5*calls)
	})
	bubble(t, "one host's outage leaves another's alone, and a quiet spell restores it", func(t *testing.T) {
		r := hostRig(t, transport.Host{NoLearning: true}, status(500))
		attempts := func(line string) int {
			ctx, receipt := queue.Track(t.Context())
			r.do(ctx, line)
			return receipt.Attempts()
		}
		r.crowd(t.Context(), 50, "GET /")()
		assert.LessOrEqual(t, attempts("GET /"), 2)
		assert.Equal(t, 5, attempts("GET https://other.test/"))
		time.Sleep(5 * time.Minute)
		assert.Equal(t, 5, attempts("GET /"))
	})
	bubble(t, "429s do not draw on it", func(t *testing.T) {
		r := hostRig(t, transport.Host{NoLearning: true}, status(429))
		r.crowd(t.Context(), 50, "GET /")()
		assert.Len(t, r.sent(), 250)
	})
}

func TestACancelledCallGivesItsCause(t *testing.T) {
	errShutdown := errors.New("the job is shutting down")
	for name, script := range map[string]reply{"while it waits": retryAfter("30"), "in flight": ok200.after(time.Minute)} {
		bubble(t, name, func(t *testing.T) {
			ctx, cancel := context.WithCancelCause(t.Context())
			time.AfterFunc(sec, func() { cancel(errShutdown) })
			err := newRig(t, transport.Config{}, script).do(ctx, "GET /").err
			assert.ErrorIs(t, err, context.Canceled)
			assert.ErrorIs(t, err, errShutdown)
		})
	}
}

func TestADeadlineWithACauseIsATimeout(t *testing.T) {
	ctx, cancel := context.WithTimeoutCause(t.Context(), 0, errors.New("the job took too long"))
	defer cancel()
	client := &http.Client{Transport: mustNew(t, transport.Config{Base: ok200})}
	assert.True(t, os.IsTimeout(fetch(client, request(ctx, "GET /")).err))
}
