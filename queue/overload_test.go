package queue_test

import (
	"bytes"
	"context"
	"errors"
	"log/slog"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/sluice/sluice/queue"
)

// pressPool has 200 workers call a downstream for 20 s. That serves ten calls at once in 100 ms,
// shares its time among up to 30, and fails any more. pressPool returns how many calls passed and failed.
func (l *timeline) pressPool() (passed, failed int64) {
	var inFlight, passes, failures atomic.Int64
	call := func(context.Context) error {
		n := inFlight.Add(1)
		if n > 30 {
			inFlight.Add(-1)
			time.Sleep(5 * ms)
			return queue.Failed(errors.New("busy"))
		}
		defer inFlight.Add(-1)
		time.Sleep(10 * ms * time.Duration(max(n, 10)))
		return nil
	}
	var workers sync.WaitGroup
	end := time.Now().Add(20 * sec)
	for i := range 200 {
		workers.Go(func() {
			time.Sleep(time.Duration(i) * 10 * ms)
			for time.Now().Before(end) {
				if l.Do(l.ctx, call) == nil {
					passes.Add(1)
				} else {
					failures.Add(1)
				}
			}
		})
	}
	workers.Wait()
	return passes.Load(), failures.Load()
}

func TestDoLearnsAConcurrencyLimitFromFailed(t *testing.T) {
	var logged bytes.Buffer
	log := queue.Log(slog.New(slog.NewTextHandler(&logged, nil)))
	play(t, queue.Config{MaxAttempts: 5, OnEvent: log}, func(t *testing.T, l *timeline) {
		passed, failed := l.pressPool()
		assert.Greater(t, passed, int64(1800))
		assert.Zero(t, failed)
		assert.InDelta(t, 12, l.Stats().LearnedConcurrency, 5)
		assert.Regexp(t, `WARN msg="sluice: downstream is overloaded".* learned_concurrency=\d+`, logged.String())
		assert.Contains(t, logged.String(), `held_by="learned concurrency"`)

		l.at(2 * time.Minute)
		assert.Zero(t, l.Stats().LearnedConcurrency, "it has lapsed")
	})
}

func TestRefusalNamesTheLearnedConcurrency(t *testing.T) {
	play(t, queue.Config{MaxAttempts: 5}, func(t *testing.T, l *timeline) {
		l.calls.Go(func() { l.pressPool() })
		l.at(10 * sec)
		why := l.refusal(queue.WithMaxWait(queue.WithPriority(l.ctx, queue.Low), 50*ms), t)
		assert.Equal(t, "learned concurrency", why.HeldBy)
		assert.Less(t, why.RetryAfter, sec)
		l.at(time.Minute)
	})
}

func TestNoLearningSetsNoConcurrencyLimit(t *testing.T) {
	play(t, queue.Config{MaxAttempts: 5, NoLearning: true}, func(t *testing.T, l *timeline) {
		_, failed := l.pressPool()
		assert.Positive(t, failed)
		assert.Zero(t, l.Stats().LearnedConcurrency)
	})
}

func TestUpdateToNoLearningLiftsTheConcurrencyLimit(t *testing.T) {
	play(t, queue.Config{MaxAttempts: 5}, func(t *testing.T, l *timeline) {
		l.pressPool()
		l.latency = sec
		l.many(l.ctx, "a", 50)
		assert.Positive(t, l.Stats().Waiting)
		assert.NoError(t, l.Update(queue.Config{NoLearning: true}))
		assert.Zero(t, l.Stats().Waiting)
	})
}
