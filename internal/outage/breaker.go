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

	sent       uint32     // counts the calls that have left, and may wrap
	passedAt   meter.Time // when the latest call to pass left
	lastPassed bool       // no call that left after that one has failed
	noisy      bool       // it has seen a run that was no outage
	announced  bool       // a Change has said that it is open, and none that it is closed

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
	nextTest   meter.Time
	turn       History // the group of failed calls that the next test should come from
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
	b.open, b.openedAt, b.nextTest = true, now, now+MinInterval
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
func (b *breaker) test(now meter.Time, h History) {
	if !b.checked && now >= b.openedAt+outlasted*b.latency {
		b.checked = true
		if b.isFalseAlarm() {
			b.noisy, b.run = true, run{since: b.since}
			return
		}
	}
	b.tests, b.testedAt = b.tests+1, now
	b.nextTest = now + min(max((now-b.since)/testsPerAge, MinInterval), MaxInterval)
	if h != 0 {
		b.turn = h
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

// wakeAll calls wake for every Door that the breaker can have.
func (b *breaker) wakeAll(wake func(Door)) {
	const flags = 4
	for h := range histories {
		for set := range 1 << flags {
			wake(Door{breaker: b, history: h, isNew: set&1 != 0, safe: set&2 != 0, hurried: set&4 != 0, unlike: set&8 != 0})
		}
	}
}

// A Door is the way through a breaker for one sort of call. Calls that wait at the same
// Door may go at the same time. The zero Door stands for none.
type Door struct {
	breaker *breaker
	history History
	isNew   bool // its calls have not failed, though others like them may have
	safe    bool
	hurried bool // or a poor test for another reason
	unlike  bool // its calls carry something other than the latest failures did
}

// IsSet reports whether d is not the zero Door.
func (d Door) IsSet() bool { return d.breaker != nil }

// Width returns how wide the breaker's scope is.
func (d Door) Width() scope.Width { return d.breaker.width }

// DownSince returns when the outage began, or meter.Never if it is over or d is not set.
func (d Door) DownSince() meter.Time {
	if !d.IsSet() || !d.breaker.open {
		return meter.Never
	}
	return d.breaker.since
}

// ReadyAt returns when a call may pass the door, unless another call does first.
func (d Door) ReadyAt(now meter.Time) meter.Time {
	b := d.breaker
	if !b.open {
		return b.ramp.ReadyAt(now, b.released)
	}
	const headStart = 2 * time.Millisecond // so that the best test that waits gets there first
	places := 2 * d.rank()
	if d.hurried {
		places++
	}
	at := b.nextTest
	if d.IsPaced() {
		at = min(at, max(b.testedAt, b.openedAt)+b.row.spacing)
	}
	at += time.Duration(places) * headStart
	if d.unlike {
		at -= 3 * headStart / 2 // ahead of its rank, even if it is hurried
	}
	return at
}

// rank orders the doors by how good a test their calls make, the best first. A safe call
// costs nothing if it fails, and one unlike those that have failed is the likeliest to pass.
func (d Door) rank() int {
	const (
		groups = int(histories)
		// Safe calls that can never pass must not keep all other calls out.
		unsafeEvery = 8
	)
	var rank int
	switch d.history {
	case 0:
		if d.breaker.tests%unsafeEvery == unsafeEvery-1 {
			return 0
		}
	case d.breaker.turn:
		rank = 1
	default:
		rank = 2
	}
	if !d.safe {
		rank += groups
	}
	return rank
}
