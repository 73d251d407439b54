package scenario

import (
	"context"
	"errors"
	"fmt"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/sluice/sluice/queue"
	"github.com/sluice/sluice/throttle"
	"github.com/sluice/sluice/transport"
)

func leakyAt(t *testing.T, perSecond int) Client {
	t.Helper()
	return sluice(t, transport.Host{Limit: throttle.Leaky(perSecond, time.Second)})
}

func TestCheckoutRecoversFromASlowdownBesideABatch(t *testing.T) {
	high := func(ctx context.Context) context.Context { return queue.WithPriority(ctx, queue.High) }
	for _, s := range []Slowdown{
		{Workers: 200, PerSecond: 5, Batch: "POST /v1/refunds", Checkout: "POST /v1/charges", Mark: high},
		{Workers: 500, PerSecond: 1, Batch: "POST /v1/charges", Checkout: "POST /v1/charges", Mark: high},
		{Workers: 100, PerSecond: 5, Batch: "POST /v1/refunds", Checkout: "POST /v1/charges"},
		{Workers: 200, PerSecond: 10, Batch: "POST /v1/charges", Checkout: "POST /v1/charges"},
	} {
		inBubble(t, s.String(), func(t *testing.T) {
			took := s.Recovery(leakyAt(t, 100), Conditions{Latency: 300 * time.Millisecond})
			t.Log(took)
			assert.Positive(t, took, "the slowdown itself costs some checkouts")
			assert.LessOrEqual(t, took, 20*time.Second)
		})
	}
}

// refusedShare returns the share of healthy calls that Sluice refused.
func refusedShare(calls []*call) float64 {
	var all, refused float64
	for _, c := range calls {
		if c.role != healthy {
			continue
		}
		all++
		if errors.Is(c.err, queue.ErrTooLate) {
			refused++
		}
	}
	return refused / all
}

func TestSlowEndpointCostsAQuickOneNoCall(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const quick, slow = "GET /v1/orders", "POST /v1/reports"
		r := newRun(leakyAt(t, 10), Conditions{})
		r.provide(only(under(slow), func(_ *call, a *answer) { a.latency = 20 * time.Second }))
		r.timeOut(under(quick), 3*time.Second)
		r.poisson(4, 10*time.Minute, same(request{role: healthy, target: quick}))
		r.stream(300, 2*time.Second, same(request{role: limited, target: slow}))
		atMost(t, "quick calls refused", refusedShare(r.wait()), 0)
	})
}

func TestRoomIsKeptByEndpointWhenAllowanceIsScarce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		// A pool of slow calls keeps a second's backlog, which quick calls have time to wait out.
		const quick, slow = "GET /v1/orders", "POST /v1/reports"
		r := newRun(leakyAt(t, 10), Conditions{})
		r.provide(only(under(slow), func(_ *call, a *answer) { a.latency = 5 * time.Second }))
		r.timeOut(under(quick), 4*time.Second)
		r.pool(50, 2*time.Minute, same(request{role: limited, target: slow}))
		r.sleepUntil(20 * time.Second)
		r.steady(2, 10*time.Second, same(request{role: limited, target: quick})) // while the host's latency stands in
		r.sleepUntil(30 * time.Second)
		r.steady(2, time.Minute, same(request{role: healthy, target: quick}))
		atMost(t, "quick calls refused", refusedShare(r.wait()), 0)
	})
}

func TestCallThatCouldLeaveAlmostAtOnceIsNotRefusedForRoom(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRun(leakyAt(t, 25), Conditions{})
		r.provide(func(_ *call, a *answer) {
			a.latency = 1400*time.Millisecond + time.Duration(r.latencies.Int64N(int64(1200*time.Millisecond)))
		})
		r.timeOut(anyCall, 3*time.Second)
		r.poisson(15, 5*time.Minute, mixed(healthy, 1, 1))
		atMost(t, "calls refused", refusedShare(r.wait()), 0.01)
	})
}

func TestAllowanceGoesToCallersWhoHaveNotHungUp(t *testing.T) {
	for _, load := range []float64{1.3, 2, 5} {
		for _, patience := range []time.Duration{2 * time.Second, 5 * time.Second} {
			inBubble(t, fmt.Sprintf("load %v, hang up at %v", load, patience), func(t *testing.T) {
				const rate = 20
				r := newRun(leakyAt(t, rate), Conditions{Latency: 300 * time.Millisecond})
				r.client = bounded{r.client, func(ctx context.Context, _ *call) (context.Context, context.CancelFunc) {
					ctx, cancel := context.WithCancel(ctx)
					time.AfterFunc(patience, cancel)
					return ctx, cancel
				}}
				r.span, r.allowance = time.Minute, 60*rate
				r.poisson(load*rate, r.span, mixed(limited, 1, 1))
				f := r.figures()
				t.Log(f)
				atLeast(t, "allowance answered", f.Used, 0.9)
			})
		}
	}
}
