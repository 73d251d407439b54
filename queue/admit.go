package queue

import (
	"slices"
	"time"

	"github.com/sluice/sluice/internal/meter"
)

// This file decides who may wait, and who is refused for want of room or time.

// enter admits a new waiter, or returns why it is refused. The waiter may have left,
// or have been refused after all, by the time that enter returns nil.
func (q *hostQueue) enter(now meter.Time, w *waiter, p *path) *Error {
	gr := q.group.Load()
	if why := gr.admit(now, w, p, totalLevel, true); why != nil {
		if q.store != nil {
			q.store.listenAll(now) // or a queue that refuses every call would never hear that it need not
		}
		return why
	}
	w.woken = make(chan struct{})
	if q.store != nil {
		q.store.arrived(now, w, p)
	}
	gr.dispatch(now)
	if w.ending != nil {
		return nil
	}
	joined := w.path()
	switch {
	case !w.noWait:
		gr.makeRoom(now, w, &joined)
		if q.gate.waits.HasBelow(w.opts.class().Priority) {
			q.reviewIfTight(now, &joined)
		}
	case q.store != nil && joined.isOpen(now, w.Charge()) && w.waitsForTrip(): // a round trip is not a wait
	default:
		gr.refuse(w, w.overdue(now))
	}
	return nil
}

// admit has w join the gates of its path, or returns why not. Only gates up to the
// level top may refuse it. A new waiter may join a full queue, if makeRoom can then
// refuse another in its place.
func (gr *group) admit(now meter.Time, w *waiter, p *path, top level, isNew bool) *Error {
	p.queue().addGuessGate(now, w, p)
	f := gr.forecast(now, w, p, top)
	if why := w.check(now, &f, p, top, isNew); why != nil {
		p[guessLevel].blameGuesses()
		p.queue().dropGuessGate(p[guessLevel])
		return why
	}
	for _, g := range p {
		if g != nil {
			g.join(gr, w, f.counts[g.level])
		}
	}
	if w.backingOff {
		gr.waiters.Put(w)
	} else {
		gr.root.waits.Enqueue(&w.Entry)
		gr.setExpiry(now, w, p)
	}
	return nil
}

// check returns why w may not wait. A new
// call that has no room or time to wait, but might leave at once, is marked noWait.
func (w *waiter) check(now meter.Time, f *forecast, p *path, top level, isNew bool) *Error {
	at, late := f.at, f.late
	for _, g := range p[queueLevel : top+1] {
		if g == nil || p.room(now, g, isNew && !w.Retry) > 0 {
			continue
		}
		if isNew && p.victim(now, g, w) != nil {
			break
		}
		// A round trip to the store is not a wait, so it takes no room.
		if !isNew || p.queue().store == nil || at > now || !p.isOpen(now, w.Charge()) {
			return w.noRoom(now, p, g)
		}
		w.noWait = true
	}
	if at > now && (late || w.noWait) || late && (w.Retry || !isNew) {
		return w.tooLate(now, p, at)
	}
	if isNew && !w.backingOff && w.willYield(now, at, p) {
		return w.outOfRoom(now, p, at)
	}
	w.noWait = w.noWait || late
	return nil
}

// A detached waiter has been removed from its gates, to be admitted again after a
// change of settings or bad news.
type detached struct {
	*waiter
	from  *hostQueue
	route *Route
}

// detachAll removes all of g's waiters from their gates, and returns them in order.
func (gr *group) detachAll(g *gate) []detached {
	if g.waits == nil {
		return nil
	}
	all := make([]detached, 0, g.waiting())
	for _, w := range slices.Collect(g.waits.All()) {
		p := gr.remove(w)
		all = append(all, detached{w, p.queue(), p.route()})
	}
	return all
}

// readmit admits detached waiters again, and so refuses those that no longer fit.
func (gr *group) readmit(now meter.Time, all []detached, top level) {
	for _, d := range all {
		p := d.from.path(now, d.route)
		why := p.misfit(d.Charge())
		if why == nil {
			why = gr.admit(now, d.waiter, &p, top, false)
		}
		if why != nil {
			d.from.turnDown(d.waiter, why)
		}
	}
}

// review refuses the waiters that bad news has made too late. That takes time in
// proportion to their number, so under a long backlog reviews are spaced out.
func (q *hostQueue) review(now meter.Time) {
	const (
		cheap     = 64                    // waiters
		perWaiter = 20 * time.Microsecond // keeps reviews to a small part of the time
	)
	gr, n := q.group.Load(), q.gate.waiting()
	q.reviewDue = n > cheap && now < q.nextReview
	if q.reviewDue {
		q.scheduleUpkeep(q.nextReview)
		q.markAll()
		return
	}
	q.nextReview = now + time.Duration(n)*perWaiter
	gr.readmit(now, gr.detachAll(&q.gate), q.gate.level)
}

// reviewIfTight is review for news that is common, and mostly harmless. It concerns the gates of p alone.
func (q *hostQueue) reviewIfTight(now meter.Time, p *path) {
	for _, g := range p[routeLevel : queueLevel+1] {
		if g != nil && g.waiting() > 0 && g.expectedWait(now) >= q.group.Load().waiters.First().alarmAt-now {
			q.review(now)
			return
		}
	}
}
