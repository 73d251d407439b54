package concurrency

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
)

func TestABreakersTestsDoNotEndADrain(t *testing.T) {
	var swamped round
	swamped.add(10*time.Second, &Outcome{Result: TimedOut})
	l, now := &Limit{base: time.Second}, 10*time.Second
	l.drain(now, swamped, 20)
	for range 2 * longestDrain {
		now += 100 * time.Millisecond
		l.take(now)
		failure := Outcome{SentAt: now, Result: Failed, Slot: l}
		l.free(now, &failure)
		l.answered(now, &failure, 0)
	}
	assert.Equal(t, 20, l.Size())
}
