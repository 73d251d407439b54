package queue_test

import (
	"context"
	"log/slog"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sluice/sluice/queue"
	"github.com/sluice/sluice/throttle"
)

func TestReceiptNamesWhatHeldTheLongestWait(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		q, err := queue.New(queue.Config{Limit: throttle.Leaky(1, time.Second), NoLearning: true})
		require.NoError(t, err)
		job, whole := queue.Track(t.Context())
		heldBy := func(ctx context.Context, result error) string {
			ctx, receipt := queue.Track(ctx)
			_ = q.Do(ctx, func(context.Context) error { return result })
			return receipt.HeldBy()
		}
		assert.Empty(t, heldBy(job, nil), "it left at once")
		assert.Equal(t, queue.HeldByLimit, heldBy(queue.WithMaxWait(job, queue.NoWait), nil), "it was refused at once")
		assert.Equal(t, queue.HeldByLimit, heldBy(job, queue.Throttled(nil, 5*time.Second)))
		assert.Equal(t, queue.HeldByPause, heldBy(job, nil))
		assert.Equal(t, queue.HeldByLimit, heldBy(job, nil))
		assert.Equal(t, queue.HeldByPause, whole.HeldBy())
	})
}

func TestLogGivesEachPriorityItsOwnLines(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := newLogbook(slog.LevelInfo)
		q, err := queue.New(queue.Config{Name: "db", Limit: throttle.Leaky(1, time.Second), OnEvent: b.hook})
		require.NoError(t, err)
		for _, p := range []queue.Priority{queue.Normal, queue.Low, queue.Low, queue.Normal, queue.High + 5} {
			require.NoError(t, q.Do(queue.WithPriority(t.Context(), p), func(context.Context) error { return nil }))
		}
		assert.Equal(t, []string{
			`time=1s level=INFO msg="sluice: call waited" host=db priority=low attempt=1 wait=1s held_by=Limit`,
			`time=3s level=INFO msg="sluice: call waited" host=db attempt=1 wait=1s held_by=Limit`,
			`time=4s level=INFO msg="sluice: call waited" host=db priority=high attempt=1 wait=1s held_by=Limit`,
		}, b.lines())
	})
}
