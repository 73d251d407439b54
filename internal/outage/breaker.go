package outage

import (
	"time"

	"github.com/sluice/sluice/internal/meter"
	"github.com/sluice/sluice/internal/ramp"
	"github.com/sluice/sluice/internal/scope"
)

const (
	// runLength is how many failures in a row open a breaker. If a fifth of calls fail at
	// random, that happens once in 300 million calls.
	runLength = 12

	// outlasted is how many times as long as the failures a call must take to count as not failing.
	outlasted = 3

	// MinInterval is the least time between tests.
	MinInterval = 100 * time.Millisecond
	// MaxInterval is the most.
	MaxInterval = 4 * time.Second
	// testsPerAge is how many tests would fit in the outage's age, within those bounds.
	testsPerAge = 5

	// testsPerSort is how many tests in a row calls of one sort take, before the other sort is owed one.
	testsPerSort = 4

	// afterOutage is how many calls leave at once when a breaker closes.
	afterOutage = 2
	// memory is how long a breaker is kept after its last failure or test.
	memory = time.Minute
)

// A breaker is the evidence about one scope.
type breaker struct {
	width   scope.Width
	expires meter.Time
	pool    *Pool // its Set's

	sent         uint32     // counts the calls that have left, and may wrap
	passedAt     meter.Time // when the latest call to pass left
	lastPassed   bool       // no call that left after that one has failed
	noisy        bool       // it has seen a run that was no outage
	hasCostBrief bool       // a brief call has been refused
	announced    bool       // a Change has said that it is open, and none that it is closed

	ramp     ramp.Ramp // after the last outage
	released int64     // the calls that have left since the ramp began, less those that have passed

	run
}

// A run is the failures since a call last passed.
type run struct {
	failures     int
	spread       scope.Spread
	families     scope.Members
	fingerprints [4]uint64     // of the latest of them
	since        meter.Time    // when the earliest of them left
	latency      time.Duration // of the slowest of them
	noticed      meter.Time    // when the first of them came back
	first        uint32        // the earliest one's place among the calls that have left
	ignored      int           // the failures meanwhile that did not count
	row          row

	open       bool
	openedAt   meter.Time
	checked    bool // isFalseAlarm has been asked
	failedTest bool
	tests      int
	testedAt   meter.Time // when the last test left
	tested     sort       // of the last test
	nextTest   meter.Time
	otherTest  meter.Time // when brief calls are owed a test if the last was not brief, and the reverse
	turn       History    // the group of failed calls that the next test should come from
}

// Expires is for scope.Table.
func (b *breaker) Expires() meter.Time { return b.expires }

// fail counts a failure. One that a narrower breaker explains does not lengthen the run.
func (b *breaker) fail(now meter.Time, f Failure, explained bool) {
	b.lastPassed = b.lastPassed && f.SentAt < b.passedAt
	if b.open && b.tests > 0 && f.SentAt > b.openedAt {
		b.failedTest = true
	}
	if explained && !b.open || f.Since < b.passedAt {
		b.ignored++
		b.addFamily(f.Call)
		return
	}
	if b.failures == 0 {
		b.run = run{since: f.SentAt, noticed: now, first: f.Stamp[b.width]}
	}
	if f.SentAt < b.since {
		b.since, b.first = f.SentAt, f.Stamp[b.width]
	}
	b.fingerprints[b.failures%len(b.fingerprints)] = f.Fingerprint
	b.failures++
	b.spread.Add(f.Call, b.width)
	b.addFamily(f.Call)
	b.latency = max(b.latency, now-f.SentAt)
	b.row.add(b.pool, now-b.since, now-f.SentAt, f)
	isEnough := b.hasRun(runLength) || f.Alone && b.width == scope.OwnResource
	if b.open || f.Silent || !isEnough {
		return
	}
	// A run that comes all at once cannot be checked yet, and to wait would send more calls into an outage.
	if (b.noisy || now >= b.noticed+outlasted*b.latency) && b.isFalseAlarm() {
		b.noisy = true
		return
	}
	b.open, b.openedAt = true, now
	b.nextTest, b.otherTest = now+MinInterval, now+MinInterval
}

// addFamily records that a call of c's family has failed. Only a breaker for everything
// covers more than one family, and it does not tell credentials apart.
func (b *breaker) addFamily(c scope.Call) {
	if b.width >= scope.OwnEverything {
		b.families.Add(c, scope.OwnEverything)
	}
}

// hasRun reports whether so many calls have failed in a row, in more than one part of the scope.
func (b *breaker) hasRun(length int) bool {
	const twoParts = 2
	return b.failures >= length && b.spread.Spans(b.width, twoParts)
}

// test records that a call leaves while the breaker is open.
func (b *breaker) test(now meter.Time, c Call) {
	if !b.checked && now >= b.openedAt+outlasted*b.latency {
		b.checked = true
		if b.isFalseAlarm() {
			b.noisy, b.run = true, run{since: b.since}
			return
		}
	}
	interval := min(max((now-b.since)/testsPerAge, MinInterval), MaxInterval)
	if c.sort().brief != b.tested.brief {
		b.otherTest = now + testsPerSort*interval
	}
	b.tests, b.testedAt, b.tested = b.tests+1, now, c.sort()
	b.nextTest = now + interval
	if c.History != 0 {
		b.turn = c.History
	}
}

// takeBack undoes the record of a call that was to leave at sentAt, and did not.
func (b *breaker) takeBack(sentAt meter.Time) {
	if b.ramp.HasBegun() && sentAt >= b.ramp.Began() {
		b.released--
	}
	if b.failures > 0 && sentAt >= b.since {
		b.ignored++ // or it would seem to have outlasted the failures
	}
	if b.tests > 0 && b.testedAt == sentAt {
		b.tests, b.testedAt, b.nextTest = b.tests-1, 0, sentAt
	}
}

// isFalseAlarm reports whether most of the calls that left during the run have not failed.
func (b *breaker) isFalseAlarm() bool {
	left := int(int32(b.sent - b.first)) //nolint:gosec // the difference is right though the count wraps
	return left-b.failures-b.ignored > b.failures
}

// pass counts a call that did not fail.
func (b *breaker) pass(now, sentAt meter.Time) {
	if b.ramp.IsOn(now) && sentAt >= b.ramp.Began() {
		b.released--
	}
	// A call that left before the run says nothing against it, and to wait for the last of
	// those would send many more into an outage. Where failures are scattered, though,
	// such calls are the only answer to them that comes in time.
	if b.failures > 0 && sentAt < b.since && (b.open || !b.noisy) {
		return
	}
	if b.open && b.failedTest {
		b.ramp, b.released = ramp.Begin(now, afterOutage), 0
	}
	b.noisy = b.noisy || b.open && sentAt <= b.openedAt && !b.failedTest
	b.passedAt, b.lastPassed = max(b.passedAt, sentAt), true
	b.run = run{since: b.since}
}

// mayHold reports whether the breaker may hold a call that can wait so long.
func (b *breaker) mayHold(now meter.Time, timeLeft time.Duration) bool {
	if !b.open {
		return b.ramp.IsOn(now) && timeLeft >= ramp.LeastTime
	}
	// A guess has to be tested before it costs a call. A test that hangs has not passed.
	const testTime = 2 * MinInterval
	return timeLeft > testTime || b.failedTest || b.tests > 0 && now >= b.openedAt+testTime
}
