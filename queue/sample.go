package queue

import (
	"slices"

	"github.com/sluice/sluice/internal/meter"
	"github.com/sluice/sluice/internal/scope"
)

// A row of items that are always throttled can fill the front of a guess's line. That looks like a ban, or like a
// limit below any rate, and the calls that would pass never get a turn. So while throttles come in a row, the
// two ends of the line take turns. A call from the back is a sample. A limit treats both ends alike.

// A sampler compares the two ends. It starts afresh when any call but a sample passes.
type sampler struct {
	throttles int // of calls from the front, since their turn began
	due       int // the samples that are still to leave in this turn
	passes    int // of like samples, in a row
}

const (
	// perTurn is more than one, since a rate that is twice too high passes every second call.
	perTurn = 2
	// A throttle that follows surePasses shows a row of bad items. A small bucket can favour the samples for a turn or two.
	surePasses = 4 * perTurn
)

// A sampling says whether a call left as a sample.
type sampling uint8

const (
	notSampled sampling = iota
	// A sample of the same credential and endpoint as the call whose turn it took shows whether those are spent.
	likeSample
	// Any other may pass only because it has a limit of its own.
	otherSample
)

func (s *sampler) pass(as sampling) {
	switch as {
	case notSampled:
		*s = sampler{}
	case likeSample:
		s.passes++
	case otherSample:
	}
}

// throttle reports whether the oldest calls have now proved to have trouble of their own.
func (s *sampler) throttle(as sampling) bool {
	if as != notSampled {
		s.passes = 0
		return false
	}
	s.throttles++
	if s.throttles == perTurn {
		s.throttles, s.due = 0, perTurn
	}
	return s.passes >= surePasses
}

// compareEnds takes a throttle, before the guesses do.
func (q *hostQueue) compareEnds(now meter.Time, a *attempt) {
	if t := q.throttles; t.sampler.throttle(a.sampling) {
		t.holds.FoundBadCalls(now, q.scopes(a.id))
		t.paces.UndoCuts(now, q.scopes(a.id))
	}
}

// sampleFor returns the call to send in place of w, which is about to leave by the path p. It returns nil unless a sample is due.
func (q *hostQueue) sampleFor(now meter.Time, w *waiter, p *path) *waiter {
	if q.throttles == nil || q.throttles.sampler.due == 0 {
		return nil
	}
	q.throttles.sampler.due--
	var sample *waiter
	var sampled scope.Key
	looks := 1024 // bounds the time spent in a long line
	for other := range q.gate.waits.NewerThan(&w.Entry) {
		switch {
		case sample == nil && other.canStandIn(now, w, p):
			sample, sampled = other, other.resource()
		case sample != nil && other.resource() == sampled: // it may be an earlier write of the same thing
			sample = other
		}
		looks--
		if looks == 0 {
			break
		}
	}
	if sample == nil || !sample.canStandIn(now, w, p) {
		return nil
	}
	return sample
}

// samplingFor says what sort of sample w is, in place of first.
func (w *waiter) samplingFor(first *waiter) sampling {
	if w.scopes().Key(scope.OwnEndpoint) == first.scopes().Key(scope.OwnEndpoint) {
		return likeSample
	}
	return otherSample
}

func (w *waiter) scopes() scope.Call { return w.queue().scopes(w.identity(new(w.path()))) }

func (w *waiter) resource() scope.Key { return w.scopes().Key(scope.OwnResource) }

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
	id := w.identity(&own)
	if w.resource() == first.resource() || first.identity(p).Safe && !id.Safe {
		return false
	}
	var open guessKey // first's guesses, which have room for it
	if g := p[guessLevel]; g != nil {
		open = *g.guesses
	}
	return q.guessesOn(now, w.aimsFor(now, &own), id, w.historyAt(now), own[routeLevel]) == open
}
