package scenario

import (
	"fmt"
	"net/http"
	"testing"
	"time"

	"github.com/sluice/sluice/internal/quotatest"
)

// These tests are about quotas that do not count each call as one.

// points is a window on the clock, from which each call takes its price. A free call gets through only while some are left.
func points(r *run, size int, period time.Duration, price func(*call) int) rule {
	window, left := time.Duration(-1), 0
	return func(c *call, a *answer) {
		if start := r.now().Truncate(period); start != window {
			window, left = start, size
		}
		reset := window + period - r.now()
		if left < max(price(c), 1) {
			refuse(http.StatusTooManyRequests, reset)(c, a)
		} else {
			left -= price(c)
		}
		gitHubHeaders(a.header, quotatest.State{Now: time.Now(), Size: size, Period: period, Remaining: left, Reset: reset})
	}
}

// GitHub does not count a conditional request that it answers with 304.
func TestFreeCallsLeaveAnHonestQuotaInForce(t *testing.T) {
	for _, ids := range []int{1, 3, 1000} {
		inBubble(t, fmt.Sprint(ids, " ids"), func(t *testing.T) {
			const paid, free = 10, 60
			r := newRun(unconfigured(t), Conditions{})
			r.provide(points(r, 100, time.Minute, func(c *call) int {
				if paid <= c.id && c.id < paid+free {
					return 0
				}
				return 1
			}))
			r.stream(free+190, 50*time.Millisecond, func(i int) request {
				return request{role: limited, target: withID("GET /v1/items", i%ids)}
			})

			f := measured(t, r)
			atMost(t, "calls that failed", f.Failed, 0)
			atMost(t, "throttles", f.Throttled, 0)
		})
	}
}

func TestCallsThatCostManyPointsAreNotRefusedWhileTheCountHasRoom(t *testing.T) {
	item := func(as role) func(int) request {
		return func(i int) request { return request{role: as, target: withID("GET /v1/items", i)} }
	}
	for _, prices := range [][]int{{5}, {20}, {1, 1, 25}, {1, 10, 50}} {
		inBubble(t, fmt.Sprint(prices), func(t *testing.T) {
			r := newRun(unconfigured(t), Conditions{})
			r.provide(points(r, 1000, time.Minute, func(c *call) int { return prices[c.id%len(prices)] }))
			r.credential = dueIn(t, time.Second, bearer)
			for spent := 0; r.do(item(doomed)(spent)).served(); {
				spent++
			}
			for _, at := range []time.Duration{62 * time.Second, 90 * time.Second, 125 * time.Second} {
				r.sleepUntil(at)
				r.stream(20, time.Millisecond, item(limited))
			}
			atMost(t, "calls that failed", measured(t, r).Failed, 0)
		})
	}
}
