package queue

import (
	"cmp"
	"context"
	"errors"
	"time"

	"github.com/sluice/sluice/internal/meter"
	"github.com/sluice/sluice/internal/outage"
	"github.com/sluice/sluice/internal/retry"
	"github.com/sluice/sluice/internal/scope"
)

// This file acts on failures. It joins the circuit breakers of package outage to the queue.

// interactiveOutageWait is the longest that an interactive call with no MaxWait waits for an outage to end.
const interactiveOutageWait = 2 * time.Second

// statusInternalError is the Status that a healthy downstream gives for an item that it cannot handle.
const statusInternalError = 500

// loneFailures is how many failures of one call may hold it: all but the last of its default attempts.
const loneFailures = retry.DefaultAttempts - 1

// loneCallers is the most calls in flight that are too few to show an outage within so many failures each.
const loneCallers = 3

// lateTests is how many calls may wait to be the next tests of an outage that is MaxPause old.
// lateTestWait is the time in which all of them are sent. A pool's calls are sent closer
// together, so more of those may wait.
const (
	lateTests    = 20
	lateTestWait = (lateTests + 1) * outage.MaxInterval
)

// failures is what one call has met, over all its attempts.
type failures struct {
	history  outage.History
	since    meter.Time // see outage.Failure
	tests    int        // the attempts that tested an outage, which MaxAttempts does not count
	inOutage bool       // the latest failure was part of one
}

// learnHealth acts on an outcome, adds its events to a list, and reports whether an outage has begun.
func (c *Call) learnHealth(ctx context.Context, now meter.Time, o *Outcome, events *eventList) (wentDown bool) {
	q, a := c.queue, &c.attempt
	c.failures.inOutage = false
	if q.health != nil && now >= q.health.Expires() && q.gate.waits == nil {
		q.health = nil
	}
	switch {
	case o.Result == ResultDone || o.Result == ResultThrottled:
		q.passedHealth(now, a, events)
		return false
	case o.Slow || errors.Is(o.Err, errNoAnswer) || q.wasCutShort(ctx, now, a, o):
		return false // it is a throttle, or the caller's own doing
	}
	q.counts.Failed++
	events.add(&Event{Kind: EventFailed, Status: o.Status, Err: o.plainErr()})
	if q.policy.NoLearning {
		return false
	}
	if q.callerGaveUp(ctx, now, o) && q.expectsTimeout(now, a) || q.overload != nil && q.overload.IsEmptyPoll(now, now-a.sentAt, a.id.whole()) {
		return false
	}

	if q.health == nil {
		q.health = &outage.Set{Pool: outage.Pool{Wait: defaultMaxWait, Attempts: retry.DefaultAttempts, Backoff: retry.PlainBackoff}}
	}
	f := &c.failures
	if f.history == 0 || a.heldBy == byOutage || a.heldBy == byRamp || a.testsOutage {
		f.since = a.sentAt
	}
	failure := outage.Failure{
		Call: a.id.whole(), Fingerprint: a.id.fingerprint, SentAt: a.sentAt, Stamp: a.outageStamp, Since: f.since, Silent: !q.hasAnswered,
		Unreached: o.wasUnreached(), NewItem: f.history == 0, Late: a.isTest && !a.testsOutage,
		Particular: o.Status == statusInternalError, Repeats: o.Retry && c.maxAttempts(o) > 1,
	}
	if c.failsAlone(o) {
		failure.Alone, o.lastTry = q.lone.judge(now, c.firstSent, q.passedAt, o)
	}
	isBatch := q.engine.deadline(ctx) == meter.Never && q.policy.boundsStall(c.opts, c.patience(ctx))
	if isBatch && failure.NewItem {
		failure.Batch = q.gate.waiting() + max(1, int(q.gate.inFlight()))
	}
	var opened outage.Change
	opened, f.inOutage = q.health.Failed(now, failure)
	f.history = f.history.Failed(a.testsOutage)
	if opened.Happened {
		events.add(&Event{Kind: EventDown, Scope: opened.Scope.String(), Status: o.Status, Err: o.plainErr()})
	}
	return opened.Happened
}

// failsAlone reports whether a call is about to run out of attempts in what may be an outage, with
// too few failures to show one. It is if the host used to answer, and has passed nothing since the first of them.
func (c *Call) failsAlone(o *Outcome) bool {
	q := c.queue
	if c.attemptsUsed() != loneFailures || !o.Retry || c.attempt.testsOutage {
		return false
	}
	return c.maxAttempts(o) > loneFailures && q.usual.samples > 0 && q.passedAt <= c.firstSent && q.gate.inFlight() <= loneCallers
}

// maxAttempts returns how many attempts the call may use, as of the outcome o.
func (c *Call) maxAttempts(o *Outcome) int {
	return cmp.Or(o.MaxAttempts, c.policy.MaxAttempts, retry.DefaultAttempts)
}

// loneCalls is what a queue remembers of the calls that have failed alone.
type loneCalls struct {
	heldAt meter.Time // when the latest was held, or 0 if a retry has ended an outage since
	since  meter.Time // when the first was sent, of those that have failed since a call passed
}

// judge decides about a call that fails alone. passedAt is when the last call to pass was sent.
//
// A bad URL looks the same as an outage, and to hold it costs the whole wait. So a 500 is not
// held. Nor is any other failure, once calls have passed while a held call still failed. Such a
// call has its last attempt when a client that only retries would, so as to lose no more than that.
func (l *loneCalls) judge(now, firstSent, passedAt meter.Time, o *Outcome) (hold bool, lastTry meter.Time) {
	hasMisled, followsFailure := l.heldAt > 0 && passedAt >= l.heldAt, l.since > passedAt
	if !followsFailure {
		l.since = firstSent
	}
	switch {
	case !hasMisled && o.Status != statusInternalError:
		l.heldAt = now
		return true, 0
	case followsFailure:
		return false, max(l.since+2*plainTime, firstSent+retry.PlainBackoff)
	case !hasMisled:
		return false, firstSent + plainTime
	}
	return false, 0
}

// passedHealth records that the downstream dealt with an attempt, if only to throttle it.
func (q *hostQueue) passedHealth(now meter.Time, a *attempt, events *eventList) {
	if q.health == nil || !a.identified {
		return
	}
	closed := q.health.Passed(now, a.sentAt, a.id.whole(), func(d outage.Door) { q.guessGates[guessKey{outage: d}].move(now) })
	if !closed.Happened {
		return
	}
	if a.isRetry { // a new call that passes may only have followed a bad item of the same resource
		q.lone.heldAt = 0
	}
	if q.throttles != nil && closed.Age >= outage.MaxInterval {
		q.throttles.paces.ForgetBusy(now, q.scopes(a.id)) // or one more 503 would start a pace at the rate of the tests
	}
	// The outage's timeouts would make the calls that it has held look too late for an answer.
	cmp.Or(a.route, &q.gate).latency, q.latencies = q.usual, scope.Table[*latency]{}
	if q.gate.waiting() > 0 {
		q.review(now) // or calls that have no time for the ramp would wait in its line
	}
	events.add(&Event{Kind: EventUp, Scope: closed.Scope.String(), Wait: closed.Age})
}

// wasUnreached reports whether an attempt never got to the downstream. A protocol may not have
// gone to the cost of proving that for a failed dial.
func (o *Outcome) wasUnreached() bool { return !o.acted() || retry.IsDialError(o.Err) }

// callerGaveUp reports whether an attempt ended in its caller's deadline or hang-up.
func (q *hostQueue) callerGaveUp(ctx context.Context, now meter.Time, o *Outcome) bool {
	return o.Err != nil && (ctx.Err() != nil || now >= q.engine.deadline(ctx) || errors.Is(o.Err, context.Canceled))
}

// expectsTimeout reports whether a healthy downstream may have left a unanswered, as with a long
// poll. For a safe call any later answer shows that. An unsafe one needs its own endpoint's
// record, since each one that hangs has an unknown outcome.
func (q *hostQueue) expectsTimeout(now meter.Time, a *attempt) bool {
	if a.id.Safe && q.hasAnswered && q.passedAt >= a.sentAt {
		return true
	}
	return q.overload != nil && q.overload.ExpectsTimeout(now, a.sentAt, a.id.whole())
}

// wasCutShort reports whether the caller gave up on an attempt too soon for that to say
// anything about the downstream.
func (q *hostQueue) wasCutShort(ctx context.Context, now meter.Time, a *attempt, o *Outcome) bool {
	if !q.callerGaveUp(ctx, now, o) {
		return false
	}
	const least = 100 * time.Millisecond // below which a delay may well be this process's own
	return now-a.sentAt < max(2*q.usual.bound(), least)
}

// tellHealth records a departure with the breakers.
func (q *hostQueue) tellHealth(now meter.Time, a *attempt) {
	age, isTest := q.health.Sent(now, outage.Call{Call: a.id.whole(), Safe: a.id.Safe, History: a.history}, &a.outageStamp, q.markOutageDoor)
	a.isTest = a.isTest || isTest
	// The tests of an old outage use attempts like any others, or one could be repeated for ever.
	a.testsOutage = isTest && age < q.policy.maxPause()
}

// untellHealth takes back tellHealth, for an attempt that did not leave after all.
func (q *hostQueue) untellHealth(now meter.Time, a *attempt) {
	if q.health != nil && a.identified {
		q.health.Unsent(now, a.sentAt, a.id.whole(), q.markOutageDoor)
	}
}

func (q *hostQueue) markOutageDoor(d outage.Door) { q.guessGates[guessKey{outage: d}].mark() }

// outageReadyAt is gate.readyAt for a breaker's gate. A forecast leaves the breaker out:
// the next test may pass, and to refuse at once would let a pool fail its whole job in a second.
func outageReadyAt(now meter.Time, d outage.Door, ask *query) (meter.Time, cause) {
	by := byOutage
	if d.DownSince() == meter.Never {
		by = byRamp
	}
	if ask.forecast {
		return now, by
	}
	return d.ReadyAt(now), by
}

// downSince returns when the outage began that holds calls at g, which may be nil. It
// returns meter.Never if there is none.
func (g *gate) downSince() meter.Time {
	if g == nil || g.guesses == nil {
		return meter.Never
	}
	return g.guesses.outage.DownSince()
}

// historyAt returns what w has been through, its wait included.
func (w *waiter) historyAt(now meter.Time) outage.History {
	if w.deadline != meter.Never && now-w.Arrival > (w.deadline-w.Arrival)/4 {
		return w.history | outage.Hurried
	}
	return w.history
}

// outageWaitEnds returns when w stops waiting for the outage that holds it, whatever
// else it has time for, and the setting that says so.
func (w *waiter) outageWaitEnds(p *path) (ends meter.Time, setting string) {
	since, q := p[guessLevel].downSince(), p.queue()
	if since == meter.Never {
		return meter.Never, ""
	}
	ends, setting = meter.Add(since, q.policy.maxPause()), SettingMaxPause
	door, isLate := p[guessLevel].guesses.outage, w.Arrival >= ends
	if isLate && w.isLateTest(p) {
		ends = w.Arrival + lateTestWait
	}
	if (w.history != 0 || isLate && !door.IsPaced()) && q.policy.boundsStall(w.opts, w.patience) {
		// A call that has failed returns that failure, so a refusal names this bound only after MaxPause.
		ends = min(ends, door.GivesWayAt(w.movedAt))
	}
	if at := w.Arrival + interactiveOutageWait; at < ends && w.patience == interactive && q.policy.boundsStall(w.opts, patient) {
		ends, setting = at, SettingMaxWait
	}
	// A call that left with no time for its answer would have an unknown outcome, where ErrDown is a known one.
	if at := w.deadline - min(q.usual.bound(), (w.deadline-w.Arrival)/2); at < ends && w.deadline != meter.Never {
		ends, setting = at, SettingDeadline
	}
	return ends, setting
}

// isLateTest reports whether w may wait to test an outage that is MaxPause old. If no call
// could, a pool would have the rest of its job refused between two tests.
func (w *waiter) isLateTest(p *path) bool {
	if w.history != 0 || w.patience == interactive || min(w.waitEnds(p), w.deadline) < w.Arrival+lateTestWait {
		return false
	}
	most := lateTests
	if w.isOfABatch(p.queue()) {
		most = max(most, p[guessLevel].guesses.outage.LateTests())
	}
	return w.hasJoined() || p[guessLevel].waiting() < most
}

// blameOutage completes the refusal of a waiter that has run out of time, if its downstream is down.
func (w *waiter) blameOutage(now meter.Time, p *path, why *Error) {
	q, g := p.queue(), p[guessLevel]
	if g.downSince() == meter.Never {
		// It may have been due to go as the next test.
		why.down = q.health != nil && q.health.IsTest(now, outage.Call{Call: w.identity(p).whole(), TimeLeft: meter.Never})
		return
	}
	w.heldBy, w.heldWidth = byOutage, g.widthOf(byOutage)
	why.HeldBy, why.Scope, why.down = w.heldBy.String(), w.heldWidth.String(), true
	ends, setting := w.outageWaitEnds(p)
	if ends >= min(w.waitEnds(p), w.lastChance(p)) {
		return
	}
	why.Setting, why.Value = setting, ""
	if setting == SettingMaxPause {
		why.Value = q.policy.maxPause().String()
	} else if setting != SettingDeadline {
		why.Value = interactiveOutageWait.String() + " in a server's handler"
	}
}

// mayHaveActed reports whether anything that the caller has asked for may have been acted on.
func (c *Call) mayHaveActed() bool {
	return c.acted || c.Follows != nil || c.opts.receipt != nil && c.opts.receipt.MaybeSent()
}
