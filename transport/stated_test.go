package transport_test

import (
	"net/http"
	"strconv"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/sluice/sluice/queue"
	"github.com/sluice/sluice/transport"
)

// perHour serves size calls in each hour from now. It tells of that by quota headers, or else by Retry-After.
func perHour(size int, byQuota bool) reply {
	var mu sync.Mutex
	start, used := time.Now(), map[time.Duration]int{}
	return func(req *http.Request) (*http.Response, error) {
		mu.Lock()
		age := time.Since(start)
		used[age/time.Hour]++
		left, reset := size-used[age/time.Hour], strconv.Itoa(int((time.Hour-age%time.Hour+sec-1)/sec))
		mu.Unlock()
		code, header := 200, []string(nil)
		if left < 0 {
			code, header = 429, []string{"Retry-After", reset}
		}
		if byQuota {
			header = []string{"X-RateLimit-Limit", strconv.Itoa(size), "X-RateLimit-Remaining", strconv.Itoa(max(left, 0)), "X-RateLimit-Reset", reset}
		}
		return status(code, header...).after(30 * ms)(req)
	}
}

// eachWayToSayAnHour runs f against perHour(20), with and without learning.
func eachWayToSayAnHour(t *testing.T, h transport.Host, f func(*testing.T, *rig)) {
	t.Helper()
	for way, byQuota := range map[string]bool{"a reset": true, "a hint": false} {
		for mode, noLearning := range map[string]bool{"learning": false, "not learning": true} {
			bubble(t, way+"/"+mode, func(t *testing.T) {
				h.NoLearning = noLearning
				f(t, hostRig(t, h, perHour(20, byQuota)))
			})
		}
	}
}

func TestTestsOfAnHourlyQuotaUseNoAttempt(t *testing.T) {
	eachWayToSayAnHour(t, transport.Host{MaxWait: queue.Forever}, func(t *testing.T, r *rig) {
		var pool sync.WaitGroup
		for range 4 {
			pool.Go(func() {
				for range 13 {
					assert.Equal(t, 200, r.get().status)
				}
			})
		}
		pool.Wait()
		assert.InDelta(t, 2*time.Hour, r.now(), float64(time.Minute))
	})
}

func TestACallThatFirstLeavesAsATestKeepsAllItsAttempts(t *testing.T) {
	bubble(t, "of two", func(t *testing.T) {
		r := hostRig(t, transport.Host{MaxWait: queue.Forever, MaxAttempts: 2}, retryAfter("3600"), retryAfter("3000"), retryAfter("1"), ok200)
		r.do(queue.WithMaxWait(t.Context(), sec), "GET /").answered(t, 429, 0)
		r.get().answered(t, 200, time.Hour+sec)
	})
}

func TestAResetThatNeverComesDoesNotKeepACallForEver(t *testing.T) {
	for reset, within := range map[string]time.Duration{"3600": 6 * time.Hour, "2000000": time.Hour} {
		bubble(t, reset, func(t *testing.T) {
			spent := status(429, "X-RateLimit-Limit", "20", "X-RateLimit-Remaining", "0", "X-RateLimit-Reset", reset)
			res := hostRig(t, transport.Host{MaxWait: queue.Forever}, spent).get()
			assert.Equal(t, 429, res.status)
			assert.Less(t, res.at, within)
		})
	}
}

func TestRetryAfterIsTheProvidersOwnTime(t *testing.T) {
	eachWayToSayAnHour(t, transport.Host{}, func(t *testing.T, r *rig) {
		for range 21 {
			r.get()
		}
		for _, at := range []time.Duration{5 * time.Minute, 6 * time.Minute} {
			r.until(at)
			assert.InDelta(t, time.Hour-at, r.get().refused(t, queue.ErrTooLate, at).RetryAfter, float64(2*sec))
		}
	})
}

func TestRetryAfterForgetsAHintThatACallHasDisproved(t *testing.T) {
	for name, noLearning := range map[string]bool{"learning": false, "not learning": true} {
		bubble(t, name, func(t *testing.T) {
			h := transport.Host{NoLearning: noLearning, MaxWait: queue.NoWait}
			r := hostRig(t, h, retryAfter("3600"), ok200, retryAfter("5"))
			r.get()
			r.until(10 * time.Minute)
			r.get().answered(t, 200, 10*time.Minute)
			r.get()
			assert.Equal(t, 5*sec, r.get().refused(t, queue.ErrTooLate, 10*time.Minute).RetryAfter)
		})
	}
}
