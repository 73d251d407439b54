package concurrency

import (
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sluice/sluice/internal/scope"
)

const (
	ms   = time.Millisecond
	base = 100 * ms
)

var busy, other = scope.Call{Endpoint: 1}, scope.Call{Endpoint: 2}

// A rig is a Controller whose downstream has been seen to serve 20 calls at once, in 100 ms each.
type rig struct {
	Controller
	baseline Baseline
	now      time.Duration
	inFlight int // as the slow losses that it hears of left
}

func newRig() *rig {
	r := &rig{now: time.Minute, inFlight: 500}
	for range 200 {
		r.now += base / 20
		r.baseline.Add(r.now, base)
	}
	return r
}

// hear reports n outcomes of calls that took no slot, 5 ms apart. It takes the results in turn.
func (r *rig) hear(n int, call scope.Call, took time.Duration, results ...Result) {
	for i := range n {
		r.now += 5 * ms
		o := Outcome{Call: call, SentAt: r.now - took, Result: results[i%len(results)]}
		if o.Result.IsLoss() && took > base {
			o.InFlight = r.inFlight
		}
		r.Answered(r.now, o, &r.baseline)
	}
}

// swamp has calls time out until there is a limit, and returns that.
func (r *rig) swamp(t *testing.T) *Limit {
	t.Helper()
	r.hear(roundSize, busy, time.Second, TimedOut)
	require.NotNil(t, r.Limit(r.now))
	return r.Limit(r.now)
}

// press keeps the limit full for a while. serve gives the latency and result of the ith call,
// with so many in flight. press returns the sizes that the limit had in the last half of that time.
func (r *rig) press(span time.Duration, serve func(i, inFlight int) (time.Duration, Result)) (sizes []int) {
	type flight struct {
		Outcome
		ends time.Duration
	}
	var flights []flight
	sent := 0
	for end := r.now + span; r.now < end || len(flights) > 0; r.now += ms {
		flights = slices.DeleteFunc(flights, func(f flight) bool {
			if f.ends <= r.now {
				r.Answered(r.now, f.Outcome, &r.baseline)
			}
			return f.ends <= r.now
		})
		l := r.Find(r.now, busy)
		if l == nil || r.now >= end {
			continue
		}
		for l.ReadyAt(r.now, 0) <= r.now {
			took, result := serve(sent, len(flights)+1)
			flights = append(flights, flight{Outcome{Call: busy, SentAt: r.now, Result: result, Slot: r.Sent(r.now, busy)}, r.now + took})
			sent++
		}
		if r.now > end-span/2 {
			sizes = append(sizes, l.Size())
		}
	}
	return sizes
}

// workers is a downstream that shares so many workers among its calls.
func workers(n int, latency time.Duration) func(_, inFlight int) (time.Duration, Result) {
	return func(_, inFlight int) (time.Duration, Result) {
		return latency * time.Duration(max(inFlight, n)) / time.Duration(n), Succeeded
	}
}

func TestOnlyLossesThatLoadCouldExplainSetALimit(t *testing.T) {
	for name, c := range map[string]struct {
		took    time.Duration
		results []Result
		limited bool
	}{
		"latency alone":                  {time.Minute, []Result{Succeeded}, false},
		"a few failures":                 {base, append(slices.Repeat([]Result{Succeeded}, 15), Failed), false},
		"a fifth fail":                   {base, []Result{Failed, Succeeded, Succeeded, Succeeded, Succeeded}, false},
		"an outage":                      {ms, []Result{Failed}, false},
		"callers who hang up early":      {ms, []Result{Abandoned}, false},
		"timeouts":                       {time.Second, []Result{TimedOut}, true},
		"a gateway's timeouts":           {time.Second, []Result{Failed}, true},
		"failures beside slow successes": {time.Second, []Result{Failed, Succeeded}, true},
	} {
		r := newRig()
		r.hear(roundSize*4, busy, c.took, c.results...)
		assert.Equal(t, c.limited, r.Limit(r.now) != nil, name)
	}
}

func TestTimeoutsOfALongTailSetNoLimit(t *testing.T) {
	r := newRig()
	for range 500 {
		r.hear(1, busy, time.Second, TimedOut)
		r.hear(2, busy, 400*ms, Succeeded)
	}
	assert.Nil(t, r.Limit(r.now))
}

func TestBacklogDrainsBeforeTheLimitOpens(t *testing.T) {
	r := newRig()
	l := r.swamp(t)
	assert.InDelta(t, 25, l.Size(), 1, "a quarter over what the downstream has served")
	test := Outcome{Call: busy, SentAt: r.now, Slot: r.Sent(r.now, busy)}
	assert.Equal(t, r.now+750*ms, l.ReadyAt(r.now, 0))

	r.hear(1, busy, time.Second, Succeeded)
	assert.True(t, l.IsDraining(), "a call that left before the cut shows nothing")
	r.now += base
	r.Answered(r.now, test, &r.baseline)
	assert.Equal(t, r.now, l.ReadyAt(r.now, l.Size()-1))
	assert.Greater(t, l.ReadyAt(r.now, l.Size()), r.now)
}

func TestLimitFindsTheCapacityWhateverTheBaselineSaid(t *testing.T) {
	for _, n := range []int{2, 5, 20, 200} {
		for _, latency := range []time.Duration{base / 4, base, 4 * base} {
			r := newRig()
			r.swamp(t)
			sizes := r.press(300*latency, workers(n, latency))
			slices.Sort(sizes)
			median := sizes[len(sizes)/2]
			assert.GreaterOrEqual(t, median, n, "%d workers of %v", n, latency)
			assert.LessOrEqual(t, median, n*8/5+1, "%d workers of %v", n, latency)
		}
	}
}

func TestCutThatDoesNotHelpIsUndoneAndNotTriedAgain(t *testing.T) {
	r := newRig()
	noise := []Result{Failed, Succeeded}
	r.hear(100, busy, base, noise...)
	require.NotNil(t, r.Limit(r.now))
	r.press(12*base, func(i, _ int) (time.Duration, Result) { return base, noise[i%len(noise)] })
	assert.Nil(t, r.Limit(r.now))
	r.hear(5000, busy, base, noise...)
	assert.Nil(t, r.Limit(r.now))
	assert.True(t, r.AllowsRetry(r.now, busy))

	r.hear(2*roundSize, busy, time.Second, TimedOut)
	assert.NotNil(t, r.Limit(r.now), "far more losses than usual still count")
}

func TestQuickFailureKeepsItsSlotForOneLatency(t *testing.T) {
	r := newRig()
	l := r.swamp(t)
	r.press(base, workers(20, base))
	for range l.Size() {
		r.Answered(r.now, Outcome{Call: busy, SentAt: r.now, Result: Failed, Slot: r.Sent(r.now, busy)}, &r.baseline)
	}
	assert.Equal(t, r.now+base, l.ReadyAt(r.now, 0))
}

func TestLimitLapsesOnceNoCallFillsIt(t *testing.T) {
	r := newRig()
	r.swamp(t)
	r.press(2*lapseAfter, workers(20, base))
	assert.NotNil(t, r.Limit(r.now+lapseAfter/2))
	assert.Nil(t, r.Limit(r.now+lapseAfter))
	assert.LessOrEqual(t, r.Expires(), r.now+lapseAfter)
}

func TestDrainThatNeverEndsIsGivenUp(t *testing.T) {
	r := newRig()
	r.swamp(t)
	for range longestDrain {
		o := Outcome{Call: busy, SentAt: r.now, Result: TimedOut, Slot: r.Sent(r.now, busy)}
		require.NotNil(t, o.Slot)
		r.now += time.Second
		r.Answered(r.now, o, &r.baseline)
	}
	assert.Nil(t, r.Limit(r.now))
}

func TestLimitCoversOnlyTheEndpointsThatLoseCalls(t *testing.T) {
	r := newRig()
	l := r.swamp(t)
	assert.Same(t, l, r.Find(r.now, busy))
	assert.Nil(t, r.Find(r.now, other))
	r.hear(roundSize, other, base, Succeeded, Succeeded, Succeeded, Failed)
	assert.Nil(t, r.Find(r.now, other))
	r.hear(shareMemory, other, time.Second, TimedOut)
	assert.Same(t, l, r.Find(r.now, other))
}

func TestLossesOfManyEndpointsLimitAllButThoseThatPass(t *testing.T) {
	r := newRig()
	r.hear(shareMemory, other, base, Succeeded)
	for i := range uint64(roundSize) {
		r.hear(1, scope.Call{Endpoint: 100 + i}, time.Second, TimedOut)
		if i == 5 {
			r.hear(1, other, base, Succeeded)
		}
	}
	assert.NotNil(t, r.Find(r.now, busy))
	assert.Nil(t, r.Find(r.now, other))
	assert.Equal(t, scope.AnyEverything, r.Width())
}

func TestHangUpIsALossOnlyWellPastTheUsualLatency(t *testing.T) {
	r := newRig()
	assert.Equal(t, Abandoned, r.baseline.HungUp(base, true))
	assert.Equal(t, TimedOut, r.baseline.HungUp(2*base, false))
	assert.Equal(t, Abandoned, new(Baseline).HungUp(time.Hour, false))
}

func TestTimeoutsAmongQuickSuccessesSetNoLimitUntilThoseStop(t *testing.T) {
	r := newRig()
	for range 50 {
		r.hear(20, busy, time.Second, TimedOut)
		r.hear(1, busy, 800*ms, Succeeded)
	}
	assert.Nil(t, r.Limit(r.now))
	assert.True(t, r.ExpectsTimeout(r.now, r.now, busy))

	r.hear(usualRun*20+roundSize, busy, time.Second, TimedOut)
	assert.NotNil(t, r.Limit(r.now))
	assert.False(t, r.ExpectsTimeout(r.now, r.now, busy))
}

func TestSuddenTimeoutsUnderTheUsualLoadSetNoLimit(t *testing.T) {
	r := newRig()
	r.inFlight = 200 // a second's worth of what has been served
	r.hear(10*roundSize, busy, time.Second, TimedOut)
	assert.Nil(t, r.Limit(r.now))
}

func TestLongPollsDoNotHideTheOverloadOfAnotherEndpoint(t *testing.T) {
	r := newRig()
	for range 50 {
		r.hear(20, other, time.Second, TimedOut)
		r.hear(1, other, base, Succeeded)
	}
	r.swamp(t)
	assert.NotNil(t, r.Find(r.now, busy))
}

func TestQuickSuccessFromBeforeACutUndoesIt(t *testing.T) {
	r := newRig()
	r.swamp(t)
	r.hear(1, busy, 500*ms, Succeeded)
	assert.Nil(t, r.Limit(r.now))
	r.hear(4*roundSize, busy, time.Second, TimedOut)
	assert.Nil(t, r.Limit(r.now), "it is not tried again soon")
}

func TestCutThatMakesNoAnswerQuickerIsUndoneAfterOneFlight(t *testing.T) {
	r := newRig()
	r.swamp(t)
	r.press(2*time.Second, func(i, _ int) (time.Duration, Result) { return time.Second, []Result{Succeeded, TimedOut}[i%2] })
	assert.Nil(t, r.Limit(r.now))
	r.hear(5000, busy, time.Second, Succeeded, TimedOut, TimedOut)
	assert.Nil(t, r.Limit(r.now), "it is not tried again")

	r.hear(4*roundSize, busy, time.Second, TimedOut)
	assert.NotNil(t, r.Limit(r.now), "a collapse still counts")
}

func TestCutThatIsStillTooHighGoesDeeper(t *testing.T) {
	r := newRig()
	r.swamp(t)
	sizes := r.press(time.Minute, func(_, inFlight int) (time.Duration, Result) {
		if took := 200 * ms * time.Duration(inFlight); took < time.Second {
			return took, Succeeded
		}
		return time.Second, TimedOut
	})
	require.NotEmpty(t, sizes)
	assert.LessOrEqual(t, slices.Max(sizes), 4)
}
