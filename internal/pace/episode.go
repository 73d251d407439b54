package pace

import (
	"slices"
	"time"

	"github.com/sluice/sluice/internal/meter"
)

// paceEpisode is a run of 429s with one cause. It takes in the calls that were
// in flight when the pace dropped, and goes on as an outage for as long as
// nothing gets through, which is how a spent window looks.
type paceEpisode struct {
	began meter.Time // when the first refused call left
	first int64      // that call's place in Pace.sent

	cut     int64      // Pace.sent at the last reaction; calls up to it are old news
	due     meter.Time // when that reaction let calls go again
	resumed meter.Time // when the first did; Never until one has

	through int64 // the cost that has passed since first
	newest  int64 // the place of the latest call to pass

	attempts [5]int // 429s by attempt number; each counts different calls
	worst    int    // the highest attempt refused
}

// fresh reports whether the call left after the last reaction to a 429.
func (e *paceEpisode) fresh(o Outcome) bool { return e.cut == 0 || o.Stamp.sent > e.cut }

// continues reports whether a fresh 429, which took lag to come back, shows an
// outage: the first call to try again was refused too. The provider sees calls
// slightly out of order, so it need only be among the first, and a few may have
// passed at the start. A silence longer than any backoff ends the episode.
func (e *paceEpisode) continues(o Outcome, lag time.Duration) bool {
	return e.cut > 0 && e.newest <= e.cut && 5*e.through <= o.Stamp.sent-e.first &&
		o.SentAt-e.resumed <= lag/4 && o.SentAt-e.due < 5*time.Second
}

func (e *paceEpisode) passed(o Outcome) {
	if o.Stamp.sent > e.first {
		e.through += o.Cost
		e.newest = max(e.newest, o.Stamp.sent)
	}
}

// refused records a 429. One for a URL under suspicion says nothing of the others.
func (e *paceEpisode) refused(o Outcome, suspect bool) {
	e.worst = max(e.worst, o.Attempt)
	if !suspect {
		e.attempts[min(max(o.Attempt, 1), len(e.attempts))-1]++
	}
}

// calls returns how many different calls have been refused, at the least.
func (e *paceEpisode) calls() int { return slices.Max(e.attempts[:]) }

// wait returns how long to send nothing after a 429 in an outage. The waits grow
// with the outage, and the first few end with the commonest window, a second.
// The same call tends to test it each time, so if a spent window is the likely
// cause, its last two attempts are saved for the ends of ten seconds and a minute.
func (e *paceEpisode) wait(o Outcome, window bool) time.Duration {
	age := o.SentAt - e.began
	wait := min(2*age, 10*time.Second)
	switch {
	case age < time.Second:
		return min(wait, time.Second-age)
	case window && e.worst == 3:
		return max(wait, 10*time.Second-age)
	case window && e.worst > 3:
		return max(wait, time.Minute-age)
	}
	return wait
}
