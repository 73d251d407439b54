package queue_test

import (
	"context"
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sluice/sluice/queue"
	"github.com/sluice/sluice/throttle"
)

func TestAReceiptsThrottlePausesTheQueue(t *testing.T) {
	var events []queue.Event
	onEvent := func(_ context.Context, e queue.Event) {
		if e.Kind == queue.EventThrottled {
			events = append(events, e)
		}
	}
	play(t, queue.Config{OnEvent: onEvent}, func(t *testing.T, l *timeline) {
		ctx, receipt := queue.Track(l.ctx)
		receipt.Throttled(time.Hour) // nothing has left yet
		require.NoError(t, l.Do(ctx, succeed))
		l.at(10 * sec)
		receipt.Throttled(3 * sec)
		l.call(l.ctx, "a")
		assert.Equal(t, []string{"a 13s"}, l.at(20*sec))
		assert.True(t, receipt.MaybeSent())
		assert.Equal(t, 1, receipt.Attempts())
		assert.EqualValues(t, 1, l.Stats().Throttled)
	})
	require.Len(t, events, 1)
	assert.Equal(t, 3*sec, events[0].Wait)
	assert.Equal(t, "queue", events[0].Host)
}

func TestAReceiptsThrottleRefusesWaitersThatItMakesLate(t *testing.T) {
	play(t, queue.Config{Limit: throttle.Leaky(1, sec), MaxWait: 5 * sec}, func(t *testing.T, l *timeline) {
		ctx, receipt := queue.Track(l.ctx)
		require.NoError(t, l.Do(ctx, succeed))
		l.call(l.ctx, "a")
		receipt.Throttled(time.Minute)
		assert.Equal(t, []string{"a 0s cannot leave in time"}, l.at(0))
	})
}

func TestARetryKeepsItsPlaceItsMaxWaitAndItsReceipt(t *testing.T) {
	play(t, queue.Config{Limit: throttle.Leaky(1, sec), MaxAttempts: 10, MaxWait: 30 * sec}, func(t *testing.T, l *timeline) {
		ctx, receipt := queue.Track(l.ctx)
		l.calls.Go(func() {
			assert.Same(t, errBroken, l.Do(ctx, func(context.Context) error {
				l.note("retried", "")
				time.Sleep(100 * ms)
				return queue.Throttled(errBroken, 12*sec)
			}))
		})
		l.at(50 * ms)
		l.call(queue.WithMaxWait(l.ctx, time.Hour), "later")
		assert.Equal(t, []string{"retried 12.1s", "retried 24.2s", "later 36.3s"}, l.at(time.Minute))
		assert.Equal(t, 3, receipt.Attempts())
		assert.False(t, receipt.MaybeSent())
	})
}

func TestAnInnerQueuesMarksMeanNothingToAnOuterOne(t *testing.T) {
	for name, innerErr := range map[string]error{
		"bare":              queue.Throttled(errBusy, sec),
		"wrapped Throttled": fmt.Errorf("send: %w", queue.Throttled(errBusy, sec)),
		"wrapped Failed":    fmt.Errorf("send: %w", queue.Failed(errBusy)),
		"marked twice":      queue.Failed(queue.Throttled(errBusy, sec)),
	} {
		play(t, queue.Config{MaxAttempts: 5}, func(t *testing.T, l *timeline) {
			mail, err := queue.New(queue.Config{})
			require.NoError(t, err)
			ctx, receipt := queue.Track(l.ctx)
			charges := 0
			err = l.Do(ctx, func(ctx context.Context) error {
				charges++
				return mail.Do(ctx, func(context.Context) error { return innerErr })
			})
			require.ErrorIs(t, err, errBusy, name)
			require.EqualError(t, err, innerErr.Error(), name)
			assert.Equal(t, 1, charges, name)
			assert.True(t, receipt.MaybeSent(), name)
			assert.Zero(t, l.Stats().Throttled, name)
		})
	}
}
