package transport_test

import (
	"context"
	"fmt"
	"net/http"
	"sync"
	"sync/atomic"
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

func (r *rig) update(cfg transport.Config) {
	r.t.Helper()
	require.NoError(r.t, r.Update(cfg))
	synctest.Wait()
}

func TestUpdateGrantsNoFreshBurst(t *testing.T) {
	ten := throttle.Token(1, sec, 10)
	under := func(key string) transport.Config { return transport.Config{Hosts: hosts{key: {Limit: ten}}} }
	limit := func(l throttle.Limit) transport.Config { return only(transport.Host{Limit: l}) }
	route := only(transport.Host{Routes: routes{"/": {Limit: ten}}})
	total := transport.Config{Total: transport.Total{Limit: ten}}
	for name, cfg := range map[string][2]transport.Config{
		"the same settings":       {limit(ten), limit(ten)},
		"a larger burst":          {limit(ten), limit(throttle.Token(1, sec, 20))},
		"a window instead":        {limit(ten), limit(throttle.Window(10, 10*sec))},
		"a bucket instead":        {limit(throttle.Window(10, 10*sec)), limit(ten)},
		"another limit before it": {limit(ten), limit(throttle.All(throttle.Token(100, sec, 100), ten))},
		"a wildcard instead":      {limit(ten), under("*")},
		"a name instead":          {under("*.test"), limit(ten)},
		"a port added to the key": {limit(ten), under("api.test:443")},
		"a route":                 {route, only(transport.Host{Routes: routes{"/": {Limit: ten}, "/a": {}}})},
		"a total":                 {total, total},
		"a total added":           {limit(ten), {Hosts: limit(ten).Hosts, Total: transport.Total{MaxInFlight: 9}}},
	} {
		bubble(t, name, func(t *testing.T) {
			r := newRig(t, cfg[0])
			for range 10 {
				require.True(t, r.passes("GET /"))
			}
			r.update(cfg[1])
			assert.False(t, r.passes("GET /"))
			r.until(10 * sec)
			assert.True(t, r.passes("GET /"))
		})
	}
}

func TestUpdateKeepsPauses(t *testing.T) {
	limited := only(transport.Host{Routes: routes{"/": {Limit: throttle.Leaky(5, sec)}}})
	for name, cfg := range map[string][2]transport.Config{
		"a host that gains settings": {{}, only(transport.Host{Limit: throttle.Leaky(5, sec)})},
		"a host that loses them":     {only(transport.Host{Limit: throttle.Leaky(5, sec)}), {}},
		"a route":                    {limited, limited},
	} {
		bubble(t, name, func(t *testing.T) {
			r := newRig(t, cfg[0], retryAfter("30"), ok200)
			r.do(within(t, sec), "GET /").answered(t, 429, 0)
			r.update(cfg[1])
			r.get().answered(t, 200, 30*sec)
		})
	}
}

func TestUpdateReachesCallsThatWait(t *testing.T) {
	slow := transport.Host{Limit: throttle.Leaky(1, 10*sec)}
	bubble(t, "no limit any more", func(t *testing.T) {
		r := hostRig(t, slow)
		all := r.crowd(t.Context(), 3, "GET /")
		r.until(sec)
		r.update(transport.Config{})
		all()
		assert.Equal(t, times{0, sec, sec}, r.sent())
	})
	bubble(t, "a higher rate", func(t *testing.T) {
		r := hostRig(t, slow)
		all := r.crowd(t.Context(), 4, "GET /")
		r.until(10 * sec)
		r.update(only(transport.Host{Limit: throttle.Leaky(1, sec)}))
		all()
		assert.Equal(t, times{0, 10 * sec, 11 * sec, 12 * sec}, r.sent())
	})
	for name, tc := range map[string]struct {
		host   transport.Host
		reason error
	}{
		"a lower rate":     {transport.Host{Limit: throttle.Leaky(1, time.Minute), MaxWait: 90 * sec}, queue.ErrTooLate},
		"a shorter wait":   {transport.Host{Limit: slow.Limit, MaxWait: 15 * sec}, queue.ErrTooLate},
		"a lower capacity": {transport.Host{Limit: slow.Limit, Capacity: 1}, queue.ErrFull},
	} {
		bubble(t, name+" refuses the last at once", func(t *testing.T) {
			r := hostRig(t, slow)
			all := r.crowd(t.Context(), 3, "POST /")
			r.until(sec)
			r.update(only(tc.host))
			assert.Equal(t, 200, all()[1].status)
			all()[2].refused(t, tc.reason, sec)
		})
	}
	bubble(t, "more slots", func(t *testing.T) {
		r := hostRig(t, transport.Host{MaxInFlight: 1}, ok200.after(time.Minute))
		all := r.crowd(t.Context(), 3, "GET /")
		r.until(sec)
		r.update(only(transport.Host{MaxInFlight: 2}))
		all()
		assert.Equal(t, times{0, sec, time.Minute}, r.sent())
	})
	bubble(t, "a new route, and its Billed", func(t *testing.T) {
		r := hostRig(t, slow, ok200, status(503))
		all := r.crowd(t.Context(), 2, "GET /paid")
		r.update(only(transport.Host{Limit: slow.Limit, Routes: routes{"/paid": {Billed: true}}}))
		all()[1].answered(t, 503, 10*sec)
	})
	bubble(t, "a key's new limit", func(t *testing.T) {
		r := hostRig(t, slow)
		all := r.crowd(transport.WithKey(t.Context(), "gold"), 2, "GET /")
		r.update(only(transport.Host{KeyLimit: func(string) throttle.Limit { return throttle.Leaky(1, sec) }}))
		all()[1].answered(t, 200, sec)
	})
}

func TestUpdateThatSplitsAHostByPortLeavesEachCallItsOwnSettings(t *testing.T) {
	billed := transport.Host{Limit: throttle.Leaky(1, 10*sec), Billed: true}
	split := transport.Config{Hosts: hosts{"api.test": billed, "api.test:8443": {Limit: throttle.Leaky(1, time.Hour)}}}
	opened := func(t *testing.T, h transport.Host) *rig {
		t.Helper()
		r := hostRig(t, h, ok200, status(503))
		r.do(t.Context(), "GET "+api+":8443/").answered(t, 200, 0)
		return r
	}
	bubble(t, "a call that waits", func(t *testing.T) {
		r := opened(t, billed)
		waiting := r.begin(t.Context(), "GET /")
		r.until(sec)
		r.update(split)
		assert.Equal(t, 503, waiting().status)
		assert.Len(t, r.attempts, 2)
	})
	bubble(t, "a call that waits in a queue that keeps its name", func(t *testing.T) {
		h := transport.Host{Limit: throttle.Leaky(1, 10*sec)}
		r := hostRig(t, h, ok200, status(503))
		r.do(t.Context(), "GET /").answered(t, 200, 0)
		waiting := r.begin(t.Context(), "GET "+api+":8443/")
		r.until(sec)
		r.update(transport.Config{Hosts: hosts{"api.test": h, "api.test:8443": {Billed: true}}})
		assert.Equal(t, 503, waiting().status)
		assert.Len(t, r.attempts, 2)
	})
	for _, opener := range []string{api, api + ":8443"} {
		bubble(t, "a wait runs on, in a queue opened for "+opener, func(t *testing.T) {
			h := transport.Host{MaxInFlight: 1, MaxWait: 10 * sec}
			r := hostRig(t, h, ok200.after(18*sec))
			first := r.begin(t.Context(), "GET "+opener+"/")
			ctx, receipt := queue.Track(t.Context())
			second := r.begin(ctx, "GET "+api+":8443/")
			r.until(9 * sec)
			r.update(transport.Config{Hosts: hosts{"api.test": h, "api.test:8443": h}})
			if opener == api { // the call moves to a queue whose slot is free
				require.NoError(t, second().err)
				assert.Equal(t, 9*sec, receipt.Wait())
			} else {
				require.ErrorIs(t, second().err, queue.ErrTooLate)
				assert.Equal(t, 10*sec, receipt.Wait())
			}
			first()
		})
	}
	t.Run("calls that come meanwhile", func(t *testing.T) {
		for range 5 {
			var sent, calls atomic.Int64
			tr := mustNew(t, transport.Config{
				Hosts: hosts{"api.test": {Billed: true, NoLearning: true}},
				Base: reply(func(req *http.Request) (*http.Response, error) {
					if req.URL.Host != "api.test" {
						return ok200(req)
					}
					sent.Add(1)
					return status(503)(req)
				}),
			})
			get := func(url string) { collect(tr.RoundTrip(request(t.Context(), "GET "+url))) }
			for i := range 2000 { // so that the Update takes a moment
				get(fmt.Sprintf("https://%d.test/", i))
			}
			get(api + ":8443/")
			var update sync.WaitGroup
			var isDone atomic.Bool
			update.Go(func() {
				assert.NoError(t, tr.Update(transport.Config{Hosts: hosts{
					"api.test": {Billed: true, NoLearning: true}, "api.test:8443": {Backoff: every(0)},
				}}))
				isDone.Store(true)
			})
			for wasDone := false; !wasDone; calls.Add(1) {
				wasDone = isDone.Load()
				get(api + "/")
			}
			update.Wait()
			assert.Equal(t, calls.Load(), sent.Load())
		}
	})
}

func TestUpdateThatFailsChangesNothing(t *testing.T) {
	for name, cfg := range map[string]transport.Config{
		"a bad host":     {Hosts: hosts{"api.test": {}, "other.test": {Capacity: -1}}},
		"a bad KeyLimit": only(transport.Host{KeyLimit: func(string) throttle.Limit { return throttle.Leaky(-1, sec) }}),
		"a store":        {Store: memstore.New()},
		"a cap":          only(transport.Host{Limit: throttle.Daily(5, time.UTC)}),
	} {
		bubble(t, name, func(t *testing.T) {
			r := hostRig(t, transport.Host{Limit: throttle.Leaky(1, sec)})
			all := r.crowd(t.Context(), 2, "GET /")
			require.Error(t, r.Update(cfg))
			all()
			r.get()
			assert.Equal(t, times{0, sec, 2 * sec}, r.sent())
		})
	}
}

func TestConfigIsCopied(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		cfg := only(transport.Host{Routes: routes{"/": {Billed: true}}})
		r := newRig(t, cfg, status(503), ok200)
		clear(cfg.Hosts["api.test"].Routes)
		clear(cfg.Hosts)
		r.get().answered(t, 503, 0)
	})
}

func TestShutdown(t *testing.T) {
	host := transport.Host{Limit: throttle.Leaky(1, sec)}
	bubble(t, "refuses arrivals, lets waiters leave, and does not wait for answers", func(t *testing.T) {
		r := hostRig(t, host, ok200.after(time.Minute))
		all := r.crowd(t.Context(), 3, "POST /")
		time.AfterFunc(ms, func() {
			r.get().refused(t, queue.ErrClosed, ms)
			r.do(t.Context(), "GET https://new.test/").refused(t, queue.ErrClosed, ms)
		})
		require.NoError(t, r.Shutdown(t.Context()))
		assert.Equal(t, 2*sec, r.now())
		all()[2].answered(t, 200, 62*sec)
	})
	bubble(t, "refuses the rest when its context ends, and cancels nothing sent", func(t *testing.T) {
		r := hostRig(t, host, ok200.after(time.Minute))
		all := r.crowd(t.Context(), 3, "POST /")
		require.ErrorIs(t, r.Shutdown(within(t, 1500*ms)), context.DeadlineExceeded)
		all()[1].answered(t, 200, 61*sec)
		all()[2].refused(t, queue.ErrClosed, 1500*ms)
	})
	for grace, want := range map[time.Duration]result{sec: {status: 503, at: sec}, time.Minute: {status: 200, at: 5 * sec}} {
		bubble(t, fmt.Sprint("a call in backoff is a waiter, with ", grace), func(t *testing.T) {
			r := hostRig(t, host, status(503, "Retry-After", "5"), ok200)
			call := r.begin(t.Context(), "GET /")
			assert.Equal(t, want.status == 200, r.Shutdown(within(t, grace)) == nil)
			call().answered(t, want.status, want.at)
		})
	}
	bubble(t, "a call in flight gets its answer, and no retry", func(t *testing.T) {
		r := hostRig(t, host, status(503).after(sec), ok200)
		call := r.begin(t.Context(), "GET /")
		require.NoError(t, r.Shutdown(t.Context()))
		call().answered(t, 503, sec)
	})
	bubble(t, "may be called twice at once, and Update does not undo it", func(t *testing.T) {
		r := hostRig(t, host)
		r.crowd(t.Context(), 2, "GET /")
		other := make(chan error)
		go func() { other <- r.Shutdown(t.Context()) }()
		require.NoError(t, r.Shutdown(t.Context()))
		require.NoError(t, <-other)
		r.update(transport.Config{})
		r.do(queue.WithCost(t.Context(), -1), "GET /").refused(t, queue.ErrClosed, sec)
	})
}

func TestABacklogThatAnUpdateMovesToAnotherPortsQueueHasNotStalled(t *testing.T) {
	h := transport.Host{Limit: throttle.Leaky(1, sec)}
	together, apart := only(h), transport.Config{Hosts: hosts{"api.test": h, "api.test:8443": h}}
	for name, configs := range map[string][2]transport.Config{"split": {together, apart}, "merged": {apart, together}} {
		bubble(t, name, func(t *testing.T) {
			r := newRig(t, configs[0], ok200)
			r.get()
			backlog := r.crowd(t.Context(), 200, "GET "+api+":8443/")
			r.until(120*sec + sec/2)
			r.update(configs[1])
			for _, result := range backlog() {
				require.NoError(t, result.err)
			}
		})
	}
}
