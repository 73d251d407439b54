package sched

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"slices"
	"time"

	"github.com/sluice/sluice/internal/meter"
	"github.com/sluice/sluice/throttle"
)

// A request has twice as many calls as the last one decided, within these bounds.
const minBatch, maxBatch = 16, 256

// An ask is one round trip to the store.
type ask struct {
	forCalls bool    // else it only takes the notes, or tests the store
	head     *waiter // if not nil, the call to ask for first

	req     throttle.Request
	sentAt  meter.Time
	gates   []*gate   // one for each of req.Scopes
	waiters []*waiter // one for each of req.Calls
	credits []credit  // likewise
	notes   map[*gate]*note
	stored  chan struct{}
}

// pickLocked returns at most so many waiters to ask for, in order: head, if it
// still waits, then those whom only limits hold, and whom no credit covers.
func (r *remote) pickLocked(now meter.Time, head *waiter, most int) []*waiter {
	picked := make([]*waiter, 0, min(most, r.q.gate.waiting()))
	var ahead meter.Charge
	if head != nil && head.result == nil {
		picked = append(picked, head)
		ahead.Add(head.charge(), 1)
	}
	covered, looked := len(r.credits), 0
	for w := range r.q.gate.members() {
		if looked++; len(picked) == most || looked > len(r.credits)+4*max(most, minBatch) {
			break
		}
		p := w.path()
		if w == head || w.asleep || !r.couldGo(now, w, &p, ahead, len(picked)+len(r.credits)-covered) {
			continue
		}
		if ahead.Add(w.charge(), 1); covered > 0 && r.creditFor(w, &p) >= 0 {
			covered--
		} else {
			picked = append(picked, w)
		}
	}
	return picked
}

// couldGo reports whether w could use a grant soon, after n calls that spend ahead.
func (r *remote) couldGo(now meter.Time, w *waiter, p *path, ahead meter.Charge, n int) bool {
	soon := now + storeLead
	for _, g := range p {
		if g == nil {
			continue
		}
		if slots := g.slots.Load(); slots > 0 && g.inFlight()+int64(n) >= slots {
			return false
		}
		if g.paused > soon || g.probing > soon || g.untested && n > 0 || r.turnAt(g, ahead, w.charge()) > now ||
			r.shareReadyAt(now, g, ahead, w.charge()) > soon {
			return false
		}
		// The store keeps the same limits, and says when to come back for them.
		if at, by := g.estimate(now, ahead, w.charge()); at > soon && by != byLimit && by != byRouteLimit {
			return false
		}
	}
	return true
}

// askLocked starts a round trip. None may be under way.
func (r *remote) askLocked(a *ask) {
	r.asking = a
	r.q.set.busy.Add(1)
	go r.roundTrip(a)
}

// compose fills in the request with the notes and the calls.
func (r *remote) compose(a *ask) {
	gr, now := r.q.lock()
	defer gr.mu.Unlock()
	a.req, a.sentAt = throttle.Request{Key: r.key, Member: r.member}, now
	a.scope(&r.q.gate)
	if r.takeNotes(now, a); a.forCalls {
		a.waiters = r.pickLocked(now, a.head, min(max(2*r.batch, minBatch), maxBatch))
	}
	a.req.Calls, a.credits = make([]throttle.Call, len(a.waiters)), make([]credit, len(a.waiters))
	for i, w := range a.waiters {
		p, call := w.path(), &a.req.Calls[i]
		a.credits[i] = credit{route: p[routeLevel], charge: w.charge()}
		if call.Scope, call.Cost = a.scope(p.timed()), w.cost; !w.hasty {
			call.Within = max(0, w.latest(&p)-now-1)
		}
		if units := w.charge().Units; len(units) > 0 {
			call.Units = make(map[string]int64, len(units))
			for _, u := range units {
				call.Units[u.Name] = u.N
			}
		}
	}
}

// scope returns g's index among the request's scopes, and adds it if need be.
func (a *ask) scope(g *gate) int {
	if i := slices.Index(a.gates, g); i >= 0 {
		return i
	}
	a.gates = append(a.gates, g)
	a.req.Scopes = append(a.req.Scopes, throttle.Scope{Route: g.pattern(), Limit: throttle.Limit(g.meter.Limit())})
	return len(a.gates) - 1
}

func (r *remote) roundTrip(a *ask) {
	// Callers that are ready to run go first, so that one request serves them all.
	runtime.Gosched()
	r.compose(a)
	ctx, cancel := context.WithTimeout(context.Background(), r.policy.Timeout)
	defer cancel()
	// A store may ignore its context, so the timeout does not wait for it to return.
	stop := context.AfterFunc(ctx, func() {
		r.finish(a, throttle.Reply{}, fmt.Errorf("no answer within %v", r.policy.Timeout))
	})
	reply, err := r.spend(ctx, a.req)
	if stop() {
		r.finish(a, reply, err)
	} else if err == nil {
		r.handBack(a, reply)
	}
}

// handBack refunds the grants of a reply that came after its timeout.
func (r *remote) handBack(a *ask, reply throttle.Reply) {
	gr, now := r.q.lock()
	defer gr.mu.Unlock()
	for i, d := range reply.Decisions {
		if c := a.credits[i]; d.Granted {
			r.noteSettlement(c.route, reply.Now.Add(d.Wait).UnixNano(), c.charge.Negated())
		}
	}
	r.flushLocked(now)
}

// spend calls the store, and turns its misbehaviour into an error.
func (r *remote) spend(ctx context.Context, req throttle.Request) (reply throttle.Reply, err error) {
	defer func() {
		if p := recover(); p != nil {
			err = fmt.Errorf("panic: %v", p)
		}
	}()
	reply, err = r.store.Spend(ctx, req)
	if err == nil && (len(reply.Decisions) > len(req.Calls) || len(reply.Paused) > len(req.Scopes) ||
		reply.TurnScope < 0 || reply.TurnScope >= len(req.Scopes)) {
		err = errors.New("the reply does not match the request")
	}
	return reply, err
}

// finish ends a round trip. It is called once for each.
func (r *remote) finish(a *ask, reply throttle.Reply, err error) {
	defer r.q.set.idle()
	gr, now := r.q.lock()
	if r.asking = nil; a.stored != nil {
		close(a.stored)
	}
	if err != nil {
		r.failLocked(now, a, err)
	} else {
		r.recoverLocked(now, reply.Members)
		r.applyLocked(now, a, reply)
	}
	r.q.refreshLocked(now)
	gr.dispatchLocked(now)
	r.lapseLocked(now)
	r.q.unlockAfterChange(gr, now)
}

func (r *remote) applyLocked(now meter.Time, a *ask, reply throttle.Reply) {
	review := false
	for i, d := range reply.Paused {
		if d > 0 && a.gates[i].pause(now, meter.Add(a.sentAt, min(d, r.q.policy.maxPause()))) {
			review = true
		}
	}
	decided := len(reply.Decisions)
	if len(a.waiters) > 0 {
		r.batch = decided
	}
	for i, d := range reply.Decisions {
		c, w := a.credits[i], a.waiters[i]
		if d.Granted {
			c.at, c.storedAt = now+d.Wait, reply.Now.Add(d.Wait).UnixNano()
			r.credits = append(r.credits, c)
			delete(r.turns, &r.q.gate)
			delete(r.turns, c.route)
		} else if w.result == nil {
			r.q.group.Load().refuseLocked(now, w, w.refusedByStore(now, d))
		}
	}
	if decided < len(a.waiters) {
		turn := meter.Add(a.sentAt, reply.Turn)
		if decided == 0 {
			turn = max(turn, now+time.Millisecond) // never spin
		}
		g, c := a.gates[reply.TurnScope], a.credits[decided]
		r.turns[g] = booking{
			at: turn, route: c.route, charge: c.charge, limit: meter.Limit(a.req.Scopes[reply.TurnScope].Limit),
			stale: r.notes[g] != nil && len(r.notes[g].settlements) > 0, // settled since the request left
		}
		first := r.q.group.Load().waiters.first()
		review, r.hasty = review || r.hasty || first != nil && first.alarm <= turn, false
	}
	if review {
		r.q.reviewLocked(now)
	}
}

func (w *waiter) refusedByStore(now meter.Time, d throttle.Decision) *Refusal {
	p := w.path()
	g := p[queueLevel]
	if d.Scope > 0 {
		g = p.timed()
	}
	if w.heldBy = g.limitName(); g.paused > now {
		w.heldBy = byPause
	}
	why := w.tooLate(now, &p, meter.Add(now, d.Wait))
	if d.Capped {
		w.heldBy = byCap
		why.Setting, why.Value, why.HeldBy = g.limitName().String(), "", byCap.String()
	}
	return why
}
