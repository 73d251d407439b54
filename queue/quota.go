package queue

import (
	"github.com/sluice/sluice/internal/meter"
	"github.com/sluice/sluice/internal/quota"
	"github.com/sluice/sluice/internal/scope"
	"github.com/sluice/sluice/throttle"
)

// This file connects a queue to the quotas that its answers report.

func sourceOf(id Identity) quota.Source {
	return quota.Source{Credential: id.Credential, Kind: id.Endpoint}
}

// quotaReadyAt returns when a call fits its quotas. If that is later than ask.testBy,
// a quota that has not proved to be enforced is to be tested instead.
func quotaReadyAt(now meter.Time, b *quota.Binding, ask *query) meter.Time {
	return b.ReadyAt(now, ask.ahead, ask.own)
}

// quotaWidth returns how wide the scope is that b holds.
func quotaWidth(*quota.Binding) scope.Width { return scope.OwnEndpoint }

func (q *hostQueue) tellQuotas(now meter.Time, a *attempt) {
	a.tracker = q.quotas
	a.mark = q.quotas.Sent(now, sourceOf(a.id), a.charge)
	q.tracked++
}

// learnQuotas takes what an answer said of quotas, and reports whether waiters may now be too late.
func (q *hostQueue) learnQuotas(now meter.Time, a *attempt, o *Outcome, quotas []throttle.Quota) (slower bool) {
	if a.tracker != nil && a.tracker == q.quotas {
		q.tracked--
	} else {
		a.mark = quota.Mark{}
	}
	if q.quotas == nil {
		if len(quotas) == 0 || q.policy.NoLearning {
			return false
		}
		q.quotas = quota.NewTracker(q.policy.maxPause())
	}
	slower = q.quotas.Answered(now, quota.Answer{
		Source: sourceOf(a.id), Mark: a.mark, SentAt: a.sentAt, Charge: a.charge, Rejected: !o.acted(),
		Unmarked: int(max(0, q.gate.inFlight()-q.tracked-1)),
	}, quotas)
	if binding := q.quotas.Find(sourceOf(a.id)); binding != nil {
		q.quotaSpentUntil = max(q.quotaSpentUntil, binding.ReadyAt(now, meter.Charge{}, meter.Charge{Cost: 1}))
	}
	return slower
}
