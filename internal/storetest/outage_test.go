package storetest_test

import (
	"context"
	"fmt"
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

func TestFleetKeepsItsRateThroughAnOutage(t *testing.T) {
	for _, fault := range []error{errSilent, errRefused, errLost} {
		for _, c := range sample(1, []struct{ rate, processes int }{{20, 2}, {100, 4}, {40, 20}}) {
			t.Run(fmt.Sprintf("%+v: %v", c, fault), func(t *testing.T) {
				inBubble(t, func(t *testing.T, r *rig) {
					r.setRTT(ms)
					fleet := r.fleet(c.processes, queue.Config{Limit: throttle.Leaky(c.rate, sec)})
					r.work(13*sec, 3, fleet...)
					r.sleepUntil(2 * sec)
					fail(fault, fleet...)
					r.sleepUntil(7 * sec)
					assert.True(t, fleet[0].Stats().StoreDown)
					r.Wipe()
					for i, p := range fleet { // they find it again over a second
						r.sleepUntil(7*sec + time.Duration(i)*sec/time.Duration(len(fleet)))
						fail(nil, p)
					}
					r.sleepUntil(13 * sec)

					assert.False(t, fleet[0].Stats().StoreDown)
					assert.InDelta(t, 3*c.rate, r.between(4*sec, 7*sec), 1, "each has its share")
					assert.GreaterOrEqual(t, r.between(2*sec, 7*sec), 5*c.rate*7/10)
					assert.GreaterOrEqual(t, r.between(7*sec, 13*sec), 6*c.rate*9/10)
					assert.LessOrEqual(t, r.peak(sec), c.rate*11/10)
				})
			})
		}
	}
}

func TestProcessThatAloneIsCutOffAddsItsShare(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig) {
		fleet := r.fleet(4, queue.Config{Limit: throttle.Leaky(100, sec)})
		r.work(4*sec, 3, fleet...)
		r.sleepUntil(sec)
		fail(errRefused, fleet[0])
		r.sleepUntil(4 * sec)
		assert.InDelta(t, 125, r.between(2*sec, 3*sec), 1)
	})
}

func TestAQuietFleetStaysNearItsRateWhenTheStoreFails(t *testing.T) {
	for name, c := range map[string]struct {
		apart, quiet time.Duration // between the processes' calls, and then until the outage
		rounds       int
		sends        bool
	}{
		"new to the key":                      {},
		"each has called once, a while apart": {apart: 15 * sec, rounds: 1, quiet: 15 * sec},
		"all have just called once":           {apart: 10 * ms, rounds: 1, sends: true},
		"all have just called twice":          {apart: 10 * ms, rounds: 2, sends: true},
		"all called twice, a while ago":       {apart: 10 * ms, rounds: 2, quiet: 11 * sec},
	} {
		t.Run(name, func(t *testing.T) {
			inBubble(t, func(t *testing.T, r *rig) {
				provider := transporttest.New(transporttest.Config{})
				pods := r.pods(8, transport.Config{Base: provider, Hosts: everyHost(transport.Host{Limit: throttle.Leaky(100, sec)})})
				for i := range c.rounds * len(pods) {
					require.NoError(t, pods[i%len(pods)].get(t.Context(), "/before"))
					time.Sleep(c.apart)
				}
				time.Sleep(c.quiet)
				end := r.now() + 5*sec
				for _, p := range pods {
					require.NoError(t, p.get(transport.WithKey(t.Context(), fmt.Sprintf("%p", p.line)), "/before"))
					fail(errRefused, p.line)
					r.workers.Go(func() {
						for r.now() < end {
							if err := p.get(t.Context(), "/during"); err != nil {
								assert.ErrorIs(t, err, queue.ErrStore)
								time.Sleep(10 * ms)
							}
						}
					})
				}
				r.workers.Wait()
				peak := storetest.Peak(r.arrivals(provider, "/during"), sec)
				assert.LessOrEqual(t, peak, 125)
				assert.Equal(t, c.sends, peak >= 100)
			})
		})
	}
}

func TestAWindowHoldsAcrossAnOutage(t *testing.T) {
	for _, fault := range sample(1, []error{errRefused, errLost}) {
		for _, c := range sample(1, []struct{ from, until, gap time.Duration }{
			{20 * sec, 80 * sec, sec}, {5 * sec, 50 * sec, 0}, {5 * sec, 100 * sec, 0},
			{61 * sec, 170 * sec, 0}, {30 * sec, 95 * sec, 0}, {70 * sec, 100 * sec, 400 * ms},
		}) {
			t.Run(fmt.Sprintf("%+v: %v", c, fault), func(t *testing.T) {
				inBubble(t, func(t *testing.T, r *rig) {
					r.setRTT(ms)
					fleet := r.fleet(4, queue.Config{Limit: throttle.Window(600, time.Minute), MaxWait: queue.Forever})
					for _, p := range fleet {
						r.workers.Go(func() { // calls come a gap apart until the outage, and then at once
							for r.now() < 300*sec {
								assert.NoError(t, p.call(t.Context()))
								if r.now() < c.from {
									time.Sleep(c.gap)
								}
							}
						})
					}
					r.sleepUntil(c.from)
					fail(fault, fleet...)
					r.sleepUntil(c.until)
					fail(nil, fleet...)
					r.workers.Wait()
					assert.LessOrEqual(t, r.peak(time.Minute), 660)
					assert.GreaterOrEqual(t, r.between(0, 300*sec), 3000*9/10)
				})
			})
		}
	}
}

func TestASecondOutageDoesNotStartFromTheSharesOfTheFirst(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig) {
		r.Outage.Processes = 2
		fleet := r.fleet(2, queue.Config{Limit: throttle.Window(100, time.Minute)})
		fail(errRefused, fleet[0])
		require.NoError(t, fleet[0].call(t.Context()))
		fail(nil, fleet[0])

		r.sleepUntil(5 * time.Minute)
		r.work(r.now()+10*sec, 1, fleet[1]) // which fills the window
		r.sleepUntil(r.now() + 2*sec)
		fail(errRefused, fleet[0])
		r.work(r.now()+40*sec, 1, fleet[0])
		r.workers.Wait()
		assert.LessOrEqual(t, r.peak(time.Minute), 110)
		fail(nil, fleet[0])
	})
}

func TestUnitsSettledAboveTheirEstimateInAnOutageCount(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig) {
		r.Outage.Processes = 4
		fleet := r.fleet(4, queue.Config{Limit: throttle.Window(10_000, time.Minute).Of("tokens"), MaxWait: queue.Forever})
		fail(errRefused, fleet...)
		time.AfterFunc(90*sec, func() { fail(nil, fleet...) })
		for _, p := range fleet {
			r.workers.Go(func() {
				for r.now() < 3*time.Minute {
					ctx, receipt := queue.Track(tokens(t.Context(), 10))
					assert.NoError(t, p.call(ctx))
					receipt.Settle("tokens", 100)
				}
			})
		}
		r.workers.Wait()
		assert.InDelta(t, 100, r.peak(time.Minute), 10)
	})
}

func TestWhatAnOutageRefuses(t *testing.T) {
	rate := throttle.Leaky(10, sec)
	for name, c := range map[string]struct {
		limit   throttle.Limit
		policy  throttle.Policy
		seen    bool // the store answered once
		refused bool
		leaves  time.Duration
	}{
		"a rate with no known count": {limit: rate, refused: true},
		"a cap":                      {limit: throttle.Daily(9, time.UTC), seen: true, refused: true},
		"a strict store":             {limit: rate, policy: throttle.Policy{Strict: true, Processes: 2}, seen: true, refused: true},
		"a count that was seen":      {limit: rate, seen: true, leaves: 600 * ms},
		"a count that was given":     {limit: rate, policy: throttle.Policy{Processes: 5, Timeout: 100 * ms}, leaves: 600 * ms},
		"units start empty too":      {limit: rate.Of("tokens"), policy: throttle.Policy{Processes: 2}, leaves: 1100 * ms},
		"no limit":                   {policy: throttle.Policy{Strict: true}, leaves: 500 * ms},
	} {
		t.Run(name, func(t *testing.T) {
			inBubble(t, func(t *testing.T, r *rig) {
				r.Outage = c.policy
				var events []string
				p := r.process(queue.Config{Limit: c.limit, OnEvent: func(_ context.Context, e queue.Event) { events = append(events, e.Kind) }})
				if c.seen {
					require.NoError(t, p.call(t.Context()))
				}
				r.sleepUntil(sec)
				fail(errSilent, p)
				err := p.call(tokens(t.Context(), 3))
				assert.Contains(t, events, queue.EventStoreDown)
				if c.refused {
					assert.ErrorContains(t, refusal(t, err, queue.ErrStore), "no answer within 500ms")
					assert.Equal(t, 1500*ms, r.now())
				} else {
					require.NoError(t, err)
					assert.Equal(t, sec+c.leaves, r.now())
				}

				fail(nil, p)
				for range 2 {
					time.Sleep(sec)
					require.NoError(t, p.call(t.Context()))
				}
				assert.Contains(t, events, queue.EventStoreUp)
			})
		})
	}
}

func TestHostWithNoLimitNeverFailsForWantOfTheStore(t *testing.T) {
	for _, wait := range []time.Duration{queue.NoWait, 50 * ms, 0} {
		inBubble(t, func(t *testing.T, r *rig) {
			p := r.process(queue.Config{MaxWait: wait})
			fail(errSilent, p)
			for i := range 100 {
				r.sleepUntil(time.Duration(i) * 13 * ms)
				r.workers.Go(func() {
					ctx, cancel := context.WithTimeout(t.Context(), time.Duration(10+i%7*200)*ms)
					defer cancel()
					assert.NoError(t, p.call(ctx), "MaxWait %v, call %d", wait, i)
				})
			}
		})
	}
}

// The process that settles makes no further call, so it has to deliver unprompted.
func TestSettlementsCountOnceThroughAnOutage(t *testing.T) {
	for _, fault := range []error{errLost, errRefused, errSilent} {
		for _, actual := range []int{10, 40} {
			inBubble(t, func(t *testing.T, r *rig) {
				fleet := r.fleet(2, queue.Config{Limit: throttle.Monthly(100, time.UTC).Of("tokens")})
				var receipts []*queue.Receipt
				for range 2 {
					ctx, receipt := queue.Track(t.Context())
					require.NoError(t, fleet[0].call(tokens(ctx, 30)))
					receipts = append(receipts, receipt)
				}
				fail(fault, fleet[0])
				for _, receipt := range receipts {
					receipt.Settle("tokens", actual)
					time.Sleep(3 * sec)
				}
				fail(nil, fleet[0])
				time.Sleep(3 * sec)

				assert.ErrorIs(t, fleet[1].call(tokens(t.Context(), 101-2*actual)), queue.ErrTooLate, "%v", fault)
				assert.NoError(t, fleet[1].call(tokens(t.Context(), 100-2*actual)), "%v", fault)
			})
		}
	}
}

func TestDebtOutlivesALongOutageWhichCostsFewRequests(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig) {
		fleet := r.fleet(2, queue.Config{Limit: throttle.Monthly(100, time.UTC).Of("tokens")})
		ctx, receipt := queue.Track(t.Context())
		require.NoError(t, fleet[0].call(tokens(ctx, 10)))
		fail(errRefused, fleet[0])
		receipt.Settle("tokens", 70)
		time.Sleep(time.Hour)
		assert.Less(t, r.requests.Load()-r.reads.Load(), int64(40))
		assert.InDelta(t, 1800, r.reads.Load(), 1, "the store may come back empty at any moment, so the cap is checked every 2 s")
		fail(nil, fleet[0])

		assert.ErrorIs(t, fleet[0].call(tokens(t.Context(), 31)), queue.ErrTooLate)
		assert.NoError(t, fleet[1].call(tokens(t.Context(), 30)))
	})
}

func TestSlowStoreDrainsNoCap(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig) {
		p := r.process(queue.Config{Limit: throttle.Daily(3, time.UTC)})
		r.setRTT(2 * sec)
		for range 20 {
			assert.ErrorIs(t, p.call(t.Context()), queue.ErrStore)
			time.Sleep(300 * ms)
		}
		r.setRTT(0)
		time.Sleep(5 * sec)
		for range 3 {
			assert.NoError(t, p.call(t.Context()))
		}
		assert.ErrorIs(t, p.call(t.Context()), queue.ErrTooLate)
	})
}

func TestAFirstCallWithNoLimitDoesNotWaitForAStoreThatOthersFoundSlow(t *testing.T) {
	for name, harm := range map[string]func(*rig, pod){
		"frozen": func(_ *rig, p pod) { fail(errSilent, p.line) },
		"slow":   func(r *rig, _ pod) { r.setRTT(400 * ms) },
	} {
		inBubble(t, func(t *testing.T, r *rig) {
			provider := &keyedProvider{rig: r, latency: 200 * ms, byKey: map[string][]time.Duration{}}
			p := r.pods(1, transport.Config{Base: provider})[0]
			harm(r, p)
			require.NoError(t, p.get(t.Context(), "/"))
			for i := range 10 {
				time.Sleep(sec)
				began := r.now()
				ctx, cancel := context.WithTimeout(t.Context(), 300*ms)
				assert.NoError(t, p.getURL(ctx, fmt.Sprintf("https://host%d.test/", i)), name)
				cancel()
				assert.InDelta(t, 200*ms, r.now()-began, float64(ms), name)
			}
		})
	}
}

func TestAnIdleKeyStopsReportingAnOutageOnceTheStoreAnswersOthers(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig) {
		_, pods := r.keyed(1, 0, transport.Host{Limit: throttle.Leaky(10, sec)})
		p := pods[0]
		storeDown := func() bool { return p.Stats()["api.example.com"].StoreDown }
		fail(errRefused, p.line)
		require.ErrorIs(t, p.get(t.Context(), "/rare"), queue.ErrStore)
		time.Sleep(time.Minute)
		assert.True(t, storeDown(), "Nothing has shown that the store is back.")

		fail(nil, p.line)
		require.NoError(t, p.get(t.Context(), "/busy"))
		assert.False(t, storeDown())
	})
}
