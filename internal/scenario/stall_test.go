package scenario

import (
	"fmt"
	"net/http"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/sluice/sluice/internal/quotatest"
	"github.com/sluice/sluice/queue"
)

// These tests are about lines that move, but that a guess could make seem stalled.

func TestUsersWhoTakeTurnsAtOneWindowAreNotRefused(t *testing.T) {
	for _, size := range []int{1, 2, 5} {
		for _, users := range []int{3, 20} {
			for _, endpoints := range []int{1, 3} {
				inBubble(t, fmt.Sprintf("%d a minute, %d users, %d endpoints", size, users, endpoints), func(t *testing.T) {
					r := newRun(unconfigured(t), Conditions{})
					r.provide(limit{algorithm: fixedWindow, size: size, period: time.Minute, hint: true}.rule())
					r.stream(4*size, 20*time.Millisecond, func(i int) request {
						return request{role: limited, target: nthEndpoint(i/2, endpoints), user: i % users}
					})
					allServed(t, r)
				})
			}
		}
	}
}

func TestAUserWhoIsNeverServedIsRefusedThoughAnothersLineMoves(t *testing.T) {
	inBubble(t, "", func(t *testing.T) {
		r := newRun(unconfigured(t), Conditions{})
		r.provide(
			only(isDoomed, refuse(http.StatusTooManyRequests, 30*time.Second)),
			limit{algorithm: fixedWindow, size: 5, period: 10 * time.Second, hint: true, headers: gitHubHeaders}.rule(),
		)
		r.stream(140, 10*time.Millisecond, same(request{role: limited, target: "GET /v1/orders", user: 1}))
		r.sleepUntil(30 * time.Second)
		r.stream(20, 10*time.Millisecond, same(request{role: doomed, target: "GET /v1/files"}))
		for _, c := range r.wait() {
			assert.Equal(t, c.role == limited, c.served(), c)
			if len(c.attempts) == 0 {
				assert.ErrorIs(t, c.err, queue.ErrTooLate, c)
				assert.LessOrEqual(t, c.end-c.start, defaultWait, c)
			}
		}
	})
}

func TestAnUntestedQuotaRefusesNoCallThatAnotherHolds(t *testing.T) {
	inBubble(t, "", func(t *testing.T) {
		r := newRun(unconfigured(t), Conditions{})
		r.provide(
			limit{algorithm: fixedWindow, size: 30, period: 24 * time.Hour, headers: gitHubHeaders, unenforced: true}.rule(),
			limit{algorithm: fixedWindow, size: 10, period: 40 * time.Second, spent: 10, hint: true, headers: openAIHeaders}.rule(),
		)
		r.stream(60, 100*time.Millisecond, same(request{role: limited, target: "GET /v1/orders"}))
		allServed(t, r)
	})
}

func TestAResetInMillisecondsRefusesNoCallThoughItsTestsMeetOtherThrottles(t *testing.T) {
	spent := limit{algorithm: slidingWindow, size: 5, period: 10 * time.Second, spent: 4, headers: resetIn(time.Millisecond)}
	inBubble(t, "", func(t *testing.T) {
		r := newRun(unconfigured(t), Conditions{})
		r.provide(r.during(time.Second/2, 5*time.Second, bare429), spent.rule())
		r.stream(8, time.Second, same(request{role: limited, target: "GET /v1/orders"}))
		allServed(t, r)
	})
}

func TestOneThrottleProvesThatAResetIsInSeconds(t *testing.T) {
	for _, latency := range []time.Duration{time.Nanosecond, time.Millisecond, time.Second} {
		inBubble(t, latency.String(), func(t *testing.T) {
			r := newRun(unconfigured(t), Conditions{Latency: latency})
			r.provide(limit{algorithm: fixedWindow, size: 10, period: time.Hour, headers: resetIn(time.Second)}.rule())
			throttles := 0
			for i := range 20 {
				c := r.do(request{role: limited, target: "GET /v1/orders"})
				if i >= 10 {
					throttles += len(c.attempts)
					assert.Less(t, c.end-c.start, 2*latency+100*time.Millisecond, c)
				}
				if i > 10 {
					assert.ErrorIs(t, c.err, queue.ErrTooLate)
				}
			}
			assert.Equal(t, 1, throttles)
		})
	}
}

func TestAResetThatNeverCountsDownIsProbedOnce(t *testing.T) {
	inBubble(t, "", func(t *testing.T) {
		r := newRun(unconfigured(t), Conditions{})
		fixed := func(h http.Header, s quotatest.State) {
			s.Reset = s.Period
			resetIn(time.Second)(h, s)
		}
		r.provide(limit{algorithm: fixedWindow, size: 10, period: time.Hour, headers: fixed}.rule())
		r.stream(100, 3*time.Second, same(request{role: limited, target: "GET /v1/orders"}))
		for _, c := range r.wait() {
			assert.Less(t, c.end-c.start, 5*time.Second, c)
		}
		atMost(t, "throttles", r.figures().Throttled, 2)
	})
}
