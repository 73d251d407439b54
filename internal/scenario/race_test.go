package scenario

import (
	"fmt"
	"net/http"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"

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
	synctest.Test(t, func(t *testing.T) {
		r := newRun(processes(4, func() Client { return unconfigured(t) }), Conditions{Latency: 10 * time.Millisecond})
		r.provide(limit{algorithm: bucket, size: 10, period: time.Second}.rule())
		r.span, r.allowance = 3*time.Minute, 10*180
		r.pool(50, r.span, mixed(limited, 1, 1))

		f := measured(t, r)
		atLeast(t, "share of the allowance used", f.Used, 0.8)
		atMost(t, "calls that failed", f.Failed, 0)
	})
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

func TestACallThatLosesRacesGetsFiveMoreAttempts(t *testing.T) {
	for _, c := range []struct {
		host                transport.Host
		throttles, attempts int
	}{
		{transport.Host{}, 7, 8},
		{transport.Host{}, 100, 10},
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

func TestALoneCallerLearnsThatWindowsAreLong(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRun(unconfigured(t), Conditions{Latency: time.Millisecond})
		r.provide(limit{algorithm: fixedWindow, size: 10, period: 30 * time.Second}.rule())
		var waits []time.Duration
		for i := range 21 {
			c := r.do(request{target: withID("GET /v1/orders", i)})
			if len(c.attempts) > 1 {
				waits = append(waits, (c.end - c.start).Round(time.Second))
			}
		}
		assert.Equal(t, []time.Duration{61 * time.Second, 31 * time.Second}, waits)
	})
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
