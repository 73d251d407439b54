package queue_test

import (
	"context"
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/sluice/sluice/queue"
	"github.com/sluice/sluice/throttle"
)

// warm has the queue time calls of 600 ms, and returns at 10 s, just after the last answer.
func (l *timeline) warm() {
	l.latency = 600 * ms
	l.at(4500 * ms)
	l.many(l.ctx, "warm", 50)
	l.at(10 * sec)
}

func TestCallWithNoRoomLeavesIfNobodyElseWantsTheAllowance(t *testing.T) {
	play(t, tenASecond, func(t *testing.T, l *timeline) {
		l.warm()
		l.many(within(l.ctx, t, sec), "a", 8)
		assert.Equal(t, []string{"a 10s", "a 10.1s", "a 10.2s", "a 10.3s", "a 10.4s", "a 10.5s", "a 10.6s", "a 10.7s"}, l.at(time.Minute))
	})
}

func TestCallWithNoRoomYieldsOnlyToItsOwnPriority(t *testing.T) {
	for priority, sent := range map[queue.Priority]int{queue.Normal: 4, queue.Low: 8} {
		play(t, tenASecond, func(t *testing.T, l *timeline) {
			l.warm()
			l.many(within(l.ctx, t, sec), "a", 8)
			l.call(l.priority(priority), "patient")
			assert.Contains(t, l.at(time.Minute), fmt.Sprint("patient ", 10*sec+time.Duration(sent)*100*ms))
			assert.EqualValues(t, 8-sent, l.Stats().RefusedTooLate)
		})
	}
}

func TestCallWithNoRoomYieldsToAnotherTenant(t *testing.T) {
	play(t, queue.Config{Limit: throttle.Leaky(1, 700*ms)}, func(t *testing.T, l *timeline) {
		l.latency = 600 * ms
		l.call(l.ctx, "first")
		l.call(within(l.tenant("a"), t, sec), "a")
		l.call(l.tenant("b"), "b")
		assert.ElementsMatch(t, []string{"first 0s", "a 600ms cannot leave in time", "b 700ms"}, l.at(time.Minute))
	})
}

func TestRefusalForRoomSaysSoAndComesAtOnceWhileCallsCompete(t *testing.T) {
	play(t, tenASecond, func(t *testing.T, l *timeline) {
		l.warm()
		l.many(within(l.ctx, t, sec), "a", 8)
		l.many(l.ctx, "patient", 6)
		l.at(10400 * ms)
		why := l.refusal(within(l.ctx, t, sec), t)
		assert.Equal(t, 10400*ms, time.Since(l.start))
		assert.Equal(t, "room for the answer", why.HeldBy)
		assert.True(t, why.Timeout())
		assert.ErrorContains(t, why, "ms for the answer)")
		assert.Equal(t, queue.SettingDeadline, why.Setting)
		assert.ErrorContains(t, why, "; it had to wait for Limit; held by room for the answer;")
	})
}

func TestRoomFadesWhenNoAnswersCome(t *testing.T) {
	play(t, tenASecond, func(t *testing.T, l *timeline) {
		l.warm()
		l.at(30 * sec)
		l.latency = 0
		l.many(within(l.ctx, t, sec), "a", 8)
		l.call(l.ctx, "patient")
		assert.Contains(t, l.at(time.Minute), "patient 30.8s")
	})
}

func TestNewestGoesFirstWhileCallersHangUpAndOtherCallsKeepTheirPlaces(t *testing.T) {
	play(t, queue.Config{Limit: throttle.Leaky(1, sec)}, func(t *testing.T, l *timeline) {
		plain := context.WithoutCancel(l.ctx)
		l.call(plain, "first")
		l.call(l.ctx, "a")
		l.call(plain, "plain")
		l.call(l.ctx, "b")
		l.call(within(l.ctx, t, time.Hour), "deadline")
		l.call(l.ctx, "c")
		l.call(l.priority(queue.Low), "low")
		hasty, hangUp := context.WithCancel(l.ctx)
		l.many(hasty, "hasty", 9)
		hangUp()
		l.at(0)
		assert.Equal(t, []string{"c 1s", "plain 2s", "b 3s", "deadline 4s", "a 5s", "low 6s"}, l.at(time.Minute))
	})
}

func TestOrderReturnsOnceCallersStopHangingUp(t *testing.T) {
	play(t, tenASecond, func(t *testing.T, l *timeline) {
		for i := range 40 {
			l.call(l.ctx, fmt.Sprint(i))
		}
		hasty, hangUp := context.WithCancel(l.ctx)
		l.many(hasty, "hasty", 9)
		hangUp()
		l.at(0)
		assert.Equal(t, "39 100ms", l.at(3500 * ms)[0])
		l.call(l.ctx, "older")
		l.call(l.ctx, "newer")
		assert.Equal(t, []string{"older 4s", "newer 4.1s"}, l.at(time.Minute)[4:])
	})
}
