package sched

import (
	"maps"

	"github.com/sluice/sluice/internal/learn"
	"github.com/sluice/sluice/internal/meter"
)

// Update changes the settings of every queue, and judges every waiter by them.
// On an error nothing has changed. commit is called as they take effect.
func (s *Set) Update(settings *Settings, commit func()) error {
	s.updating.Lock()
	defer s.updating.Unlock()
	limits, err := s.limitsUnder(settings, s.allQueues())
	if err != nil {
		return err
	}
	if missed := s.apply(settings, limits, commit); len(missed) > 0 {
		limits, _ = s.limitsUnder(settings, missed) // too late to fail: a bad limit leaves the old one
		s.apply(settings, limits, commit)
	}
	return nil
}

// limitsUnder returns the queues' new limits. That runs users' code, which may
// fail or panic, so it comes before any change and outside the locks.
func (s *Set) limitsUnder(settings *Settings, queues []*Queue) (limits map[*Queue]meter.Limit, first error) {
	limits = make(map[*Queue]meter.Limit, len(queues))
	for _, q := range queues {
		_, p := settings.Resolve(q.place)
		if limit, err := p.limitFor(q.key, s.link != nil); err == nil {
			limits[q] = limit
		} else if first == nil {
			first = err
		}
	}
	return limits, first
}

// apply puts settings into effect. Queues that were made since limits was drawn
// up keep their limit, and are returned. The total stays locked throughout, or a
// new total could release a call under its queue's old limit.
func (s *Set) apply(settings *Settings, limits map[*Queue]meter.Limit, commit func()) (missed []*Queue) {
	s.mu.Lock()
	defer s.mu.Unlock()
	shared := &s.shared
	shared.mu.Lock()
	defer shared.mu.Unlock()

	s.settings.Store(settings)
	defer commit() // once every queue has its new name
	shared.root.setBounds(s.now(), settings.Total)
	all := s.queues.all()
	for _, q := range all {
		q.own.mu.Lock()
		limit, asked := limits[q]
		if !asked {
			limit, missed = q.gate.meter.Limit(), append(missed, q)
		}
		s.reconfigureLocked(q, settings, limit)
		q.own.mu.Unlock()
	}

	now := s.now()
	if shared.root.waiting() > 0 {
		shared.sitDownLocked(now, shared.standUpLocked(shared.root), totalLevel)
		for _, q := range all {
			q.refreshLocked(now)
		}
	}
	shared.dispatchLocked(now)
	return missed
}

// reconfigureLocked needs the set's mutex, the total's and q's own.
func (s *Set) reconfigureLocked(q *Queue, settings *Settings, limit meter.Limit) {
	now := s.now()
	name, p := settings.Resolve(q.place)
	if s.Find(name, q.key) == nil { // the host's port has started or stopped mattering
		s.queues.remove(q)
		q.name = name
		s.queues.add(q)
	}
	s.enrolLocked(q, p, limit)

	all := q.group.Load().standUpLocked(&q.gate)
	q.refreshLocked(now)
	q.own.armLocked(now, meter.Never)
	gr := s.groupFor(q)
	q.joinLocked(gr)
	q.setPolicyLocked(now, p, limit)
	for i, w := range all {
		all[i].route = p.match(w.subject)
		w.cost = w.opts.costOn(all[i].route)
	}
	if gr.sitDownLocked(now, all, queueLevel); gr == &q.own {
		gr.dispatchLocked(now)
	}
}

// setPolicyLocked changes the settings of q, in which nobody waits. Routes that
// stay keep their debts and pauses.
func (q *Queue) setPolicyLocked(now meter.Time, p *Policy, limit meter.Limit) {
	q.gate.setBounds(now, Bounds{limit, p.Capacity, p.MaxInFlight})
	var routes map[*Route]*gate
	if len(p.Routes) > 0 {
		routes = map[*Route]*gate{}
	}
	for g := range q.gates() {
		if r := p.route(g.route); r != nil {
			g.route, routes[r] = r, g
			g.setBounds(now, Bounds{Limit: r.Limit})
		}
		if p.NoLearning {
			g.pace = learn.Pace{}
			g.pace.SetCeiling(g.meter.Limit().Rate())
		}
	}
	q.policy, q.routes = p, routes
	if q.remote != nil {
		q.remote.name()
		maps.DeleteFunc(q.remote.tallies, func(g *gate, _ *tallies) bool { return g != &q.gate && routes[g.route] != g })
	}
	if p.NoLearning {
		q.book, q.marked = nil, 0
	} else if q.book != nil {
		q.book.SetMaxPause(p.maxPause())
	}
	q.attentive.Store(q.learning())
}
