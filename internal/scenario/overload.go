package scenario

import (
	"cmp"
	"context"
	"fmt"
	"hash/crc32"
	"math"
	"math/rand/v2"
	"net/http"
	"sync/atomic"
	"time"
)

// The providers in this file never say 429. They have so many workers, each of which takes
// Conditions.Latency over a call, and their allowance is what those can serve.

// overloadSpan is the length of an overload, in latencies.
const overloadSpan = 600

// A bounded client gives each call a context that ends.
type bounded struct {
	client http.RoundTripper
	bound  func(context.Context, *call) (context.Context, context.CancelFunc)
}

func (b bounded) RoundTrip(req *http.Request) (*http.Response, error) {
	ctx, cancel := b.bound(req.Context(), callOf(req))
	defer cancel()
	return b.client.RoundTrip(req.WithContext(ctx))
}

// timeOut gives a deadline to the calls that match.
func (r *run) timeOut(match func(*call) bool, timeout time.Duration) {
	r.client = bounded{r.client, func(ctx context.Context, c *call) (context.Context, context.CancelFunc) {
		if !match(c) {
			return ctx, func() {}
		}
		return context.WithTimeout(ctx, timeout)
	}}
}

func anyCall(*call) bool { return true }

// poisson starts calls at random moments in the background, at a mean rate for span.
func (r *run) poisson(perSecond float64, span time.Duration, next func(i int) request) {
	r.streams++
	gaps, end := rand.New(rand.NewPCG(r.Seed, r.streams)), r.now()+span
	r.wg.Go(func() {
		for i := 0; ; i++ {
			time.Sleep(time.Duration(gaps.ExpFloat64() / perSecond * float64(time.Second)))
			if r.now() >= end {
				return
			}
			r.start(next(i))
		}
	})
}

// measureCapacity has the run measure its share of what so many workers can serve, and returns that in calls a second.
func (r *run) measureCapacity(workers int) float64 {
	r.span, r.allowance = overloadSpan*r.Latency, float64(overloadSpan*workers)
	return float64(workers) / r.Latency.Seconds()
}

// Calls arrive at a multiple of a provider's capacity. Their deadlines are given in latencies.
var (
	Overloaded = Kind{"1.5 to 4 times the capacity arrives, with deadlines", []Scenario{
		overloaded("in order", server{workers: 20}, 2, 10, 1),
		overloaded("in order", server{workers: 20}, 1.5, 10, 1),
		overloaded("in order", server{workers: 20}, 4, 10, 1),
		overloaded("in order", server{workers: 4}, 3, 10, 1),
		overloaded("in order", server{workers: 10}, 1.5, 30, 1),
		overloaded("in order", server{workers: 100}, 2, 5, 1),
		overloaded("in order, 12 endpoints", server{workers: 20}, 3, 10, 12),
		overloaded("in order, 2 endpoints", server{workers: 20}, 2, 10, 2),
	}}
	OverloadedAnyhow = Kind{"up to ten times the capacity arrives, at servers of any shape", []Scenario{
		overloaded("in order", server{workers: 20}, 10, 10, 1),
		overloaded("in order", server{workers: 5}, 10, 5, 1),
		overloaded("one worker", server{workers: 1}, 3, 10, 1),
		overloaded("exponential work", server{workers: 20, scatter: exponential}, 3, 10, 1),
		overloaded("lognormal work", server{workers: 20, scatter: lognormal(0.8)}, 2, 10, 1),
		overloaded("shared processors", server{workers: 20, shares: true}, 4, 10, 1),
		overloaded("shared processors", server{workers: 20, shares: true}, 10, 5, 1),
		overloaded("in order, 500 endpoints", server{workers: 20}, 3, 10, 500),
		overloaded("skips callers who have gone", server{workers: 20, skips: true}, 2, 10, 1),
		overloaded("skips callers who have gone, exponential work", server{workers: 20, skips: true, scatter: exponential}, 1.5, 10, 1),
		overloaded("503 past 100 waiting, and slower", server{workers: 20, backlog: 100, drag: 1.0 / 64}, 5, 10, 1),
		overloaded("503 when all are busy", server{workers: 20, backlog: -1}, 3, 10, 1),
	}}
)

func overloaded(shape string, s server, load float64, deadline, endpoints int) Scenario {
	name := fmt.Sprintf("%s, %d workers, load %v, deadline of %d latencies", shape, s.workers, load, deadline)
	return Scenario{name, func(r *run) {
		timeout := time.Duration(deadline) * r.Latency
		r.provide(r.serve(s, timeout))
		r.timeOut(anyCall, timeout)
		capacity := r.measureCapacity(s.workers)
		r.poisson(load*capacity, r.span, func(i int) request {
			name := []byte{'a' + byte(i%endpoints%26), 'a' + byte(i%endpoints/26)}
			return request{role: limited, target: "GET /v1/" + string(name)}
		})
	}}
}

// Changing are overloads that begin, end or shift while calls go on. Their allowance is what
// the provider could have served of the calls that arrived.
var Changing = Kind{"the load or the capacity changes", []Scenario{
	changing("a quiet service meets a surge", phase{20, 0.2}, phase{20, 3}),
	changing("the provider loses workers, and gets them back", phase{40, 0.7}, phase{10, 2.8}, phase{40, 0.7}),
	changing("the provider gains workers", phase{10, 3}, phase{60, 1.5}),
	changing("the provider loses workers in an overload", phase{40, 2}, phase{8, 4}),
}}

// A phase has so many workers, and a multiple of their capacity arrives.
type phase struct {
	workers int
	load    float64
}

func changing(name string, phases ...phase) Scenario {
	return Scenario{name, func(r *run) {
		length := overloadSpan * r.Latency
		var rules []rule
		for i, p := range phases {
			until := r.span + length
			if i == len(phases)-1 {
				until = forever
			}
			rules = append(rules, r.during(r.span, until, r.serve(server{workers: p.workers}, 0)))
			r.span += length
			r.allowance += overloadSpan * float64(p.workers) * min(p.load, 1)
		}
		r.provide(rules...)
		r.timeOut(anyCall, 10*r.Latency)
		for _, p := range phases {
			r.poisson(p.load*float64(p.workers)/r.Latency.Seconds(), length, mixed(limited, 1, 1))
			time.Sleep(length)
		}
	}}
}

// OverloadedByAPool has a pool with no deadlines press on a provider until that answers 503.
var OverloadedByAPool = Kind{"a pool of hundreds overloads the provider until it answers 503", []Scenario{
	pooled(500, server{workers: 20, backlog: 100, drag: 1.0 / 64}, 1),
	pooled(200, server{workers: 20, backlog: 100, drag: 1.0 / 64}, 1),
	pooled(300, server{workers: 8, backlog: 30, drag: 1.0 / 20}, 1),
	pooled(900, server{workers: 50, backlog: 200, drag: 1.0 / 128}, 1),
	pooled(500, server{workers: 20, backlog: 100, drag: 1.0 / 64}, 12),
	pooled(200, server{workers: 10, backlog: 10}, 1),
	pooled(200, server{workers: 40, backlog: -1}, 1),
}}

func pooled(callers int, s server, endpoints int) Scenario {
	name := fmt.Sprintf("pool of %d, %d endpoints, %d workers, 503 past %d waiting", callers, endpoints, s.workers, max(s.backlog, 0))
	return Scenario{name, func(r *run) {
		r.provide(r.serve(s, 0))
		r.measureCapacity(s.workers)
		r.pool(callers, r.span, mixed(limited, 1, endpoints))
	}}
}

// OverloadedNeighbour has healthy calls go to one endpoint while another is overloaded.
var OverloadedNeighbour = Kind{"another endpoint is overloaded", []Scenario{
	overloadedNeighbour("quick and busy", 0.1, 2),
	overloadedNeighbour("as slow, and quiet", 1, 0.1),
	overloadedNeighbour("slower, with many calls in flight", 5, 1),
}}

// overloadedNeighbour gives the healthy endpoint's latency and rate as multiples of the other's latency and capacity.
func overloadedNeighbour(name string, latency, rate float64) Scenario {
	return Scenario{"the healthy one is " + name, func(r *run) {
		const workers, busy, well = 10, "GET /v1/search", "GET /v1/orders"
		r.provide(
			only(under(busy), r.serve(server{workers: workers}, 0)),
			only(under(well), func(_ *call, a *answer) { a.latency = time.Duration(latency * float64(a.latency)) }),
		)
		r.timeOut(under(busy), 10*r.Latency)
		capacity := r.measureCapacity(workers)
		r.allowance += rate * capacity * r.span.Seconds()
		r.poisson(2*capacity, r.span, same(request{role: limited, target: busy}))
		r.poisson(rate*capacity, r.span, same(request{role: healthy, target: well}))
	}}
}

// A LossyKind has providers that lose some calls whatever their load. Compare the calls served with a plain client's.
type LossyKind struct {
	Kind
	// Retried says that the losses are safe to repeat, so that a plain client is one that retries.
	Retried bool
	// Least is the share of a plain client's calls that has to be served.
	Least float64
}

// Lossy are the kinds of loss that no limit helps with.
var Lossy = []LossyKind{
	{Kind{"the provider is slow but healthy", []Scenario{
		longTail(1, 4, 0), longTail(1, 2, 0), longTail(0.5, 1.5, 0), longTail(1, 4, 100), longTail(1, 2, 200), longTail(0.5, 1.5, 40),
	}}, false, 0.99},
	{Kind{"most long polls end at their deadline", []Scenario{
		longPolls("GET", 4, 100, true), longPolls("GET", 4, 0, false), longPolls("GET", 4, 10, false), longPolls("GET", 1, 100, false),
		longPolls("GET", 20, 100, true), longPolls("GET", 20, 0, false), longPolls("POST", 4, 0, true), longPolls("POST", 4, 100, false),
	}}, false, 0.99},
	{Kind{"latency steps up to about the deadline", []Scenario{
		steppedUp(0.4, 1.2, 0, 0), steppedUp(0.4, 1.2, 0, 100), steppedUp(0.5, 2, 0, 0),
		steppedUp(0.7, 1.3, 0, 100), steppedUp(0.7, 1.3, 0, 0), steppedUp(0.1, 5, 0, 0),
	}}, false, 0.99},
	// Only a cut can tell these from a backlog, and that may cost three of their forty deadlines.
	{Kind{"a step in latency looks like a backlog", []Scenario{
		steppedUp(0.9, 1.1, 0, 0), steppedUp(0.9, 1.1, 0, 100), steppedUp(0.3, 0.45, 0.5, 0), steppedUp(0.3, 0.45, 0.2, 0),
	}}, false, 0.92},
	{Kind{"a fifth or so of GETs get 503 at random", []Scenario{
		flaky("GET", 0.2, 0), flaky("GET", 0.3, 0), flaky("GET", 0.15, 0), flaky("GET", 0.2, 100), flaky("GET", 0.3, 50),
	}}, true, 0.99},
	{Kind{"a fifth or so of POSTs get 503 at random", []Scenario{
		flaky("POST", 0.2, 0), flaky("POST", 0.3, 0), flaky("POST", 0.15, 10), flaky("POST", 0.2, 100),
	}}, false, 0.99},
}

// offer has a pool of so many callers make calls for the run's span. With none, calls arrive on their own.
func (r *run) offer(method string, callers int, perLatency float64) {
	r.span = overloadSpan * r.Latency
	r.allowance = overloadSpan * cmp.Or(float64(callers), perLatency)
	next := func(i int) request { return request{role: limited, target: withID(method+" /v1/orders", i)} }
	if callers > 0 {
		r.pool(callers, r.span, next)
	} else {
		r.poisson(perLatency/r.Latency.Seconds(), r.span, next)
	}
}

// offerJob is offer for a fixed list of calls, so that a call that is refused is lost. It
// has so many flights, each with a call for every caller, or with perLatency if there is no pool.
func (r *run) offerJob(method string, callers, flights, perLatency int) {
	calls := flights * cmp.Or(callers, perLatency)
	r.span, r.allowance = forever, float64(calls)
	next := func(i int) request { return request{role: limited, target: withID(method+" /v1/orders", i)} }
	if callers == 0 {
		r.stream(calls, r.Latency/time.Duration(perLatency), next)
	}
	var taken atomic.Int64
	for range callers {
		r.wg.Go(func() {
			for i := int(taken.Add(1)); i <= calls; i = int(taken.Add(1)) {
				r.do(next(i))
			}
		})
	}
}

func describeCallers(callers int) string {
	if callers == 0 {
		return "steady arrivals"
	}
	return fmt.Sprintf("pool of %d", callers)
}

// longTail has latencies whose median is Conditions.Latency, and a deadline of so many medians.
func longTail(sigma, deadline float64, callers int) Scenario {
	return Scenario{fmt.Sprintf("sigma %v, deadline of %v medians, %s", sigma, deadline, describeCallers(callers)), func(r *run) {
		r.provide(func(c *call, a *answer) {
			luck := rand.New(rand.NewPCG(r.Seed, uint64(c.id))) // the same for every client
			a.latency = time.Duration(float64(r.Latency) * math.Exp(sigma*luck.NormFloat64()))
		})
		r.timeOut(anyCall, time.Duration(deadline*float64(r.Latency)))
		r.offer("GET", callers, 30)
	}}
}

// luck returns the random source of a call's target, which is the same for every client.
func (r *run) luck(c *call) *rand.Rand {
	return rand.New(rand.NewPCG(r.Seed, uint64(crc32.ChecksumIEEE([]byte(c.target)))))
}

// longPolls have a deadline of Conditions.Latency, and an answer after so many deadlines on average.
// With beside, another endpoint answers quickly all the while.
func longPolls(method string, deadlines float64, callers int, beside bool) Scenario {
	name := fmt.Sprintf("%s, an answer in %v deadlines, %s, beside other calls %t", method, deadlines, describeCallers(callers), beside)
	return Scenario{name, func(r *run) {
		isPoll := func(c *call) bool { return c.role == limited }
		r.provide(func(c *call, a *answer) {
			if isPoll(c) {
				a.latency = time.Duration(deadlines * float64(r.Latency) * r.luck(c).ExpFloat64())
			} else {
				a.status, a.latency = http.StatusNoContent, a.latency/100 // so that only polls count as served
			}
		})
		r.timeOut(isPoll, r.Latency)
		const length = 40 // deadlines
		if beside {
			r.stream(length*4, r.Latency/4, same(request{role: doomed, target: "GET /v1/status"}))
		}
		r.offerJob(method, callers, length, 100)
	}}
}

// steppedUp has POSTs with a deadline of Conditions.Latency. Answers take a fortieth of it at first. Then,
// whatever the load, they take between two multiples of it, and a share of calls get a 502 at once.
func steppedUp(from, to, failing float64, callers int) Scenario {
	name := fmt.Sprintf("%v to %v deadlines, %.0f%% fail, %s", from, to, 100*failing, describeCallers(callers))
	return Scenario{name, func(r *run) {
		const before = 500 // calls
		r.provide(func(c *call, a *answer) {
			a.latency /= 40
			luck := r.luck(c)
			switch {
			case c.id < before:
			case luck.Float64() < failing:
				a.status = http.StatusBadGateway
			default:
				a.latency = time.Duration(float64(r.Latency) * (from + (to-from)*luck.Float64()))
			}
		})
		r.timeOut(anyCall, r.Latency)
		r.offerJob("POST", callers, 40, 100)
	}}
}

func flaky(method string, share float64, callers int) Scenario {
	return Scenario{fmt.Sprintf("%s, %.0f%%, %s", method, 100*share, describeCallers(callers)), func(r *run) {
		r.provide(only(func(c *call) bool { return r.unlucky(c, len(c.attempts), share) }, refuse(http.StatusServiceUnavailable, 0)))
		r.offer(method, callers, 20)
	}}
}
