package sched

import (
	"time"

	"github.com/sluice/sluice/internal/learn"
	"github.com/sluice/sluice/internal/meter"
)

// A ticket is what an attempt was charged as it left.
type ticket struct {
	q            *Queue
	route, total *gate
	at           meter.Time
	charge       meter.Charge
	stamps       [2]learn.Stamp // the route's and the queue's
	source       learn.Source
	book         *learn.Book // the one that was told, if any
	mark         learn.Mark
	storedAt     int64 // the store's time of its grant, in Unix nanoseconds; 0 if none
	heldBy       hold
	watched      bool // its answer is to be timed and read
	capped       bool // it counts against a cap
	slotted      bool // it holds a MaxInFlight slot
}

// Answers are timed, and searched for quotas until one is found, at this pace at
// most. Only traffic of over 10,000 calls a second is sampled.
const (
	watchEvery = 100 * time.Microsecond
	watchBurst = 256 * watchEvery
)

// spendLocked charges t.charge to every gate at once, and fills in t.
func (q *Queue) spendLocked(now, since meter.Time, p *path, retry bool, t *ticket) {
	t.q, t.route, t.total, t.at = q, p[routeLevel], p[totalLevel], now
	for l := routeLevel; l < levels; l++ {
		g := p[l]
		if g == nil {
			continue
		}
		if g.spend(now, since, t.charge) {
			t.watched = true
		}
		if l != totalLevel {
			t.stamps[l-routeLevel] = g.pace.Sent(now, since, t.charge.Cost)
		}
		t.slotted = t.slotted || g.slots.Load() > 0
	}
	if q.book != nil {
		t.book, t.mark, t.watched = q.book, q.book.Sent(now, t.source, t.charge), true
		q.marked++
	}
	if q.watchDebt < now+watchBurst {
		q.watchDebt, t.watched = max(q.watchDebt, now)+watchEvery, true
	}
	if q.lastSent = now; retry {
		q.counts.Retries++
	}
}

// settleLocked corrects what t was charged. The caller must then refresh the queue.
func (t *ticket) settleLocked(now meter.Time, delta meter.Charge) {
	q := t.q
	q.gate.meter.Settle(now, t.at, delta)
	if t.route != nil {
		t.route.meter.Settle(now, t.at, delta)
	}
	if t.total == q.group.Load().root {
		t.total.meter.Settle(now, t.at, delta)
	}
	if q.remote != nil {
		q.remote.noteSettlement(t.route, t.storedAt, delta)
	}
}
