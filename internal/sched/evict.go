package sched

import (
	"time"

	"github.com/sluice/sluice/internal/meter"
)

// keptQueues is how many idle queues stay, so that hosts called in rotation are
// not made anew each time.
const keptQueues = 1 << 14

type byRest struct{}

func (byRest) less(a, b *Queue) bool { return a.restAt < b.restAt }
func (byRest) place(q *Queue) *int32 { return &q.restPlace }

// transient reports whether traffic, not the settings, decides that q exists.
func (q *Queue) transient(p *Policy) bool { return p.Wildcard || q.key != "" }

// countable reports whether q counts against MaxQueues.
func (q *Queue) countable(p *Policy, limit meter.Limit) bool {
	for _, r := range p.Routes {
		if !r.Limit.IsZero() {
			return q.transient(p)
		}
	}
	return q.transient(p) && !limit.IsZero()
}

// enrolLocked makes q a candidate for eviction, or not, as its settings say.
func (s *Set) enrolLocked(q *Queue, p *Policy, limit meter.Limit) {
	s.unenrolLocked(q)
	if q.counted = q.countable(p, limit); q.counted {
		s.counted++
	}
	if q.restAt = 0; q.transient(p) {
		s.rests.put(q)
	}
}

func (s *Set) unenrolLocked(q *Queue) {
	if s.rests.drop(q); q.counted {
		q.counted = false
		s.counted--
	}
}

// evictLocked makes room for a new queue by dropping those longest at rest. New
// queues pay for it, so there is no sweeper.
func (s *Set) evictLocked(now meter.Time, most int) {
	const looks = 8 // a queue takes two: one to note when it will rest, and one then
	for i := 0; s.counted >= most || len(s.rests) >= keptQueues && i < looks; i++ {
		q := s.rests.first()
		if q.restAt > now {
			return
		}
		gr, _ := q.lock()
		at := q.restAtLocked(now, len(s.rests) >= most)
		if at <= q.restAt {
			q.gone.Store(true)
			counts := s.retired[q.policy.Pattern]
			counts.add(q.countsLocked())
			s.retired[q.policy.Pattern] = counts
			s.unenrolLocked(q)
			s.queues.remove(q)
		} else {
			q.restAt = at
			s.rests.put(q)
		}
		gr.mu.Unlock()
	}
}

// restAtLocked returns when q may be evicted, or when to ask again. What it has
// learned is worth keeping unless room is short.
func (q *Queue) restAtLocked(now meter.Time, short bool) meter.Time {
	const (
		whileBusy    = 100 * time.Millisecond
		whileLearned = 10 * time.Second
	)
	at, learned := max(q.lastSent, q.spentUntil), meter.Time(0)
	for g := range q.gates() {
		at, learned = max(at, g.paused, g.meter.RestAt(now)), max(learned, g.pace.RestAt())
	}
	if q.book != nil {
		learned = max(learned, q.book.RestAt())
	}
	if q.remote != nil && len(q.remote.tallies) > 0 {
		learned = meter.Never
	}
	if !short {
		at = max(at, min(learned, now+whileLearned))
	}
	if q.gate.waiting() > 0 || q.gate.inFlight() > 0 || q.remote != nil && q.remote.busy() {
		at = max(at, now+whileBusy)
	}
	return at
}
