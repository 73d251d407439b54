package outage

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sluice/sluice/internal/scope"
)

const ms = time.Millisecond

// A timeline is a Set and a clock. Answers take 10 ms.
type timeline struct {
	Set
	now   time.Duration
	stamp Stamp // of the latest call to leave
}

// to returns a call by one credential to an id of an endpoint.
func to(endpoint, id int) scope.Call {
	return scope.Call{Credential: 1, Endpoint: uint64(endpoint), Resource: uint64(1000*endpoint + id)}
}

func ignore(Door) {}

func (l *timeline) send(c scope.Call) (sentAt time.Duration) {
	l.now += ms
	l.Sent(l.now, Call{Call: c}, &l.stamp, ignore)
	return l.now
}

func (l *timeline) fail(c scope.Call) Change {
	sentAt := l.send(c)
	l.now += 10 * ms
	opened, _ := l.Failed(l.now, Failure{Call: c, SentAt: sentAt, Stamp: l.stamp, Since: sentAt})
	return opened
}

func (l *timeline) failMany(endpoint, n int) (last Change) {
	for id := range n {
		last = l.fail(to(endpoint, id))
	}
	return last
}

func (l *timeline) pass(c scope.Call) Change {
	sentAt := l.send(c)
	l.now += 10 * ms
	return l.Passed(l.now, sentAt, c, ignore)
}

func (l *timeline) door(c Call) Door {
	c.TimeLeft = time.Minute
	return l.Find(l.now, c)
}

func (l *timeline) holds(c scope.Call) bool { return l.door(Call{Call: c, Safe: true}).IsSet() }

func TestTwelveFailuresInARowHoldOnlyWhatTheySpan(t *testing.T) {
	var l timeline
	l.failMany(1, 11)
	l.pass(to(1, 99))
	assert.False(t, l.failMany(1, 11).Happened)
	assert.False(t, l.holds(to(1, 99)))

	opened := l.fail(to(1, 11))
	assert.True(t, opened.Happened)
	assert.Equal(t, scope.OwnEndpoint, opened.Scope)
	assert.True(t, l.holds(to(1, 99)))
	assert.False(t, l.holds(to(2, 99)), "another endpoint")
	assert.False(t, l.holds(scope.Call{Credential: 2, Endpoint: 1, Resource: 1099}), "another credential")
}

func TestOneBadResourceHoldsNoOther(t *testing.T) {
	var l timeline
	for range 30 {
		l.fail(to(1, 7))
	}
	assert.True(t, l.holds(to(1, 7)))
	assert.False(t, l.holds(to(1, 8)))
}

func TestFailuresAcrossEndpointsSpareThoseWhoseLastCallPassed(t *testing.T) {
	var l timeline
	l.pass(to(3, 0))
	l.failMany(1, 6)
	assert.Equal(t, scope.OwnEverything, l.failMany(2, 6).Scope)
	assert.True(t, l.holds(to(4, 0)))
	assert.False(t, l.holds(to(3, 1)))
	l.fail(to(3, 1))
	assert.True(t, l.holds(to(3, 2)))
}

func TestDeadEndpointsDoNotAddUpToADeadHost(t *testing.T) {
	var l timeline
	for endpoint := range 3 {
		l.failMany(1+endpoint, 12)
		l.pass(to(8, 0))
	}
	for endpoint := range 3 {
		l.failMany(1+endpoint, 12)
	}
	assert.False(t, l.holds(to(9, 0)))
}

func TestRetriesThatFailWhileOthersPassOpenNothing(t *testing.T) {
	var l timeline
	l.failMany(1, 5)
	l.pass(to(1, 99))
	for i := range 20 {
		sentAt := l.send(to(1, i%5))
		l.Failed(l.now, Failure{Call: to(1, i%5), SentAt: sentAt, Since: 0})
	}
	assert.False(t, l.holds(to(1, 99)))
}

func TestTestsComeEveryFifthOfTheOutagesAge(t *testing.T) {
	var l timeline
	l.failMany(1, 12)
	var gaps []time.Duration
	for l.now < 2*time.Minute {
		due := l.door(Call{Call: to(1, 99), Safe: true}).ReadyAt(l.now)
		gaps = append(gaps, due-l.now)
		l.now = due
		_, isTest := l.Sent(l.now, Call{Call: to(1, 99)}, &l.stamp, ignore) // and it hangs
		require.True(t, isTest)
	}
	assert.Equal(t, 100*ms, gaps[0])
	assert.Equal(t, 4*time.Second, gaps[len(gaps)-1])
	assert.IsNonDecreasing(t, gaps)
	assert.InDelta(t, 50, len(gaps), 2)
}

func TestOnlyASuccessThatLeftInTheOutageEndsIt(t *testing.T) {
	var l timeline
	early := l.send(to(1, 98))
	l.failMany(1, 12)
	assert.False(t, l.Passed(l.now, early, to(1, 98), ignore).Happened)
	assert.True(t, l.holds(to(1, 99)))

	l.fail(to(1, 12))
	assert.True(t, l.pass(to(1, 99)).Happened)
	age, _ := l.Down(l.now)
	assert.Zero(t, age)

	var released int
	for ; !l.holds(to(1, 99)); released++ {
		l.Sent(l.now, Call{Call: to(1, 99)}, &l.stamp, ignore)
	}
	assert.Equal(t, 2, released, "by a ramp")
}

func TestQuickFailuresAmongSlowCallsOpenNothing(t *testing.T) {
	var l timeline
	for id := range 30 {
		for range 4 {
			l.send(to(1, 99))
		}
		assert.False(t, l.fail(to(1, id)).Happened)
	}
}

func TestABurstOfThemIsAFalseAlarmOnce(t *testing.T) {
	var l timeline
	burst := func() {
		var stamps [60]Stamp
		sentAt := l.now
		for id := range stamps {
			l.Sent(sentAt, Call{Call: to(1, id)}, &stamps[id], ignore)
		}
		l.now += 10 * ms
		for id := range 12 {
			l.Failed(l.now, Failure{Call: to(1, id), SentAt: sentAt, Stamp: stamps[5*id], Since: sentAt})
		}
	}
	l.fail(to(1, 0))
	l.pass(to(1, 0))
	burst()
	assert.True(t, l.holds(to(1, 99)))
	l.now += MinInterval
	l.send(to(1, 99))
	assert.False(t, l.holds(to(1, 99)))
	burst()
	assert.False(t, l.holds(to(1, 99)))
}

func TestAnUntestedBreakerCostsNoCall(t *testing.T) {
	var l timeline
	l.failMany(1, 12)
	impatient := Call{Call: to(1, 99)}
	assert.False(t, l.Find(l.now, impatient).IsSet())
	l.fail(to(1, 99))
	assert.True(t, l.Find(l.now, impatient).IsSet())
}

func TestTheBestTestGoesFirst(t *testing.T) {
	var l timeline
	l.failMany(1, 12)
	failed := History(0).Failed(false)
	l.Sent(l.now, Call{Call: to(1, 0), History: failed}, &l.stamp, ignore)
	var times []time.Duration
	for _, c := range []Call{
		{Safe: true}, {Safe: true, History: Hurried},
		{Safe: true, History: failed}, {Safe: true, History: failed.Failed(true)}, {},
	} {
		c.Call = to(1, 99)
		times = append(times, l.door(c).ReadyAt(l.now))
	}
	assert.IsIncreasing(t, times)
}

func TestAHostThatHasNeverAnsweredIsNotHeld(t *testing.T) {
	var l timeline
	for id := range 50 {
		_, inOutage := l.Failed(l.now, Failure{Call: to(1, id), Silent: true})
		assert.False(t, inOutage)
	}
	assert.False(t, l.holds(to(1, 99)))
}

func TestAnOutageIsForgottenOnceNobodyCalls(t *testing.T) {
	var l timeline
	l.failMany(1, 12)
	l.now += memory
	age, _ := l.Down(l.now)
	assert.Zero(t, age)
	assert.LessOrEqual(t, l.Expires(), l.now)
}

func TestATestThatNeverLeftLetsTheNextGoAtOnce(t *testing.T) {
	var l timeline
	l.failMany(1, runLength)
	next := Call{Call: to(1, 99), Safe: true}
	l.now = l.door(next).ReadyAt(l.now)
	sentAt := l.send(to(1, 98))
	require.True(t, l.door(next).IsSet())

	var woken []Door
	held := l.door(next)
	l.Unsent(l.now, sentAt, to(1, 98), func(d Door) { woken = append(woken, d) })
	l.now += 10 * ms // the head start of better tests
	assert.False(t, l.door(next).IsSet())
	assert.Contains(t, woken, held)
}

func TestCallsThatNeverLeftDoNotMakeAnOutageLookLikeAFalseAlarm(t *testing.T) {
	var l timeline
	l.fail(to(1, 0))
	for range 3 * runLength {
		l.Unsent(l.now, l.send(to(1, 99)), to(1, 99), ignore)
	}
	assert.True(t, l.failMany(1, runLength-1).Happened)
}

func TestAPartWithAnOutageOfItsOwnIsTheLastToTestTheWhole(t *testing.T) {
	var l timeline
	l.fail(to(2, 0))
	require.Equal(t, scope.OwnEverything, l.failMany(1, 11).Scope)
	l.fail(to(1, 11))
	poll, other := l.door(Call{Call: to(1, 0)}), l.door(Call{Call: to(2, 0)})
	assert.Less(t, other.ReadyAt(l.now), poll.ReadyAt(l.now))
}

func TestACallUnlikeThoseThatFailedIsTheBetterTest(t *testing.T) {
	var l timeline
	for range runLength {
		sentAt := l.send(to(1, 0))
		l.Failed(l.now, Failure{Call: to(1, 0), Fingerprint: 7, SentAt: sentAt, Stamp: l.stamp, Since: sentAt})
	}
	alike, unlike := l.door(Call{Call: to(1, 0), Fingerprint: 7}), l.door(Call{Call: to(1, 0), Fingerprint: 8})
	assert.Less(t, unlike.ReadyAt(l.now), alike.ReadyAt(l.now))
}
