package scenario

import (
	"fmt"
	"time"
)

// Misleading are the situations in which a quota's headers, taken at their
// word, say that healthy calls cannot go.
var Misleading = []Kind{
	{"the quota is not enforced", []Scenario{
		unenforced("100 an hour, 5 calls a second", 100, time.Hour, gitHubHeaders, 5, time.Hour),
		unenforced("1000 a day, 20 calls a second", 1000, 24*time.Hour, draft7Headers, 20, 2*time.Minute),
		unenforced("50 in 10 minutes, a call a second", 50, 10*time.Minute, draft6Headers, 1, 35*time.Minute),
	}},
	{"every answer says that nothing is left", []Scenario{
		unenforced("reset 3600, 5 calls a second", 100, time.Hour, alwaysSpent(resetIn(time.Second)), 5, 10*time.Minute),
		unenforced("reset as an instant, a call a second", 100, time.Hour, alwaysSpent(gitHubHeaders), 1, 15*time.Minute),
		unenforced("with a policy, 50 calls a second", 100, time.Hour, alwaysSpent(draft7Headers), 50, 30*time.Second),
	}},
	{"the reset is in milliseconds", []Scenario{
		millisecondReset("a window from the last call", slidingWindow, time.Second),
		millisecondReset("a window on the clock", fixedWindow, time.Second),
		millisecondReset("a bucket", bucket, 5*time.Second),
	}},
	{"the reset is when the bucket is full", []Scenario{
		EmptyBucket,
		lowBucket("the first call takes the last token", 1, false),
		lowBucket("found empty, with Retry-After", 0, true),
	}},
	{"the window is the calendar's", []Scenario{
		calendarWindow("Hour", time.Hour),
		calendarWindow("Day", 24*time.Hour),
		calendarWindow("Minute", time.Minute),
	}},
}

// EmptyBucket is the one of Misleading whose first call gets a 429 with no hint but a reset an hour off.
var EmptyBucket = lowBucket("found empty", 0, false)

// unenforced publishes a quota, and accepts every call.
func unenforced(name string, size int, period time.Duration, published headers, perSecond int, span time.Duration) Scenario {
	return Scenario{name, func(r *run) {
		r.provide(limit{algorithm: fixedWindow, size: size, period: period, headers: published, unenforced: true}.rule())
		r.steady(perSecond, span, same(request{target: "GET /v1/items"}))
	}}
}

// millisecondReset allows one call in a period, and gets 900 at half that rate.
func millisecondReset(name string, counted algorithm, period time.Duration) Scenario {
	return Scenario{fmt.Sprintf("%s, 1 in %v", name, period), func(r *run) {
		r.provide(limit{algorithm: counted, size: 1, period: period, headers: resetIn(time.Millisecond)}.rule())
		r.stream(900, 2*period, same(request{target: "GET /v1/items"}))
	}}
}

// lowBucket has a bucket of 3,600 that regains one a second, and holds only left. A call comes every 10 s.
func lowBucket(name string, left int, hint bool) Scenario {
	return Scenario{name, func(r *run) {
		r.provide(limit{algorithm: bucket, size: 3600, period: time.Hour, spent: 3600 - left, hint: hint, headers: resetIn(time.Second)}.rule())
		r.stream(30, 10*time.Second, same(request{target: "GET /v1/items"}))
	}}
}

// calendarWindow spends a quota just before its period ends. Other calls come just after.
func calendarWindow(name string, period time.Duration) Scenario {
	return Scenario{"Remaining-" + name, func(r *run) {
		r.provide(limit{algorithm: fixedWindow, size: 40, period: period, headers: kongHeaders(name)}.rule())
		r.sleepUntil(period - 15*time.Second)
		r.stream(40, 250*time.Millisecond, same(request{role: limited, target: "GET /v1/items"}))
		r.sleepUntil(period + 2*time.Second)
		r.stream(20, time.Second, same(request{target: "GET /v1/items"}))
	}}
}
