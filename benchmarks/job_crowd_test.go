package benchmarks

import (
	"fmt"
	"net/http"
	"sync/atomic"
	"testing"
	"time"
)

func init() {
	register("job-crowd-limited", "Nothing configured; thousands of goroutines at once, against real limiters of 33 a second", crowdAtALimit)
	register("job-crowd-healthy", "Nothing configured; goroutines at once, against a host with no limit", crowdAtAHealthyHost)
}

func crowdAtALimit(t *testing.T, tab *table) {
	withHeaders := jobSweep{processes: 1, leastUsed: 1 / 1.3, most429s: 2}
	bare := withHeaders
	bare.bare = true

	for _, calls := range []int{3000, 9000} {
		if tab.quick() && calls > 3000 {
			continue
		}
		for _, limiter := range realLimiters {
			for i, latency := range []time.Duration{10 * ms, 40 * ms, 80 * ms} {
				c := jobCell{job: job{providerURL, calls, calls}, limiter: limiter, size: 33, period: time.Second, latency: latency, seed: uint64(i)}
				withHeaders.measure(t, tab, c, "With headers")
				bare.measure(t, tab, c, "Bare")
			}
		}
	}
}

func crowdAtAHealthyHost(t *testing.T, tab *table) {
	for _, size := range []struct {
		calls     int
		mostDelay float64
	}{{32, 0}, {250, 0.5}, {30_000, 1.5}} {
		if tab.quick() && size.calls > 250 { // The race detector is slow with so many goroutines.
			continue
		}
		for _, latency := range []time.Duration{10 * ms, 100 * ms, time.Second, 5 * time.Second} {
			cell := fmt.Sprintf("%d calls, latency %v", size.calls, latency)
			if leavesOut(t, cell) {
				continue
			}
			tab.cell(t, harmContenders, func(t *testing.T, who contender) {
				var lastSent atomic.Int64
				server, start := newRemote(acceptAll, latency, 0), time.Now()
				rt := who.build(t, setup{base: roundTripFunc(func(req *http.Request) (*http.Response, error) {
					lastSent.Store(int64(time.Since(start)))
					return server.RoundTrip(req)
				})})
				failed := batch(t.Context(), rt, providerURL, size.calls, size.calls)

				delay := time.Duration(lastSent.Load())
				tab.row(fmt.Sprintf("%d calls: delay of the last", size.calls), seconds, atMost(size.mostDelay)).add(who.name, cell, delay.Seconds())
				tab.row(failedCalls, count, atMost(0)).add(who.name, cell, float64(failed))
				printCell(who.name, cell, "the last left after %v, %d failed", delay, failed)
			})
		}
	}
}
