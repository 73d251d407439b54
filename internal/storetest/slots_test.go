package storetest_test

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sluice/sluice/queue"
	"github.com/sluice/sluice/throttle"
	"github.com/sluice/sluice/transport"
	"github.com/sluice/sluice/transport/transporttest"
)

// A gauge counts the calls that are under way.
type gauge struct {
	mu        sync.Mutex
	now, peak int
	busy      time.Duration // summed over the calls that have ended
}

func (g *gauge) hold(d time.Duration) {
	g.mu.Lock()
	g.now++
	g.peak = max(g.peak, g.now)
	g.mu.Unlock()
	time.Sleep(d)
	g.mu.Lock()
	defer g.mu.Unlock()
	g.now--
	g.busy += d
}

// occupy keeps so many callers in each process making calls of about the given length, until the given time.
func (r *rig) occupy(ctx context.Context, g *gauge, until, length time.Duration, callers int, fleet ...*process) {
	ctx, cancel := context.WithCancel(ctx)
	time.AfterFunc(until-r.now(), cancel)
	for _, p := range fleet {
		for i := range callers {
			r.workers.Go(func() {
				for n := i; ctx.Err() == nil; n++ {
					err := p.Do(ctx, func(context.Context) error {
						p.calls.Add(1)
						g.hold(min(length*time.Duration(80+n*7%41)/100, until-r.now()))
						return nil
					})
					if ctx.Err() == nil && !assert.NoError(r.t, err) {
						return
					}
				}
			})
		}
	}
}

func TestAFleetSharesItsSlotsFullyAndFairly(t *testing.T) {
	for _, length := range sample(1, []time.Duration{100 * ms, 2 * time.Minute}) {
		for _, slots := range sample(2, []int{1, 7, 3, 50}) {
			t.Run(fmt.Sprint(slots, " slots, calls of ", length), func(t *testing.T) {
				inBubble(t, func(t *testing.T, r *rig) {
					r.setRTT(ms)
					var g gauge
					span := 20 * length
					fleet := r.fleet(5, queue.Config{Limit: throttle.InFlight(slots), MaxWait: queue.Forever})
					r.occupy(t.Context(), &g, span, length, slots+1, fleet...)
					r.workers.Wait()

					assert.Equal(t, slots, g.peak)
					assert.GreaterOrEqual(t, g.busy, time.Duration(slots)*span*9/10)
					for _, p := range fleet {
						assert.GreaterOrEqual(t, int(p.calls.Load()), 20*slots/5*7/10)
					}
				})
			})
		}
	}
}

func TestAFreedSlotGoesToAHighCallInAnotherProcess(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig) {
		r.setRTT(ms)
		var g gauge
		fleet := r.fleet(6, queue.Config{Limit: throttle.InFlight(10)})
		r.occupy(queue.WithPriority(t.Context(), queue.Low), &g, 10*sec, 100*ms, 10, fleet[2:]...)
		waits := r.checkout(10*sec, 30, func(ctx context.Context, i int) error {
			return fleet[i%2].Do(ctx, func(context.Context) error { g.hold(100 * ms); return nil })
		})
		r.workers.Wait()
		assert.Less(t, p99(waits), 200*ms)
		assert.Equal(t, 10, g.peak)
		assert.Greater(t, g.busy, 85*sec)
	})
}

func TestCallsThatWaitForARoutesSlotCostOtherRoutesNothing(t *testing.T) {
	for _, priority := range []queue.Priority{queue.High, queue.Normal} {
		inBubble(t, func(t *testing.T, r *rig) {
			r.setRTT(ms)
			slow := transporttest.New(transporttest.Config{Latency: func() time.Duration { return sec }})
			fast := transporttest.New(transporttest.Config{})
			cfg := transport.Config{Base: slow, Hosts: everyHost(transport.Host{
				Limit: throttle.Leaky(10, sec), Routes: map[string]transport.Route{"/0": {Limit: throttle.InFlight(1)}},
			})}
			r.send(queue.WithPriority(t.Context(), priority), 10*sec, 1, 3, r.pods(3, cfg))
			cfg.Base = fast
			r.job(10*sec, 4, r.pods(1, cfg)...)
			r.workers.Wait()
			assert.GreaterOrEqual(t, len(slow.Arrivals()), 8)
			assert.GreaterOrEqual(t, len(slow.Arrivals())+len(fast.Arrivals()), 95)
		})
	}
}

// stream starts a call that lasts so long.
func (p *process) stream(length time.Duration) {
	p.workers.Go(func() {
		assert.NoError(p.t, p.Do(p.t.Context(), func(context.Context) error { time.Sleep(length); return nil }))
	})
}

func TestALeaseLastsAsLongAsItsHolder(t *testing.T) {
	for name, c := range map[string]struct {
		then      func(r *rig, holder *process)
		from, due time.Duration
	}{
		"it runs on":              {func(*rig, *process) {}, 300 * sec, 301 * sec},
		"it is shutting down":     {func(r *rig, p *process) { assert.NoError(r.t, p.Shutdown(r.t.Context())) }, 300 * sec, 301 * sec},
		"the store loses it":      {func(r *rig, _ *process) { r.Wipe() }, 300 * sec, 301 * sec},
		"it is not heard of more": {func(_ *rig, p *process) { fail(errRefused, p) }, 70 * sec, 91 * sec},
	} {
		t.Run(name, func(t *testing.T) {
			inBubble(t, func(t *testing.T, r *rig) {
				fleet := r.fleet(2, queue.Config{Limit: throttle.InFlight(1), MaxWait: queue.Forever})
				fleet[0].stream(300 * sec)
				r.sleepUntil(61 * sec)
				c.then(r, fleet[0])
				r.sleepUntil(66 * sec)
				refused := refusal(t, fleet[1].call(queue.WithMaxWait(t.Context(), queue.NoWait)), queue.ErrTooLate)
				assert.Equal(t, "InFlight", refused.HeldBy)
				require.NoError(t, fleet[1].call(t.Context()))
				assert.GreaterOrEqual(t, r.now(), c.from)
				assert.Less(t, r.now(), c.due)
			})
		})
	}
}

func TestEachProcessKeepsToItsShareOfTheSlotsInAnOutage(t *testing.T) {
	for _, fault := range sample(1, []error{errLost, errRefused, errSilent}) {
		inBubble(t, func(t *testing.T, r *rig) {
			r.setRTT(ms)
			var g gauge
			fleet := r.fleet(4, queue.Config{Limit: throttle.InFlight(12)})
			r.occupy(t.Context(), &g, 40*sec, 200*ms, 12, fleet...)
			r.sleepUntil(3 * sec)
			fail(fault, fleet...)
			r.sleepUntil(30 * sec)
			fail(nil, fleet...)
			r.workers.Wait()
			assert.Equal(t, 12, g.peak, fault)
			assert.Greater(t, g.busy, 12*36*sec, fault)
		})
	}
}

func TestASlotThatIsTakenInAnOutageIsLeasedBeforeTheSharesEnd(t *testing.T) {
	for _, began := range []time.Duration{2 * sec, 250 * sec} { // the process holds a lease already, or it does not
		inBubble(t, func(t *testing.T, r *rig) {
			r.Outage.Processes = 2
			var g gauge
			fleet := r.fleet(2, queue.Config{Limit: throttle.InFlight(4)})
			hold := func(d time.Duration) {
				r.workers.Go(func() {
					assert.NoError(t, fleet[0].Do(t.Context(), func(context.Context) error { g.hold(d); return nil }))
				})
			}
			hold(sec)
			hold(20 * sec)
			r.sleepUntil(1500 * ms)
			fail(errRefused, fleet...)
			r.occupy(t.Context(), &g, began+10*sec, 200*ms, 4, fleet[1])
			r.sleepUntil(began - 400*ms)
			hold(20 * sec)
			r.sleepUntil(began - 300*ms)
			fail(nil, fleet...)
			r.workers.Wait()
			assert.Equal(t, 4, g.peak, began)
		})
	}
}

// Two spellings of a capped host have a queue each, and one name in the store.
func TestTwoQueuesOfOneProcessKeepTheirOwnLeasesOnOneAllowance(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig) {
		var g gauge
		pods := r.pods(1, transport.Config{
			Base: roundTripFunc(func(*http.Request) (*http.Response, error) {
				g.hold(sec)
				return &http.Response{StatusCode: http.StatusOK, Body: http.NoBody}, nil
			}),
			Hosts: everyHost(transport.Host{Limit: throttle.All(throttle.InFlight(1), throttle.Daily(99, time.UTC))}),
		})
		for _, url := range []string{"https://api.example.com/", "http://api.example.com:443/"} {
			r.workers.Go(func() { assert.NoError(t, pods[0].getURL(t.Context(), url)) })
		}
		r.workers.Wait()
		assert.Equal(t, 1, g.peak)
	})
}

func TestAnOutageRefusesCallsIfThereIsNoSlotForEachProcess(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig) {
		r.Outage.Processes = 4
		p := r.process(queue.Config{Limit: throttle.InFlight(3)})
		fail(errRefused, p)
		assert.ErrorIs(t, p.call(t.Context()), queue.ErrStore)
	})
}

func TestARoutesSlotIsHeldUntilTheBodyOrItsContextEnds(t *testing.T) {
	for name, end := range map[string]func(io.ReadCloser, context.CancelFunc){
		"read":      func(body io.ReadCloser, _ context.CancelFunc) { _, _ = io.ReadAll(body) },
		"closed":    func(body io.ReadCloser, _ context.CancelFunc) { _ = body.Close() },
		"cancelled": func(_ io.ReadCloser, cancel context.CancelFunc) { cancel() },
	} {
		for _, shared := range []bool{true, false} {
			t.Run(fmt.Sprint(name, ", with a store: ", shared), func(t *testing.T) {
				inBubble(t, func(t *testing.T, r *rig) {
					cfg := transport.Config{
						Base: roundTripFunc(func(*http.Request) (*http.Response, error) {
							return &http.Response{StatusCode: http.StatusOK, Body: io.NopCloser(strings.NewReader("data"))}, nil
						}),
						Hosts: everyHost(transport.Host{Routes: map[string]transport.Route{"/stream": {Limit: throttle.InFlight(1)}}}),
					}
					pods := r.pods(2, cfg)
					if !shared {
						alone, err := transport.New(cfg)
						require.NoError(t, err)
						pods[0].Transport, pods[1].Transport = alone, alone
					}
					ctx, cancel := context.WithCancel(t.Context())
					defer cancel()
					req, err := http.NewRequestWithContext(ctx, http.MethodGet, "https://api.example.com/stream", nil)
					require.NoError(t, err)
					resp, err := pods[0].RoundTrip(req)
					require.NoError(t, err)
					defer resp.Body.Close()
					time.AfterFunc(time.Minute, func() { end(resp.Body, cancel) })

					require.NoError(t, pods[1].get(t.Context(), "/other"))
					assert.Zero(t, r.now())
					require.NoError(t, pods[1].get(t.Context(), "/stream"))
					assert.InDelta(t, time.Minute+250*ms, r.now(), float64(250*ms))
				})
			})
		}
	}
}
