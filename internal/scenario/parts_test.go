package scenario

import (
	"fmt"
	"math/rand/v2"
	"net/http"
	"slices"
	"testing"
	"time"
)

// These tell a limit on a whole scope from many limits on its parts.

func TestPartsThatSpendSmallAllowancesDoNotHoldFreshOnes(t *testing.T) {
	const parts = 200
	for name, tc := range map[string]struct {
		per  func(*call) string
		part func(i int) request
	}{
		"users":     {perUser, func(i int) request { return request{target: "POST /v1/exports", user: i} }},
		"resources": {perResource, func(i int) request { return request{target: withID("POST /v1/exports", i)} }},
	} {
		for _, hint := range []bool{false, true} {
			inBubble(t, fmt.Sprintf("%s, Retry-After %t", name, hint), func(t *testing.T) {
				r := newRun(unconfigured(t), Conditions{})
				r.provide(limit{algorithm: fixedWindow, size: 1, period: time.Hour, per: tc.per, hint: hint}.rule())
				random, seen := rand.New(rand.NewPCG(1, 1)), map[int]bool{}
				r.steady(2, 200*time.Second, func(int) request {
					i := random.IntN(parts)
					seen[i] = true
					return tc.part(i)
				})

				// A part's second call can overtake its first, so the allowances are counted, and not the calls.
				served := 0
				for _, c := range r.wait() {
					if c.served() {
						served++
					}
				}
				atLeast(t, "parts that were served", served, len(seen))
			})
		}
	}
}

func TestOneSlowLimitOverAFewEndpointsIsLearnedAsOne(t *testing.T) {
	var used float64 // a mean, since a few runs in a thousand keep the endpoints apart
	for _, endpoints := range []int{2, 3} {
		for _, hint := range []bool{false, true} {
			inBubble(t, fmt.Sprintf("%d endpoints, Retry-After %t", endpoints, hint), func(t *testing.T) {
				r := newRun(unconfigured(t), Conditions{})
				r.provide(limit{algorithm: bucket, size: 1, period: time.Second, hint: hint}.rule())
				r.span, r.allowance = 10*time.Minute, 600
				r.pool(8, r.span, func(i int) request { return request{role: limited, target: withID(nthEndpoint(i, endpoints), i)} })

				used += measured(t, r).Used / 4
			})
		}
	}
	atLeast(t, "share of the allowance used; a pace for each would use a third", used, 0.65)
}

func TestAFewEndpointsWithLimitsOfTheirOwnArePacedApart(t *testing.T) {
	inBubble(t, "10 and 30 a second", func(t *testing.T) {
		r := newRun(unconfigured(t), Conditions{})
		r.provide(
			only(under(nthEndpoint(0, 2)), limit{algorithm: bucket, size: 10, period: time.Second}.rule()),
			only(under(nthEndpoint(1, 2)), limit{algorithm: bucket, size: 30, period: time.Second}.rule()),
		)
		r.span, r.allowance = time.Minute, 40*60
		for e := range 2 {
			r.pool(8, r.span, func(i int) request { return request{role: limited, target: withID(nthEndpoint(e, 2), i)} })
		}

		atLeast(t, "share of the allowance used; one pace would use half", measured(t, r).Used, 0.85)
	})
}

func TestALimitIsUsedAlthoughItsHintIsAlwaysTooLong(t *testing.T) {
	for name, tc := range map[string]struct {
		hint              time.Duration
		users, mostFailed int
	}{
		"a minute": {time.Minute, 1, 0},
		"ten minutes, which no call waits for, and the limit covers 50 users": {10 * time.Minute, 50, 600},
	} {
		inBubble(t, name, func(t *testing.T) {
			r := newRun(unconfigured(t), Conditions{})
			counted := limit{algorithm: bucket, size: 10, period: time.Second}.rule()
			r.provide(func(c *call, a *answer) {
				counted(c, a)
				if a.status != http.StatusOK {
					refuse(a.status, tc.hint)(c, a)
				}
			})
			r.span, r.allowance = 3*time.Minute, 10*180
			r.pool(30, r.span, mixed(limited, tc.users, 1))

			f := measured(t, r)
			atLeast(t, "share of the allowance used", f.Used, 0.6)
			atMost(t, "calls that failed", f.Failed, tc.mostFailed)
		})
	}
}

// badItems returns calls for new items, of which one in every so many is doomed.
func badItems(every int) func(int) request {
	return func(i int) request {
		req := request{role: limited, target: withID("GET /v1/items", i)}
		if rand.New(rand.NewPCG(uint64(i), 0)).IntN(every) == 0 {
			req.role = doomed
		}
		return req
	}
}

func TestItemsThatAreAlwaysThrottledDoNotStallABatch(t *testing.T) {
	for _, hint := range []time.Duration{0, time.Second} {
		const runs = 5 // backoff is random, and a pool that holds only bad items for a moment can be taken for banned
		served := 0
		for range runs {
			inBubble(t, fmt.Sprint("hint ", hint), func(t *testing.T) {
				r := newRun(unconfigured(t), Conditions{})
				r.provide(only(isDoomed, refuse(http.StatusTooManyRequests, hint)), limit{algorithm: bucket, size: 10, period: time.Second, hint: hint > 0}.rule())
				r.pool(8, 5*time.Minute, badItems(10))
				for _, c := range r.wait() {
					if c.served() {
						served++
					}
				}
			})
		}
		atLeast(t, "calls served in a run, of the 3,000 allowed", served/runs, 1000)
	}
}

func TestABanAfterAFewBadItemsStillCostsFewCalls(t *testing.T) {
	for hint, most := range map[time.Duration]int{0: 20, time.Minute: 10} {
		inBubble(t, fmt.Sprint("hint ", hint), func(t *testing.T) {
			const from = time.Minute
			r := newRun(unconfigured(t), Conditions{})
			r.provide(r.during(from, from+time.Minute, refuse(http.StatusTooManyRequests, hint)), only(isDoomed, refuse(http.StatusTooManyRequests, hint)))
			r.steady(10, 30*time.Second, badItems(20))
			r.sleepUntil(30 * time.Second)
			r.steady(10, 90*time.Second, func(i int) request { return request{role: limited, target: withID("GET /v1/items", 1000+i)} })

			intoBan := 0
			for _, x := range rejections(r.wait()) {
				if x.call.role != doomed {
					intoBan++
				}
			}
			atMost(t, "calls sent into the ban", intoBan, most)
		})
	}
}

func TestAUserWhoIsNeverThrottledStaysOutOfThePaceOfHundredsWhoAre(t *testing.T) {
	inBubble(t, "each of 200 others gets two 429s", func(t *testing.T) {
		r := newRun(unconfigured(t), Conditions{})
		r.provide(only(func(c *call) bool { return isDoomed(c) && len(c.attempts) < 2 }, bare429))
		r.stream(200, 300*time.Millisecond, func(i int) request {
			return request{role: doomed, target: withID("GET /v1/orders", 90000+i), user: 1 + i}
		})
		r.steady(10, 100*time.Second, mixed(healthy, 1, 1))

		f := measured(t, r)
		atLeast(t, "share of its calls that succeeded", f.Succeeded, 1)
		atLeast(t, "share that waited under 300 ms", f.Prompt, 0.8)
	})
}

// The others are throttled now and then too, so none of them is a stranger.
func TestUsersNearTheirOwnLimitsDoNotWaitBehindOneFarOverIts(t *testing.T) {
	var failed []int // backoff is random, and about one run in a hundred loses calls
	for range 5 {
		inBubble(t, "one call in 2 s each", func(t *testing.T) {
			r := newRun(unconfigured(t), Conditions{})
			r.provide(limit{algorithm: fixedWindow, size: 1, period: 2 * time.Second, per: perUser}.rule())
			random := rand.New(rand.NewPCG(1, 1))
			r.steady(8, time.Minute, func(i int) request {
				if i%2 == 0 {
					return request{role: doomed, target: "GET /v1/orders"}
				}
				return request{role: limited, target: "GET /v1/orders", user: 1 + random.IntN(8)}
			})

			failed = append(failed, measured(t, r).Failed)
		})
	}
	slices.Sort(failed)
	atMost(t, "calls of the other users that failed, in the median run", failed[len(failed)/2], 0)
}

func TestAUserWhoseWindowIsSpentGetsAsLongAsWithAPlainClient(t *testing.T) {
	const window, plainTime = 30 * time.Second, 15 * time.Second
	for name, ids := range map[string]int{"one resource": 1, "many resources": 1000} {
		inBubble(t, name, func(t *testing.T) {
			r := newRun(unconfigured(t), Conditions{})
			r.provide(only(usersBelow(1), r.during(0, window, bare429)))
			r.steady(20, window, func(i int) request {
				req := request{role: limited, target: withID("GET /v1/orders", i%ids), user: i % 2 * i}
				if req.user == 0 && r.now() < window-plainTime {
					req.role = doomed
				}
				return req
			})

			atMost(t, "calls that failed, though a plain client's last attempt would have passed", measured(t, r).Failed, 0)
		})
	}
}

// All of a user's successes are then answered before its first throttle, so it looks as if it had never been served.
func TestABatchSortedByUserFinishesWhenThrottlesAreAsSlowAsSuccesses(t *testing.T) {
	const calls, latency = 400, 50 * time.Millisecond
	for _, users := range []int{2, 3} {
		inBubble(t, fmt.Sprint(users, " users"), func(t *testing.T) {
			r := newRun(unconfigured(t), Conditions{})
			count := limit{algorithm: fixedWindow, size: 5, period: 2 * time.Second, per: perUser}.rule()
			r.provide(func(c *call, a *answer) {
				count(c, a)
				a.latency = latency
			})
			r.stream(calls, time.Millisecond, func(i int) request {
				return request{role: limited, target: withID("GET /v1/orders", i), user: i * users / calls}
			})

			atMost(t, "calls that failed", measured(t, r).Failed, 0)
		})
	}
}
