package transport_test

import (
	"context"
	"fmt"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sluice/sluice/queue"
	"github.com/sluice/sluice/throttle"
	"github.com/sluice/sluice/transport"
	"github.com/sluice/sluice/transport/transporttest"
)

// once makes one attempt a call and learns nothing, so that a pause shows alone.
func once(h transport.Host) transport.Host {
	h.MaxAttempts, h.NoLearning = 1, true
	return h
}

func TestWhomAnAnswerPauses(t *testing.T) {
	host := once(transport.Host{
		Key:    transport.KeyByHeader("Account"),
		Routes: routes{"/limited": {Limit: throttle.Token(100, sec, 100)}, "/dear": {Cost: 2}},
	})
	for _, tc := range []struct {
		name, line    string
		answer        reply
		itself, queue bool
	}{
		{"429", "GET /", retryAfter("5"), true, true},
		{"403", "GET /", status(403, "Retry-After", "5"), true, true},
		{"429 on a route with a limit", "GET /limited", retryAfter("5"), true, false},
		{"429 on a route with none", "GET /dear", retryAfter("5"), true, true},
		{"429 that is not to be retried", "GET /", status(429, "Retry-After", "5", "X-Should-Retry", "false"), true, true},
		{"503", "GET /", status(503, "Retry-After", "5"), true, true},
		{"502", "GET /", status(502, "Retry-After", "5"), false, false},
		{"202", "GET /", status(202, "Retry-After", "5"), false, false},
	} {
		bubble(t, tc.name, func(t *testing.T) {
			r := hostRig(t, host, tc.answer, ok200)
			r.do(t.Context(), tc.line)
			r.until(5*sec - 1)
			assert.Equal(t, tc.itself, !r.passes(tc.line))
			assert.Equal(t, tc.queue, !r.passes("GET /elsewhere"))
			assert.True(t, r.passes(tc.line, "Account", "other"))
			assert.True(t, r.passes("GET https://other.test/"))
			r.until(5 * sec)
			assert.True(t, r.passes(tc.line))
		})
	}
}

func TestPauseIsOnlyEverExtended(t *testing.T) {
	for second, want := range map[string]time.Duration{"2": 10 * sec, "20": 21 * sec} {
		bubble(t, "then "+second, func(t *testing.T) {
			r := hostRig(t, once(transport.Host{}), retryAfter(second).after(sec), retryAfter("10"), ok200)
			r.crowd(t.Context(), 3, "GET /")()[2].answered(t, 200, want)
		})
	}
}

func TestPauseOutlivesTheCallerWhoMetIt(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t, transport.Config{}, retryAfter("1"), ok200)
		res := r.do(cancelledAfter(t, 50*ms), "GET /")
		assert.ErrorIs(t, res.err, context.Canceled)
		assert.Equal(t, 50*ms, res.at)
		r.get().answered(t, 200, sec)
	})
}

func TestPauseRefusesWaitersAsSoonAsItIsKnown(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := hostRig(t, once(transport.Host{Limit: throttle.Leaky(1, sec)}), retryAfter("30").after(100*ms), ok200)
		r.begin(t.Context(), "GET /")
		hurried, patient := r.begin(within(t, 10*sec), "POST /"), r.begin(t.Context(), "POST /")
		refusal := hurried().refused(t, context.DeadlineExceeded, 100*ms)
		assert.Equal(t, "pause", refusal.HeldBy)
		assert.Equal(t, 30*sec, refusal.RetryAfter)
		patient().answered(t, 200, 30100*ms)
	})
}

func TestNoCreditBuildsInAPause(t *testing.T) {
	for name, limit := range map[string]throttle.Limit{"Leaky": throttle.Leaky(1, sec), "Token": throttle.Token(1, sec, 5)} {
		bubble(t, name, func(t *testing.T) {
			r := hostRig(t, once(transport.Host{Limit: limit}), retryAfter("20"), ok200)
			r.do(queue.WithCost(t.Context(), 5), "GET /")
			r.crowd(t.Context(), 4, "GET /")()
			sent := r.sent()
			require.Len(t, sent, 5)
			assert.Equal(t, times{20 * sec, 21 * sec, 22 * sec, 23 * sec}, sent[1:])
		})
	}
}

func TestOneCallGoesFirstAfterAPause(t *testing.T) {
	for _, tc := range []struct {
		name  string
		probe reply
		rest  time.Duration
	}{
		{"the rest follow its answer", ok200.after(300 * ms), 5300 * ms},
		{"or its failure", lost.after(300 * ms), 5300 * ms},
		{"or a short while", ok200.after(time.Minute), 6 * sec},
		{"but not another 429", retryAfter("5").after(300 * ms), 10300 * ms},
	} {
		bubble(t, tc.name, func(t *testing.T) {
			r := hostRig(t, once(transport.Host{}), retryAfter("5"), tc.probe, ok200)
			r.crowd(t.Context(), 4, "GET /")()
			assert.Equal(t, times{0, 5 * sec, tc.rest, tc.rest}, r.sent())
		})
	}
}

func TestNothingIsSentIntoABan(t *testing.T) {
	for _, limit := range []throttle.Limit{throttle.Leaky(50, sec), throttle.Token(50, sec, 5), throttle.Window(5, 100*ms)} {
		bubble(t, fmt.Sprint(limit), func(t *testing.T) {
			p := transporttest.New(transporttest.Config{RetryAfter: true})
			r := hostRig(t, transport.Host{Limit: limit}, p.RoundTrip)
			all := r.crowd(t.Context(), 300, "GET /")
			r.until(1010 * ms)
			p.Ban(6 * sec)
			for _, res := range all() {
				require.NoError(t, res.err, "at %v", res.at)
				require.Equal(t, 200, res.status)
			}
			assert.LessOrEqual(t, len(p.Arrivals()), 305, "only calls that left together may meet the ban")
		})
	}
}

func TestBare429SlowsTheHostUnlessLearningIsOff(t *testing.T) {
	for _, off := range []bool{false, true} {
		bubble(t, fmt.Sprint("NoLearning ", off), func(t *testing.T) {
			p := transporttest.New(transporttest.Config{Limit: transporttest.Bucket(10, sec, 5)})
			r := hostRig(t, transport.Host{NoLearning: off}, p.RoundTrip)
			for range 100 {
				require.Equal(t, 200, r.get().status)
			}
			stats := r.Stats()["api.test"]
			assert.Positive(t, stats.Throttled)
			assert.Equal(t, off, stats.LearnedRate == 0)
			assert.Zero(t, stats.Paused)
		})
	}
}
