package scenario

import (
	"context"
	"fmt"
	"net/http"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sluice/sluice/queue"
	"github.com/sluice/sluice/transport"
)

// withDeadline gives each of a client's calls a deadline.
func withDeadline(d time.Duration, client Client) Client {
	return func(base http.RoundTripper) http.RoundTripper {
		rt := client(base)
		return roundTripFunc(func(req *http.Request) (*http.Response, error) {
			ctx, cancel := context.WithTimeout(req.Context(), d)
			defer cancel()
			return rt.RoundTrip(req.WithContext(ctx))
		})
	}
}

func TestAQuotaIsTestedBeforeItRefusesOrHoldsLong(t *testing.T) {
	for name, tc := range map[string]struct {
		period  time.Duration
		client  func(*testing.T) Client
		longest time.Duration
	}{
		"by default": {time.Hour, unconfigured, PromptWait},
		"past a deadline": {30 * time.Second, func(t *testing.T) Client {
			return withDeadline(2*time.Second, unconfigured(t))
		}, 2 * time.Second},
		"past MaxWait": {30 * time.Second, func(t *testing.T) Client {
			return sluice(t, transport.Host{MaxWait: 5 * time.Second})
		}, 5 * time.Second},
		"under NoWait": {30 * time.Second, func(t *testing.T) Client {
			return sluice(t, transport.Host{MaxWait: queue.NoWait})
		}, 0},
		"under Forever": {time.Hour, func(t *testing.T) Client {
			return sluice(t, transport.Host{MaxWait: queue.Forever})
		}, 90 * time.Second},
	} {
		inBubble(t, name, func(t *testing.T) {
			r := newRun(tc.client(t), Conditions{})
			r.provide(limit{algorithm: fixedWindow, size: 20, period: tc.period, headers: draft6Headers, unenforced: true}.rule())
			r.spend(20, "GET /v1/items")

			test := r.do(request{role: limited, target: "GET /v1/items"})
			require.True(t, test.served(), "%v", test)
			assert.LessOrEqual(t, test.wait(), tc.longest)

			// That success contradicted the quota, so it holds nothing now.
			for range 20 {
				r.start(request{target: "GET /v1/items"})
			}
			untouched(t, measured(t, r))
		})
	}
}

func TestAQuotaThatProvedEnforcedIsNotTestedAgain(t *testing.T) {
	for name, hint := range map[string]bool{"with Retry-After": true, "with only the reset": false} {
		inBubble(t, name, func(t *testing.T) {
			r := newRun(unconfigured(t), Conditions{})
			r.provide(limit{algorithm: fixedWindow, size: 50, period: time.Hour, hint: hint, headers: gitHubHeaders}.rule())
			for hour := range 3 {
				r.sleepUntil(time.Duration(hour)*time.Hour + 2*time.Second)
				r.stream(80, time.Second, func(i int) request {
					req := request{role: limited, target: withID("GET /v1/items", i)}
					if i >= 50 {
						req.role = doomed
					}
					return req
				})
			}

			f := measured(t, r)
			assert.Equal(t, 1, f.Throttled, "One test should serve for all three hours.")
			atMost(t, "calls inside the quota that failed", f.Failed, 0)
		})
	}
}

func TestBacklogsThatAQuotaDelaysBrieflyDoNotTestIt(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRun(unconfigured(t), Conditions{})
		r.provide(limit{algorithm: fixedWindow, size: 50, period: time.Minute, hint: true, headers: gitHubHeaders}.rule())
		for job := range 5 {
			r.sleepUntil(time.Duration(job) * 5 * time.Minute)
			r.pool(10, 30*time.Second, mixed(limited, 1, 1))
		}

		f := measured(t, r)
		atMost(t, "429s", f.Throttled, 0)
		atMost(t, "calls that failed", f.Failed, 0)
	})
}

// poolQuotas hold no call of a pool of 30 for as long as 90 s.
var poolQuotas = map[string]limit{
	"a window":         {algorithm: fixedWindow, size: 50, period: time.Minute, headers: gitHubHeaders},
	"a short window":   {algorithm: fixedWindow, size: 32, period: 2 * time.Second, headers: draft6Headers},
	"a sliding window": {algorithm: slidingWindow, size: 40, period: 10 * time.Second, headers: draft7Headers},
	"a slow bucket":    {algorithm: bucket, size: 60, period: time.Minute, headers: draft6Headers},
	"a fast bucket":    {algorithm: bucket, size: 100, period: 8 * time.Second, headers: draft6Headers},
}

func TestAStandingBacklogTestsAnHonestQuotaOnce(t *testing.T) {
	for name, quota := range poolQuotas {
		inBubble(t, name, func(t *testing.T) {
			r := newRun(unconfigured(t), Conditions{Latency: 500 * time.Millisecond})
			r.provide(quota.rule())
			r.pool(30, 4*time.Minute, mixed(limited, 1, 1))

			f := measured(t, r)
			assert.Equal(t, 1, f.Throttled)
			atMost(t, "calls that failed", f.Failed, 0)
		})
	}
}

func TestAQuotaThatIsNotEnforcedStopsSlowingAPool(t *testing.T) {
	for name, quota := range poolQuotas {
		inBubble(t, name, func(t *testing.T) {
			const settled = 140 * time.Second // a quota holds calls only for a part of each window
			r := newRun(unconfigured(t), Conditions{Latency: 500 * time.Millisecond})
			quota.unenforced = true
			r.provide(quota.rule())
			r.pool(30, settled+5*time.Second, mixed(limited, 1, 1))

			late := slices.DeleteFunc(r.wait(), func(c *call) bool { return c.start < settled })
			assert.Greater(t, len(late), 250, "A plain client makes 300 calls in that time.")
			assert.False(t, slices.ContainsFunc(late, func(c *call) bool { return c.wait() > 0 }), "A call was held.")
		})
	}
}

func TestAClassifiersAfterWinsOverTheHeaders(t *testing.T) {
	for name, reset := range map[string]time.Duration{"a later reset": time.Hour, "a reset that would be waited out": time.Minute, "an earlier reset": time.Second} {
		inBubble(t, name, func(t *testing.T) {
			r := newRun(sluice(t, transport.Host{Classify: retryAfter(5 * time.Second)}), Conditions{})
			spent := limit{algorithm: fixedWindow, size: 100, period: reset, spent: 100, headers: draft6Headers}
			r.provide(r.during(0, time.Second, spent.rule()))

			c := r.do(request{target: "GET /v1/items"})
			require.True(t, c.served(), "%v", c)
			require.Len(t, c.attempts, 2)
			assert.WithinRange(t, r.began.Add(c.attempts[1].sent), r.began.Add(5*time.Second), r.began.Add(6*time.Second))
		})
	}
}

func TestQuotasAreSharedOnlyWhenTheirCountsMoveTogether(t *testing.T) {
	// Four callers, numbered 0 to 3, differ in their endpoints or in their credentials.
	for differ, caller := range map[string]func(n int) request{
		"endpoints":   func(n int) request { return request{target: nthEndpoint(n, 4)} },
		"credentials": func(n int) request { return request{target: "GET /v1/orders", user: n} },
	} {
		// Each quota has the same size and reset. Caller 0 then spends its own, and the others call.
		for name, quotaOf := range map[string][4]string{
			"all apart":    {"a", "b", "c", "d"},
			"all together": {"a", "a", "a", "a"},
			"two pairs":    {"a", "a", "b", "b"},
		} {
			inBubble(t, differ+", "+name, func(t *testing.T) {
				quotas := map[request]string{}
				for n, quota := range quotaOf {
					quotas[caller(n)] = quota
				}
				r := newRun(unconfigured(t), Conditions{})
				r.provide(limit{algorithm: fixedWindow, size: 60, period: time.Minute, hint: true, headers: gitHubHeaders, per: func(c *call) string {
					return quotas[request{target: c.target, user: c.user}]
				}}.rule())
				as := func(n int) request {
					req := caller(n)
					if quotaOf[n] == quotaOf[0] {
						req.role = limited
					}
					return req
				}

				for i := range 20 {
					r.do(as(i % 4))
				}
				r.stream(70, 100*time.Millisecond, same(as(0)))
				r.sleepUntil(15 * time.Second)
				r.stream(15, time.Second, func(i int) request { return as(1 + i%3) })

				f := measured(t, r)
				atMost(t, "429s", f.Throttled, 0)
				atMost(t, "calls that failed", f.Failed, 0)
				if f.Healthy > 0 {
					untouched(t, f)
				}
			})
		}
	}
}

func TestAQuotaThatWasSpentBeforeTheFirstCallCostsFew429s(t *testing.T) {
	for name, hint := range map[string]bool{"with Retry-After": true, "with only the reset": false} {
		inBubble(t, name, func(t *testing.T) {
			r := newRun(unconfigured(t), Conditions{})
			r.provide(limit{algorithm: fixedWindow, size: 50, period: time.Hour, spent: 50, hint: hint, headers: gitHubHeaders}.rule())
			r.steady(5, 5*time.Minute, mixed(doomed, 1, 1))

			atMost(t, "429s for 1,500 calls", measured(t, r).Throttled, 8)
		})
	}
}

func TestACallBehindAnotherEndpointsBacklogOnTheSameQuotaIsNoStall(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRun(unconfigured(t), Conditions{})
		r.provide(limit{algorithm: fixedWindow, size: 20, period: 10 * time.Second, hint: true, headers: draft6Headers, per: perUser}.rule())
		r.do(request{target: "GET /v1/orders", user: 1}) // so counts have told two users apart
		for i := range 10 {
			r.do(request{target: withID(nthEndpoint(i, 2), i)})
		}
		for i := range 400 {
			r.start(request{role: limited, target: withID(nthEndpoint(0, 2), i)})
		}
		r.sleepUntil(5 * time.Second)
		for i := range 5 {
			r.start(request{role: limited, target: withID(nthEndpoint(1, 2), i)})
		}

		f := measured(t, r)
		atMost(t, "calls that failed", f.Failed, 0)
		atMost(t, "429s, one for each endpoint", f.Throttled, 2)
	})
}

func TestCountsThatAreSpentForEverySourceAreTestedAtOnce(t *testing.T) {
	for name, load := range map[string]func(int) request{
		"20 users":     mixed(healthy, 20, 1),
		"12 endpoints": mixed(healthy, 1, 12),
	} {
		inBubble(t, name, func(t *testing.T) {
			r := newRun(unconfigured(t), Conditions{})
			r.provide(limit{algorithm: fixedWindow, size: 100, period: time.Minute, headers: alwaysSpent(gitHubHeaders), unenforced: true}.rule())
			r.steady(20, 30*time.Second, load)

			atLeast(t, "share that left promptly", measured(t, r).Prompt, 0.99)
		})
	}
	inBubble(t, "and cost few 429s if they are true", func(t *testing.T) {
		const users = 20
		r := newRun(unconfigured(t), Conditions{})
		r.provide(limit{algorithm: fixedWindow, size: 100, period: time.Minute, spent: 99, per: perUser, hint: true, headers: gitHubHeaders}.rule())
		r.steady(20, 30*time.Second, mixed(limited, users, 1))

		f := measured(t, r)
		atMost(t, "calls that failed", f.Failed, 0)
		atMost(t, "429s", f.Throttled, users)
	})
}

func TestAQuotaOfOneCallIsUsedInFullThoughItsResetIsRoundedUp(t *testing.T) {
	for name, counted := range map[string]algorithm{"fixed": fixedWindow, "sliding": slidingWindow, "bucket": bucket} {
		for _, period := range []time.Duration{time.Second, 2 * time.Second, 5 * time.Second, 10 * time.Second} {
			for span, tests := range map[time.Duration]int{80 * time.Second: 0, 10 * time.Minute: 1} {
				inBubble(t, fmt.Sprint(name, " ", period, " for ", span), func(t *testing.T) {
					r := newRun(unconfigured(t), Conditions{})
					r.provide(limit{algorithm: counted, size: 1, period: period, headers: gitHubHeaders}.rule())
					r.sleepUntil(300 * time.Millisecond)
					r.pool(1, span, same(request{role: limited, target: "GET /v1/items"}))

					f, failedTrials := measured(t, r), 0
					if name == "fixed" && period == 2*time.Second { // its resets are those of a sliding second
						failedTrials = 1
					}
					atLeast(t, "share of the allowance", float64(f.Calls)/float64(span/period), 0.9)
					atMost(t, "429s", f.Throttled, tests+failedTrials)
				})
			}
		}
	}
}
