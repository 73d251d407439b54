package queue

import (
	"cmp"
	"slices"

	"github.com/sluice/sluice/internal/meter"
	"github.com/sluice/sluice/internal/pace"
	"github.com/sluice/sluice/internal/quota"
	"github.com/sluice/sluice/throttle"
)

// This file connects the guesses, which are learned from answers, to a queue's gates.

// A quotaKey names the calls of one route that the same learned quotas bind. They
// share a gate. Such a gate never spans routes, or a call that waits for a slow route
// would hold up the rest.
type quotaKey struct {
	credential uint64
	route      *gate
	binding    *quota.Binding
}

func sourceOf(id Identity) quota.Source {
	return quota.Source{Credential: id.Credential, Kind: id.Endpoint}
}

// quotaKeyOf returns the key for a call. Its binding is nil if no quota binds the call.
func (q *hostQueue) quotaKeyOf(id Identity, route *gate) quotaKey {
	return quotaKey{id.Credential, route, q.quotas.Find(sourceOf(id))}
}

// findQuotaGate returns the gate for a key, or nil if no call waits there.
func (q *hostQueue) findQuotaGate(key quotaKey) *gate {
	for _, g := range q.quotaGates[key.credential] {
		if *g.quota == key {
			return g
		}
	}
	return nil
}

// addQuotaGate sets p's quota gate for a call. A gate that then gets no waiter must be
// passed to dropQuotaGate.
func (q *hostQueue) addQuotaGate(p *path, request any) {
	p[quotaLevel] = nil
	if q.quotas == nil {
		return
	}
	key := q.quotaKeyOf(q.engine.identify(request, p[routeLevel].routeName()), p[routeLevel])
	if key.binding == nil {
		return
	}
	g := q.findQuotaGate(key)
	if g == nil {
		g = &gate{level: quotaLevel, queue: q, quota: new(key)}
		if q.quotaGates == nil {
			q.quotaGates = map[uint64][]*gate{}
		}
		q.quotaGates[key.credential] = append(q.quotaGates[key.credential], g)
	}
	p[quotaLevel] = g
}

// dropQuotaGate forgets g, which may be nil, unless calls wait there.
func (q *hostQueue) dropQuotaGate(g *gate) {
	if g == nil || g.waits != nil {
		return
	}
	credential := g.quota.credential
	q.quotaGates[credential] = slices.DeleteFunc(q.quotaGates[credential], func(other *gate) bool { return other == g })
	if len(q.quotaGates[credential]) == 0 {
		delete(q.quotaGates, credential)
	}
}

func (q *hostQueue) markQuotaGates(credential uint64) {
	for _, g := range q.quotaGates[credential] {
		g.mark()
	}
}

// currentPath returns w's path, after moving w to the quotas that bind it now.
func (q *hostQueue) currentPath(w *waiter) path {
	p := w.path()
	old := p[quotaLevel]
	q.addQuotaGate(&p, w.request)
	if p[quotaLevel] == old {
		return p
	}
	if old != nil {
		old.leave(w)
	}
	if g := p[quotaLevel]; g != nil {
		g.join(q.group.Load(), w, true)
	}
	return p
}

// learn gives an outcome to the guesses, and reports whether waiters may now be too late.
func (q *hostQueue) learn(now meter.Time, a *attempt, o *Outcome, quotas []throttle.Quota, attempts int) (slower bool) {
	// A call that was cut short shows only that an answer takes at least so long.
	timed := &cmp.Or(a.route, &q.gate).latency
	if o.acted() && (o.Err == nil || now-a.sentAt > timed.mean) {
		timed.add(now - a.sentAt)
	}
	if a.tracker != nil && a.tracker == q.quotas {
		q.tracked--
	} else {
		a.mark = quota.Mark{}
	}
	if q.policy.NoLearning {
		return false
	}
	slower = q.learnQuotas(now, a, o, quotas)
	if o.Err == nil && o.quotaWait == 0 {
		slower = q.learnPace(now, a, o, attempts) || slower
	}
	return slower
}

func (q *hostQueue) learnQuotas(now meter.Time, a *attempt, o *Outcome, quotas []throttle.Quota) (slower bool) {
	if q.quotas == nil {
		if len(quotas) == 0 {
			return false
		}
		q.quotas = quota.NewTracker(q.policy.maxPause())
	}
	q.learning.Store(true)
	slower = q.quotas.Answered(now, quota.Answer{
		Source: sourceOf(a.id), Mark: a.mark, SentAt: a.sentAt, Charge: a.charge, Rejected: !o.acted(),
		Unmarked: int(max(0, q.gate.inFlight()-q.tracked-1)),
	}, quotas)
	if binding := q.quotas.Find(sourceOf(a.id)); binding != nil {
		q.quotaSpentUntil = max(q.quotaSpentUntil, binding.ReadyAt(now, meter.Charge{}, meter.Charge{Cost: 1}))
	}
	return slower
}

func (q *hostQueue) learnPace(now meter.Time, a *attempt, o *Outcome, attempts int) (slower bool) {
	for i, g := range [...]*gate{a.route, &q.gate} {
		throttled := g != nil && g == a.slowedGate(o)
		if throttled || g != nil && !o.Slow && g.pace.Active() {
			slower = g.pace.Answered(now, pace.Outcome{
				Stamp: a.paceStamps[i], SentAt: a.sentAt, Cost: a.charge.Cost, Target: a.id.Resource,
				Attempt: attempts, Throttled: throttled, Hint: min(o.After, q.policy.maxPause()),
			}) || slower
			q.learning.Store(g.pace.Active() || q.isLearning())
		}
	}
	return slower
}

// isLearning reports whether any guess of q's needs to hear of every answer.
func (q *hostQueue) isLearning() bool {
	for g := range q.gates() {
		if g.pace.Active() {
			return true
		}
	}
	return q.quotas != nil
}
