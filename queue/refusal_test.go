package queue_test

import (
	"context"
	"errors"
	"fmt"
	"math"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sluice/sluice/queue"
	"github.com/sluice/sluice/throttle"
)

func TestRefusalSaysWhoWhyWhenAndWhatToChange(t *testing.T) {
	play(t, queue.Config{Name: "pay", Limit: throttle.Token(25, sec, 1), Capacity: 2, MaxWait: sec}, func(t *testing.T, l *timeline) {
		l.many(l.ctx, "a", 2)
		late := l.refusal(queue.WithMaxWait(l.ctx, 80*ms), t)
		require.EqualError(t, late, "sluice: pay: not sent: cannot leave in time (WithMaxWait 80ms); held by Limit; try again in 80ms")
		require.NotErrorIs(t, late, context.DeadlineExceeded)
		assert.False(t, late.Timeout() || late.RetryableError())

		late = l.refusal(within(l.ctx, t, 50*ms), t)
		require.ErrorIs(t, late, queue.ErrTooLate)
		require.ErrorIs(t, late, context.DeadlineExceeded)
		assert.True(t, late.Timeout())

		l.call(l.ctx, "b")
		require.EqualError(t, l.refusal(l.ctx, t), "sluice: pay: not sent: queue full (Capacity 2); try again in 40ms")
		assert.Zero(t, time.Since(l.start))
	})
}

func TestASpentCapSaysSoAndWhenItReopens(t *testing.T) {
	for wait, want := range map[time.Duration]string{
		1500 * ms:                      "1.5s",
		5*time.Minute + 200*ms:         "5m1s",
		3*time.Hour + 70*sec:           "3h2m",
		699*time.Hour + 38*time.Minute: "29 days 4h",
	} {
		why := &queue.Error{Reason: queue.ErrTooLate, Host: "sms", Setting: queue.SettingLimit, HeldBy: queue.HeldByCap, RetryAfter: wait}
		require.EqualError(t, why, "sluice: sms: not sent: cannot leave in time (Limit); held by spent cap; try again in "+want)
		require.ErrorIs(t, why, queue.ErrCapSpent)
		require.ErrorIs(t, why, queue.ErrTooLate)
	}
}

func TestReasonsComeInOrder(t *testing.T) {
	play(t, queue.Config{Limit: throttle.Token(1, sec, 1), Capacity: 1}, func(t *testing.T, l *timeline) {
		l.many(l.ctx, "a", 2)
		late := queue.WithMaxWait(l.ctx, queue.NoWait)
		require.ErrorIs(t, l.refusal(late, t), queue.ErrFull)
		require.ErrorIs(t, l.refusal(queue.WithCost(late, 2), t), queue.ErrCost)
		require.NoError(t, l.Shutdown(l.ctx))
		require.ErrorIs(t, l.refusal(queue.WithCost(late, 2), t), queue.ErrClosed)
	})
}

func TestCostThatCanNeverFitIsRefusedAtOnce(t *testing.T) {
	limit := throttle.All(throttle.Leaky(1, sec), throttle.Window(5, sec), throttle.Token(1, sec, 100).Of("tokens"))
	play(t, queue.Config{Limit: limit}, func(t *testing.T, l *timeline) {
		for _, ctx := range []context.Context{
			queue.WithCost(l.ctx, -1), queue.WithCost(l.ctx, 6), queue.WithCost(l.ctx, math.MaxInt),
			queue.WithUnits(l.ctx, "tokens", 101), queue.WithUnits(l.ctx, "other", -1),
		} {
			refusal := l.refusal(ctx, t)
			require.ErrorIs(t, refusal, queue.ErrCost)
			assert.Zero(t, refusal.RetryAfter)
		}
		l.call(queue.WithCost(l.ctx, 5), "dear")
		l.call(queue.WithCost(l.ctx, 0), "free")
		l.call(l.ctx, "next")
		assert.Equal(t, []string{"dear 0s", "free 0s", "next 5s"}, l.at(time.Minute))
	})
}

func TestCancelledCallCostsNothing(t *testing.T) {
	play(t, queue.Config{Limit: throttle.Leaky(1, sec)}, func(t *testing.T, l *timeline) {
		gone, hangUp := context.WithCancel(l.ctx)
		l.call(l.ctx, "a")
		l.many(gone, "gone", 2)
		l.call(l.ctx, "b")
		l.at(500 * ms)
		hangUp()
		assert.Equal(t, []string{"gone 500ms context canceled", "gone 500ms context canceled", "b 1s"}, l.at(time.Minute))
		assert.EqualValues(t, 2, l.Stats().Abandoned)
	})
}

func TestHangUpAtTheInstantOfAGrantCostsNothing(t *testing.T) {
	for range 200 { // the two timers may fire in either order
		play(t, queue.Config{Limit: throttle.Leaky(1, sec), MaxInFlight: 1}, func(t *testing.T, l *timeline) {
			gone, hangUp := context.WithCancel(l.ctx)
			time.AfterFunc(sec, hangUp)
			l.call(l.ctx, "a")
			l.call(gone, "b")
			l.call(l.ctx, "c")
			if log := l.at(time.Minute); count(log, "b") == 1 {
				require.Equal(t, []string{"a 0s", "b 1s", "c 2s"}, log)
			} else {
				require.ElementsMatch(t, []string{"a 0s", "b 1s context canceled", "c 1s"}, log)
				require.EqualValues(t, 2, l.Stats().Sent)
			}
		})
	}
}

func TestOneStalledCallDoesNotSpoilDeadlines(t *testing.T) {
	play(t, tenASecond, func(t *testing.T, l *timeline) {
		l.latency = 50 * ms
		l.many(l.ctx, "warm", 20)
		l.latency = time.Minute
		l.call(l.ctx, "stalled")
		l.at(2 * time.Minute)
		l.latency = 50 * ms
		l.many(within(l.ctx, t, sec), "a", 5)
		assert.Equal(t, 5, count(l.at(3*time.Minute), "a"))
	})
}

func TestPauseRefusesThoseItMakesLateAtOnce(t *testing.T) {
	play(t, queue.Config{Limit: throttle.Leaky(10, sec), MaxWait: 5 * sec}, func(t *testing.T, l *timeline) {
		l.calls.Go(func() {
			assert.Error(t, l.Do(l.ctx, func(context.Context) error {
				time.Sleep(50 * ms)
				return queue.Throttled(errors.New("slow down"), 4800*ms)
			}))
		})
		l.at(0)
		for _, name := range []string{"a", "b", "c"} {
			l.call(l.ctx, name)
		}
		assert.Equal(t, []string{"c 50ms cannot leave in time", "a 4.85s", "b 4.95s"}, l.at(time.Minute))
	})
}

func TestCallOvertakenByPriorityIsRefusedAtOnce(t *testing.T) {
	play(t, tenASecond, func(t *testing.T, l *timeline) {
		l.call(l.ctx, "first")
		l.call(queue.WithMaxWait(l.ctx, 250*ms), "normal")
		l.call(l.priority(queue.High), "high")
		l.at(50 * ms)
		l.call(l.priority(queue.High), "high")
		assert.Equal(t, []string{"normal 50ms cannot leave in time", "high 100ms", "high 200ms"}, l.at(sec))
	})
}

func TestForecastStartsWhenAPauseEnds(t *testing.T) {
	for accepted, limit := range map[int]throttle.Limit{
		30: throttle.Leaky(1, sec), 25: throttle.Window(5, 6*sec), 33: throttle.Token(1, sec, 5),
	} {
		play(t, queue.Config{Limit: limit, MaxWait: 90 * sec}, func(t *testing.T, l *timeline) {
			require.Error(t, l.Do(l.ctx, throttledFor(time.Minute)))
			l.many(l.ctx, "a", 90)
			assert.Len(t, l.at(0), 90-accepted, limit)
			assert.Equal(t, accepted, count(l.at(time.Hour), "a"), limit)
		})
	}
}

func TestForecastAllowsForATenantsDearCall(t *testing.T) {
	play(t, tenASecond, func(t *testing.T, l *timeline) {
		l.call(l.ctx, "first")
		l.many(queue.WithCost(l.tenant("dear"), 20), "dear", 5)
		l.many(l.tenant("cheap"), "cheap", 18)
		l.at(2050 * ms)
		l.call(queue.WithMaxWait(l.tenant("cheap"), 2*sec), "last")
		assert.Contains(t, l.at(time.Minute), "last 3.9s")
	})
}

func TestRefusedCallPushesNobodyOut(t *testing.T) {
	play(t, queue.Config{MaxInFlight: 1, Capacity: 1}, func(t *testing.T, l *timeline) {
		l.latency = sec
		l.many(l.ctx, "a", 2)
		l.call(queue.WithMaxWait(l.priority(queue.High), queue.NoWait), "high")
		assert.Equal(t, []string{"a 0s", "high 0s cannot leave in time", "a 1s"}, l.at(time.Minute))
	})
}

func TestForecastCountsOtherTenantsTurns(t *testing.T) {
	for _, tenants := range []int{2, 5, 40} {
		play(t, queue.Config{Limit: throttle.Leaky(100, sec), MaxWait: 2 * sec}, func(t *testing.T, l *timeline) {
			for i := range 400 {
				l.call(l.tenant(fmt.Sprint(i%tenants)), "a")
			}
			refusedAtOnce := len(l.at(0)) - 1
			assert.Equal(t, 199, count(l.at(time.Minute), "a"), "no call that could go is refused")
			assert.GreaterOrEqual(t, refusedAtOnce, 200-tenants, "%d tenants", tenants)
		})
	}
}

func TestSlotWaitEndsAtMaxWaitOrDeadline(t *testing.T) {
	play(t, queue.Config{MaxInFlight: 1, MaxWait: 2 * sec}, func(t *testing.T, l *timeline) {
		l.latency = 4 * sec
		l.call(l.ctx, "holder")
		assert.Equal(t, "MaxInFlight", l.refusal(queue.WithMaxWait(l.ctx, queue.NoWait), t).HeldBy)
		assert.True(t, l.refusal(within(l.ctx, t, sec), t).Timeout())
		assert.Equal(t, "MaxWait", l.refusal(l.ctx, t).Setting)
		assert.Equal(t, 3*sec, time.Since(l.start))
		l.call(l.ctx, "next")
		assert.Equal(t, []string{"holder 0s", "next 4s"}, l.at(time.Minute))
	})
}
