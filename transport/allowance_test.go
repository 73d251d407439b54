package transport_test

import (
	"context"
	"fmt"
	"net/http"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sluice/sluice/queue"
	"github.com/sluice/sluice/throttle"
	"github.com/sluice/sluice/throttle/memstore"
	"github.com/sluice/sluice/transport"
)

func tokens(ctx context.Context, n int) context.Context { return queue.WithUnits(ctx, "tokens", n) }

// inMemoryAndStored runs a test without a store, and with one.
func inMemoryAndStored(t *testing.T, h transport.Host, f func(*testing.T, *rig)) {
	t.Helper()
	bubble(t, "in memory", func(t *testing.T) { f(t, hostRig(t, h)) })
	bubble(t, "in a store", func(t *testing.T) {
		cfg := only(h)
		cfg.Store = memstore.New()
		f(t, newRig(t, cfg))
	})
}

func TestHangUpsCostNothing(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := hostRig(t, transport.Host{Limit: throttle.Leaky(1, sec)})
		r.get()
		r.crowd(cancelledAfter(t, 500*ms), 2, "POST /")
		r.get().answered(t, 200, sec)
	})
}

func TestWindowPassesNoMoreThanItsSize(t *testing.T) {
	inMemoryAndStored(t, transport.Host{Limit: throttle.Window(100, sec)}, func(t *testing.T, r *rig) {
		all := r.crowd(t.Context(), 101, "GET /")()
		all[99].answered(t, 200, 0)
		all[100].answered(t, 200, sec)
	})
}

func TestRefundBelongsToTheMomentOfItsCharge(t *testing.T) {
	inMemoryAndStored(t, transport.Host{Limit: throttle.Window(1000, time.Minute).Of("tokens")}, func(t *testing.T, r *rig) {
		first, receipt := queue.Track(t.Context())
		r.do(tokens(first, 800), "POST /")
		r.until(61 * sec)
		r.do(tokens(t.Context(), 1000), "POST /")
		r.until(62 * sec)
		receipt.Settle("tokens", 100)
		r.until(63 * sec)
		r.do(tokens(t.Context(), 700), "POST /")
		assert.Equal(t, times{0, 61 * sec, 121 * sec}, r.sent())
	})
}

func TestBacklogIsNoReasonToRefuseAHighCall(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := hostRig(t, transport.Host{Limit: throttle.Leaky(10, sec)})
		r.crowd(t.Context(), 800, "GET /")
		r.until(1050 * ms)
		r.do(queue.WithPriority(within(t, 5*sec), queue.High), "GET /").answered(t, 200, 1100*ms)
	})
}

func TestUnits(t *testing.T) {
	host := transport.Host{
		Limit: throttle.Token(10, sec, 100).Of("tokens"), NoLearning: true, Backoff: every(sec),
		Estimate: func(*http.Request) map[string]int { return map[string]int{"tokens": 100} },
	}
	for _, tc := range []struct {
		name   string
		script []reply
		units  int // in the context, if not 0
		settle int // likewise
		sent   times
	}{
		{name: "the host's estimate stands", sent: times{0, 10 * sec}},
		{name: "the context's wins", units: 30, sent: times{0, 3 * sec}},
		{name: "a refund", settle: 20, sent: times{0, 2 * sec}},
		{name: "a debt", settle: 250, sent: times{0, 25 * sec}},
		{name: "a 429 refunds its attempt", script: []reply{status(429), ok200}, sent: times{0, sec, 11 * sec}},
		{name: "a 503 does not", script: []reply{status(503), ok200}, sent: times{0, 10 * sec, 20 * sec}},
		{name: "Settle is for the last attempt", script: []reply{status(503), ok200}, settle: 20, sent: times{0, 10 * sec, 12 * sec}},
		{name: "units move to the hop that follows a 307", script: []reply{status(307, "Location", "/b"), ok200}, units: 100, sent: times{0, 0, 10 * sec}},
		{name: "and is not what Settle is for", script: []reply{status(307, "Location", "/b"), ok200}, settle: 20, sent: times{0, 0, 2 * sec}},
	} {
		bubble(t, tc.name, func(t *testing.T) {
			r := hostRig(t, host, tc.script...)
			ctx, receipt := queue.Track(t.Context())
			if tc.units != 0 {
				ctx = tokens(ctx, tc.units)
			}
			assert.Equal(t, 200, r.do(ctx, "PUT /").status)
			if tc.settle != 0 {
				receipt.Settle("tokens", tc.settle)
			}
			r.get()
			assert.Equal(t, tc.sent, r.sent())
		})
	}
	for _, n := range []int{-1, 101} {
		bubble(t, fmt.Sprint("an estimate that can never fit: ", n), func(t *testing.T) {
			h := host
			h.Estimate = func(*http.Request) map[string]int { return map[string]int{"tokens": n} }
			hostRig(t, h).get().refused(t, queue.ErrCost, 0)
		})
	}
}

func TestEachRedirectHopPaysTheHostThatItGoesTo(t *testing.T) {
	perMinute := transport.Host{Limit: throttle.Leaky(1, time.Minute), MaxInFlight: 1}
	cfg := transport.Config{Hosts: hosts{"*": perMinute}, Total: transport.Total{MaxInFlight: 1}}
	bubble(t, "the same or another", func(t *testing.T) {
		r := newRig(t, cfg, status(307, "Location", "https://cdn.test/a"), status(308, "Location", "/b"), ok200)
		ctx, receipt := queue.Track(t.Context())
		r.do(ctx, "POST /").answered(t, 200, time.Minute)
		assert.Equal(t, times{0, 0, time.Minute}, r.sent())
		assert.Equal(t, "payload", r.attempts[2].body)
		assert.Equal(t, 3, receipt.Attempts())
		assert.Equal(t, time.Minute, receipt.Wait())
	})
	bubble(t, "and a refused hop does not hide the first", func(t *testing.T) {
		ctx, receipt := queue.Track(t.Context())
		hostRig(t, hourly, status(303, "Location", "/done")).do(ctx, "POST /").refused(t, queue.ErrTooLate, 0)
		assert.True(t, receipt.MaybeSent())
	})
}

func TestReceiptCoversAnSDKsOwnRetries(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := hostRig(t, hourly, lost)
		ctx, receipt := queue.Track(t.Context())
		require.ErrorIs(t, r.do(ctx, "POST /").err, errReset)
		r.do(ctx, "POST /").refused(t, queue.ErrTooLate, 0)
		assert.True(t, receipt.MaybeSent())
	})
}

func TestReceiptSaysMaybeSentWhileInFlight(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ctx, receipt := queue.Track(t.Context())
		call := hostRig(t, transport.Host{}, retryAfter("3600").after(sec)).begin(ctx, "POST /")
		assert.True(t, receipt.MaybeSent())
		call().answered(t, 429, sec)
		assert.False(t, receipt.MaybeSent())
	})
}

// requestLog is a store that notes what it is asked.
type requestLog struct {
	throttle.Store
	requests chan throttle.Request
}

func (s *requestLog) Spend(ctx context.Context, req throttle.Request) (throttle.Reply, error) {
	s.requests <- req
	return s.Store.Spend(ctx, req)
}

func TestSecretsStayOutOfErrorsEventsStatsAndStoreKeys(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		store := &requestLog{Store: memstore.New(), requests: make(chan throttle.Request, 100)}
		r := newRig(t, transport.Config{Store: store, Hosts: hosts{"*": {
			Limit: throttle.Leaky(1, time.Minute), Key: transport.KeyByHeader("Authorization"),
			Routes: routes{"/hooks/{token}": {Limit: throttle.Leaky(1, sec)}},
		}}}, retryAfter("1"))
		call := func() result {
			return r.do(queue.WithTenant(t.Context(), "SECRET5"), "POST https://me:SECRET4@api.test/hooks/SECRET1?key=SECRET2", "Authorization", "Bearer SECRET3")
		}
		require.Equal(t, 429, call().status)
		refusal := r.do(queue.WithMaxWait(t.Context(), sec), "POST /hooks/SECRET1?key=SECRET2", "Authorization", "Bearer SECRET3").
			refused(t, queue.ErrTooLate, r.now())

		seen := fmt.Sprintf("%v %#v %+v %+v", &refusal, refusal, r.events, r.Stats())
		require.NotEmpty(t, store.requests)
		for len(store.requests) > 0 {
			seen += fmt.Sprintf("%+v", <-store.requests)
		}
		assert.NotContains(t, seen, "SECRET")
		assert.ErrorContains(t, &refusal, "api.test /hooks/{token}")
	})
}
