package queue

import (
	"cmp"
	"slices"
	"time"

	"github.com/sluice/sluice/internal/meter"
)

// A store keeps an Overall limit under a key of its own, which in a cluster may be on another
// node than the call's key. So a call needs two grants. It asks for the Overall one first,
// since any of the host's calls can use that if the call's own key turns it down. Each of
// those grants then lets one call ask for its key's.
//
// With a far store the two requests overlap: while a key asks for some calls, the Overall limit
// asks for the next. Otherwise the key's limit would idle during every other round trip.

// maxBusyKeys bounds the keys that an Overall limit asks ahead for. With more, the keys fill each other's gaps.
const maxBusyKeys = 16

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
	s.grantees, s.noWait, s.busyKeys = nil, nil, nil
	if s.trip != nil {
		s.trip.leader, s.trip.waiters = nil, nil
	}
}

// asksKeyFirst reports whether w is to ask for its key's grant without an Overall one. Its
// key's cap was spent when last seen, so an Overall grant would only be kept from other keys.
func (s *storeSide) asksKeyFirst(w *waiter, p *path) bool {
	return s.client.SeemsSpent(s.call(w, p)) && !s.hasGrant(w, p)
}

// fetchTime returns how long it can take to get a grant from a far store: a round trip, and
// one that may be under way already.
func (s *storeSide) fetchTime() time.Duration { return 2 * s.queue.engine.link.RoundTrip() }

// overallLead is lead for an Overall grant, which has to be fetched before the key's is.
func (s *storeSide) overallLead() time.Duration { return storeLead + 2*s.fetchTime() }

// overallTrip returns how much sooner w has to start asking, because it still needs an Overall grant.
func (s *storeSide) overallTrip(now meter.Time, w *waiter, p *path) time.Duration {
	if o := s.overall(); o == nil || w.noWait || s.asksKeyFirst(w, p) || !o.mustAsk(now, w, p) {
		return 0
	}
	return s.queue.engine.link.RoundTrip()
}

// stockOverall has a far Overall limit fetch the grants that the key's next request will need.
func (s *storeSide) stockOverall(now meter.Time) {
	o, fetch := s.overall(), s.fetchTime()
	if o == nil || fetch == 0 {
		return
	}
	if turn := s.client.NextTurn(now + fetch); turn != meter.Never {
		s.queue.scheduleUpkeep(turn - fetch)
	}
	if len(o.busyKeys) < maxBusyKeys && !slices.Contains(o.busyKeys, s) {
		o.busyKeys = append(o.busyKeys, s)
	}
	o.restock(now)
}

// asksSoon reports whether the key has waiters, and is in a run of requests to a far store.
func (s *storeSide) asksSoon(now meter.Time) bool {
	unused, _ := s.client.Grants()
	return s.fetchTime() > 0 && s.queue.gate.waits != nil && (unused > 0 || s.trip != nil || s.client.NextTurn(now) <= now+s.overallLead())
}

// restock lets an Overall limit's busy keys use the grants that it has, and asks for those that they lack.
func (s *storeSide) restock(now meter.Time) {
	s.busyKeys = slices.DeleteFunc(s.busyKeys, func(key *storeSide) bool { return !key.asksSoon(now) })
	for _, key := range s.busyKeys {
		key.askAhead(now)
	}
	if s.trip == nil && s.isStocking() && len(s.pick(now, nil, 1)) > 0 {
		s.start(&roundTrip{forCalls: true})
	}
}

// isStocking reports whether s is an Overall limit that asks ahead with every request.
func (s *storeSide) isStocking() bool { return len(s.busyKeys) > 0 && s.client.Down() == nil }

// spareGrants returns how many of an Overall limit's grants no key has claimed.
func (s *storeSide) spareGrants() int {
	unused, _ := s.client.Grants()
	return unused - s.claimed
}

// spareGrant returns from when w may use the first such grant, and false if there is none for it.
func (s *storeSide) spareGrant(w *waiter, p *path) (meter.Time, bool) {
	at, granted := s.client.Grant(s.call(w, p))
	if !granted || s.spareGrants() <= 0 {
		return 0, false
	}
	return max(at, s.client.NthGrant(s.claimed)), true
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
	room := -o.claimed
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
	if s.asksKeyFirst(w, p) {
		return now, notHeld
	}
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
	if front := s.queue.gate.front(); leader == nil && front != nil && s.isHeld(now, front) {
		return nil
	}
	var picked []*waiter
	covered := max(0, s.spareGrants())
	seen := map[*storeSide]bool{}
	add := func(key *storeSide, leader *waiter) {
		if seen[key] || len(picked) >= covered+most {
			return
		}
		seen[key] = true
		asking := 0 // the calls of the key's own request have claimed their grants
		if key.trip != nil && leader == nil {
			asking = int(key.trip.claim.calls)
		}
		calls := key.pickUnheld(now, leader, asking+covered+most-len(picked), query{forOverall: true})
		picked = append(picked, calls[min(asking, len(calls)):]...)
	}
	if leader != nil && leader.ending == nil && leader.queue().overall == s.queue {
		add(leader.queue().store, leader)
	}
	for w := range s.queue.gate.waits.Standing(4 * (covered + most)) {
		if len(picked) >= covered+most {
			break
		}
		if key := w.queue().store; key.trip == nil {
			add(key, nil)
		}
	}
	for _, key := range s.busyKeys {
		if key.queue.gate.waits != nil {
			add(key, nil)
		}
	}
	slices.SortStableFunc(picked, func(a, b *waiter) int { return cmp.Compare(b.opts.priority, a.opts.priority) })
	picked = slices.DeleteFunc(s.uncovered(picked, leader), func(w *waiter) bool { return w != leader && s.isHeld(now, w) })
	return picked[:min(most, len(picked))]
}

// uncovered returns the leader, and the waiters for whose charges an Overall limit has no spare grant. To ask
// for the others again would count them twice for a moment, and a cap could refuse a call that fits.
func (s *storeSide) uncovered(waiters []*waiter, leader *waiter) []*waiter {
	spare, unused := s.spareGrants(), slices.Collect(s.client.Granted(meter.Never))
	return slices.DeleteFunc(waiters, func(w *waiter) bool {
		i := slices.IndexFunc(unused, s.overallCharge(w.Charge()).Equal)
		if w == leader || spare <= 0 || i < 0 {
			return false
		}
		spare--
		unused = slices.Delete(unused, i, i+1)
		return true
	})
}
