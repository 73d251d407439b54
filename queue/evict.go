package queue

import (
	"slices"
	"time"

	"github.com/sluice/sluice/internal/meter"
)

// keptQueues is how many idle queues stay, so that hosts that are called in rotation
// are not set up again each time.
const keptQueues = 1 << 14

// keptSpentQueues is how many stay before even those with a spent quota are evicted.
const keptSpentQueues = keptQueues + keptQueues/8

type byIdle struct{}

func (byIdle) Less(a, b *hostQueue) bool { return a.idleAt < b.idleAt }
func (byIdle) Index(q *hostQueue) *int32 { return &q.idleIndex }

// isTransient reports whether traffic, and not the settings, decides that q exists.
func (q *hostQueue) isTransient(p *Policy) bool { return p.Wildcard || q.key != "" }

// countsAgainstMax reports whether q counts against MaxQueues. A queue with no limit
// does not, since to evict it loses nothing that was configured.
func (q *hostQueue) countsAgainstMax(p *Policy, limit meter.Limit) bool {
	hasLimit := func(r *Route) bool { return !meter.Unbox(r.Limit).IsZero() }
	return q.isTransient(p) && (!limit.IsZero() || slices.ContainsFunc(p.Routes, hasLimit))
}

// enrol makes q a candidate for eviction, or not, as its settings say. It needs e.mu.
func (e *Engine) enrol(q *hostQueue, p *Policy, limit meter.Limit) {
	isBounded := q.countsAgainstMax(p, limit)
	if q.idleIndex > 0 && q.idleAt == 0 && q.isTransient(p) && q.bounded == isBounded {
		return // to move it in the heap would load a dozen other queues
	}
	e.unenrol(q)
	q.bounded, q.idleAt = isBounded, 0
	if q.bounded {
		e.bounded++
	}
	if q.isTransient(p) {
		e.evictable.Put(q)
	}
}

func (e *Engine) unenrol(q *hostQueue) {
	e.evictable.Remove(q)
	if q.bounded {
		q.bounded = false
		e.bounded--
	}
}

// evictIdle makes room for a new queue by dropping those that have been idle longest.
// New queues pay for that, so nothing runs in the background. It needs e.mu.
func (e *Engine) evictIdle(now meter.Time, most int) {
	const looks = 8 // a queue takes two: one to note when it will be idle, and one to evict it
	for i := 0; e.bounded >= most || len(e.evictable) >= keptQueues && i < looks; i++ {
		q := e.evictable.First()
		if q.idleAt > now {
			return
		}
		gr, locked := q.lock()
		at := q.evictableAt(now, len(e.evictable), most)
		if at <= q.idleAt {
			q.evicted.Store(true)
			counts := e.evicted[q.policy.Pattern]
			counts.add(q.counters())
			e.evicted[q.policy.Pattern] = counts
			e.unenrol(q)
			e.all.Remove(q)
			e.leaveOverall(q.overall)
			e.queues.Delete(queueID{q.name, q.key}.mapKey())
		} else {
			q.idleAt = at
			e.evictable.Put(q)
		}
		gr.unlock(locked)
	}
}

// evictableAt returns when q may be evicted, or when to ask again. There are so many
// queues, and room for most. What q has learned is worth keeping unless room is short,
// but for a quota that is not spent: the next answer will tell of that again.
func (q *hostQueue) evictableAt(now meter.Time, queues, most int) meter.Time {
	const (
		whileBusy    = 100 * time.Millisecond
		whileLearned = 10 * time.Second
	)
	at, learned := q.lastSent, meter.Time(0)
	for g := range q.gates() {
		at = max(at, g.pausedUntil, g.meter.RestAt(now))
		if g.scope != nil && g.scope.HasTallies() {
			learned = meter.Never
		}
	}
	if t := q.throttles; t != nil {
		at, learned = max(at, t.holds.HoldsTo()), max(learned, t.expires())
	}
	if q.health != nil {
		learned = max(learned, q.health.Expires())
	}
	if q.learnedConcurrency(now) > 0 {
		learned = max(learned, q.overload.Expires())
	}
	if o := q.overall; o != nil && o.keys == 1 {
		at = max(at, o.evictableAt(now, queues, most))
	}
	switch {
	case queues < min(keptSpentQueues, most):
		at = max(at, min(q.quotaSpentUntil, now+whileLearned))
	case queues < keptSpentQueues && q.quotaSpentUntil > now && now-q.idleAt > time.Second:
		// A guess is no reason to refuse a new queue, so q only goes behind the other idle ones.
		at = max(at, now)
	}
	if queues < most {
		at = max(at, min(learned, now+whileLearned))
	}
	if q.gate.waiting() > 0 || q.gate.inFlight() > 0 || q.store != nil && q.store.busy(now) {
		at = max(at, now+whileBusy)
	}
	return at
}
