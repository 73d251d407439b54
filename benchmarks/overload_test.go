package benchmarks

import (
	"context"
	"fmt"
	"net/http"
	"sync/atomic"
	"testing"
	"time"

	"github.com/sluice/sluice/transport/transporttest"
)

func init() {
	register("overload-hangup", "Twice the rate arrives for a minute, and each caller hangs up after a few seconds", hangUps)
	register("overload-deadline", "Three times the rate arrives for a minute, with 1 s deadlines", deadlines)
}

func hangUps(t *testing.T, tab *table) {
	used := tab.row("Allowance used", percent, atLeast(0.99))
	useful := tab.row("Allowance answered before the caller hung up", percent, atLeast(0.9))
	excess := tab.row("Calls over the limit", count, atMost(0))
	var seed uint64
	for _, rate := range []int{5, 20, 100} {
		for _, patience := range []time.Duration{2 * time.Second, 3 * time.Second, 5 * time.Second} {
			for _, latency := range []time.Duration{2 * ms, 20 * ms, 100 * ms} {
				seed++
				cell := fmt.Sprintf("%d/s, hang up at %v, latency %v, seed %d", rate, patience, latency, seed)
				tab.cell(t, everyone, func(t *testing.T, c contender) {
					provider := transporttest.New(transporttest.Config{Limit: policed(rate), Latency: around(latency, 0.5, seed)})
					answered, end := overload(c.build(t, setup{base: provider, rate: rate}), 2*rate, seed, func() (context.Context, context.CancelFunc) {
						ctx, cancel := context.WithCancel(t.Context())
						time.AfterFunc(patience, cancel)
						return ctx, cancel
					})
					allowance := float64(60 * rate)
					used.add(c.name, cell, tally(provider.Arrivals(), func(a transporttest.Arrival) bool { return a.Time.Before(end) })/allowance)
					useful.add(c.name, cell, answered.inTheMinute/allowance)
					excess.add(c.name, cell, tally(provider.Arrivals(), throttled))
				})
			}
		}
	}
}

func deadlines(t *testing.T, tab *table) {
	useful := tab.row("Allowance answered in time", percent, atLeast(0.98))
	wasted := tab.row("Calls sent that timed out", percent, under(0.01))
	excess := tab.row("Calls over the limit", count, atMost(0))
	var seed uint64
	for _, rate := range []int{10, 20, 100} {
		for _, latency := range []time.Duration{150 * ms, 200 * ms, 300 * ms} {
			for _, spread := range []float64{0, 0.1, 0.5} {
				seed++
				cell := fmt.Sprintf("%d/s, latency %v ± %.0f%%, seed %d", rate, latency, 100*spread, seed)
				tab.cell(t, everyone, func(t *testing.T, c contender) {
					provider := transporttest.New(transporttest.Config{Limit: policed(rate), Latency: around(latency, spread, seed)})
					rt := c.build(t, setup{base: provider, rate: rate, maxWait: time.Second})
					answered, _ := overload(rt, 3*rate, seed, func() (context.Context, context.CancelFunc) {
						return context.WithTimeout(t.Context(), time.Second)
					})
					useful.add(c.name, cell, answered.inTheMinute/float64(60*rate))
					wasted.add(c.name, cell, 1-answered.ever/float64(len(provider.Arrivals())))
					excess.add(c.name, cell, tally(provider.Arrivals(), throttled))
				})
			}
		}
	}
}

type answers struct{ inTheMinute, ever float64 }

// overload offers calls for a minute, each under a new context. It returns the
// 200s that callers got, and when the minute ended.
func overload(rt http.RoundTripper, perSecond int, seed uint64, newContext func() (context.Context, context.CancelFunc)) (answers, time.Time) {
	var inTheMinute, ever atomic.Int64
	end := time.Now().Add(time.Minute)
	offer(perSecond, time.Minute, seed, func() {
		ctx, cancel := newContext()
		defer cancel()
		if get(ctx, rt, providerURL) {
			ever.Add(1)
			if time.Now().Before(end) {
				inTheMinute.Add(1)
			}
		}
	})
	return answers{float64(inTheMinute.Load()), float64(ever.Load())}, end
}
