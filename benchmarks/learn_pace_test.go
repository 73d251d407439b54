package benchmarks

import (
	"context"
	"fmt"
	"math/rand/v2"
	"net/http"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/sluice/sluice/transport/transporttest"
)

func init() {
	for _, s := range []struct {
		rate   int
		per100 float64
	}{{4, 2}, {40, 0.75}, {600, 0.4}} {
		register(fmt.Sprintf("learn-bare-%03d", s.rate), fmt.Sprintf("Nothing configured; bare 429s from a bucket of %d a second", s.rate),
			paceSweep{rates: []int{s.rate}, limits: paceBuckets, per100: atMost(s.per100), used: atLeast(0.95)}.run)
	}
	register("learn-bare-change", "Nothing configured; a bucket of 40 a second falls to a quarter, or triples, half way",
		paceSweep{rates: []int{40}, limits: paceBuckets, changes: []float64{0.25, 3}, per100: atMost(0.8), used: atLeast(0.95)}.run)
	register("learn-bare-range", "Nothing configured; bare 429s from buckets of 2, 15, 150 and 1,000 a second",
		paceSweep{rates: []int{2, 15, 150, 1000}, limits: paceBuckets[1:2], per100: lowerIsBetter, used: atLeast(0.95)}.run)
	register("learn-bare-shapes", "Nothing configured; bare 429s at 40 a second, with no burst or from windows",
		paceSweep{rates: []int{40}, limits: paceShapes, per100: lowerIsBetter, used: higherIsBetter}.run)
	register("learn-bare-hints", "Nothing configured; 429s with only Retry-After at 40 a second, from buckets and windows",
		paceSweep{rates: []int{40}, limits: slices.Concat(paceBuckets, paceShapes), hints: true, per100: lowerIsBetter, used: higherIsBetter}.run)
	register("learn-stray-bare", "Nothing configured; bare 429s from a bucket of 40 a second, and one more in 100 at random",
		paceSweep{rates: []int{40}, limits: paceBuckets, strays: 0.01, per100: lowerIsBetter, used: higherIsBetter}.run)
	register("learn-stray-hints", "The same, but the bucket's own 429s have Retry-After",
		paceSweep{rates: []int{40}, limits: paceBuckets, strays: 0.01, hints: true, per100: lowerIsBetter, used: higherIsBetter}.run)
	register("learn-bare-urls", "Nothing configured, and no limit; three calls a second go to URLs that always get a bare 429", badURLs)
}

// These rows are named, since guards refer to them.
const (
	all429s      = "429s in 100 calls"
	informed429s = "The same, less calls sent before the first 429 came back"
)

// paceLearners leaves out uber-go/ratelimit: told no rate, its stack is that of x/time/rate.
func paceLearners() []contender { return []contender{peers[0], peers[2], awsAdaptive, sluiceAlone[0]} }

// A paceLimit is a kind of provider.
type paceLimit struct {
	name  string
	saved float64 // seconds' worth of allowance that it starts with
	of    func(rate int) transporttest.Limit
}

func paceBucket(name string, seconds float64) paceLimit {
	return paceLimit{name, seconds, func(rate int) transporttest.Limit {
		return transporttest.Bucket(rate, time.Second, max(int(seconds*float64(rate)), 2))
	}}
}

var (
	paceBuckets = []paceLimit{paceBucket("burst of 0.25 s", 0.25), paceBucket("burst of 1 s", 1), paceBucket("burst of 5 s", 5)}
	paceShapes  = []paceLimit{
		{"no burst", 0, func(rate int) transporttest.Limit { return transporttest.Bucket(rate, time.Second, 1) }},
		{"fixed 1 s", 0, func(rate int) transporttest.Limit { return transporttest.FixedWindow(rate, time.Second) }},
		{"sliding 1 s", 0, func(rate int) transporttest.Limit { return transporttest.SlidingWindow(rate, time.Second) }},
		{"fixed 10 s", 0, func(rate int) transporttest.Limit { return transporttest.FixedWindow(10*rate, 10*time.Second) }},
		{"sliding 60 s", 0, func(rate int) transporttest.Limit { return transporttest.SlidingWindow(60*rate, time.Minute) }},
	}
)

// A pacePool is a number of workers, each of which calls again as soon as it is answered.
type pacePool struct {
	workers int
	latency time.Duration
}

var pacePools = []pacePool{{10, 5 * ms}, {10, 100 * ms}, {50, 30 * ms}, {50, 500 * ms}, {200, 100 * ms}}

func (p pacePool) String() string { return fmt.Sprintf("%d workers, %v", p.workers, p.latency) }

// run calls until span has passed, and returns how many calls succeeded and failed in it.
func (p pacePool) run(ctx context.Context, rt http.RoundTripper, span time.Duration) (passed, failed float64) {
	// Not a deadline: that would get the last calls refused early.
	ctx, cancel := context.WithCancel(ctx)
	var taken, good, bad atomic.Int64
	var wg sync.WaitGroup
	for range p.workers {
		wg.Go(func() {
			for ctx.Err() == nil {
				if get(ctx, rt, fmt.Sprintf("%s/items/%d", providerURL, taken.Add(1))) {
					good.Add(1)
				} else if ctx.Err() == nil {
					bad.Add(1)
					time.Sleep(p.latency) // A local refusal takes no time.
				}
			}
		})
	}
	time.Sleep(span)
	cancel()
	wg.Wait()
	return float64(good.Load()), float64(bad.Load())
}

// A paceSweep runs every pool that can outrun the limit, and be served within Sluice's default MaxWait.
type paceSweep struct {
	rates        []int
	limits       []paceLimit
	changes      []float64 // what the rate is multiplied by half way
	hints        bool
	strays       float64 // the share of attempts that get a bare 429 at random, which the rows of 429s leave out
	per100, used goal
}

func (s paceSweep) run(t *testing.T, tab *table) {
	if s.changes == nil {
		s.changes = []float64{1}
	}
	for _, rate := range s.rates {
		for _, change := range s.changes {
			later := int(change * float64(rate))
			for _, pool := range pacePools {
				if float64(pool.workers)/pool.latency.Seconds() < 1.3*float64(max(rate, later)) || pool.workers > 60*min(rate, later) {
					continue
				}
				for _, limit := range s.limits {
					if !leavesOut(t, paceCellName(limit, pool, rate, later)) {
						tab.cell(t, paceLearners(), func(t *testing.T, c contender) { s.cell(t, tab, c, limit, pool, rate, later) })
					}
				}
			}
		}
	}
}

func paceCellName(limit paceLimit, pool pacePool, rate, later int) string {
	if later != rate {
		return fmt.Sprintf("to %d/s, %s, %v", later, limit.name, pool)
	}
	return fmt.Sprintf("%d/s, %s, %v", rate, limit.name, pool)
}

func (s paceSweep) cell(t *testing.T, tab *table, c contender, limit paceLimit, pool pacePool, rate, later int) {
	span := 5 * time.Minute
	if rate > 100 {
		span = 2 * time.Minute
	}
	seed := uint64(pool.workers + rate)
	provider := transporttest.New(transporttest.Config{
		Limit: limit.of(rate), RetryAfter: s.hints,
		Transit: around(min(pool.latency/5, 5*ms), 0.2, seed), Latency: around(pool.latency, 0.2, seed+1),
	})
	cell := paceCellName(limit, pool, rate, later)
	if later != rate {
		time.AfterFunc(span/2, func() { provider.SetLimit(limit.of(later)) })
	}

	var warned atomic.Bool
	var informed, attempts atomic.Int64
	base := roundTripFunc(func(req *http.Request) (*http.Response, error) {
		if s.strays > 0 && rand.New(rand.NewPCG(seed, uint64(attempts.Add(1)))).Float64() < s.strays {
			time.Sleep(pool.latency)
			return &http.Response{StatusCode: http.StatusTooManyRequests, Header: http.Header{}, Body: http.NoBody, Request: req}, nil
		}
		knew := warned.Load()
		resp, err := provider.RoundTrip(req)
		if err == nil && resp.StatusCode == http.StatusTooManyRequests {
			if warned.Store(true); knew {
				informed.Add(1)
			}
		}
		return resp, err
	})
	passed, failed := pool.run(t.Context(), c.build(t, setup{base: base}), span)

	allowed := limit.saved*float64(rate) + float64(rate+later)/2*span.Seconds()
	printCell(c.name, cell, "%5.1f%% used, %5.2f informed 429s in 100, %.0f failed", 100*passed/allowed, 100*float64(informed.Load())/passed, failed)
	tab.row(all429s, count, s.per100).add(c.name, cell, 100*tally(provider.Arrivals(), throttled)/passed)
	tab.row(informed429s, count, s.per100).add(c.name, cell, 100*float64(informed.Load())/passed)
	tab.row("Allowance used", percent, s.used).add(c.name, cell, min(passed/allowed, 1))
	tab.row("Calls that failed", count, atMost(0)).add(c.name, cell, failed)
}

func badURLs(t *testing.T, tab *table) {
	const span = time.Minute
	locked := http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
		if strings.HasPrefix(req.URL.Path, "/locked/") {
			w.WriteHeader(http.StatusTooManyRequests)
		}
	})
	for _, pool := range []pacePool{{10, 20 * ms}, {10, 500 * ms}, {50, 100 * ms}, {200, 500 * ms}} {
		for _, urls := range []int64{1, 20, 300} {
			tab.cell(t, paceLearners(), func(t *testing.T, c contender) {
				rt := c.build(t, setup{base: transporttest.New(transporttest.Config{Handler: locked, Latency: around(pool.latency, 0.2, uint64(urls))})})
				ctx, cancel := context.WithCancel(t.Context())
				var sent atomic.Int64
				var wg sync.WaitGroup
				wg.Go(func() {
					offer(3, span, uint64(urls), func() { get(ctx, rt, fmt.Sprintf("%s/locked/%d", providerURL, sent.Add(1)%urls)) })
				})
				passed, failed := pool.run(ctx, rt, span)
				cancel()
				wg.Wait()

				cell := fmt.Sprintf("%d URLs, %v", urls, pool)
				unhindered := float64(pool.workers) * span.Seconds() / pool.latency.Seconds()
				tab.row("Speed that the other URLs keep", percent, atLeast(0.9)).add(c.name, cell, min(passed/unhindered, 1))
				tab.row("Calls to them that failed", count, atMost(0)).add(c.name, cell, failed)
			})
		}
	}
}
