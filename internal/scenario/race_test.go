package scenario

import (
	"fmt"
	"net/http"
	"slices"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sluice/sluice/transport"
)

// These tests are about calls that race each other, or other processes, for one allowance.

// processes deals calls out among several clients that share nothing.
func processes(n int, client func() Client) Client {
	return func(base http.RoundTripper) http.RoundTripper {
		all := make([]http.RoundTripper, n)
		for i := range all {
			all[i] = client()(base)
		}
		var next atomic.Int64
		return roundTripFunc(func(req *http.Request) (*http.Response, error) {
			return all[next.Add(1)%int64(n)].RoundTrip(req)
		})
	}
}

func TestProcessesDoNotTakeEachOthersCallsForNoise(t *testing.T) {
	const runs = 3 // backoff is random, and one run in 200 falls just short
	used := 0.0
	for range runs {
		synctest.Test(t, func(t *testing.T) {
			r := newRun(processes(4, func() Client { return unconfigured(t) }), Conditions{Latency: 10 * time.Millisecond})
			r.provide(limit{algorithm: bucket, size: 10, period: time.Second}.rule())
			r.span, r.allowance = 3*time.Minute, 10*180
			r.pool(50, r.span, mixed(limited, 1, 1))

			f := measured(t, r)
			used += f.Used / runs
			atMost(t, "calls that failed", f.Failed, 0)
		})
	}
	atLeast(t, "share of the allowance used", used, 0.8)
}

// loser is a call that is throttled so many times, among others that are each throttled once.
func loser(t *testing.T, host transport.Host, throttles int) *call {
	r := newRun(sluice(t, host), Conditions{})
	r.provide(only(func(c *call) bool {
		return c.user == 1 && len(c.attempts) < throttles || c.id%4 == 0 && len(c.attempts) == 0
	}, bare429))
	r.steady(5, time.Minute, mixed(healthy, 1, 1))
	r.sleepUntil(10 * time.Second)
	defer r.wait()
	return r.do(request{target: "GET /v1/prices", user: 1})
}

func TestACallThatLosesRacesGetsTenMoreAttempts(t *testing.T) {
	for _, c := range []struct {
		host                transport.Host
		throttles, attempts int
	}{
		{transport.Host{}, 7, 8},
		{transport.Host{}, 100, 15},
		{transport.Host{MaxAttempts: 5}, 7, 5},
	} {
		inBubble(t, fmt.Sprintf("MaxAttempts %d, %d throttles", c.host.MaxAttempts, c.throttles), func(t *testing.T) {
			assert.Len(t, loser(t, c.host, c.throttles).attempts, c.attempts)
		})
	}
}

func TestABadURLAmongHealthyCallsGetsNoMoreAttempts(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRun(unconfigured(t), Conditions{})
		r.provide(only(isDoomed, bare429))
		r.steady(5, time.Minute, mixed(healthy, 1, 1))
		r.sleepUntil(10 * time.Second)
		assert.Len(t, r.do(request{role: doomed, target: "GET /v1/prices"}).attempts, 5)
		r.wait()
	})
}

func TestALoneCallerFindsTheEndOfEachWindow(t *testing.T) {
	for _, period := range []time.Duration{5 * time.Second, 10 * time.Second, 30 * time.Second, time.Minute} {
		inBubble(t, period.String(), func(t *testing.T) {
			r := newRun(unconfigured(t), Conditions{Latency: time.Millisecond})
			r.provide(limit{algorithm: fixedWindow, size: 10, period: period}.rule())
			for i := range 21 {
				assert.True(t, r.do(request{target: withID("GET /v1/orders", i)}).served())
			}
			assert.Less(t, r.now(), 2*period+4*time.Second)
		})
	}
}

func TestALoneCallersBadItemsGetMoreAttemptsOnlyOnce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRun(unconfigured(t), Conditions{})
		r.provide(only(isDoomed, bare429))
		var attempts []int
		for i := range 300 {
			req := request{target: withID("GET /v1/orders", i)}
			if i%100 == 99 {
				req.role = doomed
			}
			if c := r.do(req); !c.served() {
				attempts = append(attempts, len(c.attempts))
			}
		}
		require.Len(t, attempts, 3)
		assert.LessOrEqual(t, attempts[0], 15)
		assert.Equal(t, []int{5, 5}, attempts[1:])
	})
}

func TestAHandlersBadItemsGetOrdinaryBackoff(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRun(unconfigured(t), Conditions{})
		r.credential = fromAHandler
		r.provide(only(isDoomed, bare429))
		for round := range 3 {
			for i := range 5 {
				r.do(request{target: withID("GET /v1/orders", i)})
			}
			c := r.do(request{role: doomed, target: withID("GET /v1/orders", 100+round)})
			assert.Len(t, c.attempts, 5)
			atMost(t, "seconds taken", (c.end - c.start).Seconds(), 7)
		}
	})
}

// atOnce throttles the calls past so many in flight. A place is free a little before its answer has arrived.
func (r *run) atOnce(most int) rule {
	var ends []time.Duration
	return func(c *call, a *answer) {
		ends = slices.DeleteFunc(ends, func(end time.Duration) bool { return end <= r.now() })
		if len(ends) >= most {
			bare429(c, a)
			a.latency /= 10
			return
		}
		ends = append(ends, r.now()+a.latency*95/100)
	}
}

// Until some retry has passed, a call that is crowded out looks like a bad one. So a pool that is only just over the limit can lose its first few.
func TestAPoolOverALimitOnCallsInFlightLosesFarFewerCallsThanAPlainClient(t *testing.T) {
	lost := func(client func(*testing.T) Client, workers int) (failed int) {
		for seed := range uint64(30) {
			synctest.Test(t, func(t *testing.T) {
				r := newRun(client(t), Conditions{Latency: 200 * time.Millisecond, Seed: seed})
				r.provide(r.atOnce(5))
				work(r, workers, 500, noneIsBad)
				failed += r.figures().Failed
				atMost(t, "seconds taken, where 20 is the least", r.now().Seconds(), 40)
			})
		}
		return failed
	}
	atMost(t, "calls that 8 workers lost in 30 jobs", lost(unconfigured, 8), lost(plain, 8)*2/3)
	atMost(t, "calls that 20 workers lost", lost(unconfigured, 20), 0)
}

func TestAPaceMovesForCallsThatOtherGuessesTellApart(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRun(unconfigured(t), Conditions{})
		r.provide(
			limit{algorithm: bucket, size: 2, period: time.Second}.rule(),
			limit{algorithm: fixedWindow, size: 1000, period: time.Hour, per: perEndpoint, headers: gitHubHeaders}.rule(),
		)
		for i := range collections {
			r.do(request{target: nthEndpoint(i, len(collections))})
			time.Sleep(time.Second)
		}
		for i := range 300 {
			r.start(request{role: limited, target: withID(nthEndpoint(i, len(collections)-1), i)})
		}
		time.Sleep(10 * time.Second)
		last := r.do(request{role: limited, target: nthEndpoint(len(collections)-1, len(collections))})
		assert.True(t, last.served(), last)
		r.wait()
	})
}
