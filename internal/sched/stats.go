package sched

import (
	"errors"
	"maps"
	"time"

	"github.com/sluice/sluice/internal/meter"
)

// Stats converts to queue.Stats, which documents it.
type Stats struct {
	Pattern                       string
	Queues, Waiting, InFlight     int
	Rate, LearnedRate             float64
	Paused, ExpectedWait, Latency time.Duration
	StoreDown                     bool

	Sent, Retries, Throttled, Abandoned                                   int64
	RefusedClosed, RefusedCost, RefusedFull, RefusedTooLate, RefusedStore int64
}

func (s *Stats) refused(reason error) {
	switch {
	case errors.Is(reason, ErrClosed):
		s.RefusedClosed++
	case errors.Is(reason, ErrCost):
		s.RefusedCost++
	case errors.Is(reason, ErrFull):
		s.RefusedFull++
	case errors.Is(reason, ErrTooLate):
		s.RefusedTooLate++
	default:
		s.RefusedStore++
	}
}

// add sums t's counts into s, and keeps the worse of each other figure.
func (s *Stats) add(t Stats) {
	s.Queues += t.Queues
	s.Waiting += t.Waiting
	s.InFlight += t.InFlight
	s.Rate, s.LearnedRate = slower(s.Rate, t.Rate), slower(s.LearnedRate, t.LearnedRate)
	s.Paused, s.ExpectedWait = max(s.Paused, t.Paused), max(s.ExpectedWait, t.ExpectedWait)
	s.Latency, s.StoreDown = max(s.Latency, t.Latency), s.StoreDown || t.StoreDown
	s.Sent += t.Sent
	s.Retries += t.Retries
	s.Throttled += t.Throttled
	s.Abandoned += t.Abandoned
	s.RefusedClosed += t.RefusedClosed
	s.RefusedCost += t.RefusedCost
	s.RefusedFull += t.RefusedFull
	s.RefusedTooLate += t.RefusedTooLate
	s.RefusedStore += t.RefusedStore
}

// slower returns the lower of two rates, where 0 means none.
func slower(a, b float64) float64 {
	if a == 0 || b == 0 {
		return a + b
	}
	return min(a, b)
}

// Stats returns a snapshot for each name, over all its keys. The counts of
// evicted queues stand under their pattern.
func (s *Set) Stats() map[string]Stats {
	s.slots.watch()
	s.mu.Lock()
	queues := s.queues.all()
	all := make(map[string]Stats, len(queues))
	maps.Copy(all, s.retired)
	s.mu.Unlock()
	for pattern, st := range all {
		st.Pattern = pattern
		all[pattern] = st
	}
	for _, q := range queues {
		gr, now := q.lock()
		st := all[q.name]
		st.Pattern = q.policy.Pattern
		st.add(q.statsLocked(now))
		all[q.name] = st
		gr.mu.Unlock()
	}
	return all
}

func (q *Queue) countsLocked() Stats {
	st := q.counts
	st.Sent += q.gate.sent
	return st
}

func (q *Queue) statsLocked(now meter.Time) Stats {
	st := q.countsLocked()
	st.Queues, st.Waiting, st.InFlight = 1, q.gate.waiting(), int(q.gate.inFlight())
	st.Rate, st.StoreDown = q.gate.meter.Limit().Rate(), q.remote != nil && q.remote.down != nil
	if q.book != nil {
		st.LearnedRate = q.book.Rate(now)
	}
	st.ExpectedWait = q.group.Load().root.expectedWait(now)
	for g := range q.gates() {
		st.add(Stats{
			LearnedRate: g.pace.Rate(), Paused: g.paused - now,
			ExpectedWait: g.expectedWait(now), Latency: g.latency.mean,
		})
	}
	for _, lanes := range q.lanes {
		for _, g := range lanes {
			st.ExpectedWait = max(st.ExpectedWait, g.expectedWait(now))
		}
	}
	return st
}

// expectedWait returns how long a call would wait behind all who wait at g.
func (g *gate) expectedWait(now meter.Time) time.Duration {
	var ahead meter.Charge
	if g.crowd != nil {
		for i := range g.crowd.ranks {
			ahead.Add(g.crowd.ranks[i].booked, 1)
		}
	}
	at, _ := g.estimate(now, ahead, meter.Charge{Cost: 1})
	return max(0, at-now)
}
