package transport_test

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/sluice/sluice/queue"
	"github.com/sluice/sluice/throttle"
	"github.com/sluice/sluice/throttle/memstore"
	"github.com/sluice/sluice/transport"
)

func TestNarrowLimitIsSharedFairlyUnderABusyWideOne(t *testing.T) {
	slow := throttle.Leaky(1, 1050*ms)
	for name, tc := range map[string]struct {
		cfg   transport.Config
		other string
	}{
		"route": {only(transport.Host{Limit: throttle.Leaky(10, sec), Routes: routes{"/slow": {Limit: slow}}}), "GET /"},
		"host": {
			transport.Config{Total: transport.Total{Limit: throttle.Leaky(10, sec)}, Hosts: hosts{"api.test": {Limit: slow}}},
			"GET https://other.test/",
		},
	} {
		bubble(t, name, func(t *testing.T) {
			r := newRig(t, tc.cfg)
			ctx, hangUp := context.WithCancel(t.Context())
			a, b := queue.WithTenant(ctx, "a"), queue.WithTenant(ctx, "b")
			var calls []func() result
			for i := range 5 {
				calls = append(calls, r.begin(b, fmt.Sprint("GET /slow?b", i)))
			}
			rest := r.crowd(b, 200, tc.other)
			for i := range 80 {
				calls = append(calls, r.begin(a, fmt.Sprint("GET /slow?a", i)))
				time.Sleep(100 * ms)
			}
			hangUp()
			rest()
			for _, wait := range calls {
				wait()
			}
			var order []string
			for _, attempt := range r.attempts {
				if q := attempt.URL.RawQuery; q != "" {
					order = append(order, q)
				}
			}
			assert.Equal(t, []string{"b1", "a0", "b2", "a1", "b3", "a2"}, order[1:7])
		})
	}
}

func TestHigherPriorityThatFitsPassesAParkedCall(t *testing.T) {
	limit := throttle.Token(1, sec, 10)
	for name, cfg := range map[string]transport.Config{
		"route": only(transport.Host{Routes: routes{"/": {Limit: limit}}}),
		"host":  {Hosts: hosts{"api.test": {Limit: limit}}, Total: transport.Total{MaxInFlight: 100}},
	} {
		bubble(t, name, func(t *testing.T) {
			r, ctx := newRig(t, cfg), t.Context()
			r.do(queue.WithCost(ctx, 5), "GET /")
			dear := r.begin(queue.WithCost(ctx, 10), "GET /")
			now := queue.WithMaxWait(ctx, queue.NoWait)
			assert.ErrorIs(t, r.do(now, "GET /").err, queue.ErrTooLate)
			assert.NoError(t, r.do(queue.WithPriority(now, queue.High), "GET /").err)
			assert.Equal(t, 6*sec, dear().at)
		})
	}
}

func TestTenantsOnASlowRouteAreNoReasonToRefuseAnother(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := hostRig(t, transport.Host{Limit: throttle.Leaky(10, sec), Routes: routes{"/slow": {Limit: throttle.Leaky(1, sec)}}})
		for i := range 60 {
			defer r.begin(queue.WithTenant(t.Context(), fmt.Sprint(i)), "GET /slow")()
		}
		defer r.crowd(t.Context(), 100, "GET /")()
		r.until(550 * ms)
		assert.Equal(t, 600*ms, r.do(queue.WithMaxWait(queue.WithTenant(t.Context(), "new"), sec), "GET /").at)
	})
}

func TestRouteBacklogIsForecastFromTheEndOfItsHostsPause(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := hostRig(t, transport.Host{
			MaxAttempts: 1, MaxWait: 90 * sec, NoLearning: true, Routes: routes{"/slow": {Limit: throttle.Leaky(1, sec)}},
		}, retryAfter("60"), ok200)
		r.get()
		refused := 0
		for _, res := range r.crowd(t.Context(), 90, "GET /slow")() {
			if res.err != nil && res.at == 0 {
				refused++
			}
		}
		assert.Equal(t, 60, refused)
	})
}

func TestRetryKeepsItsPlaceInAFullQueue(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := hostRig(t, transport.Host{Limit: throttle.Token(1, sec, 1), Capacity: 1}, retryAfter("1").after(100*ms), ok200)
		first, newer := r.begin(t.Context(), "GET /"), r.begin(t.Context(), "GET /")
		assert.Equal(t, http.StatusOK, first().status)
		assert.ErrorIs(t, newer().err, queue.ErrFull)
	})
}

func TestRoundTripToTheStoreTakesNoRoom(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t, transport.Config{
			Store: memstore.New(), Total: transport.Total{Capacity: 5},
			Hosts: hosts{"api.test": {Limit: throttle.Token(1, sec, 1)}},
		})
		defer r.crowd(t.Context(), 6, "GET /")()
		assert.NoError(t, r.do(t.Context(), "GET https://idle.test/").err)
	})
}

func TestUpdateDoesNotTurnAwayACallThatCanGo(t *testing.T) {
	cfg := transport.Config{Base: ok200, Total: transport.Total{MaxInFlight: 100}, Hosts: hosts{"api.test": {Limit: throttle.Leaky(1, sec)}}}
	tr := mustNew(t, cfg)
	client := &http.Client{Transport: tr}
	ctx, stop := context.WithCancel(t.Context())
	var others sync.WaitGroup
	defer others.Wait()
	defer stop()
	for range 50 {
		others.Go(func() { fetch(client, request(ctx, "GET /")) })
	}
	for range 100 {
		others.Go(func() { assert.NoError(t, tr.Update(cfg)) })
		for range 20 {
			assert.NoError(t, fetch(client, request(queue.WithMaxWait(ctx, queue.NoWait), "GET https://idle.test/")).err)
		}
	}
}

// A server that retires its HTTP/2 connections, as nginx does every 1,000 requests.
func TestBilledCallsSurviveGoAway(t *testing.T) {
	var served atomic.Int32
	server := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
		_, _ = io.Copy(io.Discard, req.Body)
		if served.Add(1)%100 == 0 {
			w.Header().Set("Connection", "close")
		}
	}))
	server.EnableHTTP2 = true
	server.StartTLS()
	defer server.Close()
	client := &http.Client{Transport: mustNew(t, transport.Config{Base: server.Client().Transport, Hosts: hosts{"*": {Billed: true}}})}
	var callers sync.WaitGroup
	for range 8 {
		callers.Go(func() {
			for range 50 {
				assert.NoError(t, fetch(client, request(t.Context(), "POST "+server.URL)).err)
			}
		})
	}
	callers.Wait()
	assert.EqualValues(t, 400, served.Load())
}

func TestCallsHeldByOneHostsSlotsAreNoReasonToRefuseAnother(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t, transport.Config{
			Total: transport.Total{Limit: throttle.Leaky(10, sec)}, Hosts: hosts{"api.test": {MaxInFlight: 1, MaxWait: queue.Forever}},
		}, ok200.after(time.Minute))
		defer r.crowd(t.Context(), 100, "GET /")()
		r.until(sec)
		for _, res := range r.crowd(queue.WithMaxWait(t.Context(), sec), 3, "GET https://idle.test/")() {
			assert.NoError(t, res.err)
		}
	})
}

func TestSpentQuotasDoNotKeepANewQueueOut(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		cfg := only(transport.Host{Limit: throttle.Leaky(100, sec)})
		cfg.MaxQueues = 2
		r := newRig(t, cfg, status(200, "X-RateLimit-Limit", "100", "X-RateLimit-Remaining", "0", "X-RateLimit-Reset", "60"))
		for _, key := range []string{"a", "b", "c", "d"} {
			r.do(transport.WithKey(t.Context(), key), "GET /").answered(t, 200, r.now())
			time.Sleep(2 * sec)
		}
	})
}

func TestSpentQuotaIsNotEvicted(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		cfg := only(transport.Host{Limit: throttle.Leaky(100, sec), MaxAttempts: 1})
		cfg.MaxQueues = 2
		r := newRig(t, cfg, status(429, "X-RateLimit-Limit", "100", "X-RateLimit-Remaining", "0", "X-RateLimit-Reset", "60"), ok200)
		for _, key := range []string{"spent", "b", "c"} {
			assert.NoError(t, r.do(transport.WithKey(t.Context(), key), "GET /").err)
			time.Sleep(sec)
		}
		start := time.Now()
		assert.NoError(t, r.do(transport.WithKey(t.Context(), "spent"), "GET /").err)
		assert.Equal(t, 57*sec, time.Since(start).Round(sec))
	})
}
