package queue

import (
	"time"

	"github.com/sluice/sluice/internal/meter"
)

// A downstream may say to come back in an hour, by a hint or by a quota's reset. Calls test
// that sooner, at the latest after MaxPause. This file keeps those tests from costing a call
// its attempts, and from passing for the time at which a refused caller should come back.

// believable returns a wait that a downstream has stated, or 0 if that is absurd.
func believable(wait time.Duration) time.Duration {
	if wait > longestRetryWait {
		return 0
	}
	return wait
}

// isFar reports whether a stated wait is long enough to be tested before it ends.
func (p *Policy) isFar(wait time.Duration) bool { return wait > min(longestUntested, p.maxPause()) }

// statedWait returns how much longer the downstream has asked a call to wait, or 0. route may
// be nil.
func (q *hostQueue) statedWait(now meter.Time, id Identity, route *gate, ask *query) time.Duration {
	until := now
	for _, g := range [...]*gate{route, &q.gate} {
		if g != nil {
			until = max(until, g.statedUntil)
		}
	}
	if t := q.throttles; t != nil {
		until = max(until, t.holds.StatedUntil(now, q.scopes(id)), t.holds.StatedUntil(now, id.whole()))
	}
	var reset time.Duration
	if q.quotas != nil {
		reset = q.quotas.Find(sourceOf(id)).StatedUntil(now, ask.ahead, ask.own, ask.provenOnly) - now
	}
	return max(until-now, believable(reset))
}

// statedWait returns the downstream's own advice for w, which is being refused, if that is far off.
func (w *waiter) statedWait(now meter.Time, p *path) time.Duration {
	q, ask := p.queue(), query{own: w.Charge(), provenOnly: true}
	var id Identity
	if q.hasGuesses() {
		id = w.identity(p)
	}
	if g := p[guessLevel]; g != nil && g.guesses.quota != nil {
		ask.ahead = q.group.Load().ahead(w, g)
	}
	wait := q.statedWait(now, id, p[routeLevel], &ask)
	if !q.policy.isFar(wait) {
		return 0
	}
	return wait
}

// forgetStated is told that a has passed. If a was sent after a pause, the downstream has changed its mind.
func (a *attempt) forgetStated() {
	for _, g := range [...]*gate{a.route, &a.queue.gate} {
		if g != nil && a.sentAt >= g.pausedUntil {
			g.statedUntil = 0
		}
	}
}

// earlyAttempts counts a call's attempts that were throttled before a stated time.
type earlyAttempts struct {
	count int
	// until is that time, or 0. Only an attempt that counts lets it move, or a downstream
	// that always says "in an hour" would keep the call for ever.
	until meter.Time
}

// forgiveEarlyAttempt gives a call its attempt back, if that was throttled while a far time that
// the downstream had stated was still to come.
func (c *Call) forgiveEarlyAttempt(now meter.Time, o *Outcome) {
	if !o.Slow || o.acted() || c.attempt.testsOutage {
		return
	}
	a, q := &c.attempt, c.queue
	wait := q.statedWait(now, a.id, a.route, &query{own: a.charge})
	if c.early.until == 0 && q.policy.isFar(wait) {
		c.early.until = now + wait
	}
	if wait > 0 && a.sentAt < c.early.until {
		c.early.count++
		return
	}
	c.early.until = 0
}
