package queue

import (
	"context"
	"slices"
	"sync/atomic"
	"time"

	"github.com/sluice/sluice/internal/meter"
	"github.com/sluice/sluice/internal/storeclient"
)

// storeLead is how long before its own gates open a call asks the store, so that the
// round trip costs no allowance.
const storeLead = 10 * time.Millisecond

// A storeSide connects a queue's waiters to its store client. The queue still keeps
// its own meters, and a call needs a grant from the store as well. Unless a comment
// says otherwise, its methods need the queue's lock.
type storeSide struct {
	queue  *hostQueue
	client *storeclient.Client

	trip        *roundTrip // under way, or about to be
	lastDecided int        // how many calls the last round trip decided
	lastLeader  int64      // the Seq of the waiter that last started one
	delivered   delivery   // for the reports that the next one takes
	resend      *time.Timer

	heardAt     meter.Time // when the last round trip ended
	listenUntil meter.Time // until then another process may lift a hold

	noWait   []*waiter  // those that may wait for a round trip, and for nothing else
	giveUpAt meter.Time // when the least patient waiter goes without the store

	// These need no lock.
	asleep atomic.Int64              // callers that grants have released, and that have yet to run
	unsent atomic.Pointer[roundTrip] // trip, while it waits for them

	checkAt atomic.Int64 // from when the engine's capWatch checks this queue; 0 if it has no count to lose
}

func newStoreSide(q *hostQueue) *storeSide {
	s := &storeSide{queue: q, client: storeclient.New(q.engine.link)}
	q.gate.scope = &s.client.Queue
	return s
}

// setKey works out the queue's key in the store, under its present settings.
func (s *storeSide) setKey() {
	q := s.queue
	name, key := q.name, q.key
	var former []string
	var whole string
	if capNames := q.engine.settings.Load().CapNames; capNames != nil && (q.policy.hasCap || q.gate.meter.Limit().HasCap()) {
		name, former, whole = capNames(name)
	}
	if q.policy.ignoresKey {
		key = ""
	}
	for i := range former {
		former[i] = storeclient.Key(former[i], key)
	}
	if whole != "" {
		whole = storeclient.Key(whole, key)
	}
	s.client.SetWiderKey(whole)
	s.client.SetKey(storeclient.Key(name, key), former)
}

// storeScope returns the scope of g, or nil if g is nil.
func (g *gate) storeScope() *storeclient.Scope {
	if g == nil {
		return nil
	}
	return g.scope
}

func storeCall(w *waiter, p *path) storeclient.Call {
	return storeclient.Call{Route: p[routeLevel].storeScope(), Charge: w.Charge()}
}

// busy reports whether the queue must not be evicted, for the store's sake.
func (s *storeSide) busy(now meter.Time) bool {
	return s.trip != nil || s.client.HasReports() && s.client.ResendAt(now) != meter.Never
}

// patience returns until when w waits for the store. A call with no limit has only a
// pause to learn from the store, and must not fail for want of it.
func (s *storeSide) patience(w *waiter, p *path) meter.Time {
	switch call := storeCall(w, p); {
	case s.client.Bypasses(call):
		return 0
	case s.client.Limited(call):
		return meter.Never
	}
	halfway := w.Arrival + (w.aimsFor(w.Arrival, p)-w.Arrival)/2
	if w.Arrival < s.giveUpAt {
		return min(halfway, s.giveUpAt)
	}
	return halfway
}

// arrived keeps the calls ahead of a new waiter from waiting for the store longer than it can.
func (s *storeSide) arrived(now meter.Time, w *waiter, p *path) {
	if now < s.listenUntil {
		s.queue.scheduleUpkeep(now + listenEvery)
	}
	if at := s.patience(w, p); at != meter.Never && at > now && at != s.giveUpAt {
		s.giveUpAt = at
		s.queue.gate.mark()
	}
}

// readyAt is given when g itself opens for w, and why. It returns when dispatch has
// something to do for w: to ask the store, or to let it go.
func (s *storeSide) readyAt(now meter.Time, g *gate, w *waiter, at meter.Time, by cause) (meter.Time, cause) {
	p := w.path()
	call, down := storeCall(w, &p), s.client.Down() != nil
	if shared := s.client.ShareAt(now, g.scope, meter.Charge{}, call.Charge); shared > at {
		at, by = shared, byLimit
	}

	var held meter.Time
	grantAt, granted := s.client.Grant(call)
	patience := s.patience(w, &p)
	switch {
	case granted && g == p.own():
		held = grantAt
	case !granted && now < patience:
		switch {
		case w.noWait || at == meter.Never:
		case (by == byLimit || by == byRouteLimit) && w.Seq != s.lastLeader && !down && s.client.Capped(call):
			at = now // only the store knows whether the cap is spent, and the wait for nothing
		default:
			at -= storeLead
		}
		// A round trip holds the whole queue, but in an outage only the route that needs it.
		waitsForTrip := p[queueLevel]
		if down {
			waitsForTrip = p.own()
		}
		held = patience
		if s.trip == nil || g != waitsForTrip {
			held = min(held, s.client.TurnFor(g.scope, meter.Charge{}, call.Charge))
		}
	}
	if held > at {
		return held, byStore
	}
	return at, by
}

// dispatch takes the next step for w, which readyAt no longer holds.
func (s *storeSide) dispatch(now, due meter.Time, w *waiter, p *path) {
	q, call, down := s.queue, storeCall(w, p), s.client.Down()
	grantAt, granted := s.client.Grant(call)
	switch {
	case granted && storeclient.Expired(now, grantAt):
		s.tidy(now)
	case granted:
		s.asleep.Add(1)
		q.release(now, due, w, p, s.client.Spend(now, max(due, w.Arrival), call))
		if now-grantAt < storeLead {
			s.askAhead(now)
		}
	case now >= s.patience(w, p):
		q.release(now, due, w, p, s.client.Spend(now, max(due, w.Arrival), call))
		if down != nil && s.trip == nil && now >= s.client.RetryAt() {
			s.start(&roundTrip{})
		}
	case now < s.client.RetryAt():
		why := p.refusal(ErrStore, "Store", "")
		why.Cause, why.RetryAfter = down, s.client.RetryAt()-now
		q.group.Load().refuse(w, why)
	case down != nil:
		// This only tests the store. One that grants too slowly to be heard would drain a cap.
		s.start(&roundTrip{})
	default:
		s.lastLeader = w.Seq
		s.start(&roundTrip{forCalls: true, leader: w})
	}
}

// askAhead asks for the next calls while granted ones still wait for their moment.
// Otherwise a high rate would idle for a round trip after each batch.
func (s *storeSide) askAhead(now meter.Time) {
	grants, newest := s.client.Grants()
	if s.trip != nil || s.client.Down() != nil || newest <= now || s.queue.gate.waiting() <= grants {
		return
	}
	s.queue.scheduleUpkeep(s.client.NextTurn(now))
	if len(s.pick(now, nil, 1)) > 0 {
		s.start(&roundTrip{forCalls: true})
	}
}

// tidy gives back the grants and turns that are of no more use, and takes a turn that has come.
func (s *storeSide) tidy(now meter.Time) {
	s.queue.scheduleUpkeep(s.client.GiveBack(now))
	if s.queue.gate.waits == nil {
		s.giveUpAt = 0
	}
	s.askAhead(now)
	if s.queue.gate.waits != nil {
		s.queue.scheduleUpkeep(s.listen(now))
	}
	s.queue.flush(now)
}

// refuseNoWait refuses the noWait waiters once no round trip excuses their wait.
func (s *storeSide) refuseNoWait(now meter.Time) {
	gr := s.queue.group.Load()
	s.noWait = slices.DeleteFunc(s.noWait, func(w *waiter) bool {
		if w.ending == nil && s.trip == nil {
			gr.refuse(w, w.overdue(now))
			gr.dispatch(now) // the next waiter may start a round trip
		}
		return w.ending != nil
	})
}

// A delivery is closed once the store has some reports, or has failed. It may be nil.
type delivery chan struct{}

// wait keeps a process that exits next from taking the reports with it. It must be
// called with no lock held.
func (d delivery) wait(ctx context.Context) {
	if d == nil {
		return
	}
	select {
	case <-d:
	case <-ctx.Done():
	}
}

func (d delivery) end() {
	if d != nil {
		close(d)
	}
}

// flush sees to it that what q has to report reaches its store, if it has one.
func (q *hostQueue) flush(now meter.Time) delivery {
	s := q.store
	switch {
	case s == nil || !s.client.HasReports():
		return nil
	case now < s.client.RetryAt():
		s.resendLater(now)
		return nil
	case s.trip == nil:
		s.start(&roundTrip{})
	}
	if s.client.Down() != nil {
		return nil
	}
	if s.delivered == nil {
		s.delivered = make(delivery)
	}
	return s.delivered
}

// resendLater delivers the reports even if no call comes to take them along. Until
// then other processes would spend what this one owes.
func (s *storeSide) resendLater(now meter.Time) {
	q, at := s.queue, s.client.ResendAt(now)
	if s.resend != nil || at == meter.Never || q.engine.closed.Load() {
		return
	}
	s.resend = time.AfterFunc(at-now, func() {
		gr, now := q.lock()
		defer gr.unlock(now)
		s.resend = nil
		if !q.engine.closed.Load() {
			q.flush(now)
		}
	})
}
