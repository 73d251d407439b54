package transport_test

import (
	"context"
	"fmt"
	"net/http"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/hashicorp/go-retryablehttp"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sluice/sluice/queue"
	"github.com/sluice/sluice/transport"
)

// downRig returns a rig whose host has answered once, and then failed twelve POSTs in a row
// at time zero. It goes on failing until up is called.
func downRig(t *testing.T, h transport.Host, failure reply) (r *rig, up func()) {
	t.Helper()
	var isUp atomic.Bool
	r = hostRig(t, h, ok200, func(req *http.Request) (*http.Response, error) {
		if isUp.Load() {
			return ok200(req)
		}
		return failure(req)
	})
	r.do(t.Context(), "POST /pay")
	for range 12 {
		r.do(queue.WithMaxWait(t.Context(), queue.NoWait), "POST /pay")
	}
	return r, func() { isUp.Store(true) }
}

// keepTesting has a keyed call of high priority take every test of an outage.
func (r *rig) keepTesting() func() result {
	done := make(chan result, 1)
	ctx := queue.WithMaxWait(queue.WithPriority(r.t.Context(), queue.High), 20*sec)
	go func() { done <- r.do(ctx, "POST /pay", "Idempotency-Key", "tester") }()
	r.until(10 * sec)
	return func() result { return <-done }
}

func TestWhatACallerGetsInAnOutage(t *testing.T) {
	bubble(t, "a call that was never sent waits for as long as it may, and gets ErrDown", func(t *testing.T) {
		r, _ := downRig(t, transport.Host{}, status(503))
		defer r.keepTesting()()
		ctx, receipt := queue.Track(queue.WithMaxWait(t.Context(), 300*ms))
		res := r.do(ctx, "POST /pay")
		refusal := res.refused(t, queue.ErrDown, 10300*ms)
		assert.Equal(t, queue.ErrTooLate, refusal.Reason)
		assert.Equal(t, "outage", refusal.HeldBy)
		assert.Equal(t, "credential and resource", refusal.Scope)
		assert.False(t, receipt.MaybeSent())
	})
	bubble(t, "a keyed POST that got a 502 keeps that answer", func(t *testing.T) {
		r, _ := downRig(t, transport.Host{}, status(502))
		ctx, receipt := queue.Track(within(t, 10*sec))
		res := r.do(ctx, "POST /pay", "Idempotency-Key", "k")
		require.NoError(t, res.err)
		assert.Equal(t, 502, res.status)
		assert.True(t, receipt.MaybeSent())
		assert.Greater(t, receipt.Attempts(), 5, "tests use no attempt")
		for _, e := range r.events {
			assert.NotErrorIs(t, e.Err, queue.ErrDown)
		}
	})
	bubble(t, "an operation that has had an earlier try acted on gets no ErrDown", func(t *testing.T) {
		r, _ := downRig(t, transport.Host{}, status(503))
		ctx, _ := queue.Track(t.Context())
		r.do(ctx, "POST /pay").answered(t, 503, r.now())
		err := r.do(queue.WithMaxWait(ctx, queue.NoWait), "POST /pay").err
		require.ErrorIs(t, err, queue.ErrTooLate)
		assert.NotErrorIs(t, err, queue.ErrDown)
	})
	bubble(t, "a call whose connections were all refused gets ErrDown, whenever its time runs out", func(t *testing.T) {
		r, _ := downRig(t, transport.Host{}, undialled)
		for wait := 150 * ms; wait < sec; wait += 37 * ms {
			require.ErrorIs(t, r.do(queue.WithMaxWait(t.Context(), wait), "POST /pay").err, queue.ErrDown, wait)
		}
	})
	bubble(t, "a server's handler waits 2 s", func(t *testing.T) {
		r, _ := downRig(t, transport.Host{}, undialled)
		res := r.do(context.WithValue(t.Context(), http.ServerContextKey, &http.Server{}), "POST /pay")
		require.ErrorIs(t, res.err, queue.ErrDown)
		assert.InDelta(t, 2, res.at.Seconds(), 0.1)
	})
	bubble(t, "nobody waits past MaxPause, but tests go on", func(t *testing.T) {
		r, up := downRig(t, transport.Host{MaxWait: queue.Forever, MaxPause: time.Minute}, undialled)
		for _, res := range r.crowd(t.Context(), 3, "POST /pay")() {
			assert.Equal(t, "MaxPause", res.refused(t, queue.ErrDown, time.Minute).Setting)
		}
		r.do(queue.WithMaxWait(t.Context(), time.Minute), "POST /pay").refused(t, queue.ErrDown, time.Minute)
		before, atOnce := len(r.sent()), 0
		for _, res := range r.crowd(t.Context(), 50, "POST /pay")() {
			require.ErrorIs(t, res.err, queue.ErrDown)
			if res.at == time.Minute {
				atOnce++
			}
		}
		assert.Equal(t, 30, atOnce)
		assert.Len(t, r.sent(), before+20, "each call that waited was a test")
		up()
		r.until(150 * sec)
		r.do(t.Context(), "POST /pay").answered(t, 200, 150*sec)
		r.do(t.Context(), "POST /pay").answered(t, 200, 150*sec)
	})
	bubble(t, "tests do not renew the default wait", func(t *testing.T) {
		r, _ := downRig(t, transport.Host{}, undialled)
		for _, res := range r.crowd(t.Context(), 40, "POST /pay")() {
			require.ErrorIs(t, res.err, queue.ErrDown)
			assert.Less(t, res.at, 181*sec, "90 s to its first attempt, and as long again")
			assert.Greater(t, res.at, 89*sec)
		}
	})
	bubble(t, "a MaxAttempts of 1 repeats not even a test", func(t *testing.T) {
		r, _ := downRig(t, transport.Host{MaxAttempts: 1}, status(503))
		assert.Equal(t, 503, r.do(t.Context(), "POST /pay", "Idempotency-Key", "k").status)
		assert.Len(t, r.sent(), 14)
	})
	bubble(t, "an installed client's tests use no attempt either", func(t *testing.T) {
		r, up := downRig(t, transport.Host{}, status(503))
		client := retryablehttp.NewClient()
		client.HTTPClient.Transport, client.Logger, client.RetryMax = reply(r.serve), nil, 1
		r.Install(client)
		time.AfterFunc(20*sec, up)
		assert.Equal(t, 200, fetch(client.StandardClient(), request(t.Context(), "POST /pay", "Idempotency-Key", "k")).status)
	})
}

func TestWhatIsNoOutage(t *testing.T) {
	held := func(t *testing.T, r *rig) bool {
		t.Helper()
		return r.Stats()["api.test"].Down > 0 || slices.ContainsFunc(r.events, func(e queue.Event) bool { return e.Kind == queue.EventDown })
	}
	bubble(t, "a host that has never answered", func(t *testing.T) {
		r := hostRig(t, transport.Host{}, undialled)
		for _, res := range r.crowd(t.Context(), 30, "GET /")() {
			require.ErrorIs(t, res.err, errDial)
			assert.Less(t, res.at, 6*sec)
		}
		assert.False(t, held(t, r))
	})
	bubble(t, "one with NoLearning", func(t *testing.T) {
		r, _ := downRig(t, transport.Host{NoLearning: true}, status(503))
		assert.False(t, held(t, r))
		assert.EqualValues(t, 12, r.Stats()["api.test"].Failed)
	})
	bubble(t, "callers who give up sooner than answers come", func(t *testing.T) {
		r := hostRig(t, transport.Host{}, ok200.after(sec))
		r.get()
		for range 20 {
			r.do(cancelledAfter(t, 900*ms), "GET /")
			r.do(within(t, 900*ms), "GET /")
		}
		assert.False(t, held(t, r))
	})
	bubble(t, "but callers who hang up long after that show one", func(t *testing.T) {
		r := hostRig(t, transport.Host{}, ok200.after(50*ms), ok200.after(time.Hour))
		r.get()
		for range 12 {
			r.do(cancelledAfter(t, 2*sec), "GET /")
		}
		assert.True(t, held(t, r))
	})
}

func TestOneCallersBadItemsDoNotKeepAnothersCallsOut(t *testing.T) {
	const patient = 24 * time.Hour
	for _, c := range []struct {
		bad, good        time.Duration // the callers' timeouts
		status, mostLost int
	}{{patient, sec, 500, 0}, {patient, 10 * sec, 500, 0}, {30 * sec, 3 * sec, 500, 0}, {3 * sec, patient, 500, 0}, {patient, sec, 504, 1}, {3 * sec, patient, 504, 0}} {
		bubble(t, fmt.Sprintf("%+v", c), func(t *testing.T) {
			r := newRig(t, transport.Config{}, reply(func(req *http.Request) (*http.Response, error) {
				if req.URL.RawQuery == "report" {
					return status(c.status)(req)
				}
				return ok200(req)
			}).after(50*ms))
			post := func(operation string, timeout time.Duration) result {
				if timeout == patient {
					return r.do(t.Context(), "POST /graphql?"+operation)
				}
				return r.do(within(t, timeout), "POST /graphql?"+operation)
			}
			post("user", c.good)
			var job sync.WaitGroup
			defer job.Wait()
			for range 8 {
				job.Go(func() {
					for range 100 {
						post("report", c.bad)
					}
				})
			}
			lost := 0
			for range 20 {
				time.Sleep(2 * sec)
				if post("user", c.good).status != 200 {
					lost++
				}
			}
			assert.LessOrEqual(t, lost, c.mostLost)
		})
	}
}

func TestALoneWorkerWaitsForOnlyOneOfItsBadQueries(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t, transport.Config{}, reply(func(req *http.Request) (*http.Response, error) {
			if req.URL.RawQuery == "bad" {
				return status(502)(req)
			}
			return ok200(req)
		}).after(50*ms))
		for range 5 {
			assert.Equal(t, 200, r.do(t.Context(), "GET /geocode?good").status)
			assert.Equal(t, 502, r.do(t.Context(), "GET /geocode?bad").status)
		}
		assert.Less(t, r.now(), 140*sec, "90 s for one, and ordinary backoff for four")
	})
}
