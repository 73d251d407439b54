package queue

import (
	"cmp"
	"errors"
	"maps"
	"slices"
	"time"

	"github.com/sluice/sluice/internal/meter"
)

// Stats is a snapshot of a queue, or of a host. For a host with keys, counts are
// summed over its queues, and rates and times are those of the worst.
type Stats struct {
	// Pattern is the key of Config.Hosts that governs the host, "*" if none does,
	// or a Queue's Name.
	Pattern string
	// Queues is how many queues this covers. Waiting and InFlight count calls now.
	Queues, Waiting, InFlight int
	// Rate is the configured calls a second, and LearnedRate what quota headers
	// or 429s have shown. Zero means none.
	Rate, LearnedRate float64
	// LearnedConcurrency is how many calls an overloaded downstream is sent at once. Zero means no bound.
	LearnedConcurrency int
	// Paused is what is left of a pause, manual or not. ExpectedWait is how long a call would
	// wait behind all that wait now. Latency is the recent mean time to an answer.
	Paused, ExpectedWait, Latency time.Duration
	// HeldBy says what holds calls now. It is one of the HeldBy constants, or empty. With no call
	// waiting, it names only a pause or an outage.
	HeldBy string
	// PausedScope says how wide that pause is, if it was learned. See [Event].Scope.
	PausedScope string
	// Down is the age of an outage that holds calls, or zero. DownScope says how wide it is.
	Down      time.Duration
	DownScope string
	// StoreDown reports whether the last round trip to the Store failed. An idle queue stops
	// reporting that after five seconds, once the Store has answered any other request.
	StoreDown bool

	// Sent counts attempts, and Retries those that were not a call's first.
	// Throttled counts the answers that said to slow down, and Abandoned the
	// callers who hung up while they waited.
	Sent, Retries, Throttled, Abandoned int64
	// Failed counts the attempts that got a server's error, lost their connection or timed out.
	Failed int64
	// These count refusals by their Reason.
	RefusedClosed, RefusedCost, RefusedFull, RefusedTooLate, RefusedStore int64
}

// Stats returns a snapshot for each host, over all its keys. The counts of evicted
// queues stand under their Policy's Pattern. A paused host has an entry even if it has no queue.
func (e *Engine) Stats() map[string]Stats {
	e.slots.watch()
	e.mu.Lock()
	queues := e.allQueues()
	evicted := maps.Clone(e.evicted)
	e.mu.Unlock()
	all := make(map[string]Stats, len(evicted)+int(e.lastHosts.Load()))
	for pattern, s := range evicted {
		s.Pattern = pattern
		all[pattern] = s
	}
	for q := range e.walk(queues) {
		gr, now := q.lock()
		name, pattern, own := q.name, q.policy.Pattern, q.stats(now)
		gr.unlock(now)
		s := all[name]
		s.Pattern = pattern
		s.add(own)
		all[name] = s
	}
	now := e.now()
	for _, host := range e.pauses.inForce(now) {
		if s := all[host]; s.Queues == 0 {
			left := e.pauses.until(host) - now
			s.Pattern, s.HeldBy, s.Paused, s.ExpectedWait = e.patternOf(host), HeldByManualPause, left, left
			all[host] = s
		}
	}
	e.lastRead.Load().addTo(now, all)
	e.lastHosts.Store(int64(len(all)))
	return all
}

// counters returns the part of q's stats that only ever grows.
func (q *hostQueue) counters() Stats {
	s := q.counts
	s.Sent += q.gate.sent
	return s
}

func (q *hostQueue) stats(now meter.Time) Stats {
	s := q.counters()
	s.Queues, s.Waiting, s.InFlight = 1, q.gate.waiting(), int(q.gate.inFlight())
	s.Rate, s.StoreDown = q.gate.meter.Limit().Rate(), q.store != nil && q.store.client.SeemsDown(now)
	if q.quotas != nil {
		s.LearnedRate = q.quotas.Rate(now)
	}
	s.LearnedConcurrency = q.learnedConcurrency(now)
	s.ExpectedWait = q.group.Load().root.expectedWait(now)
	for g := range q.gates() {
		s.add(Stats{Paused: max(g.pausedUntil, g.stoppedUntil) - now, ExpectedWait: g.expectedWait(now), Latency: g.latency.mean})
	}
	if t := q.throttles; t != nil {
		s.add(Stats{LearnedRate: t.paces.Rate(now)})
		if left, width := t.holds.Paused(now); left > 0 {
			s.add(Stats{Paused: left, PausedScope: width.String()})
		}
	}
	if q.health != nil {
		age, width := q.health.Down(now)
		s.add(Stats{Down: age, DownScope: width.String()})
	}
	if o := q.overall; o != nil {
		s.add(Stats{ExpectedWait: o.gate.expectedWait(now), StoreDown: o.store != nil && o.store.client.SeemsDown(now)})
	}
	for _, g := range q.guessGates {
		s.ExpectedWait = max(s.ExpectedWait, g.expectedWait(now))
	}
	by := q.waitersHeldBy()
	switch {
	case q.gate.stoppedUntil > now:
		by = byManualPause
	case by != notHeld:
	case s.Down > 0:
		by = byOutage
	case s.Paused > 0:
		by = byPause
	}
	s.HeldBy = by.String()
	return s
}

// waitersHeldBy returns what holds the oldest of the calls at the front of q's lines. If they
// all stand in wider lines or are backing off, the newest calls speak for them.
func (q *hostQueue) waitersHeldBy() cause {
	if q.gate.waiting() == 0 {
		return notHeld
	}
	waiters := slices.Clone(q.gate.waits.latest[:])
	for g := range q.gates() {
		waiters = append(waiters, g.front())
	}
	for _, g := range q.guessGates {
		waiters = append(waiters, g.front())
	}
	waiters = slices.DeleteFunc(waiters, func(w *waiter) bool { return w == nil || w.heldBy == notHeld })
	if len(waiters) > 0 {
		return slices.MinFunc(waiters, func(a, b *waiter) int { return cmp.Compare(a.Seq, b.Seq) }).heldBy
	}
	if front := q.group.Load().root.front(); front != nil {
		return front.heldBy
	}
	return notHeld
}

func (s *Stats) countRefusal(why *Error) {
	switch {
	case errors.Is(why.Reason, ErrClosed):
		s.RefusedClosed++
	case errors.Is(why.Reason, ErrCost):
		s.RefusedCost++
	case errors.Is(why.Reason, ErrFull):
		s.RefusedFull++
	case errors.Is(why.Reason, ErrTooLate):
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
	s.LearnedConcurrency = slower(s.LearnedConcurrency, t.LearnedConcurrency)
	if t.Paused > s.Paused {
		s.Paused, s.PausedScope = t.Paused, t.PausedScope
	}
	if t.Down > s.Down {
		s.Down, s.DownScope = t.Down, t.DownScope
	}
	if s.HeldBy == "" || t.HeldBy != "" && t.ExpectedWait > s.ExpectedWait {
		s.HeldBy = t.HeldBy
	}
	s.ExpectedWait = max(s.ExpectedWait, t.ExpectedWait)
	s.Latency, s.StoreDown = max(s.Latency, t.Latency), s.StoreDown || t.StoreDown
	s.Sent += t.Sent
	s.Retries += t.Retries
	s.Throttled += t.Throttled
	s.Failed += t.Failed
	s.Abandoned += t.Abandoned
	s.RefusedClosed += t.RefusedClosed
	s.RefusedCost += t.RefusedCost
	s.RefusedFull += t.RefusedFull
	s.RefusedTooLate += t.RefusedTooLate
	s.RefusedStore += t.RefusedStore
}

// slower returns the lower of two rates or limits, where 0 means none.
func slower[N int | float64](a, b N) N {
	if a == 0 || b == 0 {
		return a + b
	}
	return min(a, b)
}
