// Package scenario plays traffic against made-up providers, through any HTTP
// client, and measures what became of each call. Its own tests hold Sluice to
// targets, and the benchmarks run the same scenarios beside Sluice's peers.
//
// A call is healthy if a client that merely retries, and learns nothing, gets
// it through: the provider has room for it. The tests check that with
// go-retryablehttp. A call's wait is the time before its first attempt reaches
// the provider, and a call that never does has waited for ever.
package scenario

import (
	"cmp"
	"context"
	"math/rand/v2"
	"net/http"
	"sync"
	"sync/atomic"
	"time"
)

// A Client builds the stack under test over base, which is the provider.
type Client func(base http.RoundTripper) http.RoundTripper

// Conditions are what may vary without changing what a scenario is about.
type Conditions struct {
	// Latency is the mean time to an answer. Each varies by up to a fifth. Zero means 50 ms.
	Latency time.Duration
	// Seed picks the latencies, the moments at which calls start, and any noise.
	Seed uint64
}

// A Scenario is a provider and the traffic that meets it.
type Scenario struct {
	Name string
	play func(*run)
}

// A Kind is one situation, in several variations.
type Kind struct {
	Name      string
	Scenarios []Scenario
}

// Run plays the scenario through a new client, and returns when every call has
// ended. Call it at the start of a testing/synctest bubble: scenarios last for
// hours, and count on the clock starting at midnight.
func (s Scenario) Run(client Client, c Conditions) Figures {
	r := newRun(client, c)
	s.play(r)
	return r.figures()
}

// patience is how long a caller waits before it hangs up. It sets no deadline,
// which would tell the client more than most callers do.
const patience = 5 * time.Minute

// A run is one playing of a scenario. Its times are counted from its start.
type run struct {
	Conditions
	client http.RoundTripper
	began  time.Time
	wg     sync.WaitGroup

	// A scenario sets these before its first call.
	rules      []rule
	credential credential
	allowance  float64       // calls that the provider would accept within span, if their share is measured
	span       time.Duration // see allowance

	streams uint64 // begun so far; each has its own random source

	mu        sync.Mutex // guards the fields below, the rules' state, and every call's attempts
	latencies *rand.Rand
	calls     []*call
}

func newRun(client Client, c Conditions) *run {
	c.Latency = cmp.Or(c.Latency, 50*time.Millisecond)
	r := &run{Conditions: c, began: time.Now(), credential: bearer, latencies: rand.New(rand.NewPCG(c.Seed, 0))}
	r.client = client(provider{r})
	return r
}

func (r *run) now() time.Duration { return time.Since(r.began) }

func (r *run) sleepUntil(t time.Duration) { time.Sleep(t - r.now()) }

// do makes one call, and returns when it has ended.
func (r *run) do(req request) *call {
	c := r.record(req)
	r.send(c)
	return c
}

// start begins one call, and does not wait for it.
func (r *run) start(req request) {
	c := r.record(req)
	r.wg.Go(func() { r.send(c) })
}

// stream starts n calls in the background, one in each interval, whether or not
// earlier ones have been answered. Each starts at a random moment in the first
// half of its interval, so calls are never closer than half an interval.
func (r *run) stream(n int, interval time.Duration, next func(i int) request) {
	r.streams++
	moments, from := rand.New(rand.NewPCG(r.Seed, r.streams)), r.now()
	r.wg.Go(func() {
		for i := range n {
			r.sleepUntil(from + time.Duration(i)*interval + time.Duration(moments.Int64N(int64(interval/2))))
			r.start(next(i))
		}
	})
}

// steady is a stream of perSecond calls a second, for span.
func (r *run) steady(perSecond int, span time.Duration, next func(i int) request) {
	interval := time.Second / time.Duration(perSecond)
	r.stream(int(span/interval), interval, next)
}

// pool starts workers in the background. Each makes one call after another for
// span. They call next concurrently.
func (r *run) pool(workers int, span time.Duration, next func(i int) request) {
	end := r.now() + span
	var taken atomic.Int64
	for range workers {
		r.wg.Go(func() {
			for r.now() < end {
				c := r.do(next(int(taken.Add(1) - 1)))
				if !c.served() {
					time.Sleep(r.Latency) // A refusal takes no time, and the clock must move.
				}
			}
		})
	}
}

// wait returns all the calls so far, in the order they started, once they have ended.
func (r *run) wait() []*call {
	r.wg.Wait()
	return r.calls
}

func (r *run) record(req request) *call {
	r.mu.Lock()
	defer r.mu.Unlock()
	c := &call{request: req, id: len(r.calls), start: r.now()}
	r.calls = append(r.calls, c)
	return c
}

func (r *run) send(c *call) {
	ctx, hangUp := context.WithCancel(context.WithValue(context.Background(), callKey{}, c))
	defer hangUp()
	timer := time.AfterFunc(patience, hangUp)
	defer timer.Stop()

	resp, err := r.client.RoundTrip(c.build(ctx, r.credential))
	c.end, c.err = r.now(), err
	if err == nil {
		c.status = resp.StatusCode
		resp.Body.Close()
	}
}
