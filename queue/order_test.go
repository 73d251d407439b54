package queue_test

import (
	"context"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/sluice/sluice/queue"
	"github.com/sluice/sluice/throttle"
)

var tenASecond = queue.Config{Limit: throttle.Leaky(10, sec)}

func count(log []string, name string) int {
	return len(slices.DeleteFunc(slices.Clone(log), func(line string) bool {
		return !strings.HasPrefix(line, name+" ") || strings.Count(line, " ") > 1
	}))
}

func TestPriorityThenTenantThenArrival(t *testing.T) {
	play(t, tenASecond, func(t *testing.T, l *timeline) {
		l.call(l.ctx, "first")
		l.call(l.priority(queue.Low), "low")
		l.call(l.tenant("a"), "a1")
		l.call(l.tenant("a"), "a2")
		l.call(l.tenant("a"), "a3")
		l.call(l.tenant("b"), "b1")
		l.call(l.tenant("b"), "b2")
		l.call(l.priority(queue.High), "high")
		assert.Equal(t, []string{
			"first 0s", "high 100ms", "a1 200ms", "b1 300ms", "a2 400ms", "b2 500ms", "a3 600ms", "low 700ms",
		}, l.at(sec))
	})
}

func TestBacklogIsNoReasonToRefuseOrDelayOthers(t *testing.T) {
	play(t, tenASecond, func(t *testing.T, l *timeline) {
		l.many(l.ctx, "batch", 800)
		l.at(1050 * ms)
		l.call(within(l.tenant("other"), t, sec), "other")
		l.call(within(l.priority(queue.High), t, sec), "high")
		assert.Equal(t, []string{"high 1.1s", "other 1.2s", "batch 1.3s"}, l.at(1300*ms))
	})
}

func TestTenantsShareByCostAndUnits(t *testing.T) {
	for name, tc := range map[string]struct {
		limit throttle.Limit
		weigh func(context.Context, int) context.Context
	}{
		"cost": {throttle.Leaky(100, sec), queue.WithCost},
		"units": {
			throttle.All(throttle.Leaky(1000, sec), throttle.Token(100, sec, 10).Of("tokens")),
			func(ctx context.Context, n int) context.Context { return queue.WithUnits(ctx, "tokens", n) },
		},
	} {
		t.Run(name, func(t *testing.T) {
			play(t, queue.Config{Limit: tc.limit}, func(t *testing.T, l *timeline) {
				random, weights := rand.New(rand.NewPCG(3, 4)), map[string]int{}
				for i := range 10 {
					tenant := fmt.Sprint("t", i)
					weights[tenant] = 1 + random.IntN(5)
					l.many(tc.weigh(l.tenant(tenant), weights[tenant]), tenant, 150/weights[tenant]+random.IntN(50))
				}
				l.at(0)
				log := l.at(10 * sec)
				for tenant, weight := range weights {
					assert.InDelta(t, 100, count(log, tenant)*weight, 5, tenant)
				}
			})
		})
	}
}

func TestTenantWithOneDearCallAtATimeGetsOnlyItsShare(t *testing.T) {
	play(t, queue.Config{Limit: throttle.Leaky(100, sec)}, func(t *testing.T, l *timeline) {
		l.many(l.tenant("cheap"), "cheap", 800)
		l.calls.Go(func() {
			for ctx := queue.WithCost(l.tenant("dear"), 10); l.Do(ctx, succeed) == nil; {
				time.Sleep(ms)
			}
		})
		assert.InDelta(t, 500, count(l.at(10*sec), "cheap"), 10)
	})
}

func TestStreamOfNewTenantsStarvesNobody(t *testing.T) {
	play(t, tenASecond, func(t *testing.T, l *timeline) {
		l.many(l.tenant("old"), "old", 100)
		l.at(sec)
		for i := range 100 {
			l.call(l.tenant(fmt.Sprint(i)), "new")
			time.Sleep(100 * ms)
		}
		assert.GreaterOrEqual(t, count(l.at(11*sec), "old"), 5)
	})
}

func TestHangUpsDoNotCountAgainstTheirTenant(t *testing.T) {
	play(t, tenASecond, func(t *testing.T, l *timeline) {
		l.many(l.tenant("b"), "b", 50)
		gone, hangUp := context.WithCancel(l.tenant("a"))
		l.many(gone, "gone", 50)
		l.many(l.tenant("a"), "a", 50)
		hangUp()
		assert.Equal(t, 10, count(l.at(2*sec), "a"))
	})
}

func TestCheapCallsDoNotOvertakeADearOne(t *testing.T) {
	play(t, queue.Config{Limit: throttle.Token(10, sec, 5)}, func(t *testing.T, l *timeline) {
		l.call(queue.WithCost(l.ctx, 4), "first")
		l.call(queue.WithCost(l.ctx, 5), "dear")
		l.call(l.ctx, "cheap")
		assert.Equal(t, []string{"first 0s", "dear 400ms", "cheap 500ms"}, l.at(sec))
	})
}

func TestHigherPriorityThatFitsGoesAtOnce(t *testing.T) {
	play(t, queue.Config{Limit: throttle.Token(10, sec, 5)}, func(t *testing.T, l *timeline) {
		l.call(queue.WithCost(l.ctx, 4), "first")
		l.call(queue.WithCost(l.ctx, 5), "dear")
		l.call(queue.WithMaxWait(l.priority(queue.High), queue.NoWait), "high")
		assert.Equal(t, []string{"first 0s", "high 0s", "dear 500ms"}, l.at(sec))
	})
}

func TestFullQueueMakesRoom(t *testing.T) {
	play(t, queue.Config{Limit: throttle.Leaky(10, sec), Capacity: 5}, func(t *testing.T, l *timeline) {
		l.call(l.ctx, "first")
		l.call(l.priority(queue.Low), "low")
		l.call(l.tenant("a"), "a1")
		l.call(l.tenant("a"), "a2")
		l.call(l.tenant("a"), "a3")
		l.call(l.priority(queue.Low), "low2")
		l.call(l.tenant("a"), "a4")
		l.call(l.tenant("a"), "a5")
		l.call(l.tenant("b"), "b1")
		l.call(l.tenant("b"), "b2")
		l.call(l.tenant("b"), "b3")
		l.call(within(l.priority(queue.High), t, ms), "hopeless") // it pushes nobody out
		assert.Equal(t, []string{
			"first 0s", "low2 0s queue full", "low 0s queue full", "a5 0s queue full", "a4 0s queue full",
			"a3 0s queue full", "b3 0s queue full", "hopeless 0s cannot leave in time",
			"a1 100ms", "b1 200ms", "a2 300ms", "b2 400ms",
		}, l.at(sec))
	})
}

func TestDebtsDoNotSkewShares(t *testing.T) {
	play(t, queue.Config{Limit: throttle.Leaky(10_000, sec).Of("tokens")}, func(t *testing.T, l *timeline) {
		var spent [2]atomic.Int64
		for i := range 20 {
			n := []int{10_000, 200}[i%2]
			l.calls.Go(func() {
				for l.ctx.Err() == nil {
					ctx, receipt := queue.Track(queue.WithUnits(l.tenant(fmt.Sprint(n)), "tokens", n))
					if l.Do(ctx, succeed) == nil {
						spent[i%2].Add(int64(n))
						receipt.Settle("tokens", n+1)
					}
				}
			})
		}
		l.at(100 * sec)
		assert.InEpsilon(t, spent[0].Load(), spent[1].Load(), 0.05)
	})
}

func TestLowEstimatesGainNothing(t *testing.T) {
	play(t, queue.Config{Limit: throttle.Token(1000, sec, 100).Of("tokens")}, func(t *testing.T, l *timeline) {
		var served [2]atomic.Int64
		for i := range 20 {
			estimate := []int{100, 1}[i%2]
			l.calls.Go(func() {
				for l.ctx.Err() == nil {
					ctx, receipt := queue.Track(queue.WithUnits(l.tenant(fmt.Sprint(estimate)), "tokens", estimate))
					if l.Do(ctx, func(context.Context) error { time.Sleep(ms); return nil }) == nil {
						served[i%2].Add(1)
						receipt.Settle("tokens", 100)
					}
				}
			})
		}
		l.at(time.Minute)
		assert.InEpsilon(t, served[0].Load(), served[1].Load(), 0.1)
	})
}
