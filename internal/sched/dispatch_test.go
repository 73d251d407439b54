package sched

import (
	"context"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sluice/sluice/internal/meter"
)

func openQueue(t *testing.T, limit meter.Limit) *Queue {
	p := &Policy{Bounds: Bounds{Limit: limit}, NoLearning: true}
	set := NewSet(
		Hooks{Refusal: func(r *Refusal) error { return refusalError{r} }},
		&Settings{Resolve: func(Place) (string, *Policy) { return "q", p }},
	)
	q, err := set.Open(t.Context(), Place{}, "")
	require.NoError(t, err)
	return q
}

// backlog starts n calls that are never answered, and returns what ends them.
func backlog(t *testing.T, q *Queue, n int) (end func()) {
	ctx, cancel := context.WithCancel(t.Context())
	var calls sync.WaitGroup
	for range n {
		calls.Go(func() { _ = (&Call{Queue: q, Options: &noOptions}).Admit(ctx) })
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
			q := openQueue(t, meter.NewLimit(meter.Rule{Kind: meter.Leaky, N: 10_000, Per: time.Second}))
			defer backlog(t, q, 100)()
			gr, now := q.lock()
			gr.timer.Stop()
			due := gr.timerAt - now
			gr.mu.Unlock()
			time.Sleep(due + late)
			gr.tick()
			assert.Equal(t, 1+released, q.set.Stats()["q"].Sent, "%v late", late)
		})
	}
}

func TestProbeThatIsGivenBackPassesToTheNextCall(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		q := openQueue(t, meter.Limit{})
		first := Call{Queue: q, Options: &noOptions}
		require.NoError(t, first.Admit(t.Context()))
		first.Answered(t.Context(), &Answer{Heard: true, Slow: SlowQueue, After: time.Second})
		first.Finish()

		probe := Call{Queue: q, Options: &noOptions}
		require.NoError(t, probe.Admit(t.Context()))
		defer backlog(t, q, 3)()
		probe.Return()
		stats := q.set.Stats()["q"]
		assert.Equal(t, [2]int{1, 2}, [2]int{stats.InFlight, stats.Waiting})
	})
}
