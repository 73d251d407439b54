package scenario

import (
	"context"
	"flag"
	"fmt"
	"net/http"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/sluice/sluice/queue"
	"github.com/sluice/sluice/transport"
)

var playAll = flag.Bool("all", false, "play every scenario of overload, and not only a sample")

// sample returns a kind's first and last scenarios, since each has many calls. The soak and the benchmarks run them all.
func sample(kind Kind) []Scenario {
	if n := len(kind.Scenarios); !*playAll && n > 2 {
		return []Scenario{kind.Scenarios[0], kind.Scenarios[n-1]}
	}
	return kind.Scenarios
}

// overload plays scenarios of a kind at a latency of 100 ms, through a client with nothing set.
func overload(t *testing.T, kind Kind, check func(*testing.T, Figures)) {
	t.Helper()
	for _, s := range sample(kind) {
		inBubble(t, s.Name, func(t *testing.T) {
			f := s.Run(unconfigured(t), Conditions{Latency: 100 * time.Millisecond})
			t.Log(f)
			check(t, f)
		})
	}
}

func TestOverloadedProviderIsKeptBusyWithCallsThatItCanAnswerInTime(t *testing.T) {
	overload(t, Overloaded, func(t *testing.T, f Figures) { atLeast(t, "capacity used", f.Used, 0.9) })
}

func TestOverloadOfAnyShapeIsRiddenOut(t *testing.T) {
	overload(t, OverloadedAnyhow, func(t *testing.T, f Figures) { atLeast(t, "capacity used", f.Used, 0.8) })
}

func TestOverloadWithLongDeadlinesIsNotTakenForLongPolls(t *testing.T) {
	for _, s := range OverloadedAnyhow.Scenarios {
		if strings.Contains(s.Name, " work,") { // its calls take varied times
			inBubble(t, s.Name, func(t *testing.T) {
				atLeast(t, "capacity used", s.Run(unconfigured(t), Conditions{Latency: 2 * time.Second}).Used, 0.8)
			})
		}
	}
}

func TestLimitFollowsAChangingOverload(t *testing.T) {
	overload(t, Changing, func(t *testing.T, f Figures) { atLeast(t, "capacity used", f.Used, 0.9) })
}

func TestPoolThatOverloadsAProviderLosesNoCall(t *testing.T) {
	overload(t, OverloadedByAPool, func(t *testing.T, f Figures) {
		atLeast(t, "capacity used", f.Used, 0.85)
		atMost(t, "calls that failed", f.Failed, 0)
	})
}

func TestOverloadedEndpointLeavesAHealthyOneAlone(t *testing.T) {
	overload(t, OverloadedNeighbour, func(t *testing.T, f Figures) {
		atLeast(t, "healthy calls that succeeded", f.Succeeded, 1)
		atLeast(t, "healthy calls that were prompt", f.Prompt, 0.99)
		atLeast(t, "capacity used", f.Used, 0.9)
	})
}

func TestOverloadedEndpointWithACacheIsLimitedOnlyIfMoreCallsThenSucceed(t *testing.T) {
	const workers, span = 5, 30 * time.Second
	for _, c := range []struct {
		hits, load float64
		callers    int     // of a pool, in place of a load
		gain       float64 // the least, over a plain client's calls served
	}{
		{hits: 0.1, load: 2, gain: 3},
		{hits: 0.1, callers: 150, gain: 2.5},
		{hits: 0.5, load: 3, gain: 0.99}, // A limit would refuse two hits in three.
		{hits: 0.5, callers: 150, gain: 0.99},
	} {
		t.Run(fmt.Sprintf("%+v", c), func(t *testing.T) {
			ours, theirs, _ := beside(t, Conditions{Latency: 100 * time.Millisecond}, func(r *run) {
				isHit := func(k *call) bool { return r.unlucky(k, 0, c.hits) }
				r.provide(
					only(isHit, func(_ *call, a *answer) { a.latency /= 10 }),
					only(func(k *call) bool { return !isHit(k) }, r.serve(server{workers: workers}, 0)),
				)
				r.timeOut(anyCall, 10*r.Latency)
				next := same(request{role: limited, target: "GET /v1/search"})
				r.pool(c.callers, span, next)
				if c.load > 0 {
					r.poisson(c.load*workers/r.Latency.Seconds()/(1-c.hits), span, next)
				}
			})
			atLeast(t, "calls served, over a plain client's", float64(ours.Calls-ours.Failed)/float64(theirs.Calls-theirs.Failed), c.gain)
		})
	}
}

func TestLossesThatNoLimitHelpsWithCostNothing(t *testing.T) {
	for _, kind := range Lossy {
		peer := func(base http.RoundTripper) http.RoundTripper { return base }
		if kind.Retried {
			peer = plain(t)
		}
		for _, s := range sample(kind.Kind) {
			t.Run(kind.Name+"/"+s.Name, func(t *testing.T) {
				var ours, theirs Figures
				conditions := Conditions{Latency: 5 * time.Second}
				synctest.Test(t, func(t *testing.T) { ours = s.Run(unconfigured(t), conditions) })
				synctest.Test(t, func(*testing.T) { theirs = s.Run(peer, conditions) })
				t.Logf("%v\nwith a plain client: %v", ours, theirs)
				atLeast(t, "calls served, over a plain client's", ours.Used/theirs.Used, kind.Least)
			})
		}
	}
}

func TestUnluckyTestsDoNotProlongACutForABacklogThatIsNotThere(t *testing.T) {
	var ours, theirs Figures
	s, conditions := steppedUp(0.9, 1.1, 0, 100), Conditions{Latency: 200 * time.Millisecond, Seed: 4}
	synctest.Test(t, func(t *testing.T) { ours = s.Run(unconfigured(t), conditions) })
	synctest.Test(t, func(*testing.T) {
		theirs = s.Run(func(base http.RoundTripper) http.RoundTripper { return base }, conditions)
	})
	atLeast(t, "calls served, over a plain client's", ours.Used/theirs.Used, 0.92)
}

func TestRateLimitThatAnswers503IsNotMistakenForASmallCapacity(t *testing.T) {
	inTime := func(t *testing.T, f jobResult) {
		t.Helper()
		atMost(t, "time taken, over the shortest", f.took.Seconds()/f.shortest.Seconds(), 1.25)
	}
	finish(t, unconfigured, inTime,
		job{name: "a bucket", limit: perSecondOf(bursting(20), 50), dialect: nginx503, target: "GET /items/", workers: 200, calls: 6000, latency: 100 * time.Millisecond},
		job{name: "a bucket far away", limit: perSecondOf(bursting(20), 50), dialect: nginx503, target: "GET /items/", workers: 200, calls: 6000, latency: 400 * time.Millisecond},
		job{name: "no burst", limit: perSecondOf(bursting(1), 50), dialect: nginx503, target: "GET /items/", workers: 200, calls: 6000, latency: 100 * time.Millisecond},
	)
}

func TestRejectionsWithFewCallsInFlightStartNoConcurrencyLimit(t *testing.T) {
	onEvent := func(_ context.Context, e queue.Event) { assert.NotEqual(t, queue.EventConcurrency, e.Kind) }
	j := job{limit: perSecondOf(bursting(1), 10), dialect: nginx503, target: "GET /items/", workers: 500, calls: 600, latency: 2 * time.Second}
	f := j.play(t, sluiceWith(t, transport.Config{OnEvent: onEvent}))
	atMost(t, "calls that failed", len(f.failed), 0)
	metTheLimit(t, f)
}

func TestASlowEndpointOnWhichSomeCallsStickIsNotTakenForLongPolls(t *testing.T) {
	const troubleFrom = 10 * time.Minute
	chat := same(request{role: limited, target: "POST /v1/chat"})
	begin := func(t *testing.T, trouble func(*run) rule) *run {
		t.Helper()
		r := newRun(unconfigured(t), Conditions{Latency: 10 * time.Second})
		sticks := func(c *call) bool { return r.unlucky(c, len(c.attempts), 0.08) }
		r.provide(trouble(r), only(sticks, func(_ *call, a *answer) { a.latency = time.Hour }))
		r.timeOut(anyCall, 30*time.Second)
		r.poisson(1, troubleFrom, chat)
		r.sleepUntil(troubleFrom)
		return r
	}
	count := func(r *run, match func(*call) bool) (n int) {
		for _, c := range r.wait() {
			if c.start > troubleFrom && match(c) {
				n++
			}
		}
		return n
	}
	inBubble(t, "overload", func(t *testing.T) {
		r := begin(t, func(r *run) rule { return r.serve(server{workers: 20}, 30*time.Second) })
		r.poisson(4, 30*time.Minute, chat)
		atLeast(t, "calls served, of the 3,600 that fit", count(r, (*call).served), 2800)
	})
	inBubble(t, "outage", func(t *testing.T) {
		r := begin(t, func(r *run) rule {
			return r.during(troubleFrom, time.Hour, func(_ *call, a *answer) { a.status, a.latency = http.StatusGatewayTimeout, 25*time.Second })
		})
		r.steady(5, 4*time.Minute, chat)
		atMost(t, "calls sent, of 1,200", count(r, func(c *call) bool { return len(c.attempts) > 0 }), 300)
	})
}

func TestASuddenLossOfWorkersUnderTheUsualLoadGetsALimit(t *testing.T) {
	const lostAt, span, timeout = 50 * time.Second, 200 * time.Second, 5 * time.Second
	for seed := range uint64(6) {
		inBubble(t, fmt.Sprint("seed ", seed), func(t *testing.T) {
			r := newRun(unconfigured(t), Conditions{Latency: time.Second, Seed: seed})
			r.provide(r.during(lostAt, forever, r.serve(server{workers: 2}, timeout)))
			r.timeOut(anyCall, timeout)
			r.poisson(20, lostAt+span, same(request{role: limited, target: "POST /v1/items"}))
			served := 0
			for _, c := range r.wait() {
				if c.start > lostAt && c.served() {
					served++
				}
			}
			atLeast(t, "calls served, of the 400 that fit", served, 100)
		})
	}
}
