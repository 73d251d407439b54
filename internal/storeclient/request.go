package storeclient

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/sluice/sluice/internal/meter"
	"github.com/sluice/sluice/throttle"
)

// A Request is one round trip to the store. A Client has at most one under way.
type Request struct {
	link     *Link
	body     throttle.Request
	sentAt   meter.Time
	scopes   []*Scope // one for each of body.Scopes
	calls    []Call   // one for each of body.Calls
	reports  map[*Scope]*report
	notes    map[string]note
	reads    []formerRead
	released string // as in Keys
	caps     int    // Client.capsAdded
}

// NewRequest empties the outbox into a request for grants for the calls. It keeps calls
// until the reply has been received. There must be none while c is Resending.
func (c *Client) NewRequest(now meter.Time, calls []Call) *Request {
	c.leaveRelease(now)
	req := &Request{link: c.link, sentAt: now, calls: calls, released: c.keys.Released, caps: c.capsAdded}
	req.body = throttle.Request{Key: c.keys.Own, Member: c.member, RoundTrip: c.link.RoundTrip(), Calls: make([]throttle.Call, len(calls))}
	req.scopeIndex(&c.Queue)
	c.takeReports(now, req)
	c.takeNotes(now, req)
	for i, call := range calls {
		wire := &req.body.Calls[i]
		wire.Cost, wire.Within, wire.Stall, wire.Priority = call.Charge.Cost, call.Within, call.Stall, call.Priority
		if call.Route != nil {
			wire.Scope = req.scopeIndex(call.Route)
		}
		if call.Learned != nil {
			call.Learned.isLearned = true
			wire.Learned = req.scopeIndex(call.Learned)
		}
		if units := call.Charge.Units; len(units) > 0 {
			wire.Units = make(map[string]int64, len(units))
			for _, u := range units {
				wire.Units[u.Name] = u.N
			}
		}
	}
	for i, s := range req.scopes {
		req.body.Scopes[i].Slots = c.slotsHeld(s)
	}
	c.addTallies(now, req)
	return req
}

// scopeIndex returns the index of s among the request's scopes, and adds it if need be.
func (r *Request) scopeIndex(s *Scope) int {
	if i := slices.Index(r.scopes, s); i >= 0 {
		return i
	}
	r.scopes = append(r.scopes, s)
	r.body.Scopes = append(r.body.Scopes, throttle.Scope{Route: s.Route, Limit: meter.Box[throttle.Limit](s.Limit), Counted: s.Counted})
	return len(r.scopes) - 1
}

// Scope returns the scope that has the given index in a reply.
func (r *Request) Scope(i int) *Scope { return r.scopes[min(max(i, 0), len(r.scopes)-1)] }

// Send makes the round trip, after any that read former keys. Each has a timeout of its own.
// Send releases the Permit, and calls done once, perhaps on another goroutine. A reply that
// comes after done has been told of a timeout is returned, for ReceiveLate.
func (r *Request) Send(permit Permit, done func(throttle.Reply, error)) (late throttle.Reply, isLate bool) {
	if len(r.reads) > 0 {
		began := time.Now()
		err := r.readFormerKeys()
		if err != nil {
			permit.release(errors.Is(err, r.link.errTimeout))
			done(throttle.Reply{}, err)
			return throttle.Reply{}, false
		}
		r.sentAt += time.Since(began) // the times in the reply count from here
		if r.findRelease() != nil {
			r.calls, r.body.Calls = nil, nil // the next request asks for them, under that release's key
		}
	}
	return r.link.exchange(context.Background(), permit, r.body, done)
}

// A Result is what a queue has to act on after a round trip. The reply's Decisions
// say which calls to refuse.
type Result struct {
	Failed, Recovered bool // an outage has begun, or ended
	Pauses            []Pause
	Counts            []Count
	Notes             []throttle.Note // that other processes have written since the last reply
	Turn              meter.Time      // when to ask again for the calls that were left undecided; 0 if none were
}

// A Count is the cost that the store has granted in a counted scope, less what was handed back: in all, and in this request.
type Count struct {
	Scope    *Scope
	All, Own int64
}

func (r *Request) counts(reply throttle.Reply) (counts []Count) {
	for i, s := range r.scopes {
		if !s.Counted {
			continue
		}
		count := Count{Scope: s, All: reply.Counts[i]}
		for _, handedBack := range r.body.Scopes[i].Settlements {
			count.Own += handedBack.Delta
		}
		for j, d := range reply.Decisions {
			if d.Granted && r.calls[j].Learned == s {
				count.Own += r.calls[j].Charge.Cost
			}
		}
		counts = append(counts, count)
	}
	return counts
}

// A Pause is one that the store has reported.
type Pause struct {
	Scope  *Scope
	From   meter.Time
	Length time.Duration
}

// Receive takes the outcome of a request. It must be called once for each.
func (c *Client) Receive(now meter.Time, req *Request, reply throttle.Reply, err error) Result {
	wasDown := c.outage.err != nil
	if err != nil {
		c.fail(now, req, err)
		return Result{Failed: !wasDown}
	}
	c.link.timeRoundTrip(now - req.sentAt)
	c.succeed(now, req, reply)
	keepUsage(now, req, reply)
	c.keepTallies(now, req, reply)
	result := Result{Recovered: wasDown, Counts: req.counts(reply), Notes: c.readNotes(req, reply)}
	for i, d := range reply.Paused {
		if d > 0 {
			result.Pauses = append(result.Pauses, Pause{req.scopes[i], req.sentAt, d})
		}
	}
	c.joinRelease(now, req, reply)
	c.grants = slices.Grow(c.grants, len(reply.Decisions))
	unused := len(c.grants)
	for i, d := range reply.Decisions {
		if d.Granted {
			c.grants = append(c.grants, grant{req.calls[i], now + d.Wait, stampOf(reply, d), req.caps})
		}
		if d.Granted && len(c.turns) > 0 {
			delete(c.turns, &c.Queue)
			delete(c.turns, req.calls[i].Route)
			delete(c.turns, req.calls[i].Learned)
		}
	}
	c.used = usage{at: now}
	if len(c.grants)-unused == len(req.calls) {
		c.used.granted = len(req.calls)
	}
	decided := len(reply.Decisions)
	if decided == len(req.calls) || req.calls[decided].inAdvance {
		return result
	}
	result.Turn = meter.Add(req.sentAt, reply.Turn)
	if decided == 0 {
		result.Turn = max(result.Turn, now+time.Millisecond) // or the queue would spin
	}
	s := req.scopes[reply.TurnScope]
	since := c.outbox.reports[s]
	c.setTurn(now, s, turn{
		at: result.Turn, call: req.calls[decided], limit: meter.Unbox(req.body.Scopes[reply.TurnScope].Limit),
		noSlot: reply.NoSlot, stale: since != nil && (slices.ContainsFunc(since.settlements, changesAmount) || since.freed && reply.NoSlot),
		heardAt: req.sentAt, nextMove: meter.Add(req.sentAt, reply.NextMove),
	})
	s.noteMove(now, req.calls[decided].Priority, reply)
	return result
}

// ReceiveLate puts in the outbox the grants of a reply that came after its request
// was received as failed.
func (c *Client) ReceiveLate(req *Request, reply throttle.Reply) {
	for i, d := range reply.Decisions {
		if d.Granted {
			c.handBack(grant{call: req.calls[i], stamp: stampOf(reply, d), caps: req.caps})
		}
	}
}

func stampOf(reply throttle.Reply, d throttle.Decision) Stamp {
	return Stamp(max(1, reply.Now.Add(d.Wait).UnixNano()))
}

func changesAmount(s throttle.Settlement) bool { return s.Delta != 0 }
