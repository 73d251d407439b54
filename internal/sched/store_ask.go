package sched

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/sluice/sluice/internal/meter"
	"github.com/sluice/sluice/throttle"
)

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
	reads   []formerRead
}

// asks holds answered asks, for the sake of their slices.
var asks = sync.Pool{New: func() any { return new(ask) }}

func (a *ask) recycle() {
	clear(a.waiters)
	clear(a.credits)
	*a = ask{waiters: a.waiters[:0], credits: a.credits[:0]}
	asks.Put(a)
}

// askLocked starts a round trip. None may be under way.
func (r *remote) askLocked(forCalls bool, head *waiter) {
	a := asks.Get().(*ask)
	a.forCalls, a.head, r.asking = forCalls, head, a
	r.q.set.busy.Add(1)
	if r.unsent.Store(a); r.waking.Load() == 0 {
		r.send()
	}
}

// awake is told when a caller whom a credit has released is running again. Busy
// callers come straight back, so the next request waits to serve them all.
func (r *remote) awake() {
	if r.waking.Add(-1) == 0 {
		r.send()
	}
}

func (r *remote) send() {
	if a := r.unsent.Swap(nil); a != nil {
		go r.roundTrip(a)
	}
}

// compose fills in the request with the notes and the calls.
func (r *remote) compose(a *ask) {
	gr, now := r.q.lock()
	defer gr.mu.Unlock()
	a.req, a.sentAt = throttle.Request{Key: r.key, Member: r.member}, now
	a.scope(&r.q.gate)
	if r.takeNotes(now, a); a.forCalls {
		a.waiters = r.pickLocked(a.waiters, now, a.head, min(max(2*r.batch, minBatch), maxBatch))
	}
	a.req.Calls = make([]throttle.Call, len(a.waiters))
	for i, w := range a.waiters {
		p, call := w.path(), &a.req.Calls[i]
		a.credits = append(a.credits, credit{route: p[routeLevel], charge: w.charge()})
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
	r.addTallies(now, a)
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
	r.compose(a)
	ctx, cancel := context.WithTimeout(context.Background(), r.policy.Timeout)
	defer cancel()
	// A store may ignore its context, so the timeout does not wait for it to return.
	stop := context.AfterFunc(ctx, func() {
		r.finish(a, throttle.Reply{}, fmt.Errorf("no answer within %v", r.policy.Timeout))
	})
	var reply throttle.Reply
	err := r.readFormerKeys(ctx, a)
	if err == nil {
		reply, err = r.spend(ctx, a.req)
	}
	if stop() {
		r.finish(a, reply, err)
		a.recycle()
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
			r.noteSettlement(c.route, grantTime(reply, d), c.charge.Negated())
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
		r.noteTallies(now, a, reply)
		r.applyLocked(now, a, reply)
	}
	r.q.refreshLocked(now)
	gr.dispatchLocked(now)
	r.lapseLocked(now)
	r.sweepLocked(now)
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
			c.at, c.storedAt = now+d.Wait, grantTime(reply, d)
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
		review = review || first != nil && first.alarm <= turn
	}
	if review {
		r.q.reviewLocked(now)
	}
}

// grantTime returns the store's time of a grant. It is never 0, which means none.
func grantTime(reply throttle.Reply, d throttle.Decision) int64 {
	return max(1, reply.Now.Add(d.Wait).UnixNano())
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
