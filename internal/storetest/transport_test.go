package storetest_test

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net/http"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sluice/sluice/internal/storetest"
	"github.com/sluice/sluice/queue"
	"github.com/sluice/sluice/throttle"
	"github.com/sluice/sluice/transport"
	"github.com/sluice/sluice/transport/transporttest"
)

// A pod is a transport with its own line to the store.
type pod struct {
	*transport.Transport
	line *process
}

func (r *rig) pods(n int, cfg transport.Config) (pods []pod) {
	for range n {
		line := &process{rig: r}
		cfg.Store = line
		tr, err := transport.New(cfg)
		require.NoError(r.t, err)
		r.t.Cleanup(func() { assert.NoError(r.t, tr.Shutdown(context.Background())) }) // as for a server
		pods = append(pods, pod{tr, line})
	}
	return pods
}

func (p pod) get(ctx context.Context, path string) error {
	return p.getURL(ctx, "https://api.example.com"+path)
}

func (p pod) getURL(ctx context.Context, url string) error {
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, url, nil)
	if err != nil {
		return err
	}
	resp, err := p.RoundTrip(req)
	if err != nil {
		return err
	}
	return resp.Body.Close()
}

func (r *rig) arrivals(provider *transporttest.Provider, path string) (times []time.Duration) {
	for _, a := range provider.Arrivals() {
		if path == "" || a.Path == path {
			times = append(times, a.Time.Sub(r.start))
		}
	}
	return times
}

func TestSlowRouteCostsOtherRoutesNothing(t *testing.T) {
	for name, limit := range map[string]throttle.Limit{"Leaky": throttle.Leaky(100, sec), "Token": throttle.Token(100, sec, 5)} {
		t.Run(name, func(t *testing.T) {
			inBubble(t, func(t *testing.T, r *rig) {
				r.setRTT(ms)
				provider := transporttest.New(transporttest.Config{})
				host := transport.Host{Limit: limit, Routes: map[string]transport.Route{"/slow": {Limit: throttle.Leaky(7, sec)}}}
				ctx, cancel := context.WithCancel(t.Context())
				for _, p := range r.pods(3, transport.Config{Base: provider, Hosts: map[string]transport.Host{"*": host}}) {
					for _, path := range []string{"/slow", "/slow", "/slow", "/fast", "/fast", "/fast"} {
						r.workers.Go(func() {
							for ctx.Err() == nil {
								_ = p.get(ctx, path)
							}
						})
					}
				}
				r.sleepUntil(8 * sec)
				cancel()
				slow := r.arrivals(provider, "/slow")
				assert.InDelta(t, 700, storetest.Between(r.arrivals(provider, ""), sec, 8*sec), 7)
				assert.LessOrEqual(t, storetest.Peak(slow, sec), 8)
				assert.GreaterOrEqual(t, len(slow), 44, "the route does not starve")
				assert.Less(t, r.requests.Load(), int64(1300))
			})
		})
	}
}

// Whatever happens, every call ends, no cap is overspent, and nobody polls.
// A request must name each scope once, or the store would save one copy over the other.
func TestADebtCountsOnARouteThatWasRemovedAndPutBack(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig) {
		r.setRTT(10 * ms)
		routed := transport.Config{Base: transporttest.New(transporttest.Config{}), Hosts: everyHost(transport.Host{
			Routes: map[string]transport.Route{"/x": {Limit: throttle.Window(100, time.Hour).Of("tokens")}},
		})}
		pods := r.pods(2, routed)
		ctx, receipt := queue.Track(tokens(t.Context(), 10))
		require.NoError(t, pods[0].get(ctx, "/x"))
		require.NoError(t, pods[0].Update(transport.Config{}))
		require.NoError(t, pods[0].Update(transport.Config{Hosts: routed.Hosts}))

		// The debt and a new call both wait for one round trip, and then share the next.
		for _, path := range []string{"/other", "/x"} {
			r.workers.Go(func() { assert.NoError(t, pods[0].get(tokens(t.Context(), 10), path)) })
			time.Sleep(ms)
		}
		receipt.Settle("tokens", 80)
		r.workers.Wait()
		assert.ErrorIs(t, pods[1].get(tokens(t.Context(), 11), "/x"), queue.ErrTooLate)
		assert.NoError(t, pods[1].get(tokens(t.Context(), 10), "/x"))
	})
}

func TestRandomFleetStaysInsideItsLimits(t *testing.T) {
	for _, seed := range sample(3, []uint64{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11}) {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			inBubble(t, func(t *testing.T, r *rig) { randomFleet(t, r, rand.New(rand.NewPCG(seed, 0))) })
		})
	}
}

func randomFleet(t *testing.T, r *rig, random *rand.Rand) {
	const calls, rate, routeCap = 250, 30, 25
	span := func(most time.Duration) time.Duration { return time.Duration(random.Int64N(int64(most))) }
	r.setRTT(span(6 * ms))
	faulty := random.IntN(2) == 0
	provider := transporttest.New(transporttest.Config{RetryAfter: true, Latency: func() time.Duration { return 70 * ms }})
	cfg := transport.Config{
		Base:  provider,
		Total: transport.Total{MaxInFlight: 3 * random.IntN(2)},
		Hosts: map[string]transport.Host{"*": {
			Limit: throttle.All(
				[]throttle.Limit{throttle.Leaky(rate, sec), throttle.Token(rate, sec, 3), throttle.Window(rate, sec)}[random.IntN(3)],
				throttle.Token(2000, sec, 500).Of("tokens"),
			),
			MaxInFlight: 2 * random.IntN(2),
			Routes: map[string]transport.Route{
				"/capped": {Limit: throttle.Daily(routeCap, time.UTC)},
				"/slow":   {Limit: throttle.Leaky(3, sec), Cost: 2},
			},
		}},
	}
	pods := r.pods(1+random.IntN(4), cfg)
	for range calls {
		time.Sleep(span(50 * ms))
		p := pods[random.IntN(len(pods))]
		switch random.IntN(60) {
		case 0:
			require.NoError(t, p.Update(cfg))
		case 1:
			provider.Ban(span(sec))
		case 2, 3:
			if faulty {
				fail([]error{nil, nil, errLost, errRefused, errSilent}[random.IntN(5)], p.line)
			}
		}
		ctx := queue.WithPriority(tokens(t.Context(), random.IntN(150)), queue.Priority(random.IntN(3)-1))
		ctx = queue.WithMaxWait(queue.WithTenant(ctx, fmt.Sprint(random.IntN(2))), []time.Duration{queue.NoWait, sec, queue.Forever}[random.IntN(3)])
		ctx, receipt := queue.Track(ctx)
		ctx, hangUp := context.WithCancel(ctx)
		if random.IntN(5) == 0 {
			time.AfterFunc(span(sec), hangUp)
		}
		path, actual := []string{"/", "/", "/capped", "/slow"}[random.IntN(4)], random.IntN(150)
		r.workers.Go(func() {
			defer hangUp()
			err := p.get(ctx, path)
			if _, refused := errors.AsType[*queue.Error](err); err != nil && !refused {
				assert.ErrorIs(t, err, context.Canceled)
			}
			receipt.Settle("tokens", actual)
		})
	}
	r.workers.Wait()
	for _, p := range pods {
		require.NoError(t, p.Shutdown(t.Context()))
	}
	assert.Less(t, r.now(), 3*time.Minute)
	billed := slices.DeleteFunc(provider.Arrivals(), func(a transporttest.Arrival) bool { return a.Throttled || a.Path != "/capped" })
	assert.LessOrEqual(t, len(billed), routeCap)
	assert.Less(t, r.requests.Load(), int64(5*calls))
	if !faulty {
		// A grant may be used a little late, so a second is measured a little short.
		assert.LessOrEqual(t, storetest.Peak(r.arrivals(provider, ""), 970*ms), rate+3)
		assert.LessOrEqual(t, storetest.Peak(r.arrivals(provider, "/slow"), 630*ms), 1)
	}
}

// Each of the route's calls is lighter than the other in one way, and grants to
// other calls keep the queue asking.
func TestCallsOfARouteKeepTheirOrderWithoutPolling(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig) {
		r.setRTT(ms)
		provider := transporttest.New(transporttest.Config{})
		host := transport.Host{Limit: throttle.Leaky(50, sec), Routes: map[string]transport.Route{
			"/slow/": {Limit: throttle.All(throttle.Token(2, sec, 4), throttle.Token(1000, sec, 1000).Of("tokens"))},
		}}
		p := r.pods(1, transport.Config{Base: provider, Hosts: map[string]transport.Host{"*": host}})[0]
		begin := func(ctx context.Context, path string) {
			r.workers.Go(func() { assert.NoError(t, p.get(ctx, path)) })
			r.sleepUntil(r.now())
		}
		for range 2 {
			begin(queue.WithCost(t.Context(), 4), "/slow/dear")
			begin(queue.WithCost(tokens(t.Context(), 10), 2), "/slow/cheap")
		}
		for range 250 {
			begin(t.Context(), "/")
		}
		r.workers.Wait()
		assert.InDeltaSlice(t, []time.Duration{0, 3 * sec}, r.arrivals(provider, "/slow/dear"), float64(50*ms))
		assert.InDeltaSlice(t, []time.Duration{sec, 4 * sec}, r.arrivals(provider, "/slow/cheap"), float64(50*ms))
		assert.Less(t, r.requests.Load(), int64(280))
	})
}
