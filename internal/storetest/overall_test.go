package storetest_test

import (
	"context"
	"fmt"
	"net/http"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sluice/sluice/internal/storetest"
	"github.com/sluice/sluice/queue"
	"github.com/sluice/sluice/throttle"
	"github.com/sluice/sluice/transport"
)

// A keyedProvider notes when each path is called. A call's path is its key.
type keyedProvider struct {
	gauge
	rig     *rig
	latency time.Duration

	mu    sync.Mutex
	byKey map[string][]time.Duration
	all   []time.Duration
}

func (p *keyedProvider) RoundTrip(req *http.Request) (*http.Response, error) {
	p.mu.Lock()
	p.byKey[req.URL.Path] = append(p.byKey[req.URL.Path], p.rig.now())
	p.all = append(p.all, p.rig.now())
	p.mu.Unlock()
	p.hold(p.latency)
	return &http.Response{StatusCode: http.StatusOK, Body: http.NoBody}, nil
}

// keyed returns so many processes that share a store or, for 0, one process that has none.
func (r *rig) keyed(processes int, latency time.Duration, host transport.Host) (*keyedProvider, []pod) {
	provider := &keyedProvider{rig: r, latency: latency, byKey: map[string][]time.Duration{}}
	host.Key = func(req *http.Request) string { return req.URL.Path }
	cfg := transport.Config{Base: provider, Hosts: everyHost(host), MaxQueues: 5000}
	if processes > 0 {
		return provider, r.pods(processes, cfg)
	}
	alone, err := transport.New(cfg)
	require.NoError(r.t, err)
	return provider, []pod{{Transport: alone}}
}

// send keeps so many callers busy on each key until the given time. They take the processes in turn.
func (r *rig) send(ctx context.Context, until time.Duration, keys, callers int, pods []pod) {
	ctx, cancel := context.WithCancel(ctx)
	time.AfterFunc(until-r.now(), cancel)
	for i := range keys * callers {
		r.workers.Go(func() {
			for ctx.Err() == nil {
				err := pods[i%len(pods)].get(ctx, fmt.Sprint("/", i/callers))
				if ctx.Err() == nil && !assert.NoError(r.t, err) {
					return
				}
			}
		})
	}
}

// shutDown ends the pods' watch on their caps, whose reads could outlast the test.
func shutDown(t *testing.T, pods []pod) {
	t.Helper()
	for _, p := range pods {
		require.NoError(t, p.Shutdown(t.Context()))
	}
}

func TestSendersShareTheSlotsOfTheirAccount(t *testing.T) {
	for _, processes := range sample(1, []int{4, 0}) {
		inBubble(t, func(t *testing.T, r *rig) {
			r.setRTT(ms)
			provider, pods := r.keyed(processes, 500*ms, transport.Host{Limit: throttle.Leaky(1, sec), Overall: throttle.InFlight(100)})
			r.send(t.Context(), 8*sec, 400, 2, pods)
			r.workers.Wait()

			assert.Equal(t, 100, provider.peak)
			assert.GreaterOrEqual(t, len(provider.all), 1600*9/10)
			for key, times := range provider.byKey {
				assert.Equal(t, 1, storetest.Peak(times, 950*ms), key)
			}
		})
	}
}

func TestBothAChannelsLimitAndTheOverallOneHold(t *testing.T) {
	for _, c := range sample(2, []struct {
		processes, channels, perSecond int
		rtt                            time.Duration
	}{{0, 20, 20, 0}, {4, 60, 50, ms}, {0, 200, 50, 0}, {1, 200, 50, ms}, {4, 20, 20, ms}, {4, 200, 50, ms}, {4, 200, 50, 40 * ms}}) {
		t.Run(fmt.Sprintf("%+v", c), func(t *testing.T) {
			inBubble(t, func(t *testing.T, r *rig) {
				r.setRTT(c.rtt)
				provider, pods := r.keyed(c.processes, 0, transport.Host{Limit: throttle.Window(5, 5*sec), Overall: throttle.Leaky(50, sec)})
				r.send(t.Context(), 20*sec, c.channels, 3, pods)
				r.workers.Wait()

				assert.Less(t, int(r.requests.Load()), 4*len(provider.all), "A call needs two grants, and may have to wait for each.")
				assert.LessOrEqual(t, storetest.Peak(provider.all, sec), 53)
				assert.GreaterOrEqual(t, len(provider.all), 20*c.perSecond*9/10)
				for key, times := range provider.byKey {
					assert.LessOrEqual(t, storetest.Peak(times, 4900*ms), 5, key)
				}
			})
		})
	}
}

func TestACallUnderAnOverallLimitTakesTwoRoundTripsHoweverSlow(t *testing.T) {
	for _, rtt := range []time.Duration{100 * ms, 450 * ms} {
		for _, overall := range []throttle.Limit{throttle.InFlight(9), throttle.Leaky(50, sec)} {
			inBubble(t, func(t *testing.T, r *rig) {
				r.setRTT(rtt)
				provider, pods := r.keyed(1, 0, transport.Host{Limit: throttle.Leaky(100, sec), Overall: overall})
				for range 10 {
					began := r.now()
					assert.NoError(t, pods[0].get(t.Context(), "/a"))
					assert.Equal(t, 1, storetest.Between(provider.all, began, began+2*rtt), overall)
					time.Sleep(sec)
				}
			})
		}
	}
}

func TestAnOverallLimitThatHasRoomCostsAKeyNoRateWithAFarStore(t *testing.T) {
	for _, overall := range sample(2, []throttle.Limit{throttle.InFlight(100), throttle.Leaky(50, sec), throttle.Daily(1e6, time.UTC)}) {
		for _, limit := range []throttle.Limit{throttle.Leaky(20, sec), throttle.Window(20, sec)} {
			for _, processes := range []int{1, 3} {
				inBubble(t, func(t *testing.T, r *rig) {
					r.setRTT(60 * ms)
					provider, pods := r.keyed(processes, 150*ms, transport.Host{Limit: limit, Overall: overall})
					r.send(t.Context(), 33*sec, 1, 30, pods)
					r.workers.Wait()
					assert.GreaterOrEqual(t, storetest.Between(provider.all, 3*sec, 33*sec), 570, "%v, %v, %d processes", limit, overall, processes)
					shutDown(t, pods)
				})
			}
		}
	}
}

func TestAKeyWhoseCapIsSpentTakesNoneOfTheOverallRate(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig) {
		time.Sleep(24*time.Hour - 10*sec)
		r.start = time.Now() // ten seconds before midnight
		r.setRTT(25 * ms)
		provider, pods := r.keyed(4, 0, transport.Host{Overall: throttle.Leaky(50, sec), KeyLimit: func(key string) throttle.Limit {
			if key == "/spent" {
				return throttle.Daily(1, time.UTC)
			}
			return throttle.Leaky(100, sec)
		}})
		require.NoError(t, pods[0].get(t.Context(), "/spent"))
		for i := range 15 {
			r.workers.Go(func() {
				for r.now() < 6*sec {
					assert.ErrorIs(t, pods[1+i%3].get(queue.WithPriority(t.Context(), queue.High), "/spent"), queue.ErrCapSpent)
					time.Sleep(200 * ms)
				}
			})
		}
		r.send(t.Context(), 6*sec, 10, 3, pods[:1])
		r.workers.Wait()
		assert.GreaterOrEqual(t, storetest.Between(provider.all, 2*sec, 6*sec), 190)

		r.sleepUntil(10 * sec)
		assert.NoError(t, pods[1].get(t.Context(), "/spent"), "The cap has started afresh.")
		shutDown(t, pods)
	})
}

func TestAWindowHoldsThoughOneGrantWaitsForTheOther(t *testing.T) {
	window := throttle.Window(20, sec)
	for keys, host := range map[int]transport.Host{4: {Limit: throttle.Leaky(100, sec), Overall: window}, 1: {Limit: window, Overall: throttle.Leaky(50, sec)}} {
		for _, rtt := range []time.Duration{ms, 60 * ms} {
			inBubble(t, func(t *testing.T, r *rig) {
				r.setRTT(rtt)
				provider, pods := r.keyed(3, 150*ms, host)
				r.send(t.Context(), 10*sec, keys, 24/keys, pods)
				r.workers.Wait()
				// A reply's way back varies by a quarter of rtt, and a delay of 2 ms is not reported.
				assert.Equal(t, 20, storetest.Peak(provider.all, sec-rtt/4-2*ms), "%d keys, %v", keys, rtt)
				assert.GreaterOrEqual(t, len(provider.all), 180)
			})
		}
	}
}

func TestOneBusyKeyCanUseAllOfAFastOverallLimit(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig) {
		r.setRTT(ms)
		provider, pods := r.keyed(2, 0, transport.Host{Overall: throttle.Leaky(2000, sec)})
		r.send(t.Context(), sec, 1, 200, pods)
		r.workers.Wait()
		assert.InDelta(t, 2000, len(provider.all), 100)
	})
}

func TestHighCallsGoFirstUnderAnOverallLimit(t *testing.T) {
	for _, processes := range sample(1, []int{4, 0}) {
		inBubble(t, func(t *testing.T, r *rig) {
			r.setRTT(ms)
			_, pods := r.keyed(processes, 0, transport.Host{Overall: throttle.Leaky(100, sec)})
			r.send(queue.WithPriority(t.Context(), queue.Low), 10*sec, 100, 2, pods)
			waits := r.checkout(10*sec, 40, func(ctx context.Context, i int) error { return pods[0].get(ctx, fmt.Sprint("/", i%200)) })
			assert.Less(t, p99(waits), 200*ms)
		})
	}
}

func TestARefusalNamesTheOverallLimit(t *testing.T) {
	for _, processes := range []int{0, 2} {
		inBubble(t, func(t *testing.T, r *rig) {
			r.setRTT(ms)
			_, pods := r.keyed(processes, 0, transport.Host{Overall: throttle.Window(2, time.Hour), MaxWait: queue.NoWait})
			require.NoError(t, pods[0].get(t.Context(), "/a"))
			require.NoError(t, pods[0].get(t.Context(), "/b"))
			refused := refusal(t, pods[len(pods)-1].get(t.Context(), "/c"), queue.ErrTooLate)
			assert.Equal(t, "Overall", refused.HeldBy)
			assert.InDelta(t, time.Hour, refused.RetryAfter, float64(sec))
			assert.Equal(t, "Overall", refusal(t, pods[0].get(queue.WithCost(t.Context(), 3), "/c"), queue.ErrCost).Setting)
		})
	}
}

func TestAnOverallCapIsSettledAndCountsNoCallThatItsKeyRefused(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig) {
		r.setRTT(ms)
		_, pods := r.keyed(2, 0, transport.Host{Limit: throttle.Daily(1, time.UTC), Overall: throttle.Daily(100, time.UTC).Of("tokens")})
		ctx, receipt := queue.Track(tokens(t.Context(), 90))
		require.NoError(t, pods[0].get(ctx, "/a"))
		receipt.Settle("tokens", 40)
		assert.Equal(t, "Limit", refusal(t, pods[1].get(tokens(t.Context(), 60), "/a"), queue.ErrTooLate).Setting)
		time.Sleep(sec)
		assert.Equal(t, "Overall", refusal(t, pods[0].get(tokens(t.Context(), 61), "/b"), queue.ErrTooLate).Setting)
		assert.NoError(t, pods[0].get(tokens(t.Context(), 60), "/b"))
	})
}

func TestAFleetKeepsToAnOverallLimitThroughAnOutage(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig) {
		r.setRTT(ms)
		provider, pods := r.keyed(4, 0, transport.Host{Overall: throttle.Leaky(100, sec)})
		r.send(t.Context(), 14*sec, 10, 4, pods)
		for i, fault := range []error{errRefused, nil} {
			r.sleepUntil(time.Duration(2+5*i) * sec)
			for _, p := range pods {
				fail(fault, p.line)
			}
		}
		r.workers.Wait()
		assert.LessOrEqual(t, storetest.Peak(provider.all, sec), 110)
		assert.GreaterOrEqual(t, len(provider.all), 1300)
	})
}

func TestUpdateKeepsWhatAnOverallLimitHasSpent(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig) {
		_, pods := r.keyed(0, 0, transport.Host{Overall: throttle.Window(1, time.Minute)})
		p := pods[0]
		require.NoError(t, p.get(t.Context(), "/a"))
		update := func(overall throttle.Limit) {
			require.NoError(t, p.Update(transport.Config{Hosts: everyHost(transport.Host{Overall: overall})}))
		}
		update(throttle.Window(2, time.Minute))
		require.NoError(t, p.get(transport.WithKey(t.Context(), "b"), "/"))
		time.AfterFunc(sec, func() { update(throttle.Limit{}) })
		require.NoError(t, p.get(transport.WithKey(t.Context(), "c"), "/"))
		assert.Equal(t, sec, r.now())
	})
}

func TestEvictingEveryKeyForgetsNothingOfAnOverallLimit(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig) {
		provider := &keyedProvider{rig: r, byKey: map[string][]time.Duration{}}
		tr, err := transport.New(transport.Config{Base: provider, MaxQueues: 2, Hosts: map[string]transport.Host{
			"api.example.com": {Limit: throttle.Leaky(1, sec), Overall: throttle.Window(1, time.Hour)},
			"*":               {Limit: throttle.Leaky(1, sec)},
		}})
		require.NoError(t, err)
		p := pod{Transport: tr}
		require.NoError(t, p.get(transport.WithKey(t.Context(), "a"), "/"))
		for i := range 5 {
			time.Sleep(time.Minute)
			require.NoError(t, p.getURL(t.Context(), fmt.Sprintf("https://host%d.test/", i)))
		}
		time.Sleep(time.Minute)
		assert.ErrorIs(t, p.get(transport.WithKey(t.Context(), "b"), "/"), queue.ErrTooLate)
	})
}
