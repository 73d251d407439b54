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
