package quota

import (
	"flag"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/sluice/sluice/internal/meter"
	"github.com/sluice/sluice/throttle"
)

const maxPause = 10 * time.Minute

var oneCall = meter.Charge{Cost: 1}

// exchange sends one call and answers it at once.
func exchange(b *Tracker, now meter.Time, s Source, readings ...throttle.Quota) {
	b.Answered(now, Answer{Source: s, Mark: b.Sent(now, s, oneCall), SentAt: now, Charge: oneCall}, readings)
}

func windowReading(limit, remaining int64, reset time.Duration) throttle.Quota {
	return throttle.Quota{Limit: limit, Remaining: remaining, Reset: reset, Grain: time.Second}
}

// checkSeeded checks a property with a fixed seed, unless the command line picks another.
func checkSeeded(t *testing.T, property func(*rapid.T)) {
	t.Helper()
	if seed := flag.Lookup("rapid.seed").Value; seed.String() == "0" {
		require.NoError(t, seed.Set("1"))
	}
	rapid.Check(t, property)
}

// However calls overtake each other on the way there and back, exactly the
// window's size goes.
func TestAnswersInAnyOrderSpendAWindowExactly(t *testing.T) {
	checkSeeded(t, func(t *rapid.T) {
		size := rapid.Int64Range(1, 60).Draw(t, "size")
		type call struct {
			Answer
			left int64 // negative until it arrives
		}
		var flying []call
		unmarked := rapid.IntRange(1, int(size)).Draw(t, "unmarked")
		for range unmarked {
			flying = append(flying, call{Answer{Charge: oneCall}, -1})
		}
		b, left, now := NewTracker(maxPause), size, meter.Time(0)
		for len(flying) > 0 {
			now += time.Microsecond
			i := rapid.IntRange(0, len(flying)-1).Draw(t, "next")
			c := &flying[i]
			if c.left < 0 {
				require.Positive(t, left, "a 429")
				left--
				c.left = left
				continue
			}
			if c.Mark == (Mark{}) {
				unmarked--
			}
			c.Unmarked = unmarked
			b.Answered(now, c.Answer, []throttle.Quota{windowReading(size, c.left, time.Minute)})
			flying = slices.Delete(flying, i, i+1)
			for b.Find(Source{}).ReadyAt(now, meter.Charge{}, oneCall) <= now {
				flying = append(flying, call{Answer{Mark: b.Sent(now, Source{}, oneCall), SentAt: now, Charge: oneCall}, -1})
			}
		}
		require.Zero(t, left)
	})
}

func TestNoReadingsStallOrSwellTheTracker(t *testing.T) {
	span := rapid.SampledFrom([]time.Duration{0, time.Millisecond, time.Second, 3 * time.Second, time.Minute, 100 * 365 * 24 * time.Hour})
	reading := rapid.Custom(func(t *rapid.T) throttle.Quota {
		r := throttle.Quota{
			Name: rapid.Uint64Range(0, 1).Draw(t, "name"), Unit: unitNames[rapid.IntRange(0, 1).Draw(t, "unit")],
			Limit:  rapid.SampledFrom([]int64{0, 1, 10, meter.MaxAmount}).Draw(t, "limit"),
			Period: span.Draw(t, "period"), Grain: span.Draw(t, "grain"), Refills: rapid.Bool().Draw(t, "refills"),
		}
		if r.Remaining = rapid.Int64Range(0, 10).Draw(t, "remaining"); r.Limit > 0 {
			r.Remaining = min(r.Remaining, r.Limit)
		}
		if r.Grain > 0 {
			r.Reset, r.Clock = span.Draw(t, "reset"), span.Draw(t, "clock")
		}
		return r
	})
	checkSeeded(t, func(t *rapid.T) {
		b, now := NewTracker(maxPause), meter.Time(0)
		var flying []Answer
		for range 60 {
			now += min(span.Draw(t, "step"), time.Minute)
			s := Source{Endpoint: rapid.Uint64Range(0, 2).Draw(t, "endpoint"), Resource: rapid.Uint64Range(10, 12).Draw(t, "resource")}
			c := oneCall.With("tokens", rapid.Int64Range(0, 20).Draw(t, "tokens"))
			if q := b.Find(s); q != nil {
				at := q.ReadyAt(now, meter.Charge{}, c)
				require.True(t, at >= now && at <= now+max(maxPause, b.timing.patience()), "a wait of %v", at-now)
				require.GreaterOrEqual(t, q.ReadyAt(now, meter.Charge{Cost: 1000}, c), now)
				require.Less(t, q.Weight(c), 1e15)
				if rapid.Bool().Draw(t, "challenge") {
					q.Hold(now, now, meter.Charge{}, c)
				}
			}
			require.Less(t, b.Rate(now), 1e30)
			flying = append(flying, Answer{Source: s, Mark: b.Sent(now, s, c), SentAt: now, Charge: c, Result: Result(rapid.IntRange(0, 3).Draw(t, "result"))})
			for len(flying) > 0 && rapid.Bool().Draw(t, "answer") {
				i := rapid.IntRange(0, len(flying)-1).Draw(t, "which")
				b.Answered(now, flying[i], rapid.SliceOfN(reading, 0, 3).Draw(t, "readings"))
				flying = slices.Delete(flying, i, i+1)
			}
		}
		for _, a := range flying {
			b.Answered(now, a, nil)
		}
		for q := range b.accounts[0].quotas() {
			require.Zero(t, q.flight)
		}
	})
}

func TestTrackerIsBounded(t *testing.T) {
	b := NewTracker(maxPause)
	spent := Source{Credential: 1 << 40}
	exchange(b, 0, spent, windowReading(10, 0, 5*time.Minute))
	for i := range uint64(3 * maxSources) {
		now := time.Duration(i) * time.Millisecond
		exchange(b, now, Source{Credential: i + 1}, windowReading(10, 9, time.Second))
		exchange(b, now, Source{Endpoint: i}, windowReading(int64(i+10), 9, time.Second))
		exchange(b, now, Source{Endpoint: 7}, windowReading(int64(i+10), 9, time.Second))
	}
	sources := 0
	for _, a := range b.accounts {
		sources += len(a.sources)
		assert.LessOrEqual(t, len(a.sources), maxTargets)
		for _, s := range a.sources {
			assert.LessOrEqual(t, len(s.binding.list()), maxBound)
		}
	}
	assert.LessOrEqual(t, sources, maxSources)
	require.NotNil(t, b.Find(spent), "a spent quota outlasts idle ones")
	assert.Equal(t, 5*time.Minute, b.Find(spent).ReadyAt(20*time.Second, meter.Charge{}, oneCall))
}

func TestForecastIsHopefulButRefusesTheHopeless(t *testing.T) {
	window, bucket := NewTracker(maxPause), NewTracker(maxPause)
	for used := range int64(10) {
		exchange(window, 0, Source{}, throttle.Quota{Limit: 10, Remaining: 9 - used, Reset: 30 * time.Second, Grain: time.Second, Period: time.Minute})
		exchange(bucket, 0, Source{}, throttle.Quota{Limit: 10, Remaining: 9 - used, Reset: time.Duration(used+1) * 6 * time.Second, Grain: time.Millisecond})
	}
	for ahead, want := range map[int64][2]float64{1: {30, 12}, 9: {30, 60}, 10: {90, 66}, 35: {210, 216}} {
		for i, b := range []*Tracker{window, bucket} {
			got := b.Find(Source{}).ReadyAt(0, meter.Charge{Cost: ahead}, oneCall).Seconds()
			assert.True(t, got <= want[i] && got > want[i]-7, "tracker %d, %d ahead: %v s, and the truth is %v s", i, ahead, got, want[i])
		}
	}
}

func TestOldCopyAmongLiveAnswersIsIgnored(t *testing.T) {
	b := NewTracker(maxPause)
	live, old := windowReading(100, 50, time.Minute), windowReading(100, 0, time.Minute)
	live.Clock, old.Clock = 1000*time.Second, 980*time.Second
	exchange(b, 0, Source{}, live)
	exchange(b, 0, Source{}, old)
	assert.Zero(t, b.Find(Source{}).ReadyAt(0, meter.Charge{}, oneCall))
}

// A Date is written last, so that of a call which was counted just before the reset can show the reset itself.
func TestOnlyACallThatLeftAfterAResetShowsItRoundedDown(t *testing.T) {
	const ms, start, reset = time.Millisecond, 1000 * time.Second, 2 * time.Second
	for sentAt, want := range map[meter.Time]time.Duration{reset - 5*ms: 0, reset + 300*ms: time.Second} {
		b := NewTracker(maxPause)
		first, last := windowReading(60, 10, reset), windowReading(60, 9, 0)
		first.Clock, last.Clock = start, start+reset
		exchange(b, 0, Source{}, first)
		answer := Answer{Mark: b.Sent(sentAt, Source{}, oneCall), SentAt: sentAt, Charge: oneCall}
		b.Answered(sentAt+10*ms, answer, []throttle.Quota{last})
		assert.Equal(t, want, b.Find(Source{}).list()[0].resets.late, "sent at %v", sentAt)
	}
}

func TestOneResetJustAfterTheStartIsNoSignOfABucket(t *testing.T) {
	b := NewTracker(maxPause)
	exchange(b, 50*time.Millisecond, Source{}, windowReading(60, 59, time.Second))
	exchange(b, 100*time.Millisecond, Source{}, windowReading(60, 58, time.Second))
	exchange(b, 600*time.Millisecond, Source{}, windowReading(60, 59, 2*time.Second))
	assert.True(t, b.Find(Source{}).list()[0].isFixedWindow())
}

// ampleCall returns a func that passes one call through a quota that has room for it.
func ampleCall() func() {
	b, now, used := NewTracker(maxPause), meter.Time(0), int64(0)
	return func() {
		now, used = now+time.Millisecond, (used+1)%1000
		if q := b.Find(Source{}); q != nil && q.ReadyAt(now, meter.Charge{}, oneCall) > now {
			panic("an ample quota held a call")
		}
		exchange(b, now, Source{}, windowReading(1e6, 1e6-1-used, time.Second))
	}
}

// Most answers are only skimmed while a quota is ample, and that may not cost a 429 later.
func TestALargeQuotaIsSpentExactlyAlthoughItsStartWasSkimmed(t *testing.T) {
	const size = 1000
	b, left := NewTracker(maxPause), int64(size)
	for q := b.Find(Source{}); q == nil || q.ReadyAt(0, meter.Charge{}, oneCall) == 0; q = b.Find(Source{}) {
		require.Positive(t, left, "a 429")
		left--
		if left == 900 {
			left -= 300 // another client
		}
		exchange(b, 0, Source{}, windowReading(size, left, time.Minute))
	}
	assert.Zero(t, left)
	assert.Less(t, b.timing.trips, size/2+50, "answers that were studied")
}

func TestCountsAloneTeachWhatSkimmedAnswersDo(t *testing.T) {
	const size, layout = 1000, 7
	full, brief, counted := NewTracker(maxPause), NewTracker(maxPause), 0
	for left := int64(size - 1); left >= 0; left-- {
		now := time.Duration(size-left) * time.Millisecond
		reports := []throttle.Quota{windowReading(size, left, time.Minute-now)}
		send := func(b *Tracker) Answer {
			return Answer{Mark: b.Sent(now, Source{}, oneCall), SentAt: now, Charge: oneCall, Layout: layout}
		}
		full.Answered(now, send(full), reports)
		a := send(brief)
		if brief.Counted(now, &a, []int64{left}) {
			counted++
		} else {
			brief.Answered(now, a, reports)
		}
		require.Equal(t, full, brief, left)
	}
	assert.InDelta(t, (size/2-2*studyEvery)*15/16, counted, studyEvery)
}

func TestAmpleQuotaAllocatesNothing(t *testing.T) {
	call := ampleCall()
	assert.Zero(t, testing.AllocsPerRun(1, func() {
		for range 5000 {
			call()
		}
	}))
}

func BenchmarkAmpleQuota(b *testing.B) {
	call := ampleCall()
	for b.Loop() {
		call()
	}
}

func TestAContestNeverHoldsACallThatFitsForAsLongAsAStall(t *testing.T) {
	r := newRig()
	r.pass(orders, 90, 50, 0)
	r.now = time.Hour
	r.call(orders, Accepted, 0, windowReading(100, 10, time.Hour))
	assert.InDelta(t, LongestGap, r.wait(orders), float64(time.Second))
}

func TestABucketThatHasBeenIdleHoldsNoMoreThanItsSize(t *testing.T) {
	r := newRig()
	for used := range int64(10) {
		r.call(orders, Accepted, 0, throttle.Quota{Limit: 10, Remaining: 9 - used, Reset: time.Duration(used+1) * 6 * time.Second, Grain: time.Millisecond})
	}
	r.now += 5 * time.Minute
	sent := 0
	for ; sent < 100 && r.wait(orders) == 0; sent++ {
		r.Sent(r.now, orders, oneCall)
	}
	assert.Equal(t, 10, sent)
}

func TestCallsWithNoAnswerDoNotOverdrawAnEmptyBucket(t *testing.T) {
	r := newRig()
	for used := range int64(10) {
		r.call(orders, Accepted, 0, throttle.Quota{Limit: 10, Remaining: 9 - used, Reset: time.Duration(used+1) * 6 * time.Second, Grain: time.Millisecond})
	}
	r.call(orders, Failed, 0)
	r.call(orders, Failed, 0)
	assert.InDelta(t, 6*time.Second, r.wait(orders), float64(time.Second))
}

func TestABacklogIsNotForecastByAPeriodThatMayBeInMilliseconds(t *testing.T) {
	r := newRig()
	r.call(orders, Throttled, time.Second, windowReading(1, 0, 900*time.Second))
	assert.Less(t, r.Find(orders).ReadyAt(r.now, meter.Charge{Cost: 10}, oneCall)-r.now, 15*time.Second)
}
