package queue

import (
	"cmp"
	"errors"

	"github.com/sluice/sluice/internal/meter"
)

// Update is as for [Queue.Update]. It fails only if a Policy is not prepared, or its KeyLimit returns a bad limit.
func (e *Engine) Update(cfg EngineConfig) error {
	e.updating.Lock()
	defer e.updating.Unlock()
	s := newSettings(cfg)
	if err := s.Total.checkPrepared(false); err != nil {
		return err
	}
	e.mu.Lock()
	queues := e.allQueues()
	e.mu.Unlock()
	if err := e.planLimits(s, queues); err != nil {
		return err
	}
	missed := e.apply(s)
	if len(missed) > 0 {
		_ = e.planLimits(s, missed) // it is too late to fail, so a bad limit leaves the old one
		e.apply(s)
	}
	return nil
}

// planLimits sets the queues' nextLimit. That runs users' code, which may
// fail or panic, so it comes before any change and outside the locks.
func (e *Engine) planLimits(s *settings, queues []*hostQueue) (first error) {
	for _, q := range queues {
		_, p := s.Resolve(q.to)
		limit, err := p.limitFor(q.key, e.link != nil)
		q.nextLimit, q.hasNextLimit = limit, err == nil
		first = cmp.Or(first, err)
	}
	return first
}

// apply puts s into effect. A queue with no nextLimit keeps its limit, and is
// returned. The shared group stays locked throughout, or a new total could release a
// call under its queue's old limit.
func (e *Engine) apply(s *settings) (missed []*hostQueue) {
	e.mu.Lock()
	defer e.mu.Unlock()
	shared := &e.shared
	shared.mu.Lock()

	e.settings.Store(s)
	shared.root.configure(e.now(), meter.Unbox(s.Total.Limit), s.Total)
	for _, q := range e.allQueues() {
		q.own.mu.Lock()
		now := e.now()
		if !q.hasNextLimit {
			q.nextLimit, missed = q.gate.meter.Limit(), append(missed, q)
		}
		q.hasNextLimit = false
		e.reconfigure(now, q, q.nextLimit)
		q.own.unlock(now)
	}

	now := e.now()
	shared.readmit(now, shared.detachAll(shared.root), totalLevel)
	shared.unlock(now)
	e.settings.Store(newSettings(s.EngineConfig)) // with no shortcut to a queue that has since been renamed
	return missed
}

// errAstray has a waiter ask for admission afresh, since its queue is now another port's.
var errAstray = errors.New("the call belongs to another queue")

// reconfigure needs e.mu, and the locks of both the shared group and q's own.
func (e *Engine) reconfigure(now meter.Time, q *hostQueue, limit meter.Limit) {
	name, p := e.settings.Load().Resolve(q.to)
	if name != q.name && e.find(queueID{name, q.key}) == nil { // the host's port has started or stopped mattering
		e.queues.Delete(queueID{q.name, q.key}.mapKey())
		q.name = name
		e.queues.Store(queueID{name, q.key}.mapKey(), q)
	}
	e.enrol(q, p, limit)

	if q.store != nil && q.gate.waiting() > 0 {
		defer q.store.keepTurns(now)()
	}
	old := q.group.Load()
	waiters := old.detachAll(&q.gate)
	old.refresh(now) // so that none of q's alarms stays behind in the old group
	e.setOverall(now, q, p)
	q.joinGroup()
	q.setPolicy(now, p, limit)
	staying := waiters[:0]
	for _, d := range waiters {
		if !q.serves(*cmp.Or(d.opts.to, &q.to)) {
			q.forgetSpread(d.waiter)
			d.wake(&ending{err: errAstray})
			continue
		}
		d.route = p.match(d.protocolRequest())
		d.setCost(d.route)
		staying = append(staying, d)
	}
	q.group.Load().readmit(now, staying, queueLevel)
}

// joinGroup puts q, in which nobody waits, under the shared group if there is a
// total or an Overall limit, and otherwise under its own.
func (q *hostQueue) joinGroup() {
	if q.engine.settings.Load().hasTotal() || q.overall != nil {
		q.own.root, q.total = nil, q.engine.shared.root
		q.group.Store(&q.engine.shared)
	} else {
		q.own.root, q.total = &q.gate, nil
		q.group.Store(&q.own)
	}
}

// setPolicy changes the settings of q, in which nobody waits. Routes that stay keep
// their debts and pauses.
func (q *hostQueue) setPolicy(now meter.Time, p *Policy, limit meter.Limit) {
	q.gate.configure(now, limit, p)
	q.policy = p
	q.setRoutes(now)
	q.gate.stoppedUntil = q.engine.pauses.until(q.name)
	if q.store != nil {
		q.store.setKey()
	}
	if p.NoLearning {
		q.quotas, q.tracked, q.throttles = nil, 0, nil
		q.health, q.overload = nil, nil
	} else if q.quotas != nil {
		q.quotas.SetMaxPause(p.maxPause())
	}
	q.learning.Store(q.hasGuesses())
}

// setRoutes moves the gates of q's routes to the same routes of its policy, and drops the rest.
func (q *hostQueue) setRoutes(now meter.Time) {
	gates := make([]*gate, 0, 8)
	for _, g := range q.routes {
		gates = append(gates, g)
	}
	clear(q.routes)
	if q.routes == nil && len(q.policy.Routes) > 0 {
		q.routes = map[*Route]*gate{}
	}
	for _, g := range gates {
		if r := q.policy.sameRoute(g.route); r != nil {
			q.routes[r] = g
			g.setRoute(now, r)
		}
	}
}
