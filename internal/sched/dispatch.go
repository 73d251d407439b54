package sched

import (
	"sync"
	"time"

	"github.com/sluice/sluice/internal/meter"
)

// A group is the gates and waiters that one mutex and one timer cover.
type group struct {
	mu      sync.Mutex
	root    *gate
	set     *Set
	alarms  ranking[*alarm, byTime]
	waiters lineup[byAlarm] // all of them
	timer   *time.Timer
	timerAt meter.Time   // Never unless the timer is armed
	sum     meter.Charge // scratch space
}

// An alarm wakes a gate's line, or has a queue do its chores.
type alarm struct {
	at    meter.Time
	place int32
	gate  *gate
	queue *Queue
}

type byTime struct{}

func (byTime) less(a, b *alarm) bool { return a.at < b.at }
func (byTime) place(a *alarm) *int32 { return &a.place }

func (gr *group) setAlarmLocked(a *alarm, at meter.Time) {
	if a.at = at; at == meter.Never {
		gr.alarms.drop(a)
	} else {
		gr.alarms.put(a)
	}
}

// wakeUp is the part of meter.CatchUp that is left for a released goroutine to start
// running, so that the bound holds where the downstream sees it too.
const wakeUp = 500 * time.Microsecond

// dispatchLocked releases every call that can leave now, and arms the timer for
// the next event. Whatever changes a gate or a crowd ends by calling it.
func (gr *group) dispatchLocked(now meter.Time) {
	// Had the timer been punctual, these calls would have left when it was due.
	due := max(min(gr.timerAt, now), now-meter.CatchUp+wakeUp)
	next := meter.Never
	gr.ringLocked(now)
	for {
		w := gr.root.front()
		if w == nil {
			break
		}
		q := w.queue()
		p := q.rebindLocked(now, w)
		if gr.expireLocked(now, w, &p) {
			continue
		}
		at, g, shut := holderLocked(now, w, &p)
		stuck := shut && w.hasty
		if at > now && g == gr.root && !stuck {
			next = at
			break
		}
		switch {
		case stuck:
			gr.refuseLocked(now, w, w.tooLate(now, &p, at))
		case at > now:
			gr.parkLocked(now, w, g)
		case q.remote != nil:
			q.remote.dispatchLocked(now, due, w, &p)
		default:
			q.releaseLocked(now, due, w, &p, 0)
		}
	}
	gr.armLocked(now, next)
}

// ringLocked attends to the alarms that are due.
func (gr *group) ringLocked(now meter.Time) {
	for w := gr.waiters.first(); w != nil && w.alarm <= now; w = gr.waiters.first() {
		p := w.path()
		if gr.expireLocked(now, w, &p) {
			continue
		}
		if w.asleep {
			w.asleep = false
			p[queueLevel].book(w, true)
			gr.root.stepIn(w)
		}
		gr.setExpiryLocked(now, w, &p)
	}
	for a := gr.alarms.first(); a != nil && a.at <= now; a = gr.alarms.first() {
		if gr.alarms.drop(a); a.gate != nil {
			gr.refreshLocked(now, a.gate)
		} else {
			a.queue.choresLocked(now)
		}
	}
}

func (gr *group) setExpiryLocked(now meter.Time, w *waiter, p *path) {
	w.alarm = max(w.latest(p), now+1)
	gr.waiters.put(w)
}

// expireLocked refuses w if it is too late to leave now. A call that has only
// just come has not waited, and so is not late.
func (gr *group) expireLocked(now meter.Time, w *waiter, p *path) bool {
	if now < w.latest(p) || now == w.arrival {
		return false
	}
	gr.refuseLocked(now, w, w.overdue(now))
	return true
}

// holderLocked returns the gate that holds w longest, and until when. shut reports
// whether w waits for more than its turn and a store's answer.
func holderLocked(now meter.Time, w *waiter, p *path) (at meter.Time, holder *gate, shut bool) {
	at, cause := now, notHeld
	for _, g := range p {
		if g == nil {
			continue
		}
		t, by := g.readyFor(now, w)
		shut = shut || t > now && by != byStore
		// A gate that has a line takes calls from it alone, or they would be overtaken.
		if c := g.crowd; g != p.root() && c.offer != w {
			if c.offer != nil {
				t = max(t, now+1)
			} else if g.front() != nil {
				t = max(t, now+1, c.wake.at)
			}
		}
		if t > now && t >= at {
			at, holder, cause = t, g, by
		}
	}
	// The last few moments of a long wait do not explain it.
	if w.heldBy == notHeld || at-now > now-w.arrival {
		w.heldBy = cause
	}
	return at, holder, shut
}

// readyFor is readyAt for a waiter, whom a store may hold too.
func (g *gate) readyFor(now meter.Time, w *waiter) (meter.Time, hold) {
	at, by := g.readyAt(now, w.charge())
	if r := w.queue().remote; r != nil {
		return r.readyFor(now, g, w, at, by)
	}
	return at, by
}

// parkLocked moves w from the line that it stands in to that of g, which holds it.
func (gr *group) parkLocked(now meter.Time, w *waiter, g *gate) {
	p := w.path()
	p[w.line].stepOut(w)
	g.stepIn(w)
	g.book(w, true)
	// It still counts at a wider gate if that, and not g, is what will keep it longest.
	wait := g.expectedWait(now)
	if _, by := g.readyAt(now, w.charge()); by == bySlots || by == byPause {
		wait = meter.Never
	}
	for _, wider := range p[g.level+1:] {
		if wider != nil {
			wider.book(w, wider.expectedWait(now) >= wait)
			if wider.crowd.offer == w {
				wider.crowd.offer = nil
				gr.refreshLocked(now, wider)
			}
		}
	}
	// An earlier offer comes back too. It may be of a lower priority than w, and
	// while it starved at the root nobody else would be offered.
	offer := g.crowd.offer
	if g.crowd.offer = nil; offer != nil && offer != w {
		gr.parkLocked(now, offer, g)
	} else {
		gr.refreshLocked(now, g)
	}
}

// refreshLocked looks at a gate anew. It offers the first of its line to the root
// if that can pass, and otherwise sets its alarm.
func (gr *group) refreshLocked(now meter.Time, g *gate) {
	if g == nil || g.crowd == nil {
		return
	}
	c, at := g.crowd, meter.Never
	if c.size == 0 {
		g.crowd = nil
		if g.q != nil {
			g.q.vacatedLocked(now, g)
		}
	} else if w := g.front(); w != nil && g != gr.root && c.offer == nil {
		if at, _ = g.readyFor(now, w); at <= now {
			g.stepOut(w)
			gr.root.stepIn(w)
			c.offer, at = w, meter.Never
		}
	}
	gr.setAlarmLocked(&c.wake, at)
}

// releaseLocked charges w and lets it go.
func (q *Queue) releaseLocked(now, due meter.Time, w *waiter, p *path, storedAt int64) {
	r := results.Get().(*result)
	r.policy, r.ticket.charge, r.ticket.heldBy, r.ticket.storedAt = q.policy, w.charge(), w.heldBy, storedAt
	r.ticket.capped = storedAt != 0 && p.capped()
	if q.book != nil {
		r.ticket.source = q.set.hooks.Source(w.subject, p[routeLevel].pattern())
	}
	q.spendLocked(now, max(due, w.arrival), p, w.retry, &r.ticket)
	for _, g := range p {
		if g != nil {
			g.serve(w)
		}
	}
	q.group.Load().removeLocked(now, w)
	w.finish(r)
}

func (gr *group) refuseLocked(now meter.Time, w *waiter, why *Refusal) {
	q := w.queue()
	gr.removeLocked(now, w)
	w.finish(&result{err: q.refusedLocked(why)})
}

func (w *waiter) finish(r *result) {
	w.result = r
	close(w.woken)
}

// removeLocked takes w out of everything, and lets its gates move on.
func (gr *group) removeLocked(now meter.Time, w *waiter) {
	for _, g := range gr.unseatLocked(w) {
		gr.refreshLocked(now, g)
	}
}

func (gr *group) unseatLocked(w *waiter) path {
	p := w.path()
	for _, g := range p {
		if g != nil {
			g.unseat(w)
		}
	}
	gr.waiters.drop(w)
	return p
}

// keptPlaces is how much room for waiters an idle group keeps. A backlog's worth is let go.
const keptPlaces = 256

// armLocked sets the timer for the earliest of next and the alarms.
func (gr *group) armLocked(now, next meter.Time) {
	if a := gr.alarms.first(); a != nil {
		next = min(next, a.at)
	}
	if w := gr.waiters.first(); w != nil {
		next = min(next, w.alarm)
	} else if cap(gr.waiters.run)+cap(gr.waiters.rest) > keptPlaces {
		gr.waiters = lineup[byAlarm]{}
	}
	switch {
	case next == gr.timerAt:
	case next == meter.Never:
		gr.timer.Stop()
	case gr.timer == nil:
		gr.timer = time.AfterFunc(next-now, gr.tick)
	default:
		gr.timer.Reset(next - now)
	}
	gr.timerAt = next
}

func (gr *group) tick() {
	gr.mu.Lock()
	defer gr.mu.Unlock()
	if gr.root != nil {
		gr.dispatchLocked(gr.set.now())
	}
}
