package telemetry_test

import (
	"context"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sluice/sluice/queue"
)

// overload makes calls that all time out, until q has learned a concurrency limit.
func overload(t *testing.T, q *queue.Queue) {
	t.Helper()
	var calls sync.WaitGroup
	for range 120 {
		calls.Go(func() {
			ctx, cancel := context.WithTimeout(t.Context(), time.Second)
			defer cancel()
			assert.Error(t, q.Do(ctx, func(ctx context.Context) error {
				<-ctx.Done()
				return ctx.Err()
			}))
		})
		time.Sleep(5 * time.Millisecond)
	}
	calls.Wait()
}

func TestScrapeShowsTheLearnedConcurrencyWhileThereIsOne(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const series = `sluice_concurrency_learned{sluice_host_pattern="search"}`
		r := newRig(t, nil)
		q, err := queue.New(queue.Config{Name: "search", OnEvent: r.OnEvent})
		require.NoError(t, err)
		r.WatchQueue(q)
		assert.NotContains(t, r.scrape(), series)

		overload(t, q)
		require.Positive(t, q.Stats().LearnedConcurrency)
		assert.InDelta(t, q.Stats().LearnedConcurrency, r.scrape()[series], 0)

		time.Sleep(2 * time.Minute)
		assert.NotContains(t, r.scrape(), series)
	})
}
