package queue

import (
	"slices"

	"github.com/sluice/sluice/internal/meter"
)

// A row of items that are always throttled can fill the front of a guess's line. That looks like a ban, or like a
// limit below any rate, and the calls that would pass never get a turn. So while throttles come in a
// row, every second call is a sample: the newest that waits. A limit treats both ends of the line alike.

// A sampler compares the two ends. It starts afresh when any call but a sample passes.
type sampler struct {
	throttles int  // of calls that went in their turn
	passes    int  // of samples, in a row
	isDue     bool // the next call is to be a sample
}

// Sampling starts at sampleAfter throttles. A throttle that follows surePasses shows a row of bad items.
const sampleAfter, surePasses = 3, 3

// pass takes a success. The first samples go in a pair, since a rate that is twice too high passes every second call.
func (s *sampler) pass(isSample bool) {
	if !isSample {
		*s = sampler{}
		return
	}
	s.passes++
	s.isDue = s.isDue || s.passes == 1
}

// throttle takes a throttle, and reports whether the oldest calls have proved to have trouble of their own.
func (s *sampler) throttle(isSample bool) bool {
	if isSample {
		s.passes = 0
		return false
	}
	s.throttles++
	s.isDue = s.throttles >= sampleAfter
	return s.passes >= surePasses
}

// compareEnds takes a throttle, before the guesses do.
func (q *hostQueue) compareEnds(now meter.Time, a *attempt) {
	if t := q.throttles; t.sampler.throttle(a.isSample) {
		t.holds.FoundBadCalls(now, q.scopes(a.id))
		t.paces.UndoCuts(now, q.scopes(a.id))
	}
}

// sampleFor returns the call to send in place of w, which is about to leave by the path p. It returns nil unless a sample is due.
func (q *hostQueue) sampleFor(now meter.Time, w *waiter, p *path) *waiter {
	if q.throttles == nil || !q.throttles.sampler.isDue {
		return nil
	}
	q.throttles.sampler.isDue = false
	looks := 1024 // bounds the time spent on retries, and on calls of other scopes
	for other := range q.gate.waits.NewerThan(&w.Entry) {
		if other.canStandIn(now, w, p) {
			return other
		}
		looks--
		if looks == 0 {
			break
		}
	}
	return nil
}

// canStandIn reports whether w has waited for a throttle's sake, and can leave on what has been found, and granted, for first.
func (w *waiter) canStandIn(now meter.Time, first *waiter, p *path) bool {
	q, own := p.queue(), w.path()
	if w.Retry || w.heldBy != byPause && w.heldBy != byPace || own[routeLevel] != p[routeLevel] || now >= w.aimsFor(now, &own) {
		return false
	}
	charge, spent := w.Charge(), first.Charge()
	if charge.Cost != spent.Cost || !slices.Equal(charge.Units, spent.Units) {
		return false
	}
	// A call just like first would show nothing new, and may be a later write of the same thing.
	id, firstID := w.identity(&own), first.identity(p)
	if q.scopes(id) == q.scopes(firstID) || firstID.Safe && !id.Safe {
		return false
	}
	var open guessKey // first's guesses, which have room for it
	if g := p[guessLevel]; g != nil {
		open = *g.guesses
	}
	return q.guessesOn(now, w.aimsFor(now, &own), id, w.historyAt(now), own[routeLevel]) == open
}
