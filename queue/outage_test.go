package queue_test

import (
	"context"
	"errors"
	"log/slog"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sluice/sluice/queue"
)

var errBroken = errors.New("broken")

func breakDown(context.Context) error { return queue.Failed(errBroken) }

func TestDoRepeatsOnlyWhatIsMarkedAndAllowed(t *testing.T) {
	for name, c := range map[string]struct {
		maxAttempts int
		err         error
		runs        int
	}{
		"by default nothing": {0, queue.Failed(errBroken), 1},
		"a failure":          {3, queue.Failed(errBroken), 3},
		"a throttle":         {3, queue.Throttled(errBroken, sec), 3},
		"no other error":     {3, errBroken, 1},
	} {
		t.Run(name, func(t *testing.T) {
			play(t, queue.Config{MaxAttempts: c.maxAttempts}, func(t *testing.T, l *timeline) {
				var runs int
				assert.Same(t, errBroken, l.Do(l.ctx, func(context.Context) error { runs++; return c.err }))
				assert.Equal(t, c.runs, runs)
			})
		})
	}
	require.NoError(t, queue.Failed(nil))
	_, err := queue.New(queue.Config{MaxAttempts: -1})
	require.ErrorContains(t, err, "MaxAttempts is -1")
}

func TestDoRidesOutAnOutageAndSaysSo(t *testing.T) {
	var log strings.Builder
	onEvent := queue.Log(slog.New(slog.NewTextHandler(&log, &slog.HandlerOptions{Level: slog.LevelInfo})))
	play(t, queue.Config{MaxAttempts: 2, OnEvent: onEvent}, func(t *testing.T, l *timeline) {
		for range 50 {
			l.calls.Go(func() {
				assert.NoError(t, l.Do(l.ctx, func(ctx context.Context) error {
					time.Sleep(50 * ms)
					if time.Since(l.start) < 30*sec {
						return breakDown(ctx)
					}
					return nil
				}))
			})
		}
		l.at(20 * sec)
		stats := l.Stats()
		assert.Equal(t, 20*sec, stats.Down)
		assert.Equal(t, "credential and resource", stats.DownScope)
		assert.Equal(t, 50, stats.Waiting+stats.InFlight)
		assert.InDelta(t, 50+23, stats.Failed, 3)

		l.calls.Wait()
		assert.Less(t, time.Since(l.start), 35*sec)
		assert.Zero(t, l.Stats().Down)
	})
	assert.Contains(t, log.String(), `level=ERROR msg="sluice: downstream is down, so calls wait" host=queue`)
	assert.Contains(t, log.String(), `level=INFO msg="sluice: downstream is back" host=queue`)
}

func TestDoGivesErrDownOnlyToACallThatNeverRan(t *testing.T) {
	play(t, queue.Config{MaxAttempts: 5, MaxWait: queue.NoWait}, func(t *testing.T, l *timeline) {
		for range 12 {
			require.Same(t, errBroken, l.Do(l.ctx, breakDown))
		}
		assert.Same(t, errBroken, l.Do(queue.WithMaxWait(l.ctx, 10*sec), breakDown))
		assert.Equal(t, 10*sec, time.Since(l.start))

		refusal := l.refusal(l.ctx, t)
		require.ErrorIs(t, refusal, queue.ErrDown)
		require.ErrorIs(t, refusal, queue.ErrTooLate)
		assert.ErrorContains(t, refusal, "held by outage")
	})
}

func TestTurningLearningOffReleasesWhatAnOutageHolds(t *testing.T) {
	play(t, queue.Config{}, func(t *testing.T, l *timeline) {
		for range 12 {
			require.Error(t, l.Do(l.ctx, breakDown))
		}
		l.call(l.ctx, "a")
		assert.Empty(t, l.at(50*ms))
		require.NoError(t, l.Update(queue.Config{NoLearning: true}))
		assert.Equal(t, []string{"a 50ms"}, l.at(50*ms))
	})
}

func TestATestThatCouldNotBeginLeavesItsTurnToTheNextCall(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		policy := &queue.Policy{Pattern: "*", Wildcard: true}
		require.NoError(t, policy.Prepare(false))
		engine := queue.NewEngine(queue.EngineConfig{Resolve: func(queue.Destination) (string, *queue.Policy) { return "host", policy }})
		try := func(sendErr error) error {
			var call queue.Call
			defer call.Finish()
			return engine.Run(t.Context(), &call, func() error {
				if sendErr == nil {
					call.Report(t.Context(), queue.Outcome{Result: queue.ResultFailed, Status: 502}, nil)
				}
				return sendErr
			}, nil)
		}
		for range 20 {
			require.NoError(t, try(nil))
		}
		require.ErrorIs(t, try(errBroken), errBroken)
		began := time.Now()
		require.NoError(t, try(nil))
		assert.Less(t, time.Since(began), 20*ms)
	})
}

func TestDoMovesAPoolPastARowOfItemsThatFail(t *testing.T) {
	const workers, bad, good = 32, 200, 100
	for _, maxAttempts := range []int{1, 5} {
		play(t, queue.Config{MaxAttempts: maxAttempts}, func(t *testing.T, l *timeline) {
			var taken atomic.Int64
			for range workers {
				l.calls.Go(func() {
					for i := taken.Add(1); i <= good+bad+good; i = taken.Add(1) {
						isBad := i > good && i <= good+bad
						err := l.Do(l.ctx, func(ctx context.Context) error {
							time.Sleep(50 * ms)
							if isBad {
								return breakDown(ctx)
							}
							return nil
						})
						// A call with one attempt is not spent on a test, so it may be refused unsent.
						if maxAttempts == 1 && errors.Is(err, queue.ErrDown) {
							continue
						}
						assert.Equal(t, isBad, err != nil, "item %d: %v", i, err)
					}
				})
			}
			l.calls.Wait()
			assert.Less(t, time.Since(l.start), 7*90*sec, "one wait for each flight of bad items")
		})
	}
}
