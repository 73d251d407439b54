package queue

import (
	"cmp"
	"context"
	"time"

	"github.com/cenkalti/backoff/v4"

	"github.com/sluice/sluice/internal/meter"
	"github.com/sluice/sluice/internal/outage"
	"github.com/sluice/sluice/internal/retry"
)

// This file decides whether a call gets another attempt, and when.

const (
	// longestRetryWait keeps even a caller with no bound on its wait from hanging on an absurd hint.
	longestRetryWait = 24 * time.Hour
	// plainTime is how long a client that only retries keeps at a call, with time for its answers.
	plainTime = retry.PlainBackoff + time.Second
)

// planRetry returns how long the next attempt has to wait, and false if there is to be none.
func (c *Call) planRetry(ctx context.Context, o *Outcome) (time.Duration, bool) {
	if ctx.Err() != nil {
		return 0, false
	}
	rules, waits := c.retryRules(o)
	hint := o.After
	if c.policy.NoLearning {
		hint = cmp.Or(hint, o.quotaWait) // with learning, the quota itself holds the retry
	}
	wait, ok := waits.Next(rules, c.attemptsUsed(), hint)
	if !ok {
		return 0, false
	}

	if c.lostRaces > 0 {
		wait = max(hint, min(wait, c.raceWait))
	}

	q, patience, deadline := c.queue, c.patience(ctx), c.queue.engine.deadline(ctx)
	gr, now := q.lock()
	defer gr.unlock(now)
	waitEnds := c.waitEnds(patience)
	// Settings for retries allow no more than they say.
	if rules.MaxAttempts == 0 && rules.Backoff == nil && patience != interactive {
		wait = max(wait, c.untilLastTry(now, min(waitEnds, deadline), o))
	}
	c.notBefore, c.spreadTo = meter.Add(now, wait), 0
	if patience == interactive && c.hasRacedTooLong(now) {
		return 0, false
	}
	inTime := c.notBefore < waitEnds || q.policy.maxWait(c.opts) == NoWait && wait == 0
	if !inTime || wait > max(longestRetryWait, q.policy.maxPause()) || c.notBefore >= deadline {
		// In an outage the queue will refuse the retry, and that tells the caller more than a failed dial does.
		return wait, c.failures.inOutage && !c.acted && wait <= longestRetryWait
	}
	if patience != interactive && rules.Backoff == nil && c.spreadsAttempts(now, o) {
		c.spreadTo = c.firstSent + rules.SpreadAge(c.attemptsUsed(), min(waitEnds, deadline)-c.firstSent)
	}
	return wait, !c.needsBudget(now, o) || q.budget.Take(now, q.gate.sent-q.counts.Retries)
}

// untilLastTry returns for how long to put off the call's last attempt, which must leave by leaveBy.
//
// If other calls of its scope are throttled too, and the rest pass, no breaker holds it for long: the scope may be
// blocked for good. But it may have spent a window, so the call keeps at it for as long as a plain client would.
func (c *Call) untilLastTry(now, leaveBy meter.Time, o *Outcome) time.Duration {
	due := o.lastTry
	if o.After == 0 && o.spent > c.attempts && c.attemptsUsed() == retry.DefaultAttempts-1 {
		due = c.firstSent + plainTime
	}
	if due > now+(leaveBy-now)/2 {
		return 0
	}
	return max(due-now, 0)
}

// spreadsAttempts reports whether the call has to make its few attempts outlast a spent window.
func (c *Call) spreadsAttempts(now meter.Time, o *Outcome) bool {
	t := c.queue.throttles
	return t != nil && o.isBareThrottle() && t.passedAt <= c.attempt.sentAt && !c.expectsReopening(o) && !c.seemsBad(now)
}

// attemptsUsed returns how many of the call's attempts count against MaxAttempts. The tests of an
// outage do not, nor do lost races or attempts that left before a far time that the downstream
// had stated. It is at least 1, so that a MaxAttempts of 1 allows no repeat.
func (c *Call) attemptsUsed() int {
	return max(1, c.attempts-c.failures.tests-c.lostRaces-c.early.count)
}

// retryRules returns the rules for the retry that follows o, and the backoff to go on with.
func (c *Call) retryRules(o *Outcome) (retry.Rules, *retry.State) {
	rules := retry.Rules{MaxAttempts: cmp.Or(o.MaxAttempts, c.policy.MaxAttempts), Backoff: c.policy.Backoff}
	if own := o.Backoff; own != nil {
		c.backoff, rules.Backoff = retry.State{}, func() backoff.BackOff { return own }
	}
	if c.attempt.testsOutage && c.failures.inOutage && rules.Backoff == nil {
		// The breaker spaces the tests, so the call's own backoff does not grow.
		rules.Backoff = func() backoff.BackOff { return backoff.NewConstantBackOff(outage.MinInterval) }
		return rules, new(retry.State)
	}
	return rules, &c.backoff
}

// needsBudget reports whether a retry draws on the retry budget. It does not if the attempt
// put no load on anybody, or if a pause, a pace, a breaker or a concurrency limit bounds that load.
func (c *Call) needsBudget(now meter.Time, o *Outcome) bool {
	q := c.queue
	switch {
	case o.wasUnreached(), o.Slow, q.pacesBusy(now, &c.attempt, o), c.failures.inOutage:
		return false
	}
	return q.overload == nil || !q.overload.AllowsRetry(now, c.attempt.id.whole())
}

// waitEnds returns when the call's MaxWait runs out, as far as is known between two attempts.
func (c *Call) waitEnds(patience patienceKind) meter.Time {
	policy := c.queue.policy
	from := policy.waitsFrom(c.opts, patience, c.arrival, c.movedAt)
	return meter.Add(from, max(policy.maxWait(c.opts), 0))
}
