package hold

import (
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/sluice/sluice/internal/meter"
	"github.com/sluice/sluice/internal/scope"
)

const latency = 10 * time.Millisecond

// A timeline is a Set with a clock.
type timeline struct {
	Set
	now meter.Time
}

func call(user, endpoint, id uint64) scope.Call {
	return scope.Call{Credential: user, Endpoint: endpoint, Resource: 1000*endpoint + id}
}

// send makes a call, and moves the clock to its answer.
func (l *timeline) send(c scope.Call, o Outcome) Finding {
	l.now += time.Microsecond
	o.Call, o.SentAt, o.Widest = c, l.now, scope.AnyEverything
	l.Sent(l.now, c, func(*Door) {})
	l.now += latency
	return l.Answered(l.now, o, func(*Door) {})
}

func (l *timeline) pass(c scope.Call) { l.send(c, Outcome{}) }

func (l *timeline) throttle(c scope.Call, hint time.Duration) Finding {
	return l.send(c, Outcome{Throttled: true, Hint: hint})
}

// wait returns how long a safe call with time to spare is held.
func (l *timeline) wait(c scope.Call) time.Duration {
	door := l.Find(l.now, Call{Call: c, Safe: true, TimeLeft: time.Hour})
	if door == nil {
		return 0
	}
	return door.ReadyAt(l.now, false) - l.now
}

func TestAHintIsAFactOnlyForItsOwnCredentialAndResource(t *testing.T) {
	var l timeline
	assert.Equal(t, scope.OwnResource, l.throttle(call(1, 1, 1), time.Hour).Scope)
	assert.Equal(t, time.Hour, l.wait(call(1, 1, 1)))
	for _, other := range []scope.Call{call(2, 1, 1), call(1, 1, 2), call(1, 2, 1)} {
		assert.Zero(t, l.wait(other))
	}

	l.pass(call(1, 1, 2))
	assert.Greater(t, l.wait(call(1, 1, 1)), 59*time.Minute, "another call's success does not end it")
}

func TestCallsWaitOnlyAMomentForTheTestOfASuspectScope(t *testing.T) {
	var l timeline
	l.throttle(call(1, 1, 1), time.Hour)
	l.Sent(l.now, call(1, 1, 2), func(*Door) {})
	assert.Equal(t, ShortTest, l.wait(call(1, 1, 3)))
	assert.Nil(t, l.Find(l.now, Call{Call: call(1, 1, 3), TimeLeft: ShortTest}), "a hurried call does not wait at all")
}

func TestATestWakesEveryDoorOfItsBreaker(t *testing.T) {
	var l timeline
	l.throttle(call(1, 1, 1), time.Hour)
	l.throttle(call(1, 1, 2), time.Hour)
	waitsAt := l.Find(l.now, Call{Call: call(1, 1, 3), TimeLeft: time.Hour})
	var woken []*Door
	l.Sent(l.now, call(1, 1, 4), func(d *Door) { woken = append(woken, d) })
	assert.True(t, slices.Contains(woken, waitsAt))
}

func TestAHoldWidensOnlyAsFarAsTheThrottlesSpan(t *testing.T) {
	var l timeline
	l.throttle(call(1, 1, 1), time.Minute)
	assert.Equal(t, scope.OwnEndpoint, l.throttle(call(1, 1, 2), time.Minute).Scope)
	assert.Positive(t, l.wait(call(1, 1, 3)))
	assert.Zero(t, l.wait(call(1, 2, 1)))

	assert.Equal(t, scope.OwnEverything, l.throttle(call(1, 2, 1), time.Minute).Scope)
	assert.Positive(t, l.wait(call(1, 3, 1)))
	assert.Zero(t, l.wait(call(2, 3, 1)))
}

func TestScatteredBareThrottlesHoldNobody(t *testing.T) {
	var l timeline
	for i := range uint64(100) {
		assert.False(t, l.throttle(call(1, 1, 2*i), 0).Held)
		l.pass(call(1, 1, 2*i+1))
	}
	assert.Zero(t, l.wait(call(1, 1, 999)))
}

func TestABareBanIsTestedLessAndLessOftenAndEndsInARamp(t *testing.T) {
	var l timeline
	sent := uint64(0)
	for ; l.now < time.Minute; sent++ {
		l.now += l.wait(call(1, 1, sent))
		l.throttle(call(1, 1, sent), 0)
	}
	assert.InDelta(t, outnumber+7, sent, 2, "the throttles that confirm it, and then the tests")

	l.now += l.wait(call(1, 1, sent))
	l.pass(call(1, 1, sent))
	for i := range uint64(afterBan) {
		assert.Zero(t, l.wait(call(1, 1, 100+i)))
		l.Sent(l.now, call(1, 1, 100+i), func(*Door) {})
	}
	assert.Equal(t, 100*time.Millisecond, l.wait(call(1, 1, 200)))
}

func TestAResourceThatNeverPassesWhileOthersDoIsNotHeld(t *testing.T) {
	var l timeline
	var found Finding
	for i := range uint64(5) {
		found = l.throttle(call(1, 1, 0), 0)
		l.pass(call(1, 1, 1+i))
	}
	assert.True(t, found.Blocked)
	assert.Equal(t, scope.OwnResource, found.Cause)
	assert.Zero(t, l.wait(call(1, 1, 0)))
}

// intoABan returns how many calls, each from a new user, are throttled before the endpoint is held.
func (l *timeline) intoABan(hint time.Duration) (calls uint64) {
	for calls = 1; l.throttle(call(1000+calls, 1, 1000+calls), hint).Scope != scope.AnyEndpoint; {
		calls++
	}
	return calls
}

// spendUsers has users told to wait for an hour, in runs of up to the given length. Another passes after each run.
func (l *timeline) spendUsers(longest uint64) {
	for run := range longest {
		for i := range run + 1 {
			l.throttle(call(run*30+i, 1, run*30+i), time.Hour)
		}
		l.pass(call(999, 1, 999))
	}
}

func TestAWideHoldNeedsALongerRunThanAnyThatCameByChance(t *testing.T) {
	for longest, want := range map[uint64]uint64{0: 2, 1: 3, 5: 15, 30: longestRun} {
		var l timeline
		l.spendUsers(longest)
		assert.Equal(t, want, l.intoABan(time.Hour), "after a run of %d", longest)
	}
}

func TestRunsThatCameByChanceSayNothingOfOtherHintsOrOfLaterTimes(t *testing.T) {
	var other, later timeline
	other.spendUsers(10)
	assert.EqualValues(t, 2, other.intoABan(time.Minute))

	later.spendUsers(10)
	later.now += 10 * time.Minute
	assert.EqualValues(t, 2, later.intoABan(time.Hour))
}

// testsOfALongHold returns how many calls go into a host-wide ban in its first 90 s.
func (l *timeline) testsOfALongHold() (tests uint64) {
	for end := l.now + 90*time.Second; ; tests++ {
		next := call(1000+tests, 1000+tests, 1)
		l.now += l.wait(next)
		if l.now >= end {
			return tests
		}
		l.throttle(next, time.Hour)
	}
}

func TestAHoldIsTestedMoreBeforeItRefusesIfRunsHaveComeByChance(t *testing.T) {
	var trusted, doubted timeline
	doubted.spendUsers(2)
	assert.LessOrEqual(t, trusted.testsOfALongHold(), uint64(10))
	assert.Greater(t, doubted.testsOfALongHold(), uint64(lastChances))
}

func TestRetriesThatFailWhileOthersPassAreRememberedForAWhile(t *testing.T) {
	for _, hint := range []time.Duration{0, time.Second} {
		var bad, unlucky timeline
		for id := range uint64(4) {
			assert.False(t, bad.RetriesFail(bad.now, call(2, 1, 9)))
			for _, l := range []*timeline{&bad, &unlucky} {
				l.throttle(call(1, 1, id), hint)
				l.now += hint
				l.pass(call(1, 1, 100+id))
				l.throttle(call(1, 1, id), hint)
				l.now += hint
			}
			unlucky.pass(call(1, 1, id))
		}
		assert.True(t, bad.RetriesFail(bad.now, call(2, 1, 9)), "hint %v", hint)
		assert.False(t, bad.RetriesFail(bad.now+memory, call(2, 1, 9)))
		assert.False(t, bad.RetriesFail(bad.now, scope.Call{Family: 2}), "another kind of path")
		assert.False(t, unlucky.RetriesFail(unlucky.now, call(2, 1, 9)))
	}
}

func TestTheBestTestHasHadThrottlesInTheFewestScopes(t *testing.T) {
	var l timeline
	for user := range uint64(5) {
		l.throttle(call(user, 1, user), 0)
	}
	l.now += l.wait(call(1, 1, 9)) / 2
	assert.Less(t, l.wait(call(1, 1, 9)), l.wait(call(1, 1, 2)), "another user was throttled on that resource")
}

func TestAUserWhoseOwnHintStillRunsIsTheLastToTestAWiderHold(t *testing.T) {
	var l timeline
	const banned, other = 1, 2
	for id := range uint64(3) {
		l.throttle(call(other, 1, 2*id), time.Second)
		l.throttle(call(banned, 1, 2*id+1), time.Hour)
	}
	for id := range uint64(4) {
		fresh := call(banned, 1, 100+id)
		l.now += l.wait(fresh)
		l.throttle(fresh, time.Hour)
	}
	p := l.pathOf(l.now, call(other, 1, 0))
	retry := p.rank(Call{Call: call(other, 1, 0)}, scope.AnyEndpoint)
	p = l.pathOf(l.now, call(banned, 1, 200))
	assert.Less(t, retry, p.rank(Call{Call: call(banned, 1, 200), Safe: true}, scope.AnyEndpoint))
}
