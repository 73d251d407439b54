package quota

import (
	"slices"
	"time"

	"github.com/sluice/sluice/internal/meter"
	"github.com/sluice/sluice/throttle"
)

// A trial is the tests of a quota: calls that go although it seems to have no room for them.
// It begins when a guess would refuse a call or cost much time, and ends with a verdict.
type trial struct {
	isOn        bool
	first, last uint64 // the seq of the first and last of the latest run of tests, or zero
	lastAt      meter.Time
	isRunning   bool       // the last call to leave was a test
	notBefore   meter.Time // of the next test
	hasPassed   bool       // some test has been accepted
	rounds      int        // round trips in which tests passed
	empty       int        // the last so many of those showed nothing left
	roundAt     meter.Time // when the last of those ended
	delay       delay
}

const (
	// longHold is the most that a guess may delay calls before it is worth a 429 to test it.
	longHold = 90 * time.Second
	// retestAfter spaces the trials of an enforced quota, since each costs a throttle.
	retestAfter = 15 * time.Second
	// emptyRounds is how many rounds of a growing overdraft, all with nothing left, no enforced quota survives.
	emptyRounds = 6
)

// end ends the trial. Tests that are in flight are still known as such.
func (t *trial) end() {
	*t = trial{first: t.first, last: t.last, lastAt: t.lastAt, hasPassed: t.hasPassed}
}

// A delay is how long a quota has held calls of one backlog, in all. Each call of a worker
// pool may wait only briefly, and its job still take many times as long as it need.
type delay struct {
	total       time.Duration // before from
	from, until meter.Time    // the latest hold
}

// note records that calls are held from now until the given time. If none has been held
// for as long as quiet, they are a new backlog.
func (d *delay) note(now, until meter.Time, quiet time.Duration) {
	d.total += min(now, d.until) - d.from
	if now-d.until > quiet {
		d.total = 0
	}
	d.from, d.until = now, until
}

// isDelayLong reports whether the delay will be worth a test when the latest hold ends. A search
// for the period gets a few windows more, since a test would spend the calls that it has reserved.
func (q *quota) isDelayLong() bool {
	d, most := &q.trial.delay, longHold
	if q.search.run <= 0 && q.plan().reserved > 0 {
		most = 4 * longHold
	}
	return d.until-d.from >= most-d.total
}

// Hurry is for a call that ReadyAt puts off, and that cannot wait for LongestGap. If only a gap
// that no header asked for would put it off until by, the quota is unproven again. Hold then tests it.
func (b *Binding) Hurry(now, by meter.Time, ahead, own meter.Charge) {
	by = max(by, now+1)
	for _, q := range b.quotas {
		if q.guessesTime(now) && b.readyAt(q, now, ahead, own) >= by && q.forecast(now, q.amount(ahead)+q.amount(own)) < by {
			q.proof.verdict = unproven
		}
	}
}

// Hold is for a call that ReadyAt puts off. A guess may not put it off until by, nor go on
// to delay a backlog for longHold in all. The guess is an unproven quota, or one that b's
// sources may not really share. That quota is then put on trial: it lets tests go, and puts
// no call off in a forecast, until an answer settles the matter. Hold reports whether
// ReadyAt may now give an earlier time.
func (b *Binding) Hold(now, by meter.Time, ahead, own meter.Charge) bool {
	if ahead.Cost == 0 {
		b.noteSleeper(now, own)
	}
	if !slices.ContainsFunc(b.quotas, b.doubts) {
		return false
	}
	isLate := func(at meter.Time) bool { return at >= max(by, now+1) }
	onTrial := false
	for _, q := range b.quotas {
		at := b.readyAt(q, now, ahead, own)
		if at > now && ahead.Cost == 0 && b.isUnproven(q) {
			q.trial.delay.note(now, at, q.memory())
			q.trial.isOn = q.trial.isOn || q.isDelayLong() || q.tracker.lookalikes.suspects(now, q)
		}
		q.trial.isOn = q.trial.isOn || isLate(at)
		if soon := q.count.lowest().counted + countdown; q.doubtsUnit() && q.trial.last == 0 && soon+time.Second < by {
			q.trial.notBefore = max(q.trial.notBefore, soon) // so that one test settles the reset's unit too
		}
		onTrial = onTrial || b.tests(q)
	}
	return onTrial
}

// guessesTime reports whether q is enforced, but spaces calls by a guess that is due for a test.
// A throttle proves the count, and not the gap of a contest or the marks of a search.
func (q *quota) guessesTime(now meter.Time) bool {
	isDue := q.proof.verdict == enforced && q.proof.throttles == 0 && now >= q.trial.lastAt+retestAfter
	return isDue && (q.isContested(now) || q.blind())
}

// doubts reports whether it is a guess that q would throttle b's calls.
func (b *Binding) doubts(q *quota) bool {
	return b.isUnproven(q) || b.guesses(q) && (q.manyCredentials || len(q.endpoints) > 1 || q.sources > 1)
}

// isUnproven reports whether q has yet to throttle a call, for a resource like those of b's calls.
func (b *Binding) isUnproven(q *quota) bool {
	return q.proof.verdict == unproven || b.unreached != 0 && b.unreached>>slices.Index(b.quotas, q)&1 != 0
}

// tests reports whether b's calls go as tests of q.
func (b *Binding) tests(q *quota) bool { return q.trial.isOn && b.doubts(q) }

// testAt returns when the next test of that amount may go. Tests overdraw the quota by one
// call, which an honest quota answers with one throttle. A bucket may hide more than one call
// from us, so the overdraft grows by another for every two round trips that it survives.
func (q *quota) testAt(now meter.Time, amount float64) meter.Time {
	t := &q.trial
	if q.inFlight() == 0 || t.last == 0 {
		return max(now, t.notBefore)
	}
	overdraft := amount * float64((t.rounds+1)/2) // the next test waits for the first one's answer
	return max(now, t.notBefore, min(q.coveredAt(now, q.needs(amount)-overdraft), t.lastAt+q.tracker.timing.patience()))
}

// sendTest notes the departure of a test.
func (q *quota) sendTest(now meter.Time) {
	t := &q.trial
	seq := q.tracker.seq + 1
	if !t.isRunning {
		t.first = seq
	}
	t.last, t.lastAt, t.isRunning, q.lastSent = seq, now, true, now
}

func (q *quota) isTest(a *Answer) bool {
	return q.trial.last != 0 && q.trial.first <= a.Mark.seq && a.Mark.seq <= q.trial.last
}

// passTest notes a test that was accepted.
func (q *quota) passTest(now meter.Time, a *Answer, r *throttle.Quota) {
	t := &q.trial
	t.hasPassed = true
	if q.blind() {
		q.search = search{since: a.SentAt} // it had calls wait for longer than they need
	}
	isEmpty := float64(r.Remaining) < q.amount(a.Charge)
	if a.SentAt < t.roundAt || !isEmpty && q.rate == 0 {
		return // a test that found room in a window came after its reset, and overdrew nothing
	}
	t.rounds, t.empty, t.roundAt = t.rounds+1, t.empty+1, now
	if !isEmpty {
		t.empty = 0
	}
}

// failTest notes a throttle that q may have caused. If its count is always the same, any other
// limit explains that as well. So the next test waits until a limit on each second has passed.
func (q *quota) failTest(now meter.Time) {
	q.trial.empty = 0
	if q.mayBeStuck() {
		q.trial.notBefore = now + time.Second
	}
}
