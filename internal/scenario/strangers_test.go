package scenario

import (
	"fmt"
	"net/http"
	"testing"
	"testing/synctest"
	"time"
)

// word returns the ith of many names that look like any other word in a path.
func word(i int) string {
	const consonants, vowels = "bdfgklmnprst", "aeiou"
	var name []byte
	for range 3 {
		name = append(name, consonants[i%12], vowels[i/12%5])
		i /= 60
	}
	return string(name)
}

func TestALimitOnPathsWithNamesSparesOtherPaths(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRun(unconfigured(t), Conditions{})
		r.provide(only(under("GET /repos/"), limit{algorithm: bucket, size: 2, period: time.Second}.rule()))
		r.pool(20, time.Minute, func(i int) request { return request{role: limited, target: "GET /repos/" + word(i) + "/stats"} })
		r.sleepUntil(5 * time.Second)
		r.steady(3, 50*time.Second, func(i int) request { return request{target: "GET /users/" + word(i)} })

		f := measured(t, r)
		untouched(t, f)
		atMost(t, "throttles", f.Throttled, 60)
	})
}

func TestUsersWhoKeepMeetingTheirOwnLimitsDoNotHoldOthers(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const hogs = 10
		r := newRun(unconfigured(t), Conditions{})
		var rules []rule
		for user := range hogs {
			own := limit{algorithm: fixedWindow, size: 5, period: 10 * time.Second, hint: true}
			rules = append(rules, only(func(c *call) bool { return c.user == user }, own.rule()))
		}
		r.provide(rules...)
		r.credential = dueIn(t, 2*time.Second, bearer)
		r.steady(30, 90*time.Second, mixed(doomed, hogs, 1))
		r.sleepUntil(20 * time.Second) // by then each of them has been throttled
		r.steady(3, time.Minute, func(i int) request { return request{target: withID(nthEndpoint(0, 1), i), user: hogs + i} })

		untouched(t, measured(t, r))
	})
}

func TestARunOfBlockedItemsLeavesNoPaceBehind(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRun(unconfigured(t), Conditions{})
		r.provide(only(isDoomed, refuse(http.StatusTooManyRequests, time.Hour)))
		for i := range 10 {
			r.start(request{role: doomed, target: withID("GET /v1/items", i)})
		}
		r.sleepUntil(time.Second)
		for i := range 300 {
			r.do(request{role: limited, target: withID("GET /v1/items", 10+i)})
		}

		allServed(t, r)
		atMost(t, "seconds for calls that take 15", r.now().Seconds(), 25)
	})
}

func TestADeadShardIsNoRateLimit(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRun(unconfigured(t), Conditions{})
		r.provide(only(isDoomed, refuse(http.StatusServiceUnavailable, 0)))
		r.steady(50, 30*time.Second, func(i int) request {
			req := request{target: withID("GET /v1/items", i)}
			if i%10 < 3 {
				req.role = doomed
			}
			return req
		})

		untouched(t, measured(t, r))
	})
}

func TestNoiseCostsBusyTrafficWithDeadlinesLessThanAPlainClient(t *testing.T) {
	for seed := range uint64(3) {
		inBubble(t, fmt.Sprint("seed ", seed), func(t *testing.T) {
			r := newRun(unconfigured(t), Conditions{Seed: seed})
			r.provide(r.noise(0.1))
			r.credential = dueIn(t, 2*time.Second, bearer)
			r.steady(200, 20*time.Second, mixed(healthy, 1, 1))

			atLeast(t, "share of calls that succeeded; 90% would with no retry", measured(t, r).Succeeded, 0.95)
		})
	}
}

// Busy resources with limits of their own look like one limit on their endpoint.
func TestQuietResourcesAreServedBesideSeveralThatMeetTheirOwnLimits(t *testing.T) {
	const busy, runs = 6, 3 // backoff is random, and one run in 25 falls just short
	for _, hint := range []bool{false, true} {
		prompt := 0.0
		for range runs {
			inBubble(t, fmt.Sprint("Retry-After ", hint), func(t *testing.T) {
				r := newRun(unconfigured(t), Conditions{})
				r.provide(limit{algorithm: bucket, size: 1, period: time.Second, per: perResource, hint: hint}.rule())
				r.steady(2*busy, 2*time.Minute, func(i int) request { return request{role: doomed, target: withID("POST /v1/channels", i%busy)} })
				r.steady(10, 2*time.Minute, func(i int) request { return request{target: withID("POST /v1/channels", busy+i)} })

				f := measured(t, r)
				atLeast(t, "share of the quiet calls that succeeded", f.Succeeded, 1)
				prompt += f.Prompt / runs
			})
		}
		atLeast(t, "share that waited under 300 ms", prompt, 0.7)
	}
}

func TestOneLimitOverBusyAndQuietResourcesIsLearnedAsOne(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRun(unconfigured(t), Conditions{})
		r.provide(limit{algorithm: bucket, size: 20, period: time.Second}.rule())
		r.span, r.allowance = 2*time.Minute, 20*120
		r.pool(10, r.span, func(i int) request {
			if i%2 == 0 {
				i %= 10
			}
			return request{role: limited, target: withID("GET /v1/items", i)}
		})

		f := measured(t, r)
		atLeast(t, "share of the allowance used", f.Used, 0.95)
		atMost(t, "429s, in 2,400 calls", f.Throttled, 200)
	})
}
