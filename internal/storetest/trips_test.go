package storetest_test

import (
	"context"
	"fmt"
	"math/rand/v2"
	"sync/atomic"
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

func everyHost(h transport.Host) map[string]transport.Host { return map[string]transport.Host{"*": h} }

// A serialStore takes a millisecond over each request, one at a time.
type serialStore struct {
	throttle.Store
	busy chan struct{}
}

func (s serialStore) Spend(ctx context.Context, req throttle.Request) (throttle.Reply, error) {
	s.busy <- struct{}{}
	defer func() { <-s.busy }()
	time.Sleep(ms)
	return s.Store.Spend(ctx, req)
}

func TestWaitingBehindOtherKeysIsNoOutage(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig) {
		provider := transporttest.New(transporttest.Config{})
		tr, err := transport.New(transport.Config{
			Base: provider, Store: serialStore{&process{rig: r}, make(chan struct{}, 1)},
			Hosts: everyHost(transport.Host{Limit: throttle.Leaky(1, sec)}),
		})
		require.NoError(t, err)
		for i := range 3000 {
			r.workers.Go(func() { assert.NoError(t, pod{Transport: tr}.get(transport.WithKey(t.Context(), fmt.Sprint(i)), "/")) })
		}
		r.sleepUntil(2500 * ms)
		assert.InEpsilon(t, 2500, len(provider.Arrivals()), 0.01, "granted calls do not wait for a read of pauses at the back of the line")
		r.workers.Wait()
		assert.InEpsilon(t, 3*sec, r.now(), 0.01, "a request for each key, and a few for pauses and the roster")
	})
}

func TestASilentStoreFailsEveryKeyAfterOneTimeout(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig) {
		p := r.pods(1, transport.Config{Base: transporttest.New(transporttest.Config{}), Hosts: everyHost(transport.Host{Limit: throttle.Leaky(1, sec)})})[0]
		fail(errSilent, p.line)
		for i := range 1000 {
			r.workers.Go(func() { assert.ErrorIs(t, p.get(transport.WithKey(t.Context(), fmt.Sprint(i)), "/"), queue.ErrStore) })
		}
		r.workers.Wait()
		assert.LessOrEqual(t, r.now(), sec)
	})
}

func TestATotalOverManyHostsCostsFewRoundTrips(t *testing.T) {
	for name, c := range map[string]struct {
		total transport.Total
		takes time.Duration
	}{
		"a slow rate": {transport.Total{Limit: throttle.Leaky(10, sec)}, 40 * sec},
		"a fast rate": {transport.Total{Limit: throttle.Leaky(500, sec)}, 850 * ms},
		"slots":       {transport.Total{MaxInFlight: 4}, 5200 * ms},
	} {
		for _, host := range sample(1, []transport.Host{{Limit: throttle.Token(5, sec, 5)}, {}}) {
			t.Run(fmt.Sprint(name, ", ", host.Limit), func(t *testing.T) {
				inBubble(t, func(t *testing.T, r *rig) {
					r.setRTT(ms)
					provider := transporttest.New(transporttest.Config{Latency: func() time.Duration { return 50 * ms }})
					p := r.pods(1, transport.Config{Base: provider, Total: c.total, Hosts: everyHost(host)})[0]
					for i := range 400 {
						r.workers.Go(func() { assert.NoError(t, p.getURL(t.Context(), fmt.Sprintf("https://host%d.test/", i%200))) })
					}
					r.workers.Wait()
					assert.LessOrEqual(t, r.requests.Load(), int64(2*400))
					assert.LessOrEqual(t, r.now(), c.takes*105/100)
				})
			})
		}
	}
}

func TestATotalWithTenantsUnitsAndWaitsCostsFewRoundTrips(t *testing.T) {
	const rate = 100 // calls a second that each total allows, of 100 tokens and 30 ms on average
	for _, total := range sample(1, []transport.Total{
		{Limit: throttle.Token(100*rate, sec, 400).Of("tokens")}, {Limit: throttle.Leaky(rate, sec)}, {MaxInFlight: 3},
	}) {
		for _, hosts := range sample(1, []int{10, 1, 3, 50}) {
			t.Run(fmt.Sprintf("%+v, %d hosts", total, hosts), func(t *testing.T) {
				inBubble(t, func(t *testing.T, r *rig) {
					r.setRTT(ms)
					provider := transporttest.New(transporttest.Config{Latency: func() time.Duration { return 30 * ms }})
					p := r.pods(1, transport.Config{Base: provider, Total: total, Hosts: everyHost(transport.Host{Limit: throttle.All(
						throttle.Token(120*rate/hosts, sec, 400).Of("tokens"), throttle.Window(50*rate, sec).Of("cents"),
					)})})[0]
					random := rand.New(rand.NewPCG(1, 1))
					for r.now() < 10*sec {
						ctx := queue.WithUnits(tokens(queue.WithTenant(t.Context(), fmt.Sprint(random.IntN(30))), random.IntN(200)), "cents", random.IntN(20))
						ctx = queue.WithMaxWait(ctx, time.Duration(1+random.IntN(3000))*ms)
						url := fmt.Sprintf("https://host%d.test/", random.IntN(hosts))
						r.workers.Go(func() { _ = p.getURL(ctx, url) })
						time.Sleep(time.Duration(random.ExpFloat64() * float64(sec) / (1.5 * rate)))
					}
					r.workers.Wait()
					sent := len(provider.Arrivals())
					assert.GreaterOrEqual(t, sent, 10*rate*95/100)
					assert.LessOrEqual(t, int(r.requests.Load()), 2*sent)
				})
			})
		}
	}
}

func TestABatchThatItsTotalHoldsBackTakesNothingFromCheckout(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig) {
		r.setRTT(ms)
		provider := transporttest.New(transporttest.Config{})
		cfg := transport.Config{Base: provider, Hosts: everyHost(transport.Host{Limit: throttle.Leaky(100, sec)})}
		checkout := r.pods(2, cfg)
		cfg.Total.Limit = throttle.Leaky(50, 8*sec)
		var stop atomic.Bool
		for _, p := range r.pods(8, cfg) {
			for range 4 {
				r.workers.Go(func() {
					for !stop.Load() {
						assert.NoError(t, p.get(queue.WithPriority(t.Context(), queue.Low), "/batch"))
					}
				})
			}
		}
		waits := r.checkout(20*sec, 40, func(ctx context.Context, i int) error { return checkout[i%2].get(ctx, "/pay") })
		stop.Store(true)

		assert.Less(t, p99(waits), 200*ms)
		assert.GreaterOrEqual(t, storetest.Between(r.arrivals(provider, "/batch"), 0, 20*sec), 1000*90/100)
	})
}

func TestBusyCallersTakeGrantsInAdvanceOnlyFarInsideALimit(t *testing.T) {
	for _, c := range []struct {
		limit     throttle.Limit
		inAdvance bool
		left      int // left is how many calls another process must still be able to make
	}{
		{limit: throttle.Window(1_000_000, sec), inAdvance: true, left: 990_000},
		{limit: throttle.Window(10_000, time.Hour), left: 10_000 - 32*100},
		{limit: throttle.All(throttle.Window(1_000_000, sec), throttle.Daily(10_000, time.UTC)), left: 10_000 - 32*100},
	} {
		inBubble(t, func(t *testing.T, r *rig) {
			r.setRTT(ms)
			fleet := r.fleet(2, queue.Config{Limit: c.limit, MaxWait: queue.NoWait})
			for range 32 {
				r.workers.Go(func() {
					for range 100 {
						assert.NoError(t, fleet[0].call(t.Context()))
					}
				})
			}
			r.workers.Wait()
			assert.Equal(t, c.inAdvance, r.requests.Load() < 100, c.limit)
			assert.NoError(t, fleet[1].call(queue.WithCost(t.Context(), c.left)), c.limit)
		})
	}
}

func TestGrantsInAdvanceDelayAPauseOnlyUntilTheyLapse(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig) {
		r.setRTT(ms)
		fleet := r.fleet(2, queue.Config{Limit: throttle.Window(1_000_000, sec)})
		for range 32 {
			r.workers.Go(func() {
				for range 10 {
					assert.NoError(t, fleet[0].call(t.Context()))
				}
			})
		}
		r.workers.Wait()
		require.Error(t, fleet[1].Do(t.Context(), func(context.Context) error { return queue.Throttled(errRefused, time.Minute) }))
		time.Sleep(21 * ms)
		assert.ErrorIs(t, fleet[0].call(queue.WithMaxWait(t.Context(), sec)), queue.ErrTooLate)
	})
}
