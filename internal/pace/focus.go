package pace

import (
	"github.com/sluice/sluice/internal/meter"
	"github.com/sluice/sluice/internal/scope"
)

// Several busy resources, endpoints or credentials that each meet a limit of their own look like
// one limit over all of them. But that would throttle any call, where these throttle only the
// parts that have been throttled before. Calls of the other parts are strangers.

// parts are the ways to divide a scope.
var parts = [...]scope.Width{scope.AnyResource, scope.AnyEndpoint, scope.OwnEverything}

// A record says until when a part counts as having been throttled.
type record meter.Time

// Expires is for scope.Table.
func (r record) Expires() meter.Time { return meter.Time(r) }

// strangeness says, for each of the parts, whether a call is a stranger.
type strangeness [len(parts)]bool

func (s *Set) strangeness(now meter.Time, c scope.Call) (is strangeness) {
	for i, part := range parts {
		is[i] = s.throttled.Get(now, c.Key(part)) == 0
	}
	return is
}

// A focus is the evidence that the throttles of a scope spare its strangers.
type focus struct {
	// score rises with each throttle that spares them, by about the chance that a limit over the
	// whole scope would not have. It falls with each throttle of theirs.
	score float64

	strangers, throttles float64 // as shares of the recent answers
	hasSpared            bool    // a stranger has passed since the last throttle
}

const (
	// A stranger's throttle takes miss off the score. That is enough to keep it low under a wide limit.
	miss = 1.5
	// Above zero, a part's throttles are its own. At sureFocus, its calls leave the Pace of the whole scope.
	sureFocus, mostFocus = 3, 8
	fewStrangers         = 0.01 // as a share of the recent answers
)

func (f *focus) add(isStranger, isThrottled bool) {
	switch {
	case isThrottled && isStranger:
		f.score = max(f.score-miss, -miss)
	case isThrottled && f.hasSpared:
		f.score = min(f.score+min(f.strangers+f.throttles, 1), mostFocus)
	case isStranger && f.score >= 1:
		f.score = min(f.score+miss*leastShare, mostFocus) // or noise would wear it down
	}
	f.hasSpared = !isThrottled && (f.hasSpared || isStranger)
	f.strangers, f.throttles = average(f.strangers, isStranger), average(f.throttles, isThrottled)
}

// average adds an answer to the share of recent ones of which something is true.
func average(share float64, isTrue bool) float64 {
	const recent = 8
	if isTrue {
		return share + (1-share)/recent
	}
	return share - share/recent
}

// weighFocus takes an answer in e's scope, of width w.
func (e *evidence) weighFocus(w scope.Width, is strangeness, isThrottled bool) {
	for i, part := range parts {
		if !part.Covers(w) {
			e.focus[i].add(is[i], isThrottled)
		}
	}
}

// focusOn returns the highest score of the parts in which a call is no stranger, or 0. e may be nil.
func (s *Set) focusOn(now meter.Time, e *evidence, c scope.Call) (score float64) {
	for i, part := range parts {
		if e != nil && e.focus[i].score > score && s.throttled.Get(now, c.Key(part)) != 0 {
			score = e.focus[i].score
		}
	}
	return score
}

// spares weighs a throttle in e's scope, of width w, and reports whether it is about only a part of that.
func (s *Set) spares(now meter.Time, e *evidence, w scope.Width, o *Outcome) bool {
	before := s.focusOn(now, e, o.Call)
	e.weighFocus(w, s.strangeness(now, o.Call), true)
	if o.Stated || s.focusOn(now, e, o.Call) == 0 {
		return false
	}
	e.expires = max(e.expires, now+memory)
	if p := s.paces.Get(now, o.Key(w)); before == 0 && p != nil && p.rate > 0 {
		p.search(now, p.rate) // only more throttles can settle whose they are
	}
	return true
}
