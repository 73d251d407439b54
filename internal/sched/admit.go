package sched

import (
	"slices"
	"time"

	"github.com/sluice/sluice/internal/meter"
)

// admitLocked seats w on its path, or returns why not. Only gates up to the level
// top may refuse it. A newcomer may be seated in a full queue, if makeRoomLocked
// can then push someone out.
func (gr *group) admitLocked(now meter.Time, w *waiter, p *path, top level, newcomer bool) *Refusal {
	if why := p.misfit(w.charge()); why != nil {
		return why
	}
	at, booked := gr.forecastLocked(now, w, p, top)
	for _, g := range p[queueLevel : top+1] {
		if g == nil || p.spare(now, g, newcomer && !w.retry) > 0 {
			continue
		}
		if newcomer && g.victim(w) != nil {
			break
		}
		// A round trip to the store is not a wait, so it takes no room.
		if !newcomer || p[queueLevel].q.remote == nil || at > now || !p.open(now, w.charge()) {
			return p.noRoom(now, g)
		}
		w.hasty = true
	}
	late := at >= w.latest(p)
	if at > now && (late || w.hasty) || late && (w.retry || !newcomer) {
		return w.tooLate(now, p, at)
	}
	w.hasty = w.hasty || late
	for _, g := range p {
		if g != nil {
			g.seat(w)
			g.book(w, booked&(1<<g.level) != 0)
		}
	}
	if w.asleep {
		gr.waiters.put(w)
	} else {
		gr.root.stepIn(w)
		gr.setExpiryLocked(now, w, p)
	}
	return nil
}

// makeRoomLocked refuses a waiter in favour of w, a newcomer that has to wait in
// a queue that it has overfilled.
func (gr *group) makeRoomLocked(now meter.Time, w *waiter, p *path) {
	for _, g := range p[queueLevel:] {
		if g == nil || p.spare(now, g, !w.retry) >= 0 {
			continue
		}
		if victim := g.victim(w); victim != nil {
			theirs := victim.path()
			gr.refuseLocked(now, victim, theirs.noRoom(now, g))
			return
		}
	}
}

// open reports whether c could pass every gate now, were nobody ahead.
func (p *path) open(now meter.Time, c meter.Charge) bool {
	for _, g := range p {
		if g != nil && !g.open(now, &c) {
			return false
		}
	}
	return true
}

// spare returns how many more calls g has room for. With running, a call whose
// leaky interval is still running takes a place.
func (p *path) spare(now meter.Time, g *gate, running bool) int {
	spare, route := g.capacity-g.waiting(), p[routeLevel]
	if running && spare <= 1 && (g.meter.Running(now) || g.level == queueLevel && route != nil && route.meter.Running(now)) {
		spare--
	}
	return spare
}

// A standee is a waiter between two seats.
type standee struct {
	*waiter
	q     *Queue
	route *Route
}

// standUpLocked unseats g's whole crowd, and returns it in order. The caller
// must refresh the gates that it leaves.
func (gr *group) standUpLocked(g *gate) []standee {
	all := make([]standee, 0, g.waiting())
	for _, w := range slices.Collect(g.members()) {
		p := gr.unseatLocked(w)
		s := standee{waiter: w, q: p[queueLevel].q}
		if p[routeLevel] != nil {
			s.route = p[routeLevel].route
		}
		all = append(all, s)
	}
	return all
}

// sitDownLocked admits standees again, and so refuses those that no longer fit.
func (gr *group) sitDownLocked(now meter.Time, all []standee, top level) {
	for _, s := range all {
		p := s.q.pathLocked(now, s.route)
		s.q.bindLocked(&p, s.subject)
		if why := gr.admitLocked(now, s.waiter, &p, top, false); why != nil {
			s.q.dropLaneLocked(p[quotaLevel])
			s.finish(&result{err: s.q.refusedLocked(why)})
		}
	}
}

// reviewLocked refuses the waiters that bad news has made too late. That takes
// time in proportion to their number, so under a long backlog it is rationed.
func (q *Queue) reviewLocked(now meter.Time) {
	const (
		cheap     = 64                    // waiters
		perWaiter = 20 * time.Microsecond // some twenty times what a review takes
	)
	gr, n := q.group.Load(), q.gate.waiting()
	if q.reviewDue = n > cheap && now < q.nextReview; q.reviewDue {
		q.choresLaterLocked(q.nextReview)
	} else {
		q.nextReview = now + time.Duration(n)*perWaiter
		gr.sitDownLocked(now, gr.standUpLocked(&q.gate), queueLevel)
	}
	q.refreshLocked(now)
}

// reviewIfTightLocked is reviewLocked for news that is common, and mostly harmless.
func (q *Queue) reviewIfTightLocked(now meter.Time) {
	for g := range q.gates() {
		if g.waiting() > 0 && g.expectedWait(now) >= q.group.Load().waiters.first().alarm-now {
			q.reviewLocked(now)
			return
		}
	}
}

// overtakes reports whether w, a member, goes ahead of a lower priority.
func (g *gate) overtakes(w *waiter) bool {
	return slices.ContainsFunc(g.crowd.ranks[:w.opts.rank()], func(r rank) bool { return len(r.shares) > 0 })
}
