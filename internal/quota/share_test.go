package quota

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sluice/sluice/internal/meter"
	"github.com/sluice/sluice/throttle"
)

// A rig plays calls to a Tracker one after another. Each takes 10 ms.
type rig struct {
	*Tracker
	now meter.Time
}

func newRig() *rig { return &rig{Tracker: NewTracker(maxPause)} }

func (r *rig) call(s Source, result Result, hint time.Duration, reports ...throttle.Quota) (review bool) {
	a := Answer{Source: s, Mark: r.Sent(r.now, s, oneCall), SentAt: r.now, Charge: oneCall, Result: result, Hint: hint}
	r.now += 10 * time.Millisecond
	return r.Answered(r.now, a, reports)
}

// hourly is a window of 100 calls that ends an hour after the rig's start.
func (r *rig) hourly(left int64) throttle.Quota {
	return windowReading(100, left, (time.Hour - r.now + time.Second - 1).Truncate(time.Second))
}

// pass has calls from s accepted, and show each of the counts in turn.
func (r *rig) pass(s Source, counts ...int64) {
	for _, left := range counts {
		r.call(s, Accepted, 0, r.hourly(left))
	}
}

// wait returns how long a call from s would be held.
func (r *rig) wait(s Source) time.Duration {
	b := r.Find(s)
	if b == nil {
		return 0
	}
	return b.ReadyAt(r.now, meter.Charge{}, oneCall) - r.now
}

func (r *rig) challenge(s Source) bool {
	return r.Find(s).Hold(r.now, r.now+longHold, meter.Charge{}, oneCall)
}

var (
	orders   = Source{Credential: 1, Endpoint: 1}
	invoices = Source{Credential: 1, Endpoint: 2}
	theirs   = Source{Credential: 2, Endpoint: 1}
)

func TestSourcesShareAQuotaOnlyIfOneCountCarriesOnFromTheOther(t *testing.T) {
	for name, c := range map[string]struct {
		count  int64
		shared bool
	}{
		"it carries on": {47, true},
		"it is unused":  {99, false},
		"it is higher":  {49, false},
		"it is equal":   {48, false},
		"it is far off": {20, false},
	} {
		for _, other := range []Source{invoices, theirs} {
			r := newRig()
			r.pass(orders, 50, 49, 48)
			assert.Nil(t, r.Find(other), "%s: a source that has reported nothing", name)
			r.pass(other, c.count)
			r.pass(orders, 0)
			assert.Equal(t, c.shared, r.wait(other) > 0, name)
		}
	}
}

func TestASourceLeavesWhenItsCountIsTooHighAndNeedsMoreEvidenceToReturn(t *testing.T) {
	r := newRig()
	r.pass(orders, 50)
	r.pass(theirs, 49)
	r.pass(orders, 40)
	assert.True(t, r.call(theirs, Accepted, 0, r.hourly(48)), "its waiters have to move")
	r.pass(orders, 39)
	r.pass(theirs, 38)
	assert.NotSame(t, r.Find(orders).quotas[0], r.Find(theirs).quotas[0])
	r.pass(orders, 37)
	r.pass(theirs, 36)
	assert.Same(t, r.Find(orders).quotas[0], r.Find(theirs).quotas[0])
}

// alternate has sources take turns to spend one quota.
func (r *rig) alternate(from, to int64, sources ...Source) {
	for left := from; left >= to; left-- {
		r.pass(sources[int(from-left)%len(sources)], left)
	}
}

func TestSharingIsTestedUntilEnoughAnswersAgree(t *testing.T) {
	for turns, guess := range map[int64]bool{1: true, 4: false} {
		r := newRig()
		r.alternate(50, 51-2*turns, orders, theirs)
		r.call(orders, Throttled, time.Hour, r.hourly(0))
		require.Equal(t, guess, r.challenge(theirs), "after %d turns", turns)
		if guess {
			r.pass(theirs, 0)
			assert.NotSame(t, r.Find(orders).quotas[0], r.Find(theirs).quotas[0], "its test passed")
		}
	}
}

func TestCountsThatAgreeAreNoProofOfSharingOnAHostThatCountsSomeApart(t *testing.T) {
	r := newRig()
	r.pass(Source{Credential: 8, Endpoint: 1}, 99)
	r.pass(Source{Credential: 9, Endpoint: 1}, 99)
	r.alternate(50, 30, orders, theirs)
	r.call(orders, Throttled, time.Hour, r.hourly(0))
	assert.False(t, r.challenge(orders))
	require.True(t, r.challenge(theirs))
	r.call(theirs, Throttled, 0, r.hourly(0))
	assert.False(t, r.challenge(theirs))
}

func TestACredentialAndAnEndpointThatEachReportedAQuotaAreBoundTogether(t *testing.T) {
	r := newRig()
	r.alternate(12, 0, orders, invoices, theirs)
	assert.Positive(t, r.wait(Source{Credential: theirs.Credential, Endpoint: invoices.Endpoint}))
	assert.Zero(t, r.wait(Source{Credential: theirs.Credential, Endpoint: 9}))
	assert.Zero(t, r.wait(Source{Credential: 9, Endpoint: invoices.Endpoint}))
	credentials, endpoints := r.Find(orders).Reach()
	assert.True(t, credentials && endpoints)
}

func TestAThrottledNewcomerJoinsASpentQuotaOnlyIfThatIsKnownToBeShared(t *testing.T) {
	for sources, joins := range map[int]bool{1: false, 2: true} {
		r := newRig()
		r.alternate(12, 0, []Source{orders, invoices}[:sources]...)
		r.call(theirs, Throttled, 0, r.hourly(0))
		assert.Equal(t, joins, r.Find(theirs).quotas[0] == r.Find(orders).quotas[0])
	}
}

func channel(id int64) Source { return Source{Credential: 1, Endpoint: 1, Resource: uint64(100 + id)} }

func TestResourcesAreHeldApartOnlyIfTheyAreCountedApart(t *testing.T) {
	apart, together := newRig(), newRig()
	for id := range int64(5) {
		apart.pass(channel(id), 9)
		together.pass(channel(id), 9-id)
	}
	for _, r := range []*rig{apart, together} {
		r.pass(channel(4), 0)
		assert.Positive(t, r.wait(channel(4)))
	}
	assert.Zero(t, apart.wait(channel(0)))
	assert.Positive(t, together.wait(channel(0)))
}

func TestResourcesAreCountedApartForEveryCredentialOrNone(t *testing.T) {
	r := newRig()
	for id := range int64(5) {
		r.pass(channel(id), 9)
	}
	spent, other := channel(0), channel(1)
	spent.Credential, other.Credential = 2, 2
	r.pass(spent, 0)
	assert.Positive(t, r.wait(spent))
	assert.Zero(t, r.wait(other))
}

func TestATestThatFindsRoomShowsThatResourcesAreCountedApart(t *testing.T) {
	r := newRig()
	hourly := func(left int64) throttle.Quota { return throttle.Quota{Limit: 20, Remaining: left, Period: time.Hour} }
	r.call(channel(0), Throttled, 3*time.Minute, hourly(0))
	require.True(t, r.challenge(channel(1)))
	r.call(channel(1), Accepted, 0, hourly(19))
	assert.Nil(t, r.Find(channel(2)))
}

func TestResourcesThatMayBeCountedApartAreNotRefusedForAnothersTest(t *testing.T) {
	r := newRig()
	r.pass(channel(0), 2)
	r.pass(channel(1), 2, 1, 0)
	require.True(t, r.challenge(channel(1)))
	r.call(channel(1), Throttled, 0, r.hourly(0))
	assert.Zero(t, r.wait(channel(0)))
}

func TestResourcesThatAreSpentBeforeTheirFirstCallAreNotCountedApart(t *testing.T) {
	r := newRig()
	for id := range int64(5) {
		r.pass(channel(id), 9)
	}
	require.Nil(t, r.Find(channel(99)))
	for id := range int64(4) {
		r.call(channel(10+id), Throttled, 0, r.hourly(0))
	}
	assert.NotNil(t, r.Find(channel(99)))
}
