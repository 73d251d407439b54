package scenario

import (
	"fmt"
	"math/rand/v2"
	"net/http"
	"testing"
	"testing/synctest"
	"time"
)

// These tests put different callers through one client: users with short deadlines, beside a job or beside writes.

func isHealthy(c *call) bool { return c.role == healthy }

// readers starts users who read one item after another, and cannot wait long.
func (r *run) readers(perSecond float64, span, timeout time.Duration) {
	r.timeOut(isHealthy, timeout)
	r.poisson(perSecond, span, func(i int) request { return request{target: withID("GET /v1/items", 100_000+i)} })
}

func TestReadsPassBesideThrottledWrites(t *testing.T) {
	writes := []string{"PATCH /v1/items", "DELETE /v1/items", "POST /v1/orders", "PUT /v1/files"}
	for name, throttle := range map[string]func() rule{
		"one limit":   func() rule { return limit{algorithm: bucket, size: 20, period: 20 * time.Second}.rule() },
		"bare 429s":   func() rule { return bare429 },
		"maintenance": func() rule { return refuse(http.StatusServiceUnavailable, time.Minute) },
	} {
		inBubble(t, name, func(t *testing.T) {
			r := newRun(unconfigured(t), Conditions{})
			r.provide(only(isDoomed, throttle()))
			r.timeOut(isDoomed, 10*time.Second)
			r.readers(0.3, 4*time.Minute, 2*time.Second)
			r.steady(4, 4*time.Minute, func(i int) request { return request{role: doomed, target: withID(writes[i%len(writes)], i)} })
			atLeast(t, "reads that succeeded", r.figures().Succeeded, 1)
		})
	}
}

func TestUsersAreServedBesideAJobThatFillsALearnedLimit(t *testing.T) {
	for _, workers := range []int{20, 200} {
		inBubble(t, fmt.Sprint(workers, " workers"), func(t *testing.T) {
			r := newRun(unconfigured(t), Conditions{})
			r.provide(limit{algorithm: bucket, size: 40, period: 2 * time.Second}.rule())
			r.readers(3, 90*time.Second, time.Second)
			work(r, workers, 2000, noneIsBad)
			atLeast(t, "users' calls that succeeded", r.figures().Succeeded, 0.9)
		})
	}
}

func TestPollsForItemsThatAreNotReadyAreNoLimit(t *testing.T) {
	for _, workers := range []int{8, 100} {
		inBubble(t, fmt.Sprint(workers, " workers"), func(t *testing.T) {
			r := newRun(unconfigured(t), Conditions{})
			isEarly := func(c *call) bool {
				return c.role == limited && r.now()-c.start < time.Duration(5+c.id*7%15)*time.Second
			}
			r.provide(only(isEarly, refuse(http.StatusServiceUnavailable, 5*time.Second)))
			r.readers(1, 70*time.Second, 2*time.Second)
			work(r, workers, 5*workers, noneIsBad)
			atLeast(t, "users' calls that succeeded", r.figures().Succeeded, 1)
			atMost(t, "seconds taken, where five items take 100 at most", r.now().Seconds(), 130)
		})
	}
}

func TestLongPollsGoOnThroughAQuietSpell(t *testing.T) {
	const watchers, quietFrom, quietTo = 30, 5 * time.Minute, 8 * time.Minute
	for _, ending := range []int{0, http.StatusRequestTimeout} { // of an empty poll, if not its deadline
		inBubble(t, fmt.Sprint("status ", ending), func(t *testing.T) {
			r, events := newRun(unconfigured(t), Conditions{}), rand.New(rand.NewPCG(1, 2))
			r.provide(func(_ *call, a *answer) {
				a.latency += time.Duration(events.ExpFloat64() * float64(time.Minute))
				if at := r.now() + a.latency; at > quietFrom && at < quietTo {
					a.latency += quietTo - quietFrom
				}
				if ending != 0 && a.latency > 25*time.Second {
					a.status, a.latency = ending, 25*time.Second
				}
			})
			r.timeOut(anyCall, 30*time.Second)
			r.pool(watchers, 12*time.Minute, func(i int) request {
				req := request{target: withID("POST /v1/watch", i)}
				if r.now() < time.Minute { // nothing shows yet that these are polls
					req.role = limited
				}
				return req
			})
			atLeast(t, "polls that left at once", r.figures().Prompt, 1)
		})
	}
}

func TestABanMeetsFewCallsThoughBriefOnesJoinLate(t *testing.T) {
	methods := []string{"GET", "POST", "PUT", "DELETE"}
	for _, perSecond := range []int{1, 2, 3, 5} {
		for seed := range uint64(6) {
			inBubble(t, fmt.Sprintf("%d a second, seed %d", perSecond, seed), func(t *testing.T) {
				r := newRun(unconfigured(t), Conditions{Seed: seed})
				r.provide(r.ban(3*time.Second, 63*time.Second))
				r.timeOut(func(c *call) bool { return c.id%7 == 0 && c.start > 20*time.Second }, 2*time.Second)
				r.steady(perSecond, 65*time.Second, func(i int) request {
					return request{role: limited, target: withID(methods[i%4]+" /v1/"+collections[i/4%len(collections)], i)}
				})
				atMost(t, "calls into the ban", r.figures().IntoBan, 10)
			})
		}
	}
}

func TestALateBriefCallDoesNotPutOffTheTestOfALongBan(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRun(unconfigured(t), Conditions{})
		r.provide(r.during(3*time.Second, 53*time.Second, refuse(http.StatusTooManyRequests, 5*time.Minute)))
		r.timeOut(isDoomed, 2*time.Second)
		r.steady(5, 150*time.Second, func(i int) request { return request{role: limited, target: withID(nthEndpoint(i, 12), i)} })
		r.sleepUntil(43 * time.Second)
		r.start(request{role: doomed, target: "GET /v1/orders/7"})
		atMost(t, "calls that failed: those that were told to wait", r.figures().Failed, 10)
	})
}
