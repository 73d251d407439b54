package hold

import (
	"time"

	"github.com/sluice/sluice/internal/meter"
	"github.com/sluice/sluice/internal/ramp"
	"github.com/sluice/sluice/internal/scope"
)

type state uint8

const (
	closed state = iota
	suspect
	confirmed
)

const (
	ms = time.Millisecond

	// ShortTest is the longest that a suspect breaker holds a call.
	ShortTest = 250 * ms
	// probeTimeout is the least that calls wait for the first call after their own hint.
	probeTimeout = time.Second
	// memory is how long a breaker is kept after its last throttle or hint.
	memory = 2 * time.Minute

	// Trouble that recurs is tested this often once bareTests have run out, and for this long.
	// The interval divides no common window, so the tests fall in every part of one.
	recurringTest = 7300 * ms
	recurringFor  = 3 * time.Minute

	// shortWindow leaves room for the test that follows a window of 10 s.
	shortWindow = 11 * time.Second

	// afterBan is how many calls leave at once when a confirmed breaker closes.
	afterBan = 2

	// outnumber is the least lead that throttles with no hint need over successes.
	outnumber = 4
	// lastChances is how many more tests a hold gets before the default wait runs out, if runs have come
	// by chance before. Where most calls have trouble of their own, a few tests can all fail by chance too.
	lastChances = 24
)

// The tests of a confirmed breaker come when the trouble is this old, and then every
// minute. With no hint the likely cause is a spent window, so they fall just after the lengths
// that windows have. Each is in another part of the second, or a rival that takes a bucket's
// refill first would do so every time. A hint says when to come back, so those tests only check its scope.
var (
	bareTests = []time.Duration{
		ShortTest, 1000 * ms, 2200 * ms, 5600 * ms, 10400 * ms, 20800 * ms, 30300 * ms, 45700 * ms, time.Minute,
		61500 * ms,             // a window that the first call began may end a moment after the minute
		72900 * ms, 85200 * ms, // the last chances before the default wait runs out
	}
	hintedTests = []time.Duration{ShortTest, time.Second, 3 * time.Second, 8 * time.Second, 18 * time.Second, 35 * time.Second}
)

// A breaker is the evidence about one scope.
type breaker struct {
	doors   []*Door // those that calls have come to
	width   scope.Width
	expires meter.Time

	passedAt      meter.Time // when the latest call to pass left
	recurredAt    meter.Time // when the latest call left that met trouble that recurs
	hasJustPassed bool       // the latest answer was a success, and was not picked as a test or a sample
	hasServed     bool       // a call of the scope has passed since the breaker was made
	unproven      bool       // it is in Set.unproven
	doubt         *doubt
	members       scope.Members // those that have been throttled
	sorts         scope.Sorts   // likewise

	ramp     ramp.Ramp // after it was last confirmed
	released int64     // the calls that have left since the ramp began, less those that have passed

	run
}

// A run is the throttles since a call last cleared the breaker.
type run struct {
	state        state
	lead         float64 // of throttles over the successes of older calls
	spread       scope.Spread
	since, until meter.Time    // when the first and the latest throttled calls left
	latency      time.Duration // of the latest throttle
	hintEnds     meter.Time    // 0 if no throttle had a hint
	statedEnds   meter.Time    // when the hints end as the provider gave them
	sharedTo     meter.Time    // the end of the hint that other processes know of

	hint       time.Duration // the longest
	surelyEnds meter.Time    // the hints run until then, however they were rounded or delayed

	renews bool // see Outcome.Renews

	testing    bool // a test has left, at testAt, and has not been answered
	failedTest bool
	lateTests  int // those that failed after the first minute
	testAt     meter.Time
	// nextTest is for strangers, and nextRetest for the rest.
	nextTest, nextRetest meter.Time
}

// Expires is for scope.Table.
func (b *breaker) Expires() meter.Time { return b.expires }

// weighRetry takes a throttle, which adds to the doubt if it is a retry's and follows a success.
// A success that ends a hold does not count, nor does a sample, since a new call is picked for those.
func (b *breaker) weighRetry(now meter.Time, c scope.Call, is bearing) {
	if is.isAgain && b.hasJustPassed {
		b.doubt.retryFailed(now, c)
	}
	b.hasJustPassed = false
}

// throttle counts a throttle. One that is explained only puts off the next retest, and
// only one of a stranger's puts off the next test.
func (b *breaker) throttle(now meter.Time, o Outcome, is bearing) {
	b.members.Add(o.Call, b.width)
	// A new sort's test comes early, in place of the next. After the first minute, tests are too far apart to skip one.
	if b.state == confirmed && b.hintEnds > 0 && !b.sorts.Has(o.Call) && b.nextTest < b.since+time.Minute {
		b.nextTest, b.nextRetest = b.testAfter(b.nextTest), b.testAfter(b.nextRetest)
	}
	b.sorts.Add(o.Call)
	if b.testing && o.SentAt >= b.testAt {
		b.testing, b.failedTest = false, true
		if o.SentAt-b.since >= time.Minute {
			b.lateTests++
		}
	}
	if b.lead == 0 && !is.isExplained {
		b.run = run{since: o.SentAt}
	}
	b.until, b.latency = max(b.until, o.SentAt), now-o.SentAt
	b.renews = o.Renews || o.Hint == 0 && b.ramp.HasBegun()
	if o.Hint > 0 && (!is.isExplained || b.state == confirmed) {
		b.hintEnds, b.statedEnds = max(b.hintEnds, now+o.Hint), max(b.statedEnds, now+o.Stated)
	}
	b.nextRetest = max(b.nextRetest, b.testAfter(o.SentAt))
	if is.isExplained {
		return
	}
	if is.isStranger {
		b.nextTest = max(b.nextTest, b.testAfter(o.SentAt))
	}
	b.hint, b.surelyEnds = max(b.hint, o.Hint), max(b.surelyEnds, o.SentAt+o.Hint-time.Second)
	b.expires = max(now, b.hintEnds) + memory
	b.lead++
	b.spread.Add(o.Call, b.width)

	const twoParts = 2
	enough := b.lead >= b.doubt.runNeeded(now, b.hint) && (o.Hint > 0 || b.lead >= outnumber)
	switch {
	case enough && b.spread.Spans(b.width, twoParts):
		b.state = confirmed
	case enough && o.Hint > 0:
		b.state = max(b.state, suspect)
	}
}

// testAfter returns when the test is due that follows a call that left at sentAt.
func (b *breaker) testAfter(sentAt meter.Time) meter.Time {
	ages, age := bareTests, sentAt-b.since
	if age >= time.Minute && b.lateTests < lastChances && b.doubt.runNeeded(sentAt, b.hint) > 1 {
		return sentAt + 2*ShortTest
	}
	if b.hintEnds > 0 {
		ages = hintedTests
	}
	for _, next := range ages {
		if next > age {
			return b.since + next
		}
	}
	if b.hintEnds == 0 && b.recurs(sentAt) {
		return sentAt + recurringTest
	}
	return b.since + age.Truncate(time.Minute) + time.Minute
}

// recurs reports whether the trouble is an allowance that other clients spend first, and not
// a ban. It is taken for that if it is known to come and go, until it has lasted too long.
func (b *breaker) recurs(now meter.Time) bool {
	return b.state == confirmed && b.renews && now-b.since < recurringFor
}

// pass counts a call that was not throttled, and reports whether that may let calls go.
func (b *breaker) pass(now, sentAt meter.Time) bool {
	wasHolding := b.state != closed
	b.hasServed = true
	b.passedAt = max(b.passedAt, sentAt)
	if b.ramp.IsOn(now) && sentAt >= b.ramp.Began() {
		b.released--
	}
	switch isTest := b.testing && sentAt >= b.testAt; {
	case b.isFact(now):
		// The call left before the hint came, so it does not contradict it.
	case isTest || sentAt > b.until:
		if b.cameByChance(now, sentAt) {
			b.doubt.noteRun(now, b.hint, b.lead)
		}
		b.close(now)
	case b.state == closed:
		// A throttle comes back sooner than a success, so older calls count for less.
		b.lead = max(0, b.lead-0.5)
	}
	return wasHolding || b.ramp.IsOn(now)
}

// cameByChance reports whether a call that ends the run shows that it was not about the whole scope.
func (b *breaker) cameByChance(now, sentAt meter.Time) bool {
	switch {
	case b.width == scope.OwnResource || b.lead == 0:
		return false
	case b.hint > 0 && b.until < sentAt && sentAt < b.surelyEnds:
		return true
	}
	return !b.failedTest && now < b.doubt.failsUntil
}

// close ends the run. If the trouble was real, the calls that it held go by a ramp.
func (b *breaker) close(now meter.Time) {
	if b.state == confirmed && b.holds(now) && (b.failedTest || b.hintEnds > 0 && now >= b.hintEnds) {
		b.ramp, b.released = ramp.Begin(now, afterBan), 0
	}
	b.run = run{}
}

// mayHold reports whether the breaker may hold a call that can wait so long.
func (b *breaker) mayHold(now meter.Time, timeLeft time.Duration) bool {
	if b.state == closed {
		return b.ramp.IsOn(now) && timeLeft >= ramp.LeastTime
	}
	return timeLeft > 2*ShortTest || b.isProven(now)
}

func (b *breaker) adopt(now, until meter.Time) {
	if b.state != confirmed {
		b.run = run{state: confirmed, lead: outnumber, since: now, until: now}
	}
	b.sorts = scope.BothSorts
	b.hintEnds, b.sharedTo, b.expires = until, until, until+memory
	b.nextTest = max(b.nextTest, b.testAfter(now))
	b.nextRetest = max(b.nextRetest, b.nextTest)
}

// isFact reports whether a hint about these very calls is still running.
func (b *breaker) isFact(now meter.Time) bool {
	return b.width == scope.OwnResource && now < b.hintEnds
}

// isProven reports whether the breaker may cost a call, and not just delay it a moment.
func (b *breaker) isProven(now meter.Time) bool {
	return b.isFact(now) || b.state == confirmed && b.failedTest
}

// holdsUntil returns until when a confirmed breaker may hold calls. With no hint, a scope that has not been seen
// to serve a call while others pass may be blocked for good, and waiting would not help. But its successes may have
// come before there was a breaker to note them, so one with many throttles is held for as long as a short window.
func (b *breaker) holdsUntil() meter.Time {
	switch {
	case b.hintEnds > 0 || b.hasServed || b.unproven:
		return meter.Never
	case b.lead >= 2*outnumber:
		return b.since + shortWindow
	}
	return 0
}

func (b *breaker) holds(now meter.Time) bool { return now < b.holdsUntil() }
