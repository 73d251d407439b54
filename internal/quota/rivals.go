package quota

import (
	"math"
	"slices"
	"time"

	"github.com/sluice/sluice/internal/meter"
)

// Other clients may spend a quota too, and race us for its last calls. A throttle for a call
// that should have fitted teaches us to leave a margin. Where that is not enough,
// the count sets the gap between calls instead (spacing.go).
type rivals struct {
	margin   float64 // this much is left unspent
	raisedAt meter.Time

	signs     int // of other clients, such as throttles that we cannot account for
	signAt    meter.Time
	seenUntil meter.Time // a marginTime after the count last fell by more than our calls took
	full      int        // readings in a row that showed no use but their own call
}

const (
	// A margin fades over so many calls or so much time, whichever is the longer.
	marginCalls = 1000
	marginTime  = time.Minute
	longestGap  = 20 * time.Second // between calls, while some of a quota that others spend may be free

	enoughSigns = 3
	fullRun     = 8 // readings of a quota that is whole, after which other clients are taken to have gone
	signsLast   = time.Hour
)

// fadeMargin notes a call that was counted.
func (q *quota) fadeMargin(now meter.Time) {
	r, share := &q.rivals, min(1.0/marginCalls, float64(now-q.heard)/float64(marginTime))
	if q.window.slides() || q.history.trusted {
		share = max(share, 1/(4*q.size)) // the margin is lost in every window, or nobody else is spending
	}
	r.margin *= 1 - share
}

// noteRivals looks for signs of other clients in a reading that q has yet to take.
func (q *quota) noteRivals(now meter.Time, a *Answer, s *reading) {
	r, low, taken := &q.rivals, q.count.lowest(), q.taken(a)
	r.full++
	if s.left+taken < q.size || !s.spent {
		r.full = 0
	}
	if now-r.signAt > signsLast || r.full >= fullRun {
		r.signs = 0
	}
	hasFallen := q.count.n > 0 && s.left < low.left-taken-q.declared()
	if hasFallen {
		r.seenUntil = now + marginTime
	}
	switch {
	case q.inFlight() > 0 || q.isTest(a):
		return // our own calls may explain it
	case !s.spent && q.supply.spent == 0:
		// It was spent before we came. A long first gap shows how much it can hold.
		r.signs, q.lastGap = r.signs+enoughSigns, emptyGap
	case !s.spent && a.Mark.seq != 0 && (q.throttles == 1 || low.hinted && s.sent >= low.due), hasFallen:
		r.signs++
	default:
		return
	}
	r.signAt = now
}

// IsLostToRivals reports whether one of b's quotas is spent, and other clients have lately spent it too.
func (b *Binding) IsLostToRivals(now meter.Time, c meter.Charge) bool {
	return slices.ContainsFunc(b.list(), func(q *quota) bool { return now < q.rivals.seenUntil && q.lastLeft < q.amount(c) })
}

// spreadAt returns when the next call may go, so that what is left of a window lasts half of
// the time to its reset. That applies only while we and others all wait for each reset: the
// first to notice one would otherwise take everything, and the last would starve.
func (q *quota) spreadAt(now meter.Time) meter.Time {
	low := q.count.lowest()
	isWindow := q.unit == Calls && q.rate == 0 && q.window.state != slideRefuted && low.due != meter.Never
	allWait := q.rivals.signs >= enoughSigns && q.probed && now-q.probedAt <= 2*q.window.period
	if !isWindow || !allWait || low.due <= q.lastSent {
		return 0
	}
	return q.lastSent + time.Duration(float64(low.due-q.lastSent)/(2*(low.left+1)))
}

// lostRace widens the margin after a throttle for a call that should have fitted.
func (q *quota) lostRace(now meter.Time, a *Answer) {
	r, amount := &q.rivals, q.amount(a.Charge)
	r.signs, r.signAt = r.signs+1, now
	if a.SentAt >= r.raisedAt {
		r.margin, r.raisedAt = 1.5*r.margin, now // what the last mistake taught was not enough
	}
	most := q.size / 5 // what a window leaves unspent is lost, but a bucket loses nothing
	if q.rate > 0 && !q.window.slides() || q.search.run > 0 {
		most = q.size / 2
	}
	r.margin = min(r.margin+amount, max(r.margin/1.5, math.Floor(most)))
}
