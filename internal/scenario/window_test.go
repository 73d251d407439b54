package scenario

import (
	"math/rand/v2"
	"testing"
	"time"
)

// These are about a window that is spent before the first call, and announced by nothing but throttles.

func TestAUserWhoseWindowIsSpentGetsAsLongAsWithAPlainClient(t *testing.T) {
	for name, ids := range map[string]int{"one resource": 1, "many resources": 1000} {
		inBubble(t, name, func(t *testing.T) {
			r := newRun(unconfigured(t), Conditions{})
			r.provide(only(usersBelow(1), r.during(0, 10*time.Second, bare429)))
			r.steady(40, 20*time.Second, func(i int) request {
				return request{role: limited, target: withID("GET /v1/orders", i%ids), user: i % 2 * i}
			})

			atMost(t, "calls that failed", measured(t, r).Failed, 0)
		})
	}
}

func TestAWindowOverManyUsersIsMeasuredOverAllOfThem(t *testing.T) {
	inBubble(t, "100 a minute", func(t *testing.T) {
		r := newRun(unconfigured(t), Conditions{Latency: 200 * time.Millisecond})
		r.provide(limit{algorithm: slidingWindow, size: 100, period: time.Minute, hint: true, spent: 99}.rule())
		random := rand.New(rand.NewPCG(1, 1))
		r.steady(5, 80*time.Second, func(i int) request {
			if random.IntN(2) == 0 {
				return request{role: limited, target: withID("GET /v1/orders", 0)}
			}
			return request{role: limited, target: withID("GET /v1/orders", i), user: random.IntN(20)}
		})

		atMost(t, "calls that failed", measured(t, r).Failed, 0)
	})
}
