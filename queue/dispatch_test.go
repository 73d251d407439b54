package queue

import (
	"context"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sluice/sluice/throttle"
)

func openQueue(t *testing.T, limit throttle.Limit) *Queue {
	q, err := New(Config{Limit: limit, NoLearning: true})
	require.NoError(t, err)
	return q
}

func newCall(q *Queue) *Call { return &Call{queue: q.only, opts: &noOptions} }

// backlog starts n calls that are never answered, and returns what ends them.
func backlog(t *testing.T, q *Queue, n int) (end func()) {
	ctx, cancel := context.WithCancel(t.Context())
	var calls sync.WaitGroup
	for range n {
		calls.Go(func() { _ = newCall(q).admit(ctx) })
	}
	synctest.Wait()
	return func() {
		cancel()
		calls.Wait()
	}
}

// Virtual timers are punctual, so this one is stopped and fired by hand.
func TestLateTimerIsMadeUpForButAStallIsNot(t *testing.T) {
	for late, released := range map[time.Duration]int64{0: 1, time.Millisecond: 11, time.Second: 16} {
		synctest.Test(t, func(t *testing.T) {
			q := openQueue(t, throttle.Leaky(10_000, time.Second))
			defer backlog(t, q, 100)()
			gr, now := q.only.lock()
			gr.timer.Stop()
			due := gr.timerAt - now
			gr.mu.Unlock()
			time.Sleep(due + late)
			gr.tick()
			assert.Equal(t, 1+released, q.Stats().Sent, "%v late", late)
		})
	}
}

func TestProbeThatIsGivenBackPassesToTheNextCall(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		q := openQueue(t, throttle.Limit{})
		first := newCall(q)
		require.NoError(t, first.admit(t.Context()))
		first.Report(t.Context(), Outcome{Result: ResultThrottled, Slow: true, After: time.Second}, nil)
		first.Finish()

		probe := newCall(q)
		require.NoError(t, probe.admit(t.Context()))
		defer backlog(t, q, 3)()
		probe.giveBack()
		stats := q.Stats()
		assert.Equal(t, [2]int{1, 2}, [2]int{stats.InFlight, stats.Waiting})
	})
}
