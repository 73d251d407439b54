package queue_test

import (
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sluice/sluice/queue"
)

func TestAWaiterIsNotIdentifiedAgainEachTimeThatItIsLookedAt(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		policy := &queue.Policy{Pattern: "*", Wildcard: true, MaxInFlight: 1}
		require.NoError(t, policy.Prepare(false))
		var identified atomic.Int64
		engine := queue.NewEngine(queue.EngineConfig{
			Resolve: func(queue.Destination) (string, *queue.Policy) { return "host", policy },
			Identify: func(any, string, bool) queue.Identity {
				identified.Add(1)
				return queue.Identity{Endpoint: 1, Resource: 1}
			},
		})
		try := func(result queue.Result) {
			var call queue.Call
			defer call.Finish()
			assert.NoError(t, engine.Run(t.Context(), &call, func() error {
				time.Sleep(10 * ms)
				call.Report(t.Context(), queue.Outcome{Result: result}, nil)
				return nil
			}, nil))
		}
		try(queue.ResultFailed) // after which the queue has guesses to consult

		const calls = 50
		identified.Store(0)
		var callers sync.WaitGroup
		for range calls {
			callers.Go(func() { try(queue.ResultDone) })
		}
		callers.Wait()
		assert.LessOrEqual(t, identified.Load(), int64(2*calls), "once as it arrives, and once as it joins the line")
	})
}
