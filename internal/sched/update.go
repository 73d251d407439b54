package sched

import (
	"github.com/sluice/sluice/internal/learn"
	"github.com/sluice/sluice/internal/meter"
)

// Update changes the settings of every queue, and judges every waiter by them.
// On an error nothing has changed. commit is called as they take effect.
func (s *Set) Update(settings *Settings, commit func()) error {
	s.updating.Lock()
	defer s.updating.Unlock()

	// KeyLimit may fail or panic, so ask it before anything changes.
	limits := map[*Queue]meter.Limit{}
	s.mu.Lock()
	all := s.queues.all()
	s.mu.Unlock()
	for _, q := range all {
		_, p := settings.Resolve(q.place)
		limit, err := p.limitFor(q.key, s.link != nil)
		if err != nil {
			return err
		}
		limits[q] = limit
	}

	s.beginTotal(settings.Total)
	defer s.endTotal()
	s.mu.Lock()
	s.settings.Store(settings)
	all = s.queues.all()
	for _, q := range all {
		s.renameLocked(q, settings)
	}
	commit()
	s.mu.Unlock()

	for _, q := range all {
		_, p := settings.Resolve(q.place)
		limit, asked := limits[q]
		if !asked { // it was made just now
			var err error
			if limit, err = p.limitFor(q.key, s.link != nil); err != nil {
				limit = p.Limit
			}
		}
		s.reconfigure(q, p, limit)
	}
	return nil
}

// renameLocked lets q keep its debts when a host's port starts or stops mattering.
func (s *Set) renameLocked(q *Queue, settings *Settings) {
	name, _ := settings.Resolve(q.place)
	if s.Find(name, q.key) != nil {
		return
	}
	gr, _ := q.lock()
	defer gr.mu.Unlock()
	s.queues.remove(q)
	if q.name = name; q.remote != nil {
		q.remote.key = storeKey(q)
	}
	s.queues.add(q)
}

// beginTotal changes the total, and holds its waiters until endTotal. Else a new
// total could release them under their queue's old limit.
func (s *Set) beginTotal(total Bounds) {
	gr := &s.shared
	gr.mu.Lock()
	defer gr.mu.Unlock()
	gr.frozen = true
	gr.root.setBounds(s.now(), total)
}

// endTotal judges by the total those who wait under it, and lets them move.
func (s *Set) endTotal() {
	gr := &s.shared
	gr.mu.Lock()
	defer gr.mu.Unlock()
	now := s.now()
	gr.frozen = false
	all := gr.standUpLocked(gr.root)
	gr.sitDownLocked(now, all, totalLevel)
	seen := map[*Queue]bool{}
	for _, w := range all {
		if !seen[w.q] {
			seen[w.q] = true
			w.q.refreshLocked(now)
		}
	}
	gr.dispatchLocked(now)
}

func (s *Set) reconfigure(q *Queue, p *Policy, limit meter.Limit) {
	s.mu.Lock()
	defer s.mu.Unlock()
	gr, now := q.lock()
	defer gr.mu.Unlock()
	if q.gone {
		return
	}
	s.enrolLocked(q, p, limit)
	all := gr.standUpLocked(&q.gate)
	q.refreshLocked(now)
	if to := s.groupFor(q); to != gr {
		// Only Update holds two groups' locks, so their order does not matter.
		gr.dispatchLocked(now)
		to.mu.Lock()
		defer to.mu.Unlock()
		q.joinLocked(to)
		gr, now = to, s.now()
	}
	q.setPolicyLocked(now, p, limit)
	for i, w := range all {
		all[i].route = p.match(w.subject)
		w.cost = w.opts.chargeOn(all[i].route).Cost
	}
	gr.sitDownLocked(now, all, queueLevel)
	gr.dispatchLocked(now)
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
		if r := p.Routes[g.pattern()]; r != nil {
			g.route, routes[r] = r, g
			g.setBounds(now, Bounds{Limit: r.Limit})
		}
		if p.NoLearning {
			g.pace = learn.Pace{}
			g.pace.SetCeiling(g.meter.Limit().Rate())
		}
	}
	q.policy, q.routes = p, routes
	if p.NoLearning {
		q.book = nil
	} else if q.book != nil {
		q.book.SetMaxPause(p.maxPause())
	}
	q.attentive.Store(q.learning())
}
