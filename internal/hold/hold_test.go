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

// intoABan returns how many calls, each from a new user, are throttled before the next is held.
func (l *timeline) intoABan(hint time.Duration) (calls uint64) {
	for ; l.wait(call(1000+calls, 1, 1)) == 0; calls++ {
		l.throttle(call(1000+calls, 1, 1), hint)
	}
	return calls
}

// spendUsers has each of some users told to wait for an hour, while another passes.
func (l *timeline) spendUsers(n uint64) {
	for user := range n {
		l.throttle(call(user, 1, 1), time.Hour)
		l.pass(call(999, 1, 1))
	}
}

func TestAWideHoldNeedsALongerRunTheMorePartsHaveHadTroubleOfTheirOwn(t *testing.T) {
	for users, want := range map[uint64]uint64{0: 2, 1: 2, 2: 6, 5: 24, 100: 66} {
		var l timeline
		l.spendUsers(users)
		assert.Equal(t, want, l.intoABan(time.Hour), "after %d users", users)
	}
}

func TestABanWithAnotherSortOfHintIsNotDoubted(t *testing.T) {
	var l timeline
	l.spendUsers(100)
	assert.EqualValues(t, 2, l.intoABan(time.Minute))
}

func TestOnePartAddsToTheDoubtOnce(t *testing.T) {
	var l timeline
	for id := range uint64(20) {
		l.throttle(call(1, 1, id), 30*time.Second)
		l.pass(call(2, 1, id))
		l.now += 30 * time.Second
		l.pass(call(1, 1, id))
	}
	assert.EqualValues(t, 2, l.intoABan(30*time.Second))
}

func TestRetriesThatFailWhileOthersPassCastDoubtUntilRetriesPass(t *testing.T) {
	var l timeline
	for id := range uint64(likelyOwn + 1) {
		l.throttle(call(1, 1, id), 0)
		l.pass(call(1, 1, 100+id))
		assert.Equal(t, id+1 >= likelyOwn, l.throttle(call(1, 1, id), 0).Doubted[scope.OwnEndpoint], "item %d", id)
	}
	l.pass(call(1, 1, 0))
	assert.False(t, l.throttle(call(1, 1, 50), 0).Doubted[scope.OwnEndpoint])
}

func TestTheBestTestHasHadThrottlesInTheFewestScopes(t *testing.T) {
	var l timeline
	for user := range uint64(5) {
		l.throttle(call(user, 1, user), 0)
	}
	l.now += l.wait(call(1, 1, 9)) / 2
	assert.Less(t, l.wait(call(1, 1, 9)), l.wait(call(1, 1, 2)), "another user was throttled on that resource")
}
