package queue

import (
	"context"
	"slices"
	"time"

	"github.com/sluice/sluice/internal/fair"
	"github.com/sluice/sluice/internal/meter"
	"github.com/sluice/sluice/internal/storeclient"
	"github.com/sluice/sluice/throttle"
)

// A request has twice as many calls as the last one decided, within these bounds.
const minBatch, maxBatch = 16, 256

// After a turn as long as longTurn a request has as many calls as it may. A whole window
// may open at that turn, and what the request leaves would go to lower priorities.
const longTurn = 100 * time.Millisecond

// A roundTrip is one request to the store, on a goroutine of its own.
type roundTrip struct {
	forCalls bool    // otherwise it only takes the reports, or tests the store
	leader   *waiter // the call to ask for first; may be nil

	precedesLastFlush bool

	claim     claim // of the leader and then, once the request is made, of all its calls
	startedAt meter.Time
	request   *storeclient.Request
	waiters   []*waiter // one for each of the request's calls, but for those asked for in advance
	delivered delivery
	ended     delivery // nil unless a caller waits for that
}

// start begins a round trip. None may be under way.
func (s *storeSide) start(trip *roundTrip) {
	s.trip, trip.startedAt = trip, s.queue.engine.now()
	if trip.leader != nil {
		trip.claim = claim{charge: trip.leader.Charge(), calls: 1}
		s.updateClaim()
	}
	s.queue.engine.busy.Add(1)
	s.unsent.Store(trip)
	if s.asleep.Load() == 0 {
		s.launch()
	}
}

// callerAwake is told, with no lock held, when a caller that a grant released is running
// again. Busy callers come straight back, so the next request waits to serve them all.
func (s *storeSide) callerAwake() {
	if s.asleep.Add(-1) == 0 {
		s.launch()
	}
}

func (s *storeSide) launch() {
	trip := s.unsent.Swap(nil)
	if trip != nil {
		go s.run(trip)
	}
}

// run makes a round trip. It takes the lock before and after.
func (s *storeSide) run(trip *roundTrip) {
	q, link := s.queue, s.queue.engine.link
	permit, err := link.Acquire()
	pausesRead := q.engine.checkPauses()
	gr, now := q.lock()
	s.compose(now, trip)
	gr.unlock(now)
	if err != nil {
		s.finish(trip, throttle.Reply{}, err)
		return
	}

	reply, isLate := trip.request.Send(permit, func(reply throttle.Reply, err error) {
		if err == nil {
			deliveries{pausesRead}.wait(context.Background())
		}
		s.finish(trip, reply, err)
	})
	if isLate {
		gr, now := q.lock()
		s.client.ReceiveLate(trip.request, reply)
		q.flush(now)
		gr.unlock(now)
	}
}

// compose makes the request, from the outbox and the calls that could go next.
func (s *storeSide) compose(now meter.Time, trip *roundTrip) {
	if !s.client.Resending() {
		trip.delivered, s.delivered = s.delivered, nil
		if trip.forCalls || s.isStocking() {
			trip.waiters = s.pick(now, trip.leader, min(max(2*s.lastDecided, minBatch), maxBatch))
		}
	}
	calls := make([]storeclient.Call, len(trip.waiters))
	trip.claim = claim{}
	for i, w := range trip.waiters {
		p := w.path()
		trip.claim.add(claim{charge: w.Charge(), calls: 1}, 1)
		s.setPaceLimit(&p)
		calls[i] = s.call(w, &p)
		if !w.noWait {
			calls[i].Within, calls[i].Stall = w.bounds(now, &p)
		}
		if !w.noWait && calls[i].Learned != nil && calls[i].Learned.Counted && p[guessLevel].guesses.pace.IsUntested() {
			calls[i].Within, calls[i].Stall = meter.Far, 0 // if its turn is too late, it goes without the pace
		}
		if s.queue.policy.ignoresKey && !s.isOverall() && w.opts.key != "" {
			calls[i].FormerKey = storeclient.Key(s.queue.name, w.opts.key) // where a cap that keys did split was counted
		}
		calls[i].NarrowerKey = s.partKey(w, calls[i])
	}
	if len(calls) > 0 && s.takesAdvance() {
		calls = s.client.AddAdvance(now, calls)
	}
	trip.request = s.client.NewRequest(now, calls)
	s.updateClaim()
	if len(calls) > 0 {
		s.stockOverall(now)
	}
}

// pick returns at most so many waiters to ask for: the leader, if it still waits, and
// then those that only shared limits hold and that no grant covers.
func (s *storeSide) pick(now meter.Time, leader *waiter, most int) []*waiter {
	switch {
	case s.queue.gate.waits == nil:
		return nil
	case s.isOverall():
		return s.pickOverall(now, leader, most)
	case leader == nil || leader.ending != nil || !s.asksKeyFirst(leader, new(leader.path())):
		most = s.overallRoom(now, most)
	}
	return s.pickUnheld(now, leader, most, query{skipShared: true})
}

// pickUnheld is pick for the waiters of one key, whose gates are asked with the given query.
func (s *storeSide) pickUnheld(now meter.Time, leader *waiter, most int, ask query) []*waiter {
	waits := s.queue.gate.waits
	picked := make([]*waiter, 0, min(most, waits.Len()))
	var leadersSets []*fair.Set[*waiter, *gate]
	if leader != nil && leader.ending == nil {
		picked = append(picked, leader)
		ask.ahead.Add(leader.Charge(), 1)
		ask.callsAhead++
		for _, g := range leader.path() {
			if g != nil && g.level != queueLevel {
				leadersSets = append(leadersSets, &g.waits.Set)
			}
		}
	}

	var shut []*gate // no call overtakes one that these hold
	grants, _ := s.client.Grants()
	looks := grants + 4*max(most, minBatch)
	for w := range waits.Leading(looks, leadersSets) {
		looks--
		if len(picked) >= most || looks < 0 {
			break
		}
		p := w.path()
		if w == leader || w.backingOff || slices.ContainsFunc(shut, func(g *gate) bool { return p[g.level] == g }) {
			continue
		}
		ask.own = w.Charge()
		if grants > 0 && s.hasGrant(w, &p) {
			grants--
		} else if ask.forOverall && s.asksKeyFirst(w, &p) {
			continue
		} else if g := s.holder(now, w, &p, &ask); g == nil {
			picked = append(picked, w)
		} else if g.level >= queueLevel {
			break
		} else {
			shut = append(shut, g)
			continue
		}
		ask.ahead.Add(ask.own, 1)
		ask.callsAhead++
	}
	return picked
}

// holder returns the narrowest gate that would keep a call from using a grant soon, or nil.
func (s *storeSide) holder(now meter.Time, w *waiter, p *path, ask *query) *gate {
	soon, asksAt := now+s.lead(), now
	if ask.forOverall {
		soon, asksAt = now+s.overallLead(), now+s.fetchTime()
	}
	for _, g := range p {
		if g == nil {
			continue
		}
		behind := *ask
		if g.level == totalLevel {
			behind, _ = s.behindOthers(behind)
		}
		at, _ := g.readyAt(now, &behind)
		if max(at, s.client.ShareAt(now, s.scopeOf(g), ask.ahead, ask.own)) > soon || s.client.Turn(s.scopeOf(g), int(w.opts.priority)) > asksAt {
			return g
		}
	}
	return nil
}

// finish ends a round trip. It takes the lock, and is called once for each.
func (s *storeSide) finish(trip *roundTrip, reply throttle.Reply, err error) {
	q := s.queue
	defer q.engine.done()
	gr, now := q.lock()
	defer gr.unlock(now)
	s.trip, s.heardAt = nil, now
	trip.delivered.end()
	trip.ended.end()
	s.blameTrip(now, trip)

	result := s.client.Receive(now, trip.request, reply, err)
	s.updateClaim()
	s.announceIf(result.Failed, EventStoreDown, err)
	s.announceIf(result.Recovered, EventStoreUp, nil)
	if err == nil {
		s.announceIf(reply.Restored, EventCapRestored, nil)
		s.watchCaps(now, reply)
		s.enterInRoster(now)
		s.apply(now, trip, reply, result)
	} else {
		s.delivered.end()
		s.delivered = nil
	}
	q.markAll()
	gr.dispatch(now) // waiters take their grants before tidy gives any back
	s.tidy(now)
	s.refuseNoWait(now)
	if trip.precedesLastFlush && err != nil && s.trip == nil {
		s.lastFlush()
	}
}

func (s *storeSide) announceIf(happened bool, kind string, err error) {
	if q := s.queue; happened {
		q.engine.announce(Event{Kind: kind, Host: q.name, Pattern: q.policy.Pattern, Err: err})
	}
}

// apply pauses gates and refuses waiters, as a reply says.
func (s *storeSide) apply(now meter.Time, trip *roundTrip, reply throttle.Reply, result storeclient.Result) {
	s.countPaces(now, result.Counts)
	q, gr, slower := s.queue, s.queue.group.Load(), s.adopt(now, result.Notes)
	s.tendPaceNotes(now)
	for _, pause := range result.Pauses {
		for g := range q.gates() {
			if g.scope == pause.Scope {
				slower = g.pause(now, meter.Add(pause.From, min(pause.Length, q.policy.maxPause()))) || slower
			}
		}
	}
	if len(trip.waiters) > 0 {
		s.lastDecided = min(len(reply.Decisions), len(trip.waiters))
	}
	if result.Turn > now+longTurn {
		s.lastDecided = maxBatch
	}
	for i, d := range reply.Decisions[:min(len(reply.Decisions), len(trip.waiters))] {
		switch w := trip.waiters[i]; {
		case w.ending != nil:
		case d.Granted:
			s.grantees = append(s.grantees, w)
		default:
			gr.refuse(w, s.refusal(now, w, d, trip.request.Scope(d.Scope)))
		}
	}
	if first := gr.waiters.First(); slower || first != nil && first.alarmAt <= result.Turn {
		q.review(now)
	}
}

func (s *storeSide) refusal(now meter.Time, w *waiter, d throttle.Decision, by *storeclient.Scope) *Error {
	p := w.path()
	g := &s.queue.gate
	if d.Scope > 0 {
		g = p.own()
	}
	w.heldWidth = 0
	switch guesses := p[guessLevel]; {
	case by == guesses.storeScope():
		w.heldBy = guesses.sharedCause()
		w.heldWidth = guesses.widthOf(w.heldBy)
	case d.Capped:
		w.heldBy = byCap
	case d.NoSlot:
		w.heldBy = byInFlight
	case g.pausedUntil > now:
		w.heldBy = byPause
	default:
		w.heldBy = g.limitCause()
	}
	why := w.tooLate(now, &p, meter.Add(now, d.Wait))
	if d.Capped {
		why.Setting, why.Value = g.capSetting(w.Charge()), ""
		why.HeldBy, why.Scope = HeldByCap, "" // even in an outage
	}
	return why
}
