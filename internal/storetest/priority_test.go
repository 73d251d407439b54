package storetest_test

import (
	"context"
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/sluice/sluice/queue"
	"github.com/sluice/sluice/throttle"
)

// checkout sends so many High calls a second over the processes, at random moments, until
// the given time. Each may wait three seconds, and none may be refused. It returns their waits, in order.
func (r *rig) checkout(until time.Duration, perSecond int, send func(ctx context.Context, i int) error) []time.Duration {
	ctx := queue.WithMaxWait(queue.WithPriority(r.t.Context(), queue.High), 3*sec)
	waits := make(chan time.Duration)
	n := 0
	for ; r.now() < until; n++ {
		i := n
		r.workers.Go(func() {
			ctx, receipt := queue.Track(ctx)
			assert.NoError(r.t, send(ctx, i))
			waits <- receipt.Wait()
		})
		r.mu.Lock()
		gap := time.Duration(r.random.ExpFloat64() * float64(sec) / float64(perSecond))
		r.mu.Unlock()
		time.Sleep(gap)
	}
	all := make([]time.Duration, n)
	for i := range all {
		all[i] = <-waits
	}
	slices.Sort(all)
	return all
}

func p99(sorted []time.Duration) time.Duration { return sorted[len(sorted)*99/100] }

func TestHighCallsGoAheadOfABatchInOtherProcesses(t *testing.T) {
	for _, c := range sample(1, []struct {
		limit    throttle.Limit
		rtt, p99 time.Duration
		seconds  int
	}{
		{throttle.Leaky(100, sec), ms, 100 * ms, 20},
		{throttle.Leaky(100, sec), 40 * ms, 200 * ms, 20},
		{throttle.Token(100, sec, 20), ms, 100 * ms, 20},
		// As in one process, the batch may empty a window first. Processes get equal numbers of turns, but a
		// window frees its room in bursts, so one turn brings a single call or many. That takes longer to even out.
		{throttle.Window(100, sec), ms, sec, 120},
	}) {
		t.Run(fmt.Sprint(c.limit, ", ", c.rtt), func(t *testing.T) {
			inBubble(t, func(t *testing.T, r *rig) {
				r.setRTT(c.rtt)
				end := time.Duration(c.seconds) * sec
				fleet := r.fleet(10, queue.Config{Limit: c.limit})
				r.workAs(queue.WithPriority(t.Context(), queue.Low), end, 8, fleet[2:]...)
				waits := r.checkout(end, 40, func(ctx context.Context, i int) error { return fleet[i%2].call(ctx) })

				assert.LessOrEqual(t, p99(waits), c.p99)
				assert.GreaterOrEqual(t, r.between(sec, end), (c.seconds-1)*97)
				assert.LessOrEqual(t, r.requests.Load(), int64(250*c.seconds), "Nobody should poll.")
				for _, p := range fleet[2:] {
					assert.Greater(t, p.calls.Load(), int64(5*c.seconds), "The batch's processes should share what is left.")
				}
			})
		})
	}
}

func TestABacklogOfHighCallsLeavesNothingToABatch(t *testing.T) {
	for _, limit := range []throttle.Limit{throttle.Leaky(100, sec), throttle.Token(100, sec, 20), throttle.Window(100, sec)} {
		inBubble(t, func(t *testing.T, r *rig) {
			r.setRTT(ms)
			fleet := r.fleet(5, queue.Config{Limit: limit})
			r.workAs(queue.WithPriority(t.Context(), queue.High), 5*sec, 150, fleet[0])
			r.sleepUntil(100 * ms)
			r.workAs(queue.WithPriority(t.Context(), queue.Low), 8*sec, 30, fleet[1:]...)
			r.sleepUntil(4900 * ms)
			assert.Len(t, r.departures(), int(fleet[0].calls.Load()), limit)
			r.sleepUntil(8 * sec)
			assert.InDelta(t, 200, r.between(5500*ms, 7500*ms), 2, limit)
		})
	}
}

func TestAFarStoreCostsLatencyAndNoRate(t *testing.T) {
	for _, rtt := range sample(1, []time.Duration{50 * ms, 10 * ms, 20 * ms, 80 * ms}) {
		for _, c := range sample(2, []struct{ rate, processes int }{{100, 1}, {100, 4}, {100, 2}, {100, 16}, {1000, 1}, {1000, 4}}) {
			t.Run(fmt.Sprintf("%v, %+v", rtt, c), func(t *testing.T) {
				inBubble(t, func(t *testing.T, r *rig) {
					r.setRTT(rtt)
					r.work(7*sec, c.rate/4, r.fleet(c.processes, queue.Config{Limit: throttle.Leaky(c.rate, sec)})...)
					r.sleepUntil(7 * sec)
					assert.GreaterOrEqual(t, r.between(2*sec, 7*sec), 5*c.rate*97/100)
					assert.LessOrEqual(t, r.peak(sec), c.rate*106/100)
				})
			})
		}
	}
}

func TestABatchWinsNoTurnWhileAHigherCallWaits(t *testing.T) {
	for _, priority := range []queue.Priority{queue.High, queue.Normal} {
		inBubble(t, func(t *testing.T, r *rig) {
			r.setRTT(2 * ms)
			fleet := r.fleet(4, queue.Config{Limit: throttle.Leaky(5, sec)})
			r.workAs(queue.WithPriority(t.Context(), queue.Low), 10*sec, 4, fleet[1:]...)
			r.sleepUntil(1100 * ms)
			before := len(r.departures())
			for range 30 { // each comes while its own process still waits out the interval of the last
				assert.NoError(t, fleet[0].call(queue.WithPriority(t.Context(), priority)))
				time.Sleep(50 * ms)
			}
			assert.Len(t, r.departures(), before+30, priority)
		})
	}
}
