package sched

import (
	"cmp"
	"slices"
	"strconv"
	"time"

	"github.com/sluice/sluice/internal/meter"
)

// admitLocked seats w on its path, or returns why not. Only gates up to the level
// top may refuse it. A newcomer may push another call out to make room.
func (gr *group) admitLocked(now meter.Time, w *waiter, p *path, top level, newcomer bool) *Refusal {
	if why := p.misfit(w.charge()); why != nil {
		return why
	}
	var victim *waiter
	for _, g := range p[queueLevel : top+1] {
		if g == nil || victim != nil || !p.full(now, g, newcomer) {
			continue
		}
		if victim = g.victim(w.opts); victim == nil {
			return p.noRoom(now, g)
		}
	}
	at, booked := gr.forecastLocked(now, w, p, top)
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
	if victim != nil {
		vp := victim.path()
		full := vp[queueLevel]
		if full.waiting() < full.capacity && vp[totalLevel] != nil {
			full = vp[totalLevel]
		}
		gr.refuseLocked(now, victim, vp.noRoom(now, full))
	}
	return nil
}

// full reports whether g has no room for one more. For a newcomer, a call whose
// leaky interval is still running takes a place.
func (p *path) full(now meter.Time, g *gate, newcomer bool) bool {
	spare := g.capacity - g.waiting()
	if spare != 1 || !newcomer {
		return spare <= 0
	}
	route := p[routeLevel]
	return g.meter.Running(now) || g.level == queueLevel && route != nil && route.meter.Running(now)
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

// refusal starts the account of why a call on this path is refused.
func (p *path) refusal(reason error, setting, value string) *Refusal {
	return &Refusal{
		Reason: reason, Setting: setting, Value: value,
		Host: p[queueLevel].q.name, Route: p[routeLevel].pattern(),
	}
}

// misfit refuses a charge that could never pass.
func (p *path) misfit(c meter.Charge) *Refusal {
	if c.Cost < 0 || c.Cost > meter.MaxAmount {
		return p.refusal(ErrCost, "WithCost", strconv.FormatInt(c.Cost, 10))
	}
	for _, u := range c.Units {
		if u.N < 0 || u.N > meter.MaxAmount {
			return p.refusal(ErrCost, "WithUnits", strconv.FormatInt(u.N, 10))
		}
	}
	for _, g := range p[routeLevel:] {
		if g != nil && !g.meter.Limit().Fits(c) {
			return p.refusal(ErrCost, g.limitName().String(), "")
		}
	}
	return nil
}

func (p *path) noRoom(now meter.Time, g *gate) *Refusal {
	why := p.refusal(ErrFull, "Capacity", strconv.Itoa(g.capacity))
	if g.level == totalLevel {
		why.Setting = "Total.Capacity"
	}
	var at meter.Time // when a place frees
	for _, g := range p {
		if g != nil {
			t, _ := g.estimate(now, meter.Charge{}, meter.Charge{Cost: 1})
			at = max(at, t)
		}
	}
	why.RetryAfter = p.retryAfter(now, at)
	return why
}

// tooLate refuses w, which could leave at the given time at best.
func (w *waiter) tooLate(now meter.Time, p *path, at meter.Time) *Refusal {
	wait := p[queueLevel].q.maxWait(w.opts)
	why := p.refusal(ErrTooLate, "MaxWait", wait.String())
	if wait == NoWait {
		why.Value = "NoWait"
	}
	if w.opts.MaxWait != 0 {
		why.Setting = "WithMaxWait"
	}
	if room := p.timed().latency.room(); w.deadline-room < meter.Add(w.arrival, wait) && w.deadline != meter.Never {
		why.Setting, why.Value = SettingDeadline, ""
		if room >= time.Millisecond {
			why.Value = "less " + room.Round(time.Millisecond).String() + " for the answer"
		}
	}
	why.HeldBy, why.RetryAfter = w.heldBy.String(), p.retryAfter(now, at)
	return why
}

// overdue refuses a seated waiter whose time has run out.
func (w *waiter) overdue(now meter.Time) *Refusal {
	p := w.path()
	at, _ := holderLocked(now, w, &p)
	return w.tooLate(now, &p, at)
}

// retryAfter turns the time at which a call could go into advice. If that hangs
// on an answer, the advice is how long answers take.
func (p *path) retryAfter(now, at meter.Time) time.Duration {
	if at > now && at != meter.Never {
		return at - now
	}
	return cmp.Or(p.timed().latency.mean, time.Second)
}
