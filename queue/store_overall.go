package queue

import (
	"cmp"
	"slices"

	"github.com/sluice/sluice/internal/meter"
)

// A store keeps an Overall limit under a key of its own, which in a cluster may be on another
// node than the call's key. So a call needs two grants. It asks for the Overall one first,
// since any of the host's calls can use that if the call's own key turns it down. Each of
// those grants then lets one call ask for its key's.

func (s *storeSide) isOverall() bool { return s.queue.gate.level == overallLevel }

// overall returns the storeSide of the queue's Overall limit, or nil.
func (s *storeSide) overall() *storeSide {
	if s.queue.overall == nil {
		return nil
	}
	return s.queue.overall.store
}

// forgetWaiters is told when an Update takes a host's keys from under an Overall limit.
// Their waiters may then be under another lock.
func (s *storeSide) forgetWaiters() {
	s.grantees, s.noWait = nil, nil
	if s.trip != nil {
		s.trip.leader, s.trip.waiters = nil, nil
	}
}

// spareGrants returns how many of an Overall limit's grants no key has claimed.
func (s *storeSide) spareGrants() int {
	unused, _ := s.client.Grants()
	return unused - int(s.claimed.calls)
}

// spareGrant returns from when w may use the first such grant, and false if there is none for it.
func (s *storeSide) spareGrant(w *waiter, p *path) (meter.Time, bool) {
	at, granted := s.client.Grant(s.call(w, p))
	if !granted || s.spareGrants() <= 0 {
		return 0, false
	}
	return max(at, s.client.NthGrant(int(s.claimed.calls))), true
}

// isClaimedBy reports whether s is an Overall limit, and w has had its key's grant. The Overall
// grant then lasts as long as that one. Otherwise, with a slow store, each of the two would
// expire during the round trip for the other.
func (s *storeSide) isClaimedBy(w *waiter, p *path) bool {
	return s.isOverall() && p.queue().store.hasGrant(w, p)
}

// overallCharge returns c without the units that the Overall limit ignores, so that more
// calls can use each grant.
func (s *storeSide) overallCharge(c meter.Charge) meter.Charge {
	if len(c.Units) > 0 && !slices.ContainsFunc(s.queue.gate.rules(), func(r meter.Rule) bool { return r.Unit != "" }) {
		c.Units = nil
	}
	return c
}

// overallRoom returns how many of most calls the queue may ask its key's grants for.
func (s *storeSide) overallRoom(now meter.Time, most int) int {
	o := s.overall()
	if o == nil || o.client.Down() != nil {
		return most
	}
	// A key's grant would lapse if it were fetched long before the Overall one is good.
	room := -int(o.claimed.calls)
	for range o.client.Granted(now + s.lead()) {
		room++
	}
	if s.trip != nil {
		room += int(s.trip.claim.calls)
	}
	return max(0, min(most, room))
}

// holdsBothGrants reports whether only time still holds w, as far as the store is concerned.
// Such a call waits at its own gate, and not in the Overall line behind calls that have no grant.
func (s *storeSide) holdsBothGrants(w *waiter, p *path) bool {
	o := s.overall()
	return o != nil && s.hasGrant(w, p) && o.hasGrant(w, p)
}

// overallReadyAt is gate.readyFor for the gate of an Overall limit.
func (s *storeSide) overallReadyAt(now meter.Time, w *waiter, p *path) (meter.Time, cause) {
	o, g := s.overall(), p[overallLevel]
	at, by := g.readyAt(now, &query{own: w.Charge()})
	at, by = o.readyAt(now, g, w, at, by)
	asksKeyNext := !o.mustAsk(now, w, p) && s.mustAsk(now, w, p)
	if asksKeyNext && !w.noWait && at != meter.Never {
		at -= s.lead()
	}
	return at, by
}

// isHeld reports whether w has to wait for an Overall limit's turn, or for this process's share of that limit.
func (s *storeSide) isHeld(now meter.Time, w *waiter) bool {
	scope := s.queue.gate.scope
	return s.client.Turn(scope, int(w.opts.priority)) > now || s.client.ShareAt(now, scope, meter.Charge{}, w.Charge()) > now+s.lead()
}

// pickOverall is pick for an Overall limit. It takes what each key that stands in the line could send.
func (s *storeSide) pickOverall(now meter.Time, leader *waiter, most int) []*waiter {
	if front := s.queue.gate.front(); leader == nil && (front == nil || s.isHeld(now, front)) {
		return nil
	}
	var picked []*waiter
	covered := max(0, s.spareGrants())
	seen := map[*hostQueue]bool{}
	add := func(w, leader *waiter) {
		q := w.queue()
		if !seen[q] && (q.store.trip == nil || leader != nil) {
			seen[q] = true
			picked = append(picked, q.store.pickUnheld(now, leader, covered+most-len(picked), query{})...)
		}
	}
	if leader != nil && leader.ending == nil && leader.queue().overall == s.queue {
		covered = 0 // the spare grants are for other charges, or the leader would have had one
		add(leader, leader)
	}
	for w := range s.queue.gate.waits.Standing(4 * (covered + most)) {
		if len(picked) >= covered+most {
			break
		}
		add(w, nil)
	}
	slices.SortStableFunc(picked, func(a, b *waiter) int { return cmp.Compare(b.opts.priority, a.opts.priority) })
	return slices.DeleteFunc(picked[min(covered, len(picked)):], func(w *waiter) bool { return w != leader && s.isHeld(now, w) })
}
