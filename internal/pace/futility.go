package pace

import (
	"github.com/sluice/sluice/internal/meter"
	"github.com/sluice/sluice/internal/scope"
)

// A futility is the evidence that the paces in a scope are of the wrong width.
//
// A Pace of the right width all but ends the throttles. If several parts that share one limit each have
// a Pace, each takes the others' calls for a change in that limit, and the throttles go on. So they do if one
// Pace covers many parts that have spent their own allowances.
type futility struct {
	episodes  float64      // that measured paces have met, less those that successes make up for
	spread    scope.Spread // of the throttles since that was zero
	heardAt   meter.Time   // when the latest episode became known
	hasPassed bool         // since the last throttle
}

// One episode in calmCalls is allowed for, and futileEpisodes more show that the paces do not work.
const calmCalls, futileEpisodes = 8, 8

// throttle takes a throttle in the scope, of width w.
func (f *futility) throttle(now meter.Time, o *Outcome, w scope.Width) {
	if p := o.Stamp.pace; f.hasPassed && o.SentAt >= f.heardAt && !o.Busy && p != nil && p.IsMeasured() {
		f.episodes, f.heardAt = min(f.episodes+1, 2*futileEpisodes), now
	}
	f.hasPassed = false
	f.spread.Add(o.Call, w)
}

// again takes a call that has waited out a hint while others passed, and is throttled again. Under a Pace that works, few are.
func (f *futility) again(o *Outcome) {
	if o.Stamp.pace != nil || f.isShown() {
		f.episodes = min(f.episodes+1, 2*futileEpisodes)
	}
}

func (f *futility) pass() {
	f.episodes -= 1.0 / calmCalls
	if f.episodes <= 0 {
		*f = futility{}
	}
	f.hasPassed = true
}

func (f *futility) isShown() bool { return f.episodes >= futileEpisodes }

// spans reports whether the paces of the scope's parts do not work, so that one for the whole is worth a try.
func (f *futility) spans(w scope.Width) bool {
	const twoParts = 2
	return f.isShown() && f.spread.Spans(w, twoParts)
}

// weighFutility takes a throttle in e's scope, of width w.
func (e *evidence) weighFutility(now meter.Time, o *Outcome, w scope.Width) {
	e.futility.throttle(now, o, w)
	if !e.futility.spans(w) {
		return
	}
	for i, f := range e.focus {
		if f.strangers < fewStrangers {
			e.focus[i] = focus{} // with no strangers left, nothing else could show that it was wrong
		}
	}
}

// isPartsHint reports whether a throttle's hint is about only a part of e's scope, of width w. e may be nil.
// A hint that other calls did not have to wait for may also be overstated. A Pace that does not work shows which.
func (s *Set) isPartsHint(now meter.Time, e *evidence, w scope.Width, o *Outcome) bool {
	if !o.IsHintDoubted[w] || o.Stated || e == nil || !e.futility.isShown() {
		return false
	}
	p := s.paces.Get(now, o.Key(w))
	return p == nil || !p.isStated
}
