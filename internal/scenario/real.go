package scenario

import (
	"fmt"
	"math"
	"net/http"
	"slices"
	"time"
)

// The scenarios in this file have real bans and limits, which a client that is
// careful of healthy calls must still respect.

// The whole host bans for a minute, with Retry-After. Calls that are alike have one URL and one credential.
var (
	BanOfAlikeCalls = Kind{"a ban meets calls that are alike", bans("one URL", same(request{role: limited, target: "GET /v1/orders"}))}
	BanOfMixedCalls = Kind{"a ban meets a mix of calls", slices.Concat(
		bans("many ids", mixed(limited, 1, 1)),
		bans("12 endpoints", mixed(limited, 1, 12)),
		bans("50 credentials", func(i int) request { return request{role: limited, target: "POST /v1/messages", user: i % 50} }),
		bans("12 endpoints by 50 credentials", mixed(limited, 50, 12)),
	)}
)

func bans(mix string, next func(int) request) []Scenario {
	const from, until = 3 * time.Second, 63 * time.Second
	banned := func(load string, offer func(*run)) Scenario {
		return Scenario{mix + ", " + load, func(r *run) {
			r.provide(r.ban(from, until))
			offer(r)
		}}
	}
	return []Scenario{
		banned("2 calls a second", func(r *run) { r.steady(2, until+10*time.Second, next) }),
		banned("20 calls a second", func(r *run) { r.steady(20, until+10*time.Second, next) }),
		banned("10 workers", func(r *run) { r.pool(10, until+2*time.Second, next) }),
	}
}

// One published quota covers many endpoints or credentials, and a pool presses on it for 20 windows.
var (
	QuotaOverEndpoints   = Kind{"one quota covers a dozen endpoints", sharedQuotas("one user", 1, 12)}
	QuotaOverCredentials = Kind{"one quota covers dozens of credentials", slices.Concat(
		sharedQuotas("36 users of one endpoint", 36, 1),
		sharedQuotas("60 users of three", 60, 3),
	)}
)

func sharedQuotas(spread string, users, endpoints int) []Scenario {
	pressed := func(name string, workers int, l limit) Scenario {
		l.hint = true
		return Scenario{fmt.Sprintf("%s, %s of %d in %v, %d workers", spread, name, l.size, l.period, workers), func(r *run) {
			r.provide(l.rule())
			r.span, r.allowance = 20*l.period, float64(20*l.size)
			r.pool(workers, r.span, mixed(limited, users, endpoints))
		}}
	}
	return []Scenario{
		pressed("fixed window", 10, limit{algorithm: fixedWindow, size: 100, period: 10 * time.Second, headers: gitHubHeaders}),
		pressed("sliding window", 20, limit{algorithm: slidingWindow, size: 60, period: 30 * time.Second, headers: draft7Headers}),
		pressed("bucket", 10, limit{algorithm: bucket, size: 100, period: 5 * time.Second, headers: openAIHeaders}),
	}
}

// LimitWithBadURLs has a real limit that says nothing but 429, and one URL in a hundred that always gets a 429.
var LimitWithBadURLs = Kind{"a real limit has URLs that always get 429", []Scenario{
	badURLs(40, 20, 100),
	badURLs(40, 50, math.MaxInt),
	badURLs(10, 10, 1000),
	badURLs(100, 50, 1000),
}}

// badURLs has a pool go round a list of URLs for two minutes.
func badURLs(perSecond, workers, urls int) Scenario {
	list := fmt.Sprintf("%d URLs", urls)
	if urls == math.MaxInt {
		list = "ever new URLs"
	}
	return Scenario{fmt.Sprintf("%d a second, %d workers, %s", perSecond, workers, list), func(r *run) {
		r.provide(only(isDoomed, bare429), limit{algorithm: bucket, size: perSecond, period: time.Second}.rule())
		r.span = 2 * time.Minute
		r.allowance = float64(perSecond) * (1 + r.span.Seconds()) // The bucket starts full.
		r.pool(workers, r.span, func(i int) request {
			req := request{role: limited, target: withID("GET /v1/items", i%urls)}
			if i%100 == 50 {
				req.role = doomed
			}
			return req
		})
	}}
}

// SlowTest has one call throttled, and the next healthy call to arrive takes
// 40 s to answer. A client that tests a guess has sent that call as its test.
var SlowTest = Kind{"a test call takes 40 s", []Scenario{
	slowTest("after a user's Retry-After", request{role: doomed, target: "GET /v1/orders/7", user: 99}, time.Minute),
	slowTest("after an endpoint's Retry-After", request{role: doomed, target: "GET /v1/report"}, time.Hour),
	slowTest("after a resource's bare 429", request{role: doomed, target: "GET /v1/orders/7"}, 0),
}}

func slowTest(name string, trouble request, hint time.Duration) Scenario {
	return Scenario{name, func(r *run) {
		heard, slowed := forever, false
		r.provide(func(c *call, a *answer) {
			switch {
			case isDoomed(c):
				refuse(http.StatusTooManyRequests, hint)(c, a)
				heard = min(heard, r.now()+a.latency)
			case r.now() >= heard && !slowed:
				slowed, a.latency = true, 40*time.Second
			}
		})
		r.steady(10, time.Minute, mixed(healthy, 5, 1))
		r.sleepUntil(5 * time.Second)
		r.start(trouble)
	}}
}
