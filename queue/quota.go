package queue

import (
	"time"

	"github.com/sluice/sluice/internal/meter"
	"github.com/sluice/sluice/internal/quota"
	"github.com/sluice/sluice/internal/scope"
	"github.com/sluice/sluice/throttle"
)

// This file connects a queue to the quotas that its answers report.

func sourceOf(id Identity) quota.Source {
	return quota.Source{Credential: id.Credential, Endpoint: id.Endpoint, Parent: id.Parent, Resource: id.Resource}
}

// quotaReadyAt returns when a call fits its quotas. A quota that has not proved to be
// enforced is tested before it holds the call past ask.testBy, or holds a backlog for long.
func quotaReadyAt(now meter.Time, b *quota.Binding, ask *query) meter.Time {
	if ask.provenOnly {
		return b.ProvenAt(now, ask.ahead, ask.own)
	}
	at := b.ReadyAt(now, ask.ahead, ask.own)
	if ask.testBy == 0 || at <= now {
		return at
	}
	if ask.testBy-ask.arrival < quota.LongestGap {
		b.Hurry(now, ask.testBy, ask.ahead, ask.own)
	}
	if proven := b.ProvenAt(now, ask.ahead, ask.own); proven >= max(ask.testBy, now+1) {
		return proven // a test of the others can wait until then
	}
	if b.Hold(now, ask.testBy, ask.ahead, ask.own) {
		return b.ReadyAt(now, ask.ahead, ask.own)
	}
	return at
}

// quotaWidth returns how wide the scope is that b holds.
func quotaWidth(b *quota.Binding) scope.Width {
	credentials, endpoints := b.Reach()
	switch {
	case credentials && endpoints:
		return scope.AnyEverything
	case credentials:
		return scope.AnyEndpoint
	case endpoints:
		return scope.OwnEverything
	}
	return scope.OwnEndpoint
}

// quotaResult returns what an outcome means to a quota.
func quotaResult(o *Outcome) quota.Result {
	switch {
	case o.Result == ResultNotSent:
		return quota.NotSent
	case o.Result == ResultThrottled:
		return quota.Throttled
	case o.Result == ResultFailed || o.Slow:
		return quota.Failed
	}
	return quota.Accepted
}

func (q *hostQueue) tellQuotas(now meter.Time, a *attempt) {
	a.tracker = q.quotas
	a.mark = q.quotas.Sent(now, sourceOf(a.id), a.charge)
	q.tracked++
	if !q.countsSuffice() {
		a.mark.Layout = 0
	}
}

// countsSuffice reports whether a success means nothing to q but a count of its quotas.
func (q *hostQueue) countsSuffice() bool {
	return q.store == nil && !q.hasObjections() && q.overload == nil && q.guessGates == nil
}

// ReportCounts is [Call.Report] for a plain success of which the protocol has read only the
// remaining counts, in the order of the quotas that came with [Attempt].Layout. If the engine
// needs to know more it does nothing and returns false, and Report must follow.
func (c *Call) ReportCounts(counts []int64) bool {
	a, q := &c.attempt, c.queue
	if a.isTest || a.mayHangUp || a.tracker == nil {
		return false
	}
	gr, now := q.lock()
	defer gr.unlock(now)
	q.tracked--
	answer := q.quotaAnswer(a)
	if a.tracker != q.quotas || !q.countsSuffice() || !q.quotas.Counted(now, &answer, counts) {
		q.tracked++
		return false
	}
	c.unreported, c.acted = false, true
	q.timeAnswer(now, a, &c.outcome)
	return true
}

// quotaAnswer returns a's answer as if it were a plain success. q.tracked must no longer count a.
func (q *hostQueue) quotaAnswer(a *attempt) quota.Answer {
	return quota.Answer{
		Source: sourceOf(a.id), Mark: a.mark, SentAt: a.sentAt, Charge: a.charge,
		Unmarked: int(max(0, q.gate.inFlight()-q.tracked-1)),
	}
}

// learnQuotas takes what an answer said of quotas, and reports whether waiters may now be too late.
func (q *hostQueue) learnQuotas(now meter.Time, a *attempt, o *Outcome, quotas []throttle.Quota) (slower bool) {
	if a.tracker != nil && a.tracker == q.quotas {
		q.tracked--
	} else {
		a.mark = quota.Mark{}
	}
	isFirst := q.quotas == nil
	if isFirst {
		if len(quotas) == 0 || q.policy.NoLearning {
			return false
		}
		q.quotas = quota.NewTracker(q.policy.maxPause())
	}
	answer := q.quotaAnswer(a)
	answer.Result, answer.Hint, answer.Layout = quotaResult(o), min(o.After, q.policy.maxPause()), o.Layout
	slower = q.quotas.Answered(now, answer, quotas)
	if binding := q.quotas.Find(sourceOf(a.id)); binding != nil {
		if o.quotaWait > 0 && binding.IsSpentInName(a.charge) {
			o.quotaWait = 0 // something else caused the throttle, and the pace has to learn it
		}
		slower = slower || isFirst && q.ramp.IsOn(now) // the quota takes its calls over from the ramp
		q.quotaSpentUntil = max(q.quotaSpentUntil, binding.ReadyAt(now, meter.Charge{}, meter.Charge{Cost: 1}))
		q.shareQuota(now, a.id, binding)
		if binding.Freed(now) {
			q.markQuotaGates()
		}
	}
	return slower
}

// isLostToRivals reports whether other clients have taken the last of a quota that a spends.
func (q *hostQueue) isLostToRivals(now meter.Time, a *attempt) bool {
	return q.quotas != nil && q.quotas.Find(sourceOf(a.id)).IsLostToRivals(now, a.charge)
}

// untilReset returns for how long a quota holds calls like a, and its Binding, if that explains a
// throttle with no hint and the reset is near. Otherwise it returns zeros.
func (q *hostQueue) untilReset(now meter.Time, a *attempt, o *Outcome) (time.Duration, *quota.Binding) {
	if q.quotas == nil || o.After > 0 || o.quotaWait == 0 || o.quotaWait >= defaultMaxWait {
		return 0, nil
	}
	b := q.quotas.Find(sourceOf(a.id))
	if b == nil {
		return 0, nil
	}
	at := b.ReadyAt(now, meter.Charge{}, a.charge)
	if at <= now {
		return 0, nil
	}
	return min(at-now, o.quotaWait), b
}

// markQuotaGates marks every gate that a quota may hold. There can be many, so it is only for news.
func (q *hostQueue) markQuotaGates() {
	for key, g := range q.guessGates {
		if key.quota != nil {
			g.mark()
		}
	}
}
