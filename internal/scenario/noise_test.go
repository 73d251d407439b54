package scenario

import (
	"fmt"
	"net/http"
	"slices"
	"sync/atomic"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/sluice/sluice/throttle"
	"github.com/sluice/sluice/transport"
)

// A call can wait under 300 ms and still make a pool several times slower, so this counts the work done.
func TestAPoolAmidNoiseIsNoSlowerThanWithAPlainClient(t *testing.T) {
	for _, share := range []float64{0.01, 0.05, 0.1} {
		inBubble(t, fmt.Sprintf("%.0f in 100", 100*share), func(t *testing.T) {
			work := func(client Client) Figures {
				r := newRun(client, Conditions{})
				r.provide(r.noise(share))
				r.pool(10, 30*time.Second, mixed(healthy, 1, 1))
				return r.figures()
			}
			theirs, ours := work(plain(t)), work(unconfigured(t))

			t.Log(ours)
			atLeast(t, "calls made, against the plain client's", ours.Calls, theirs.Calls)
			atLeast(t, "share of calls that succeeded", ours.Succeeded, 0.995)
		})
	}
}

func TestNoiseLeavesAConfiguredRateAlone(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRun(sluice(t, transport.Host{Limit: throttle.Leaky(40, time.Second)}), Conditions{})
		r.provide(r.noise(0.05))
		r.span, r.allowance = time.Minute, 0.95*40*60 // The attempts that meet noise spend the rest.
		r.pool(20, r.span, mixed(limited, 1, 1))

		f := measured(t, r)
		atLeast(t, "share of the allowance used", f.Used, 0.95)
		atMost(t, "calls that failed", f.Failed, 0)
	})
}

func TestAStray429DoesNotPaceTheNextBurst(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRun(unconfigured(t), Conditions{})
		r.provide(only(func(c *call) bool { return c.id == 10 && len(c.attempts) == 0 }, bare429))
		r.steady(5, 3*time.Second, mixed(healthy, 1, 1))
		r.sleepUntil(3 * time.Second)
		for i := range 30 {
			r.start(request{target: withID("GET /v1/orders", 100+i)})
		}

		untouched(t, measured(t, r))
	})
}

// With some of a provider's servers refusing, no rate would help, and the calls that are left must not be slowed.
func TestRefusalsThatNoRateWouldCureDoNotStallAPool(t *testing.T) {
	for _, c := range []struct {
		status       int
		share, least float64
	}{
		{http.StatusServiceUnavailable, 0.3, 1},
		{http.StatusServiceUnavailable, 0.7, 1},
		{http.StatusTooManyRequests, 0.3, 0.2}, // so many 429s are the provider's word to slow down, but not to stop
	} {
		inBubble(t, fmt.Sprintf("%d for %.0f in 100", c.status, 100*c.share), func(t *testing.T) {
			served := func(client Client) float64 {
				r := newRun(client, Conditions{})
				r.provide(only(func(k *call) bool { return r.unlucky(k, len(k.attempts), c.share) }, refuse(c.status, 0)))
				r.pool(20, 2*time.Minute, mixed(healthy, 1, 1))
				f := r.figures()
				t.Log(f)
				return float64(f.Calls - f.Failed)
			}
			atLeast(t, "calls served, against the plain client's", served(unconfigured(t)), c.least*served(plain(t)))
		})
	}
}

func TestSteadyCallsAreNotPacedByRandom503s(t *testing.T) {
	for _, share := range []float64{0.2, 0.3} {
		inBubble(t, fmt.Sprintf("%.0f in 100", 100*share), func(t *testing.T) {
			r := newRun(unconfigured(t), Conditions{})
			r.provide(only(func(c *call) bool { return r.unlucky(c, len(c.attempts), share) }, refuse(http.StatusServiceUnavailable, 0)))
			r.steady(30, 2*time.Minute, mixed(healthy, 1, 1))

			calls := r.wait()
			atLeast(t, "calls sent within 300 ms", sentBy(calls, 300*time.Millisecond), len(calls)*9/10)
			atLeast(t, "calls sent within 10 s", sentBy(calls, 10*time.Second), len(calls))
		})
	}
}

func TestHeavyNoiseDoesNotSlowAPoolForGood(t *testing.T) {
	for _, share := range []float64{0.15, 0.2} {
		for seed := range uint64(3) {
			inBubble(t, fmt.Sprintf("%.0f in 100, seed %d", 100*share, seed), func(t *testing.T) {
				r := newRun(unconfigured(t), Conditions{Seed: seed})
				// A lost connection leaves a test of the pace with an answer short.
				isLost := func(c *call) bool { return c.id%20 == 0 && len(c.attempts) == 0 }
				r.provide(r.noise(share), only(isLost, func(_ *call, a *answer) { a.err = syscall.ECONNRESET }))
				const calls = 5000
				var taken atomic.Int64
				for range 20 {
					r.wg.Go(func() {
						for i := taken.Add(1); i <= calls && r.now() < time.Hour; i = taken.Add(1) {
							r.do(request{target: withID("GET /v1/items", int(i))})
						}
					})
				}

				r.wait()
				atMost(t, "minutes", r.now().Minutes(), 10)
			})
		}
	}
}

// The few calls that pass in such a spell measure a rate of almost nothing. How low depends on luck, so this takes a median.
func TestAPoolIsBackAtFullSpeedSoonAfterASpellOfThrottles(t *testing.T) {
	const workers, watched = 10, 10 * time.Second
	for spell, most := range map[time.Duration]time.Duration{30 * time.Second: 90 * time.Second, 5 * time.Minute: 2 * time.Minute} {
		var late [9]int
		for seed := range late {
			inBubble(t, fmt.Sprint(spell, ", seed ", seed), func(t *testing.T) {
				r := newRun(unconfigured(t), Conditions{Seed: uint64(seed), Latency: time.Second})
				r.provide(r.during(0, spell, r.noise(0.8)))
				r.pool(workers, spell+most+watched, mixed(limited, 1, 1))
				late[seed] = len(slices.DeleteFunc(r.wait(), func(c *call) bool { return c.start < spell+most }))
			})
		}
		slices.Sort(late[:])
		atLeast(t, fmt.Sprint("calls in the last seconds, of 100, after ", spell), late[len(late)/2], 90)
	}
}
