package quota

import (
	"cmp"
	"math"
	"slices"
	"time"

	"github.com/sluice/sluice/internal/meter"
)

// Other clients may spend a quota too. While there is enough for all, the count allows for
// them. Once it runs out the quota is contested, and a client that sent whatever seemed to fit
// would race the others: the same one would win each time, and the rest would starve.
//
// So the calls of a contested quota are spaced, and the count sets the gap: the less is left,
// the wider. Clients that see the same count keep the same gap, so they share evenly, and the
// count settles where they take just what returns. That holds whatever the way of counting.
// How many clients there are is unknown, so the gap is scaled as TCP scales its window. It
// widens by a factor when the count runs low, and narrows with time.

// rivals is what is known of the other clients of a quota.
type rivals struct {
	// supplied is the most that the count and all our calls have added up to. Only rivals lower that sum.
	supplied    float64
	suppliedSeq uint64        // a call with a greater seq was counted after that
	taken       float64       // by them, between our last two readings
	seenUntil   meter.Time    // they count as present until then, since the count has shown them
	hint        time.Duration // the longest so far; for so long we may be away, and see no sign of them
	// A surprise is a throttle for a call that should have fitted. A few of those show rivals too.
	surprises      int
	surprisesUntil meter.Time

	contestedUntil meter.Time
	scale          float64    // of the gap; zero if the quota has never been contested
	widenedAt      meter.Time // a call that left before then brings old news
}

const (
	enoughSurprises = 3

	// The gap is horizon / (left + cushion), in calls. The cushion keeps a small quota's gap
	// from jumping with each call of its count.
	cushion = 4
	// At a scale of 1, the horizon is the time in which so many calls return, or so large a share.
	horizonCalls, horizonShare = 14, 1.0 / 16
	// The count is low when it is under this share, and at most this many calls.
	lowShare, lowCalls = 1.0 / 15, 4
	// The scale grows by these factors.
	afterLowCount, afterThrottle, afterThrottles = 1.04, 1.2, 2
	// It halves in the longest of these times.
	halvingPeriods, halvingCalls, shortestHalving = 15, 400, time.Minute
	longestHorizon                                = 80 * time.Second // unless two periods are longer

	// LongestGap is for a call that seems to fit. A longer one would be taken for a stall.
	LongestGap = 65 * time.Second

	// With no time to go by, the gap is emptyGap when nothing is left. It halves for each call
	// that is left, or so many times over a whole quota if that is more.
	emptyGap = 16 * time.Second
	halvings = 14
)

func (q *quota) isContested(now meter.Time) bool {
	isStuck := !q.proof.hasShownRoom && q.proof.emptyPasses > 0 // such a count cannot set a gap
	return now < q.rivals.contestedUntil && !isStuck
}

// IsLostToRivals reports whether one of b's quotas is spent, and other clients have lately spent it too.
func (b *Binding) IsLostToRivals(now meter.Time, c meter.Charge) bool {
	return slices.ContainsFunc(b.list(), func(q *quota) bool {
		return now < max(q.rivals.seenUntil, q.rivals.contestedUntil) && q.lastLeft < q.amount(c)
	})
}

// rivalsLast returns for how long a sign of rivals counts.
func (q *quota) rivalsLast() time.Duration {
	return q.rivals.hint + 2*max(cmp.Or(q.history.period, time.Minute), 15*time.Second)
}

// surprise notes a throttle for a call that should have fitted.
func (q *quota) surprise(now meter.Time) {
	r := &q.rivals
	if now > r.surprisesUntil {
		r.surprises = 0
	}
	if q.proof.throttles <= 1 { // the rest of a run are the same mistake
		r.surprises++
	}
	r.surprisesUntil = now + max(q.rivalsLast(), 10*time.Minute)
	if r.surprises >= enoughSurprises || r.scale > 0 {
		q.contest(now)
	}
}

// contest begins a contest, or prolongs one.
func (q *quota) contest(now meter.Time) {
	r := &q.rivals
	if !q.isContested(now) {
		r.scale, r.widenedAt = max(r.scale, 1), now
	}
	r.contestedUntil = now + q.rivalsLast()
}

// noteRivals looks for other clients in a reading that q has yet to take.
func (q *quota) noteRivals(now meter.Time, a *Answer, s *reading) {
	r, amount := &q.rivals, q.amount(a.Charge)
	r.hint = max(r.hint, min(a.Hint, longHold))
	if low := q.count.lowest(); low.left+q.supply.spent > r.supplied {
		r.supplied, r.suppliedSeq = low.left+q.supply.spent, low.seq
	}
	supplied := s.left + q.supply.spent + q.taken(a) + q.declared()
	mayBeLate := q.unit == Calls && a.Mark.seq <= r.suppliedSeq
	isSeen := supplied < r.supplied && !mayBeLate // or our tokens were underestimated, which takes the same care
	r.taken = math.Floor(r.taken) / 2             // so that one quiet gap is not taken for their absence
	if isSeen {
		r.taken, r.supplied, r.seenUntil = r.supplied-supplied, 0, now+q.rivalsLast()
	}
	used := q.size - s.left
	switch {
	case q.isContested(now):
		q.rescale(now, s, amount)
		// A count that has settled shows no fall, but it still shows more use than ours.
		if !s.spent || used > q.size/2 && (isSeen || q.history.out(now) < 0.75*used) {
			q.contest(now)
		}
	case now < r.seenUntil && (s.left < amount || q.probed && q.isLow(s, amount)):
		q.contest(now)
	case s.left < amount && !s.spent && q.supply.spent == 0 && s.due == meter.Never && q.inFlight() == 0 && !q.isTest(a):
		// Others spent it before we came. A long first gap shows how much it can hold.
		q.lastGap = emptyGap
		q.contest(now)
	}
}

// rescale adjusts the gap to a reading. Time narrows it at the same pace for every client, while
// low counts widen it more often for one that calls more often. That evens out their shares.
func (q *quota) rescale(now meter.Time, s *reading, amount float64) {
	r, period := &q.rivals, q.history.period
	halving := max(halvingPeriods*period.Seconds(), halvingCalls*amount*q.interval(), shortestHalving.Seconds())
	speed := min(r.scale, 1)
	if s.left >= q.size/2 {
		speed = r.scale // with plenty left, a client that has fallen far behind catches up
	}
	r.scale /= 1 + speed*(now-q.heard).Seconds()/halving

	switch {
	case !q.isLow(s, amount) || s.sent < r.widenedAt:
		return
	case s.spent:
		r.scale *= afterLowCount
	case q.proof.throttles > 1 && period <= shortPeriod:
		r.scale *= afterThrottles // so short a reset may be a bucket's next call, and the gap far too narrow
	default:
		r.scale *= afterThrottle
	}
	r.scale, r.widenedAt = min(r.scale, max(longestHorizon, 2*period).Seconds()/q.horizon(amount)), now
}

// isLow reports whether so little is left that a client who has been away might find none.
func (q *quota) isLow(s *reading, amount float64) bool {
	return s.left < min(max(lowShare*q.size, amount), lowCalls*amount)
}

// interval returns the seconds in which one unit of the quota returns.
func (q *quota) interval() float64 {
	switch period := q.history.period; {
	case q.slope.holds() && q.rate > 0:
		return 1 / q.rate
	case period > 0 && period < shortestWindow && q.unit == Calls:
		return period.Seconds() // so short a reset is a bucket's next call
	}
	return max(q.resets.shortest, time.Second).Seconds() / q.size
}

// horizon returns the horizon at a scale of 1, in seconds.
func (q *quota) horizon(amount float64) float64 {
	return max(horizonCalls*amount, horizonShare*q.size) * q.interval()
}

// spacedAt returns when the next call of a contested quota may go.
func (q *quota) spacedAt(amount float64) meter.Time {
	low := q.count.lowest()
	left, taken := max(low.left-q.flying(), 0)/amount, q.rivals.taken/amount
	// Gaps vary by the last digits of the time, or clients would fall into step at unequal shares.
	jitter := float64(q.lastSent%1009)/1009 - 0.5
	if !q.resets.timed {
		return q.lastSent + q.untimedGap(left, amount, jitter)
	}

	horizon := q.rivals.scale * q.horizon(amount)
	if q.hasWindows() {
		// What is left has to last for most of the window, or the last client to notice its start gets
		// none. More rivals spend it faster. To allow for that in full would favour the fastest client.
		horizon = max(horizon, 0.7*math.Sqrt(1+taken)*(low.due-q.lastSent).Seconds())
	}
	at := meter.Add(q.lastSent, meter.Seconds(horizon/(left+cushion)*(1+jitter/5)))
	switch {
	case !q.isFixedWindow():
		return at
	case left < 1+1.25*taken:
		at = max(at, low.due) // the others will have taken the rest before our next turn
	}
	if low.due > q.lastSent && q.history.period > shortPeriod {
		return min(at, low.due)
	}
	return at
}

// untimedGap returns the gap for a quota that gives no time, with so many calls left.
func (q *quota) untimedGap(left, amount, jitter float64) time.Duration {
	if q.limit > 0 {
		left *= max(halvings*amount/q.size, 1)
	}
	// Throttles in a row mean a window that has yet to end.
	doublings := float64(min(max(q.proof.throttles-1, 0), 2))
	gap := time.Duration(float64(emptyGap) * math.Exp2(doublings-left+jitter))
	// A bucket that refills fast would overflow during a sudden long gap.
	return min(gap, max(4*q.lastGap, time.Second))
}

// unseenRivalAt returns when a backlog may take the last call of the quota. It leaves that call
// for a moment, since a client that took everything as it returned would never see a rival.
func (q *quota) unseenRivalAt(now meter.Time, amount float64) meter.Time {
	const moment = 1250 * time.Millisecond // a rival may know the reset only to the second
	period := q.history.period
	isCheap := (q.size >= 50*amount || period >= 30*time.Second) && !q.window.slides()
	at := q.lastSent + min(period/4, moment)
	switch {
	case !q.probed || !q.resets.timed || !isCheap:
		return now
	case q.isFixedWindow() && q.supply.hasGained():
		// The backlog has outlasted a window. Nothing comes back before the reset, so it costs nothing to wait for most of that.
		at = min(q.lastSent+min(period*5/8, moment), q.count.lowest().due)
	case q.proof.verdict != enforced:
		return now
	}
	return min(at, q.coveredAt(now, q.needs(2*amount)))
}
