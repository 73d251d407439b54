package queue

import (
	"cmp"
	"time"

	"github.com/sluice/sluice/internal/meter"
	"github.com/sluice/sluice/internal/retry"
)

// A call loses a race when it is throttled only because other calls got to a scarce allowance
// first. That says nothing against the call, so it must not be what ends it.

const (
	// maxLostRaces ends a call that can never pass, among others that can.
	maxLostRaces = 10
	// lostRaceWait is the longest backoff after a lost race, or the call would sleep through the allowance's return.
	lostRaceWait = 4 * time.Second
	// crowdedOutWait is the same for a call that was crowded out. A place comes free with every answer.
	crowdedOutWait = time.Second
)

// forgiveLostRace gives a call another attempt, if it has lost a race with its last.
func (c *Call) forgiveLostRace(now meter.Time, o *Outcome) {
	t := c.queue.throttles
	if t == nil || c.attempt.sentAt < c.early.until || c.attemptsUsed() < retry.DefaultAttempts || c.lostRaces >= maxLostRaces {
		return
	}
	switch {
	case !c.hasDefaultAttempts(o) || !c.mayHaveRaced(now, o):
		return
	case c.hasLostRace(now, o) && !c.seemsBad(now):
		c.raceWait = lostRaceWait
	case c.isCrowdedOut(now):
		c.raceWait = crowdedOutWait
	default:
		return
	}
	c.lostRaces++
	c.movedAt = max(c.movedAt, t.passedAt)
}

// seemsBad reports whether the call is likely to be one of those that are throttled whatever the rate.
// If such calls were only unlucky, some would have passed in the end.
func (c *Call) seemsBad(now meter.Time) bool {
	t := c.queue.throttles
	return t.holds.RetriesFail(now, c.queue.scopes(c.attempt.id)) && t.latePassAt < c.firstSent
}

// mayHaveRaced reports whether o is a throttle from a downstream that serves calls. With a
// store, the calls of all processes count.
func (c *Call) mayHaveRaced(now meter.Time, o *Outcome) bool {
	q := c.queue
	isThrottle := o.Slow || o.Busy && q.throttles.passedAt > c.firstSent // a 503 among no successes is an outage
	return isThrottle && (q.gate.done.Load() > q.counts.Throttled || q.store.hasWinners(now))
}

// hasLostRace reports whether something shows that the allowance is scarce.
func (c *Call) hasLostRace(now meter.Time, o *Outcome) bool {
	q, t := c.queue, c.queue.throttles
	var (
		lostToOwnCalls     = t.isContested(now)
		metSpentWindow     = t.isShut() && c.expectsReopening(o)
		lostToOwnFleet     = q.store.hasRivals(now)
		lostToOtherClients = q.isLostToRivals(now, &c.attempt)
	)
	return lostToOwnCalls || metSpentWindow || lostToOwnFleet || lostToOtherClients
}

// isCrowdedOut reports whether the call may have met a limit on calls in flight. Under one, a pool's
// workers take each free place at once. So few calls are throttled, but those few lose again and again.
// A bad call looks the same if other retries pass, so this ties up a worker for no longer than a plain client does.
func (c *Call) isCrowdedOut(now meter.Time) bool {
	return c.attempt.inFlight > 1 && now < c.queue.throttles.retriesPassTo && now+crowdedOutWait < c.firstSent+retry.PlainBackoff
}

// hasRacedTooLong reports whether an interactive call is to go without its next extra attempt. Those
// must not spread its attempts, so it waits for no spent window, and for no longer than a plain client.
func (c *Call) hasRacedTooLong(now meter.Time) bool {
	if c.lostRaces == 0 {
		return false
	}
	q := c.queue
	isShut := q.throttles != nil && q.throttles.isShut() && !q.store.hasWinners(now)
	return isShut || c.notBefore > c.firstSent+retry.PlainBackoff
}

// expectsReopening reports whether the call will get more attempts, should o be the start of a
// time in which every call is throttled.
func (c *Call) expectsReopening(o *Outcome) bool {
	return o.isBareThrottle() && c.queue.throttles.mayReopen && c.hasDefaultAttempts(o)
}

// hasDefaultAttempts reports whether neither MaxAttempts nor Backoff is set. Those allow no more than they say.
func (c *Call) hasDefaultAttempts(o *Outcome) bool {
	return cmp.Or(o.MaxAttempts, c.policy.MaxAttempts) == 0 && c.policy.Backoff == nil
}
