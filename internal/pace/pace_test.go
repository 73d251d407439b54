package pace_test

import (
	"flag"
	"math"
	"testing"
	"time"
	"unsafe"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/sluice/sluice/internal/meter"
	"github.com/sluice/sluice/internal/pace"
)

// paceLine sends calls through a Pace one at a time, and answers each at once.
type paceLine struct {
	pace.Pace
	now meter.Time
}

// call sends one after gap, or when the pace allows, and returns how long the pace held it.
func (l *paceLine) call(gap time.Duration, o pace.Outcome) time.Duration {
	l.now += gap
	held := max(l.ReadyAt(l.now, 0)-l.now, 0)
	l.now += held
	o.Stamp, o.SentAt, o.Cost, o.Attempt = l.Sent(l.now, l.now, 1), l.now, 1, max(o.Attempt, 1)
	l.Answered(l.now, o)
	l.now += o.Hint
	return held
}

// pass sends n calls that succeed, and returns for how long they were held in all.
func (l *paceLine) pass(n int, gap time.Duration) (held time.Duration) {
	for range n {
		held += l.call(gap, pace.Outcome{})
	}
	return held
}

var paceBare = pace.Outcome{Throttled: true}

func TestPaceIsSmallAndFreeUntilA429(t *testing.T) {
	var l paceLine
	assert.LessOrEqual(t, unsafe.Sizeof(l.Pace), uintptr(64))
	var held time.Duration
	assert.Zero(t, testing.AllocsPerRun(10, func() { held += l.pass(1000, time.Millisecond) }))
	assert.Zero(t, held)
	assert.False(t, l.Active())
	assert.Zero(t, l.Rate())
	assert.Zero(t, l.RestAt())
}

func TestStray429IsSoonForgotten(t *testing.T) {
	for _, gap := range []time.Duration{time.Millisecond, 100 * time.Millisecond, 10 * time.Second} {
		var l paceLine
		l.pass(3000, gap)
		l.call(gap, paceBare)
		assert.InEpsilon(t, max(0.7/gap.Seconds(), 4), l.Rate(), 0.1)
		rest := l.RestAt()

		assert.Less(t, l.pass(int(max(5*time.Second/gap, 1)), gap), 300*time.Millisecond)
		assert.Zero(t, l.pass(1000, 0), "a burst five seconds on")
		assert.Zero(t, l.Rate())
		assert.Equal(t, rest, l.RestAt())
		l.pass(1, time.Minute)
		assert.False(t, l.Active())
	}
}

func TestLoneCallWaitsOnlyItsBackoff(t *testing.T) {
	for _, hint := range []time.Duration{0, 2 * time.Second} {
		var l paceLine
		for attempt := 1; attempt <= 5; attempt++ {
			backoff := max(125*time.Millisecond<<(attempt-1)-hint, 0)
			assert.Zero(t, l.call(backoff, pace.Outcome{Target: 1, Attempt: attempt, Throttled: true, Hint: hint}), "attempt %d", attempt)
		}
	}
}

func TestFirst429AtAConfiguredRate(t *testing.T) {
	var bare, ban paceLine
	for _, l := range []*paceLine{&bare, &ban} {
		l.SetCeiling(40)
		l.pass(100, 25*time.Millisecond)
	}
	bare.call(25*time.Millisecond, paceBare)
	assert.InDelta(t, 38.4, bare.Rate(), 1e-9)
	bare.SetCeiling(10)
	assert.InDelta(t, 10, bare.Rate(), 0, "never more than is configured")

	ban.call(25*time.Millisecond, pace.Outcome{Throttled: true, Hint: 6 * time.Second})
	assert.Zero(t, ban.Rate())
	assert.Zero(t, ban.pass(1000, 0))
}

func TestSecond429FromJitterTrimsAgain(t *testing.T) {
	var l paceLine
	l.SetCeiling(40)
	for range 2 {
		l.pass(2, 25*time.Millisecond)
		l.call(25*time.Millisecond, paceBare)
	}
	assert.InDelta(t, 37.63, l.Rate(), 0.02)
}

func TestCallsInFlightCutOnce(t *testing.T) {
	var p pace.Pace
	p.SetCeiling(100)
	var flight []pace.Outcome
	for now := meter.Time(0); now < time.Second/2; now += 10 * time.Millisecond {
		flight = append(flight, pace.Outcome{Stamp: p.Sent(now, now, 1), SentAt: now, Cost: 1, Attempt: 1, Throttled: true})
	}
	for _, o := range flight {
		p.Answered(o.SentAt+time.Second/2, o)
		assert.InDelta(t, 96, p.Rate(), 1e-9)
	}
}

// paceSettled returns a line that has learned a rate of about 40 a second.
func paceSettled(t *testing.T) *paceLine {
	t.Helper()
	var l paceLine
	for tokens, filled := 40.0, meter.Time(0); l.now < time.Minute; {
		at := max(l.now+time.Millisecond, l.ReadyAt(l.now, 0))
		tokens, filled = min(tokens+40*(at-filled).Seconds(), 40), at
		refused := tokens < 1
		if l.call(time.Millisecond, pace.Outcome{Throttled: refused}); !refused {
			tokens--
		}
	}
	require.InEpsilon(t, 40, l.Rate(), 0.03)
	return &l
}

func TestOnlyAMeasuredRateCountsThoseAhead(t *testing.T) {
	var guess paceLine
	guess.call(0, paceBare)
	assert.Equal(t, guess.ReadyAt(0, 0), guess.ReadyAt(0, 10000))

	l := paceSettled(t)
	wait := l.ReadyAt(l.now, 4000) - l.now
	assert.Greater(t, wait, 90*time.Second)
	assert.Less(t, wait, 100*time.Second, "it errs towards letting calls try")
}

func TestOnlyACutAsksForAReview(t *testing.T) {
	l := paceSettled(t)
	l.pass(20, 0)
	var flight []pace.Outcome
	for range 3 {
		l.now = l.ReadyAt(l.now, 0)
		flight = append(flight, pace.Outcome{Stamp: l.Sent(l.now, l.now, 1), SentAt: l.now, Cost: 1, Attempt: 1, Throttled: true})
	}
	flight[0].Throttled = false
	for i, want := range []bool{false, true, false} {
		assert.Equal(t, want, l.Answered(l.now, flight[i]), "answer %d", i)
	}
}

func TestSilenceIsNoEvidence(t *testing.T) {
	l := paceSettled(t)
	l.pass(50, 2*time.Second)
	l.pass(100, 0)
	l.call(0, paceBare)
	assert.Greater(t, l.Rate(), 35.0)
}

func TestBanDoesNotLeaveAKnownRateCrawling(t *testing.T) {
	l := paceSettled(t)
	l.call(0, pace.Outcome{Throttled: true, Hint: 10 * time.Minute})
	assert.Greater(t, l.Rate(), 13.0)
	for end := l.now + 150*time.Second; l.now < end && l.Rate() < 40; {
		l.pass(1, 0)
	}
	assert.GreaterOrEqual(t, l.Rate(), 40.0)
}

func TestPaceStaysSaneOnAnyAnswers(t *testing.T) {
	if seed := flag.Lookup("rapid.seed").Value; seed.String() == "0" { // The command line may pick another.
		require.NoError(t, seed.Set("1"))
	}
	gaps := rapid.SampledFrom([]time.Duration{0, 0, 1, time.Millisecond, 50 * time.Millisecond, time.Second, time.Hour})
	rapid.Check(t, func(t *rapid.T) {
		var l paceLine
		var flight []pace.Outcome
		t.Repeat(map[string]func(*rapid.T){
			"send": func(t *rapid.T) {
				l.now = max(l.now+gaps.Draw(t, "gap"), l.ReadyAt(l.now, 0))
				cost := rapid.SampledFrom([]int64{1, 1, 1, 0, 50, math.MaxInt64}).Draw(t, "cost")
				for range rapid.IntRange(1, 8).Draw(t, "calls") {
					l.now = max(l.now, l.ReadyAt(l.now, 0))
					flight = append(flight, pace.Outcome{Stamp: l.Sent(l.now, l.now, cost), SentAt: l.now, Cost: cost})
				}
			},
			"answer": func(t *rapid.T) {
				if len(flight) == 0 {
					t.Skip()
				}
				i := rapid.IntRange(0, len(flight)-1).Draw(t, "call")
				o := flight[i]
				flight[i], flight = flight[0], flight[1:]
				o.Target, o.Attempt = rapid.Uint64Range(0, 3).Draw(t, "target"), rapid.IntRange(1, 7).Draw(t, "attempt")
				if o.Throttled = rapid.Bool().Draw(t, "throttled"); o.Throttled {
					o.Hint = rapid.SampledFrom([]time.Duration{0, 0, 1, time.Second, time.Minute, meter.Never}).Draw(t, "hint")
				}
				l.now += gaps.Draw(t, "latency")
				l.Answered(l.now, o)
			},
			"configure": func(t *rapid.T) {
				l.SetCeiling(rapid.SampledFrom([]float64{0, 1e-7, 1, 40, 1e9}).Draw(t, "ceiling"))
			},
			"": func(t *rapid.T) {
				require.True(t, l.Rate() >= 0 && l.Rate() < math.Inf(1), "rate %v", l.Rate())
				require.LessOrEqual(t, l.ReadyAt(l.now, 0)-l.now, 2*time.Minute)
				require.GreaterOrEqual(t, l.ReadyAt(l.now, math.MaxInt64), l.ReadyAt(l.now, 0))
				if l.Active() {
					require.LessOrEqual(t, l.ReadyAt(l.now, 0), max(l.RestAt(), l.now), "a hold outlives the memory of it")
				}
			},
		})
	})
}

func BenchmarkPaceSent(b *testing.B) {
	var p pace.Pace
	for now := meter.Time(0); b.Loop(); now += time.Microsecond {
		p.Sent(now, now, 1)
	}
}
