package sched

import (
	"cmp"
	"context"
	"time"

	"github.com/sluice/sluice/internal/learn"
	"github.com/sluice/sluice/internal/meter"
)

// A Scope is whom an answer slows.
type Scope uint8

// SlowRoute means the queue for a call that has no route.
const (
	SlowNobody Scope = iota
	SlowRoute
	SlowQueue
)

// An Answer is what became of an attempt.
type Answer struct {
	Acted  bool // the downstream may have acted on it; if not, its units are refunded
	Heard  bool // the downstream answered
	Status int  // for events
	Slow   Scope
	After  time.Duration // how long to pause whom Slow names; 0 only drops the pace
	// Explained means that a spent quota accounts for Slow, so the pace stays.
	Explained bool
	Target    uint64 // a hash of what was called
	Readings  []learn.Reading
}

// Watched reports whether Answered needs to hear of a plain success. If not,
// Succeeded will do.
func (c *Call) Watched() bool { return c.ticket.watched || c.ticket.q.attentive.Load() }

// Succeeded reports a success that is not Watched. It takes no lock of the queue's.
func (c *Call) Succeeded() { c.unanswered = false }

// Answered tells the queue what became of the attempt.
func (c *Call) Answered(ctx context.Context, a *Answer) {
	t, q := &c.ticket, c.ticket.q
	c.unanswered = false
	var refund meter.Charge
	if !a.Acted {
		c.Options.Receipt.cleared(true)
		refund.Units = c.takeUnits()
	}
	if t.book == nil && c.Subject != nil && (len(a.Readings) > 0 || q.attentive.Load()) {
		t.source = q.set.hooks.Source(c.Subject, c.Route.pattern())
	}

	gr, now := q.lock()
	review := q.learnLocked(now, t, a, c.Attempts)
	refresh := t.endProbeLocked(true)
	if !a.Acted && len(refund.Units) > 0 {
		t.settleLocked(now, refund.Negated())
		refresh = true
	}
	if !a.Acted && t.capped {
		q.remote.noteUnbilled(t)
	}
	var event Event
	if a.Slow != SlowNobody {
		q.counts.Throttled++
		g := t.slowed(a)
		event = Event{Kind: EventThrottled, Status: a.Status, Wait: min(a.After, q.policy.maxPause()), LearnedRate: g.pace.Rate()}
		if g.pause(now, meter.Add(now, event.Wait)) {
			if review = true; q.remote != nil {
				q.remote.notePause(g)
			}
		}
	}
	switch {
	case q.gate.waiting() == 0:
	case review:
		q.reviewLocked(now)
	case refresh:
		q.refreshLocked(now)
	default: // the answer may have let a pace or a quota open sooner
		q.refreshLanesLocked(now, t.source.Credential)
		gr.refreshLocked(now, t.route)
		gr.refreshLocked(now, &q.gate)
	}
	stored := q.unlockAfterChange(gr, now)

	if a.Slow != SlowNobody {
		c.Emit(ctx, event)
	}
	awaitStore(ctx, stored)
}

// awaitStore waits until stored, which may be nil, is closed or ctx ends.
func awaitStore(ctx context.Context, stored <-chan struct{}) {
	if stored != nil {
		select {
		case <-stored:
		case <-ctx.Done():
		}
	}
}

// unlockAfterChange dispatches and unlocks. If there is news for the store, it
// returns a channel that is closed once the store has it or has failed, so that a
// process that exits next does not take the news with it.
func (q *Queue) unlockAfterChange(gr *group, now meter.Time) (stored <-chan struct{}) {
	defer gr.mu.Unlock()
	if q.remote != nil {
		stored = q.remote.flushLocked(now)
	}
	gr.dispatchLocked(now)
	return stored
}

// slowed returns the gate that a slows, or nil.
func (t *ticket) slowed(a *Answer) *gate {
	switch {
	case a.Slow == SlowNobody:
		return nil
	case a.Slow == SlowRoute && t.route != nil && t.q.routes[t.route.route] == t.route: // unless Update has removed it
		return t.route
	}
	return &t.q.gate
}

// learnLocked feeds an answer to all that learn from it, and reports whether
// waiters may now be too late.
func (q *Queue) learnLocked(now meter.Time, t *ticket, a *Answer, attempt int) (review bool) {
	// A call that was cut short shows only that the answer takes at least so long.
	if l := &cmp.Or(t.route, &q.gate).latency; a.Acted && (a.Heard || now-t.at > l.mean) {
		l.add(now - t.at)
	}
	if t.book != nil && t.book == q.book {
		q.marked--
	} else {
		t.mark = learn.Mark{}
	}
	if q.policy.NoLearning {
		return false
	}
	if q.book == nil && len(a.Readings) > 0 {
		q.book = learn.NewBook(q.policy.maxPause())
	}
	if q.book != nil {
		q.attentive.Store(true)
		review = q.book.Answered(now, learn.Answer{
			Source: t.source, Mark: t.mark, SentAt: t.at, Charge: t.charge, Rejected: !a.Acted,
			Unmarked: int(max(0, q.gate.inFlight()-q.marked-1)),
		}, a.Readings)
		if quota := q.book.Find(t.source); quota != nil {
			q.spentUntil = max(q.spentUntil, quota.ReadyAt(now, meter.Charge{}, meter.Charge{Cost: 1}))
		}
	}
	if !a.Heard || a.Explained {
		return review
	}
	for i, g := range [...]*gate{t.route, &q.gate} {
		throttled := g != nil && g == t.slowed(a)
		if throttled || g != nil && a.Slow == SlowNobody && g.pace.Active() {
			review = g.pace.Answered(now, learn.Outcome{
				Stamp: t.stamps[i], SentAt: t.at, Cost: t.charge.Cost, Target: a.Target,
				Attempt: attempt, Throttled: throttled, Hint: min(a.After, q.policy.maxPause()),
			}) || review
			q.attentive.Store(g.pace.Active() || q.learning())
		}
	}
	return review
}

// learning reports whether anything of q's wants to hear of every answer.
func (q *Queue) learning() bool {
	for g := range q.gates() {
		if g.pace.Active() {
			return true
		}
	}
	return q.book != nil
}

// endProbeLocked lets others follow, if t was the first call after a pause. If it
// was not sent after all, the next call takes its part.
func (t *ticket) endProbeLocked(sent bool) (was bool) {
	for _, g := range [...]*gate{t.route, &t.q.gate} {
		if g != nil && g.probing == t.at+probeWait {
			g.probing, g.untested, was = 0, !sent, true
		}
	}
	return was
}

// returnLocked undoes the charge of an attempt that will not be sent after all.
func (t *ticket) returnLocked(now meter.Time, retry bool) {
	q := t.q
	t.endProbeLocked(false)
	t.settleLocked(now, t.charge.Negated())
	q.learnLocked(now, t, &Answer{}, 0)
	if q.gate.done.Add(1); t.total != nil {
		t.total.done.Add(1)
	}
	if q.counts.Sent--; retry {
		q.counts.Retries--
	}
	if q.remote != nil {
		q.remote.flushLocked(now)
	}
	q.refreshLocked(now)
}

// Return gives back an attempt that was admitted but cannot be sent.
func (c *Call) Return() {
	c.unanswered, c.flying = false, false
	if r := c.Options.Receipt; r != nil {
		r.cleared(false)
		c.ticket.charge.Units = c.bill.takeUnits()
	}
	gr, now := c.Queue.lock()
	c.Attempts--
	c.ticket.returnLocked(now, c.Attempts > 0)
	c.Queue.unlockAfterChange(gr, now)
}
