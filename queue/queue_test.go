package queue_test

import (
	"context"
	"errors"
	"fmt"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sluice/sluice/queue"
	"github.com/sluice/sluice/throttle"
)

var errBusy = errors.New("busy")

func throttledFor(d time.Duration) func(context.Context) error {
	return func(context.Context) error { return queue.Throttled(errBusy, d) }
}

func TestNewNamesTheBadSettingAndItsMend(t *testing.T) {
	for want, cfg := range map[string]queue.Config{
		"Limit: Leaky: n is 0; make it at least 1":          {Limit: throttle.Leaky(0, sec)},
		"Limit: Window: the period is 0s; make it positive": {Limit: throttle.All(throttle.Leaky(1, sec), throttle.Window(1, 0))},
		"Limit: Token: the burst is 0; make it at least 1":  {Limit: throttle.Token(1, sec, 0)},
		"Limit: Daily: the location is nil; give":           {Limit: throttle.Daily(1, nil)},
		"Limit: a restart would forget":                     {Limit: throttle.Monthly(1, time.UTC)},
		"Capacity is -1; make it positive":                  {Capacity: -1},
		"MaxInFlight is -1; make it positive":               {MaxInFlight: -1},
		"MaxWait is -1s; make it positive":                  {MaxWait: -sec},
		"MaxPause is -1s; make it positive":                 {MaxPause: -sec},
	} {
		cfg.Name = "mail"
		_, err := queue.New(cfg)
		assert.ErrorContains(t, err, "sluice: mail: "+want)
	}
}

func TestCallInsideItsLimitAllocatesNothing(t *testing.T) {
	const ample = 1e9
	for _, limit := range []throttle.Limit{{}, throttle.Leaky(1e12, sec), throttle.Token(ample, sec, ample), throttle.Window(ample, sec)} {
		q, err := queue.New(queue.Config{Limit: limit, MaxInFlight: 5})
		require.NoError(t, err)
		ctx := queue.WithTenant(within(t.Context(), t, time.Hour), "acme")
		assert.Zero(t, testing.AllocsPerRun(1000, func() { err = errors.Join(err, q.Do(ctx, succeed)) }))
		require.NoError(t, err)
	}
}

func TestThrottledPausesThenOneCallGoesFirst(t *testing.T) {
	for latency, followers := range map[time.Duration]string{300 * ms: "b 5.3s", time.Minute: "b 6s"} {
		play(t, queue.Config{NoLearning: true}, func(t *testing.T, l *timeline) {
			ctx, receipt := queue.Track(l.ctx)
			require.Same(t, errBusy, l.Do(ctx, throttledFor(5*sec)))
			assert.False(t, receipt.MaybeSent())
			l.latency = latency
			l.call(l.ctx, "a")
			l.many(l.ctx, "b", 2)
			assert.Equal(t, []string{"a 5s", followers, followers}, l.at(time.Hour))
		})
	}
}

func TestWrappedThrottledStillPauses(t *testing.T) {
	play(t, queue.Config{}, func(t *testing.T, l *timeline) {
		err := l.Do(l.ctx, func(context.Context) error { return fmt.Errorf("send: %w", queue.Throttled(errBusy, sec)) })
		require.ErrorIs(t, err, errBusy)
		require.EqualError(t, err, "send: busy")
		assert.Equal(t, sec, l.Stats().Paused)
	})
}

func TestPauseIsOnlyExtendedAndIsCapped(t *testing.T) {
	play(t, queue.Config{MaxWait: queue.Forever}, func(t *testing.T, l *timeline) {
		require.Error(t, l.Do(l.ctx, func(ctx context.Context) error {
			require.Error(t, l.Do(ctx, throttledFor(1000*time.Hour)))
			return queue.Throttled(errBusy, sec)
		}))
		l.call(l.ctx, "test")
		assert.Equal(t, []string{"test 10m0s"}, l.at(time.Hour))
	})
}

func TestPanicLeaksNoSlot(t *testing.T) {
	panics := false
	hook := func(context.Context, queue.Event) {
		if panics {
			panic("hook")
		}
	}
	play(t, queue.Config{MaxInFlight: 1, MaxWait: queue.NoWait, OnEvent: hook}, func(t *testing.T, l *timeline) {
		assert.Panics(t, func() { _ = l.Do(l.ctx, func(context.Context) error { panic("call") }) })
		panics = true
		assert.Panics(t, func() { _ = l.Do(l.ctx, succeed) })
		panics = false
		require.NoError(t, l.Do(l.ctx, succeed))
	})
}

func TestSettleRefundsOrAddsDebt(t *testing.T) {
	for actual, want := range map[int]string{100: "next 1s", 800: "next 5s", 2000: "next 17s", -1: "next 5s"} {
		play(t, queue.Config{Limit: throttle.Token(100, sec, 1000).Of("tokens")}, func(t *testing.T, l *timeline) {
			ctx, receipt := queue.Track(queue.WithUnits(l.ctx, "tokens", 800))
			require.NoError(t, l.Do(ctx, succeed))
			l.call(queue.WithUnits(l.ctx, "tokens", 700), "next")
			l.at(sec)
			receipt.Settle("tokens", actual)
			receipt.Settle("tokens", actual) // it is a figure, not a difference
			assert.Equal(t, []string{want}, l.at(time.Minute))
		})
	}
}

func TestThrottledRefundsUnitsOnce(t *testing.T) {
	play(t, queue.Config{Limit: throttle.Window(1000, time.Minute).Of("tokens")}, func(t *testing.T, l *timeline) {
		half := queue.WithUnits(l.ctx, "tokens", 500)
		l.call(half, "a")
		ctx, receipt := queue.Track(half)
		require.Error(t, l.Do(ctx, throttledFor(sec)))
		receipt.Settle("tokens", 0)
		l.call(half, "b")
		l.call(half, "c")
		assert.Equal(t, []string{"a 0s", "b 1s", "c 1m0s"}, l.at(time.Hour))
	})
}

func TestReceiptsNest(t *testing.T) {
	play(t, tenASecond, func(t *testing.T, l *timeline) {
		ctx, outer := queue.Track(l.ctx)
		require.NoError(t, l.Do(ctx, succeed))
		ctx, inner := queue.Track(ctx)
		require.ErrorIs(t, l.refusal(queue.WithMaxWait(ctx, queue.NoWait), t), queue.ErrTooLate)
		assert.False(t, inner.MaybeSent())
		require.NoError(t, l.Do(ctx, succeed))
		assert.Equal(t, []any{true, 1, 100 * ms}, []any{inner.MaybeSent(), inner.Attempts(), inner.Wait()})
		assert.Equal(t, []any{true, 2, 100 * ms}, []any{outer.MaybeSent(), outer.Attempts(), outer.Wait()})
	})
}

func TestUpdateReachesCallsThatWait(t *testing.T) {
	for name, tc := range map[string]struct {
		cfg  queue.Config
		want []string
	}{
		"same":    {queue.Config{Limit: throttle.Leaky(1, sec)}, []string{"a 1s", "b 2s"}},
		"faster":  {queue.Config{Limit: throttle.Leaky(10, sec)}, []string{"a 550ms", "b 650ms"}},
		"slower":  {queue.Config{Limit: throttle.Leaky(1, time.Minute)}, []string{"a 30.5s", "b 1m30.5s"}},
		"stalled": {queue.Config{Limit: throttle.Leaky(1, 2*time.Minute)}, []string{"b 500ms cannot leave in time", "a 1m0.5s"}},
		"token":   {queue.Config{Limit: throttle.Token(1, sec, 100)}, []string{"a 1s", "b 2s"}},
		"shorter": {queue.Config{Limit: throttle.Leaky(1, sec), MaxWait: 2 * sec}, []string{"b 500ms cannot leave in time", "a 1s"}},
		"smaller": {queue.Config{Limit: throttle.Leaky(1, sec), Capacity: 1}, []string{"b 500ms queue full", "a 1s"}},
	} {
		t.Run(name, func(t *testing.T) {
			play(t, queue.Config{Limit: throttle.Leaky(1, sec)}, func(t *testing.T, l *timeline) {
				for _, name := range []string{"first", "a", "b"} {
					l.call(l.ctx, name)
				}
				l.at(500 * ms)
				require.Error(t, l.Update(queue.Config{Capacity: -1}))
				require.NoError(t, l.Update(tc.cfg))
				assert.Equal(t, tc.want, l.at(time.Hour))
			})
		})
	}
}

func TestShutdownDrainsUntilItsContextEnds(t *testing.T) {
	play(t, queue.Config{Limit: throttle.Leaky(1, sec)}, func(t *testing.T, l *timeline) {
		l.many(l.ctx, "a", 3)
		l.calls.Go(func() { assert.NoError(t, l.Shutdown(l.ctx)) })
		require.ErrorIs(t, l.Shutdown(within(l.ctx, t, 1500*ms)), context.DeadlineExceeded)
		l.at(1500 * ms)
		l.call(l.ctx, "late")
		assert.Equal(t, []string{"late 1.5s shut down"}, l.at(time.Hour))
		assert.Equal(t, [2]int64{2, 2}, [2]int64{l.Stats().Sent, l.Stats().RefusedClosed})
	})
}

func TestStatsAndEventsTellWhatHappened(t *testing.T) {
	var events []queue.Event
	cfg := queue.Config{
		Name: "mail", Limit: throttle.Leaky(2, sec), Capacity: 2,
		OnEvent: func(_ context.Context, e queue.Event) { events = append(events, e) },
	}
	play(t, cfg, func(t *testing.T, l *timeline) {
		l.latency = 5 * sec
		l.many(l.ctx, "a", 2)
		refusal := l.refusal(l.ctx, t)
		assert.Equal(t, queue.Stats{
			Pattern: "mail", Queues: 1, Waiting: 1, InFlight: 1, Rate: 2, ExpectedWait: sec, HeldBy: queue.HeldByLimit, Sent: 1, RefusedFull: 1,
		}, l.Stats())
		l.at(time.Minute)
		assert.Equal(t, []queue.Event{
			{Kind: queue.EventSent, Host: "mail", Pattern: "mail", Attempt: 1},
			{Kind: queue.EventRefused, Host: "mail", Pattern: "mail", HeldBy: "Limit", Err: refusal},
			{Kind: queue.EventSent, Host: "mail", Pattern: "mail", Attempt: 1, Wait: 500 * ms, HeldBy: "Limit"},
		}, events)
	})
}

func TestThrottledWithNoHintSlowsABusyQueue(t *testing.T) {
	play(t, queue.Config{}, func(t *testing.T, l *timeline) {
		accepted := make([]int, 60)
		throttled := 0
		for second := 0; second < len(accepted); second = int(time.Since(l.start) / sec) {
			_ = l.Do(l.ctx, func(context.Context) error {
				defer time.Sleep(ms)
				if n := &accepted[min(int(time.Since(l.start)/sec), len(accepted)-1)]; *n < 20 {
					*n++
					return nil
				}
				throttled++
				return queue.Throttled(errBusy, 0)
			})
		}
		assert.Less(t, throttled, 100, "unpaced, there would be tens of thousands")
		assert.InDelta(t, 20, l.Stats().LearnedRate, 3)
	})
}

func TestDoReturnsTheErrorThatTellsMost(t *testing.T) {
	errBroke := errors.New("broke")
	failed, throttled := queue.Failed(errBroke), queue.Throttled(errBusy, sec)
	for want, runs := range map[string][]error{
		"broke":     {failed, throttled, throttled},
		"busy":      {throttled, throttled, throttled},
		"plain":     {failed, throttled, errors.New("plain")},
		"<nil>":     {failed, throttled, nil},
		"throttled": {throttled, throttled, queue.Throttled(nil, sec)},
	} {
		synctest.Test(t, func(t *testing.T) {
			q, err := queue.New(queue.Config{MaxAttempts: len(runs)})
			require.NoError(t, err)
			err = q.Do(t.Context(), func(context.Context) error {
				next := runs[0]
				runs = runs[1:]
				return next
			})
			assert.Equal(t, want, fmt.Sprint(err))
			assert.Empty(t, runs)
		})
	}
}

func TestRunsThatTestAnOutageDoNotCountAgainstMaxAttempts(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		q, err := queue.New(queue.Config{MaxAttempts: 5})
		require.NoError(t, err)
		require.NoError(t, q.Do(t.Context(), func(context.Context) error { time.Sleep(10 * time.Millisecond); return nil }))
		back, runs := time.Now().Add(time.Minute), 0
		require.NoError(t, q.Do(t.Context(), func(context.Context) error {
			runs++
			if time.Now().Before(back) {
				return queue.Failed(errBusy)
			}
			return nil
		}))
		assert.Greater(t, runs, 5)
	})
}
