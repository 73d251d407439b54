package queue

import (
	"context"
	"time"

	"github.com/sluice/sluice/internal/meter"
)

// The default wait bounds a stall, and not a backlog. It counts from the last time that
// a call of the waiter's priority left the gate that holds the waiter. This file keeps
// that time, and foresees stalls. If a store applies the gate's limit, the calls of every
// process count: each turn says when that line last moved, and when it next can.

// A patienceKind says how long a call with no MaxWait may wait.
type patienceKind uint8

const (
	// patient is for a call that waits for as long as its queue moves.
	patient patienceKind = iota
	// perishable is for a call that goes stale, such as one that is signed with a time.
	// Its default wait counts from its arrival.
	perishable
	// interactive is for a call that someone is waiting for. It is perishable, and its
	// attempts are not spread out.
	interactive
)

// patience returns how patient the call is.
func (c *Call) patience(ctx context.Context) patienceKind {
	ask := c.queue.engine.patience
	if ask == nil {
		return patient
	}
	isAwaited, goesStale := ask(ctx, c.Request)
	switch {
	case isAwaited:
		return interactive
	case goesStale:
		return perishable
	}
	return patient
}

// waitsFrom returns the time from which a call's MaxWait counts, if its queue last moved
// at movedAt.
func (p *Policy) waitsFrom(o *options, patience patienceKind, arrival, movedAt meter.Time) meter.Time {
	if !p.boundsStall(o, patience) {
		return arrival
	}
	return movedAt
}

// boundsStall reports whether a call's wait is bounded only by a stall.
func (p *Policy) boundsStall(o *options, patience patienceKind) bool {
	return patience == patient && o.maxWait == 0 && p.MaxWait == 0
}

// isOfABatch reports whether only a stall bounds w's wait, with no deadline either.
func (w *waiter) isOfABatch(q *hostQueue) bool {
	return w.deadline == meter.Never && q.policy.boundsStall(w.opts, w.patience)
}

// lastMove returns when w's queue last moved.
func (w *waiter) lastMove() meter.Time {
	g := w.Resource(w.holder.layer())
	if g == nil {
		return w.movedAt
	}
	return max(w.movedAt, g.lastMove(w.opts))
}

// lastMove returns when g last moved for calls with these options. A gate of guesses lasts only while
// calls wait there, and those under one guess wait at many. So the guesses keep the time themselves.
func (g *gate) lastMove(o *options) meter.Time {
	priority := o.class().Priority
	at := g.scope.MovedAt(int(o.priority))
	if g.waits != nil {
		at = max(at, g.waits.movedAt[priority])
	}
	if g.guesses != nil && g.queue.gate.waits != nil {
		at = max(at, min(g.guesses.servedAt(), g.queue.gate.waits.leftAt[priority]))
	}
	return at
}

// bounds returns, for a store, how long w can wait, and how long its line may stand still.
// That is 0 if w's wait does not depend on it.
func (w *waiter) bounds(now meter.Time, p *path) (within, stall time.Duration) {
	if !p.queue().policy.boundsStall(w.opts, w.patience) {
		return max(0, w.leaveBy(p)-now-1), 0
	}
	outageEnds, _ := w.outageWaitEnds(p)
	return max(0, min(w.lastChance(p), outageEnds)-now-1), defaultMaxWait
}

// rechecksAt returns when to ask a store whether w's line has moved in other processes, or 0
// if there is no need. That leaves time for one round trip before w would be refused.
func (w *waiter) rechecksAt(p *path) meter.Time {
	q := p.queue()
	if q.store == nil || !q.policy.boundsStall(w.opts, w.patience) {
		return 0
	}
	return w.waitEnds(p) - min(q.engine.link.Timeout(), defaultMaxWait/10)
}

// recheckLine has the store asked, if that is due. A process that waits for its turn hears nothing otherwise.
func (w *waiter) recheckLine(now meter.Time, p *path) {
	due := w.rechecksAt(p)
	if due == 0 || now < due {
		return
	}
	for _, g := range p {
		if g.storeScope() != nil && g.queue.store.client.Recheck(g.scope, due) {
			g.queue.markAll()
		}
	}
}

// setHolder notes that the gate at a level is the one that holds w.
func (w *waiter) setHolder(l level) {
	w.movedAt = w.lastMove()
	w.holder = l
}

// move notes that g, which may be nil, moved for every priority at the given time.
func (g *gate) move(at meter.Time) {
	if g == nil || g.waits == nil {
		return
	}
	for priority, before := range g.waits.movedAt {
		g.waits.movedAt[priority] = max(before, at)
	}
	g.mark()
}

// sharing is the evidence that calls under different holds spend one allowance, and so are one line.
// Held calls then pass, but never while a hint says that nothing is to be had.
type sharing struct {
	hintedFrom, hintedTo meter.Time // the latest hint surely runs between these
	// The latest held call to pass between hints counts until sharedTo, and the latest during one until apartTo.
	sharedTo, apartTo meter.Time
}

func (s *sharing) throttle(now meter.Time, a *attempt, hint time.Duration) {
	if ends := a.sentAt + hint - time.Second; ends > max(s.hintedTo, now) { // a hint is rounded up
		s.hintedFrom, s.hintedTo = now, ends
	}
}

func (s *sharing) pass(a *attempt) {
	switch {
	case a.heldBy != byPause && a.heldBy != byPace && a.heldBy != byQuota:
	case s.hintedFrom <= a.sentAt && a.sentAt < s.hintedTo:
		s.apartTo = a.sentAt + defaultMaxWait
	default:
		s.sharedTo = a.sentAt + defaultMaxWait
	}
}

func (s *sharing) isShown(now meter.Time) bool { return s.apartTo <= now && now < s.sharedTo }

// willStall reports whether w, which has not joined g yet, is sure to meet a stall there.
// It can leave at the given time at best, behind the backlog ahead.
func (w *waiter) willStall(now, at meter.Time, p *path, g *gate, ahead meter.Charge) bool {
	var above meter.Charge
	from := max(w.movedAt, g.lastMove(w.opts))
	if g.waits != nil {
		g.waits.Above(w.opts.class().Priority, &above)
	}
	if w.nextMove(now, p, g, above)-from >= defaultMaxWait {
		return true
	}
	if ahead.Cost <= above.Cost {
		return false
	}
	// The call just ahead of w is taken to be like it.
	var before meter.Charge
	before.Add(ahead, 1)
	before.Add(w.Charge(), -1)
	if g.scope != nil && (!w.backingOff || at > w.alarmAt) {
		at = w.nextMove(now, p, g, ahead) // other processes' calls fill the time until its turn
	}
	return before.Cost >= 0 && at-w.nextMove(now, p, g, before) >= defaultMaxWait
}

// nextMove is forecastAt as if w's process were first in the store's line.
func (w *waiter) nextMove(now meter.Time, p *path, g *gate, ahead meter.Charge) meter.Time {
	at, _ := w.ownForecastAt(now, p, g, ahead)
	if g.scope == nil {
		return at
	}
	s := g.queue.store
	return max(at, s.client.NextMove(now, g.scope, ahead, s.call(w, p)))
}
