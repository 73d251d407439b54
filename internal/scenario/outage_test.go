package scenario

import (
	"context"
	"fmt"
	"net"
	"net/http"
	"sync/atomic"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sluice/sluice/queue"
	"github.com/sluice/sluice/throttle"
	"github.com/sluice/sluice/transport"
)

func TestABatchRidesOutAnOutage(t *testing.T) {
	for _, fault := range []Fault{Unavailable, FailsFast, Resets} {
		for _, workers := range []int{1, 2, 4, 300} {
			o, slow := Outage{fault, 30 * time.Second}, Conditions{Latency: 200 * time.Millisecond}
			inBubble(t, fmt.Sprintf("%s, %d workers, safe calls", fault.Name, workers), func(t *testing.T) {
				f := o.Batch(unconfigured(t), slow, http.MethodGet, workers, 3)
				t.Log(f)
				atMost(t, "calls that failed", f.Failed, 0)
				atMost(t, "seconds to recover", f.Recovery.Seconds(), 5)
			})
			inBubble(t, fmt.Sprintf("%s, %d workers, unsafe calls", fault.Name, workers), func(t *testing.T) {
				f := o.Batch(unconfigured(t), slow, http.MethodPost, workers, 3)
				t.Log(f)
				atMost(t, "calls that failed", f.Failed, workers+60)
				atMost(t, "calls that were sent twice", f.Repeated, 0)
			})
		}
	}
}

func TestChargesInAnOutageAreRefusedUnsent(t *testing.T) {
	const perSecond, deadline = 15, 3 * time.Second
	for _, c := range []struct {
		Outage
		inFlight int
	}{
		{Outage{Unavailable, time.Minute}, 0},
		{Outage{FailsFast, 2 * time.Minute}, 0},
		{Outage{Hangs, 20 * time.Second}, 3 * perSecond},
		{Outage{Hangs, 2 * time.Minute}, 3 * perSecond},
	} {
		inBubble(t, c.Name, func(t *testing.T) {
			f := c.Charges(unconfigured(t), Conditions{}, perSecond, deadline)
			t.Log(f)
			atMost(t, "charges with an unknown outcome", f.Failed-len(f.Unsent), 80+c.inFlight)
			atMost(t, "seconds to recover", f.Recovery.Seconds(), 5)
			require.NotEmpty(t, f.Unsent)
			for _, err := range f.Unsent {
				require.ErrorIs(t, err, queue.ErrDown)
			}
		})
	}
}

func TestAnOutageEndsThoughTheHostComesBackSlow(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		o, r := Outage{Unavailable, 30 * time.Second}, newRun(unconfigured(t), Conditions{})
		r.client = deadlines{r.client, 3 * time.Second}
		r.provide(o.on(r), r.during(o.ends(), time.Hour, func(_ *call, a *answer) { a.latency = 2 * time.Second }))
		r.steady(15, time.Minute, same(request{role: limited, target: "POST /v1/charges"}))
		atMost(t, "seconds to recover", r.outageFigures(o.ends()).Recovery.Seconds(), 5)
	})
}

func TestADeadEndpointLeavesAnotherAlone(t *testing.T) {
	for name, host := range map[string]transport.Host{"no limit": {}, "one limit over both": {Limit: throttle.Leaky(250, time.Second)}} {
		inBubble(t, name, func(t *testing.T) {
			f := Unavailable.EndpointDown(sluice(t, host), Conditions{}, 150, 10)
			t.Log(f)
			atMost(t, "attempts that reached the dead one", f.Reached, 150*60/100)
			atLeast(t, "share of the other's calls that succeeded", f.Succeeded, 1)
			atLeast(t, "share of them that were prompt", f.Prompt, 1)
		})
	}
}

func TestAHundredCallsAtOnceRideOutABlip(t *testing.T) {
	for _, latency := range []time.Duration{time.Millisecond, 50 * time.Millisecond, 300 * time.Millisecond} {
		for name, next := range map[string]func(int) request{"one URL": same(request{target: "GET /v1/orders"}), "a mix": mixed(healthy, 20, 12)} {
			inBubble(t, fmt.Sprintf("%s, latency %v", name, latency), func(t *testing.T) {
				r := newRun(unconfigured(t), Conditions{Latency: latency})
				r.provide(r.during(0, 200*time.Millisecond, Unavailable.rule))
				for i := range 100 {
					r.start(next(i))
				}
				atMost(t, "calls that failed", measured(t, r).Failed, 0)
				atMost(t, "seconds taken", r.now().Seconds(), 3)
			})
		}
	}
}

func TestAPoolThatOnlyFailsSendsAFewTests(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRun(unconfigured(t), Conditions{})
		r.provide(Unavailable.rule)
		r.pool(32, time.Minute, func(i int) request { return request{role: doomed, target: withID("PUT /v1/items", i)} })
		atMost(t, "attempts in the 90 s that the calls wait", measured(t, r).Throttled, 32+60)
	})
}

func TestScatteredFailuresAreNoOutage(t *testing.T) {
	for _, fault := range []Fault{Unavailable, FailsFast} {
		for _, method := range []string{http.MethodGet, http.MethodPost} {
			for _, latency := range []time.Duration{50 * time.Millisecond, 5 * time.Second} {
				inBubble(t, fmt.Sprintf("%s, %s, latency %v", fault.Name, method, latency), func(t *testing.T) {
					onEvent := func(_ context.Context, e queue.Event) { assert.NotEqual(t, queue.EventDown, e.Kind) }
					f := fault.Scattered(sluiceWith(t, transport.Config{OnEvent: onEvent}), Conditions{Latency: latency}, 0.2, method, 30)
					atLeast(t, "attempts that failed", f.Reached, 300)
				})
			}
		}
	}
}

func TestScatteredFailuresDoNoMoreHarmThanToAPlainClient(t *testing.T) {
	noRetries := func(base http.RoundTripper) http.RoundTripper { return base }
	for _, method := range []string{http.MethodGet, http.MethodPost} {
		inBubble(t, method, func(t *testing.T) {
			theirs := Unavailable.Scattered(noRetries, Conditions{}, 0.2, method, 30)
			ours := Unavailable.Scattered(unconfigured(t), Conditions{}, 0.2, method, 30)
			t.Log(ours)
			atLeast(t, "share that succeeded", ours.Succeeded, theirs.Succeeded)
			atLeast(t, "share that were prompt", ours.Prompt, 0.99)
		})
	}
}

func TestCallsThatCanNeverPassDoNotProlongAnOutage(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		o, r := Outage{Unavailable, 5 * time.Second}, newRun(unconfigured(t), Conditions{})
		r.provide(only(isDoomed, refuse(http.StatusInternalServerError, 0)), o.on(r))
		r.sleepUntil(outageBegins)
		for i := range 10 { // The oldest two are the doomed ones.
			req := request{role: limited, target: withID("GET /v1/items", i)}
			if i < 2 {
				req.role = doomed
			}
			r.start(req)
			time.Sleep(time.Millisecond)
		}
		f := r.outageFigures(o.ends())
		assert.Zero(t, f.Failed)
		atMost(t, "seconds to recover", f.Recovery.Seconds(), 6)
	})
}

// work has a pool get so many items. Those for which isBad holds are doomed.
func work(r *run, workers, items int, isBad func(int) bool) {
	workBy(r, http.MethodGet, workers, items, isBad)
}

func workBy(r *run, method string, workers, items int, isBad func(int) bool) {
	var taken atomic.Int64
	for range workers {
		r.wg.Go(func() {
			for i := int(taken.Add(1)); i <= items; i = int(taken.Add(1)) {
				req := request{role: limited, target: withID(method+" /v1/items", i)}
				if isBad(i) {
					req.role = doomed
				}
				r.do(req)
			}
		})
	}
}

func noneIsBad(int) bool { return false }

func TestARowOfBadItemsCostsNoGoodOne(t *testing.T) {
	for _, c := range []struct {
		status, workers, bad int
		seconds              float64
	}{
		{http.StatusInternalServerError, 1, 9, 220},
		{http.StatusInternalServerError, 8, 30, 140},
		{http.StatusInternalServerError, 32, 100, 140},
		{http.StatusBadGateway, 1, 12, 720}, // which outlasts MaxPause
	} {
		inBubble(t, fmt.Sprintf("%+v", c), func(t *testing.T) {
			r := newRun(unconfigured(t), Conditions{})
			r.provide(only(isDoomed, refuse(c.status, 0)))
			work(r, c.workers, 300, func(i int) bool { return i > 100 && i <= 100+c.bad })
			atMost(t, "good items that failed", r.figures().Failed, 0)
			atMost(t, "seconds taken", r.now().Seconds(), c.seconds)
		})
	}
}

// beside plays a pool's job through Sluice and through a plain client.
func beside(t *testing.T, c Conditions, play func(*run)) (ours, theirs Figures, delay time.Duration) {
	t.Helper()
	measure := func(client func(*testing.T) Client) (f Figures, took time.Duration) {
		synctest.Test(t, func(t *testing.T) {
			r := newRun(client(t), c)
			play(r)
			f = r.figures()
			took = r.now()
		})
		return f, took
	}
	ours, ourTime := measure(unconfigured)
	theirs, theirTime := measure(plain)
	return ours, theirs, ourTime - theirTime
}

func TestARowOfBadItemsDelaysAPoolByOneWaitOrByMaxPauseIfItLooksUnavailable(t *testing.T) {
	for _, c := range []struct {
		method               string
		status, workers, bad int
	}{
		{http.MethodGet, http.StatusServiceUnavailable, 32, 200},
		{http.MethodGet, http.StatusServiceUnavailable, 100, 300},
		{http.MethodGet, http.StatusBadGateway, 150, 200},
		{http.MethodGet, http.StatusGatewayTimeout, 8, 350}, // which outlasts MaxPause
		{http.MethodPost, http.StatusServiceUnavailable, 32, 200},
		{http.MethodPost, http.StatusInternalServerError, 100, 200},
		{http.MethodPost, http.StatusInternalServerError, 150, 400},
		{http.MethodGet, http.StatusInternalServerError, 32, 200},
		{http.MethodPost, http.StatusGatewayTimeout, 24, 1100}, // and so does this
	} {
		t.Run(fmt.Sprintf("%+v", c), func(t *testing.T) {
			ours, _, delay := beside(t, Conditions{}, func(r *run) {
				r.provide(only(isDoomed, refuse(c.status, 0)))
				workBy(r, c.method, c.workers, 500+c.bad, func(i int) bool { return i > 300 && i <= 300+c.bad })
			})
			atMost(t, "good items that failed", ours.Failed, 0)
			most := 10 * time.Minute
			if c.status == http.StatusInternalServerError {
				most = defaultWait
			}
			atMost(t, "seconds more than a plain client", delay.Seconds(), most.Seconds())
		})
	}
}

func TestALongOutageCostsAPoolNoMoreCallsThanAPlainClient(t *testing.T) {
	const workers = 24
	// A plain client saves the POSTs that it has in hand at the end, by repeating them.
	for method, extra := range map[string]int{http.MethodGet: 0, http.MethodPost: workers} {
		for _, length := range []time.Duration{2 * time.Minute, 15 * time.Minute} {
			t.Run(fmt.Sprint(method, length), func(t *testing.T) {
				ours, theirs, _ := beside(t, Conditions{Latency: time.Second}, func(r *run) {
					r.provide(r.during(outageBegins, outageBegins+length, refuse(http.StatusBadGateway, 0)))
					workBy(r, method, workers, 1200, noneIsBad)
				})
				atMost(t, "calls that failed", ours.Failed, theirs.Failed+extra)
			})
		}
	}
}

func TestAPoolOfChargesSendsOneTestAtATimeIntoALongOutage(t *testing.T) {
	const workers = 300
	for _, status := range []int{http.StatusInternalServerError, http.StatusServiceUnavailable} {
		for _, length := range []time.Duration{5 * time.Minute, 12 * time.Minute} {
			inBubble(t, fmt.Sprint(status, " for ", length), func(t *testing.T) {
				o, r := Outage{Fault{rule: refuse(status, 0)}, length}, newRun(unconfigured(t), Conditions{Latency: time.Second})
				r.provide(o.on(r))
				workBy(r, http.MethodPost, workers, 6000, noneIsBad)
				f := r.outageFigures(o.ends())
				atMost(t, "charges with an unknown outcome", f.Reached, workers+30+int(length/(4*time.Second)))
				require.NotEmpty(t, f.Unsent)
				for _, err := range f.Unsent {
					require.ErrorIs(t, err, queue.ErrDown)
				}
			})
		}
	}
}

func TestChargesThatKeepComingAreNotSentToFindAGoodItem(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		o, r := Outage{Fault{"500s", refuse(http.StatusInternalServerError, 0)}, 2 * time.Minute}, newRun(unconfigured(t), Conditions{})
		r.provide(o.on(r))
		r.steady(5, o.ends(), same(request{role: limited, target: "POST /v1/charges"}))
		atMost(t, "charges with an unknown outcome", r.outageFigures(o.ends()).Reached, 80)
	})
}

func TestALoneWorkerLosesNoMoreToAnOutageThanAPlainClient(t *testing.T) {
	for _, c := range []struct {
		status, badItem int
		length          time.Duration
	}{
		{http.StatusInternalServerError, 0, 12 * time.Second},
		{http.StatusInternalServerError, 0, 30 * time.Second},
		{http.StatusBadGateway, 5, 30 * time.Second}, // after a bad item has misled the breaker
	} {
		var lost [2]int
		for i, client := range []func(*testing.T) Client{unconfigured, plain} {
			synctest.Test(t, func(t *testing.T) {
				const begins = 2 * time.Minute
				r := newRun(client(t), Conditions{})
				r.provide(only(isDoomed, refuse(c.status, 0)), r.during(begins, begins+c.length, refuse(c.status, 0)))
				work(r, 1, 10, func(i int) bool { return i == c.badItem })
				r.sleepUntil(begins - time.Second)
				work(r, 1, 50, noneIsBad)
				lost[i] = r.figures().Failed
			})
		}
		assert.LessOrEqual(t, lost[0], lost[1], "%+v", c)
	}
}

func TestALoneWorkerWaitsForOnlyOneOfItsBadItems(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRun(unconfigured(t), Conditions{})
		r.provide(only(isDoomed, refuse(http.StatusBadGateway, 0)))
		work(r, 1, 100, func(i int) bool { return i%20 == 10 })
		atMost(t, "good items that failed", r.figures().Failed, 0)
		atMost(t, "seconds taken: 90 for one bad item, and ordinary backoff for four", r.now().Seconds(), 140)
	})
}

func refuseConnection(_ *call, a *answer) {
	a.status, a.latency, a.err = 0, time.Millisecond, &net.OpError{Op: "dial", Net: "tcp", Err: syscall.ECONNREFUSED}
}

func TestAPoolKeepsItsJobThroughAnOutageOfMoreThanMaxPause(t *testing.T) {
	// 500s may be a row of bad items, so each worker gives up a call every 15 s.
	for fault, lost := range map[*Fault]int{
		{"no connection", refuseConnection}: 50, {"502s", refuse(http.StatusBadGateway, 0)}: 50, {"500s", refuse(http.StatusInternalServerError, 0)}: 160,
	} {
		inBubble(t, fault.Name, func(t *testing.T) {
			r := newRun(unconfigured(t), Conditions{})
			r.provide(r.during(outageBegins, 11*time.Minute, fault.rule))
			work(r, 4, 600, noneIsBad)
			atMost(t, "calls that failed", r.figures().Failed, lost)
		})
	}
}

func TestAPoolThatRepeatsNothingDoesNotSpendItsItemsOnTests(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const workers = 32
		f := Outage{Unavailable, 30 * time.Second}.Batch(sluice(t, transport.Host{MaxAttempts: 1}), Conditions{}, http.MethodGet, workers, 1)
		atMost(t, "calls that failed", f.Failed, workers+60)
	})
}

func TestAJobOutlastsAHostThatRefusesConnectionsAtFirst(t *testing.T) {
	for _, workers := range []int{20, 200} {
		inBubble(t, fmt.Sprint(workers, " workers"), func(t *testing.T) {
			r := newRun(unconfigured(t), Conditions{})
			r.provide(r.during(0, 2*time.Second, refuseConnection))
			work(r, workers, 200, noneIsBad)
			atMost(t, "calls that failed", r.figures().Failed, 0)
		})
	}
}

func TestCallsThatOutlastTheirDeadlinesOnAHostThatAnswersAreNoOutage(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		onEvent := func(_ context.Context, e queue.Event) { assert.NotEqual(t, queue.EventDown, e.Kind) }
		r := newRun(sluiceWith(t, transport.Config{OnEvent: onEvent}), Conditions{})
		r.client = deadlines{r.client, 5 * time.Second}
		r.provide(only(isDoomed, Hangs.rule))
		r.steady(10, 15*time.Second, func(i int) request { return request{role: doomed, target: withID("GET /v1/watch", i)} })
		r.steady(5, 30*time.Second, same(request{target: "GET /v1/orders"}))
		atLeast(t, "share of the other calls that succeeded", r.figures().Succeeded, 1)
	})
}

func TestADeadEndpointWithNamesInItsPathLeavesAnotherAlone(t *testing.T) {
	name := func(i int) string { return string([]byte{'b' + byte(i%20), 'a', 'b' + byte(i/20%20), 'o'}) }
	synctest.Test(t, func(t *testing.T) {
		r := newRun(unconfigured(t), Conditions{})
		r.client = deadlines{r.client, 2 * time.Second}
		r.provide(only(isDoomed, refuse(http.StatusInternalServerError, 0)))
		r.steady(50, 20*time.Second, func(i int) request { return request{role: doomed, target: "GET /repos/" + name(i) + "/stats"} })
		r.steady(2, 20*time.Second, func(i int) request { return request{target: "GET /users/" + name(i)} })
		f := r.figures()
		atLeast(t, "share of the other's calls that succeeded", f.Succeeded, 1)
		atLeast(t, "share of them that were prompt", f.Prompt, 1)
	})
}

func TestChargesThatWaitedForAnOutageLeaveInTimeForAnAnswer(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := Outage{FailsFast, 3 * time.Second}.Charges(unconfigured(t), Conditions{Latency: 200 * time.Millisecond}, 100, time.Second)
		atMost(t, "charges that were sent after the outage and failed", f.Failed-len(f.Unsent)-f.Reached, 0)
	})
}
