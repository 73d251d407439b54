package throttle

import (
	"cmp"
	"maps"
	"slices"
	"time"

	"github.com/sluice/sluice/internal/meter"
)

// Processes that wait for a scope stand in a line, and each is told when its
// turn comes. It returns a little early and is granted a moment just ahead, so
// late timers and round trips cost the fleet no allowance.
// A process has one turn for each priority, and a higher priority goes first.
const (
	// early is how long before its turn a process is told to return.
	early = 10 * time.Millisecond
	// horizon is how far ahead a request's first grant may be, and how long the
	// line waits for a process that has missed its turn.
	horizon = 25 * time.Millisecond
	// grantSpan is how long after a request's first grant its others may be.
	grantSpan = 4 * time.Millisecond
	// turnLife is how long a missed turn stays in the line, where it delays no other process.
	// Without it a process far from the store would always be sent to the back.
	turnLife = time.Second
)

// A turn is a process's place in a line, with the charge of its first call.
//
// The first release reads neither Priority nor Slot, and waits for the charge of every turn
// before its own. So a line is kept in order of priority, and a turn for a slot has no charge.
type turn struct {
	Member string           `json:"member"`
	At     meter.Time       `json:"at"`
	Cost   int64            `json:"cost"`
	Units  map[string]int64 `json:"units,omitempty"`

	Priority int  `json:"priority,omitempty"`
	Slot     bool `json:"slot,omitempty"` // the call waits for a slot, and not for a rate
}

// decide answers calls in order, until one has to wait for a turn.
func decide(scopes []*openScope, req Request) (reply Reply) {
	// A far process returns sooner, since its requests vary more in when they arrive. Its
	// grants have to last until the reply to its next request.
	roundTrip := meter.Ticks(req.RoundTrip)
	margin := (roundTrip / 2).Truncate(meter.Tick)
	reach := horizon + margin // how far ahead a grant may be
	granted := false
	for _, call := range req.Calls {
		for _, i := range scopesOf(call) {
			scopes[i].setPriority(call.Priority)
		}
		e := estimateWait(scopes, call)
		fits := e.fair <= reach && e.wait < e.closes && !e.idlesHost && !e.yields
		full, poll := lacksSlot(scopes, call)
		// A call whose route is full takes no turn at a wider rate, since other routes can use that.
		needsSlot := poll > 0 && (fits || full > 0 && full != e.scope)
		switch {
		case e.refused:
			reply.Decisions = append(reply.Decisions, Decision{Wait: e.due, Scope: e.scope, Capped: e.capped})
		case needsSlot && call.Within < meter.Tick:
			reply.Decisions = append(reply.Decisions, Decision{Wait: poll, Scope: full, NoSlot: true})
		case needsSlot:
			scopes[full].queueUp(call, max(poll, roundTrip), true)
			reply.Turn, reply.TurnScope, reply.NoSlot = poll, full, true
			reply.Moved, reply.NextMove = scopes[full].lastMove(), scopes[full].nextMove(e.wait)
			return reply
		case fits:
			for _, i := range scopesOf(call) {
				scopes[i].grant(e.charge, e.wait)
			}
			if !granted {
				reach, granted = e.wait+grantSpan+roundTrip, true
			}
			reply.Decisions = append(reply.Decisions, Decision{Granted: true, Wait: e.wait})
		default:
			// A call that waits for the host keeps its place in its route's line too,
			// or it could miss each of the two turns for the other, for ever.
			scopes[call.Scope].queueUp(call, max(e.due, roundTrip), false)
			scopes[e.scope].queueUp(call, max(e.due, roundTrip), false)
			reply.Turn, reply.TurnScope = e.askAgainIn(scopes[0], margin), e.scope
			reply.Moved, reply.NextMove = scopes[e.scope].lastMove(), scopes[e.scope].nextMove(e.wait)
			return reply
		}
	}
	return reply
}

// An estimate says how long one call would have to wait, and why.
type estimate struct {
	charge meter.Charge
	wait   time.Duration // until the limits let the call go, if nobody were in line
	due    time.Duration // as wait, after one call by each process ahead in line
	fair   time.Duration // as due, after as many calls by each as this request has been granted
	closes time.Duration // until a cap's period ends; a call counts in the one that it leaves in
	scope  int           // the scope that makes due what it is

	refused, capped bool
	// idlesHost means that a grant would reserve an evenly spaced host for a call
	// that only its route holds, and waste the intervals until then.
	idlesHost bool
	yields    bool // a call of a higher priority waits in another process
}

// estimateWait works out the estimate for a call. It charges nothing.
func estimateWait(scopes []*openScope, call Call) estimate {
	e := estimate{charge: meter.Charge{Cost: call.Cost}, closes: meter.Never}
	for name, n := range call.Units {
		e.charge.Units = append(e.charge.Units, meter.Unit{Name: name, N: n})
	}
	for _, i := range scopesOf(call) {
		if !scopes[i].limit.Fits(e.charge) {
			return estimate{refused: true, due: meter.Far, scope: i}
		}
		reopens, closes := scopes[i].capsFor(e.charge)
		e.closes = min(e.closes, closes)
		if reopens > e.due {
			e.refused, e.capped, e.due, e.scope = true, true, reopens, i
		}
	}
	if e.refused {
		return e
	}
	for _, i := range scopesOf(call) {
		o := scopes[i]
		wait := o.wait(meter.Charge{}, e.charge)
		e.idlesHost = e.idlesHost || i > 0 && wait > e.wait+meter.CatchUp && scopes[0].isSpaced()
		e.wait = max(e.wait, wait)
		e.fair = max(e.fair, o.wait(o.ahead(max(1, o.granted)), e.charge))
		due := o.wait(o.ahead(1), e.charge)
		if after, waits := o.lastHigherTurn(); waits {
			// The process returns only once the other has had time to take what it needs.
			e.yields, due = true, max(due, after+early+grantSpan)
		}
		if due > e.due {
			e.due, e.scope = due, i
		}
	}
	e.refused = e.due > max(0, call.Within) || call.Stall >= meter.Tick && scopes[e.scope].nextMove(e.wait) > call.Stall
	return e
}

// askAgainIn returns how long to wait before asking again for a call that cannot be granted yet.
func (e estimate) askAgainIn(host *openScope, margin time.Duration) time.Duration {
	wait := e.due - early
	if !e.yields {
		wait -= margin
	}
	if e.idlesHost || e.scope > 0 && host.isSpaced() {
		wait = e.due - meter.CatchUp
	}
	if e.wait >= e.closes {
		wait = max(wait, e.closes)
	}
	return max(0, wait)
}

// scopesOf returns the indexes of the scopes that a call spends: the host, and any route or learned limit.
func scopesOf(call Call) []int {
	spent := []int{0}
	for _, i := range [...]int{call.Scope, call.Learned} {
		if i != 0 {
			spent = append(spent, i)
		}
	}
	return spent
}

// ahead returns the total charge if each process before this one in line makes the
// given number of calls. A process that has missed its turn is left out.
func (o *openScope) ahead(calls int) meter.Charge {
	var sum meter.Charge
	add := func(unit string, n int64) {
		sum = sum.With(unit, min(sum.Of(unit)+min(n, meter.MaxAmount)*int64(calls), meter.MaxAmount))
	}
	behind := false
	for _, t := range o.Line {
		behind = behind || o.isMine(t)
		if o.isLive(t) && (t.Priority > o.priority || t.Priority == o.priority && !behind) {
			add("", t.Cost)
			for unit, n := range t.Units {
				add(unit, n)
			}
		}
	}
	return sum
}

// queueUp gives the member a turn that comes after wait. A member that is already in
// line keeps its position, and any other joins at the back of its priority.
func (o *openScope) queueUp(call Call, wait time.Duration, forSlot bool) {
	if o.limit.IsZero() {
		return
	}
	t := turn{Member: o.member, At: o.Clock + wait, Priority: call.Priority, Slot: forSlot}
	if !forSlot {
		t.Cost, t.Units = call.Cost, maps.Clone(call.Units)
	}
	if i := slices.IndexFunc(o.Line, o.isMine); i >= 0 {
		o.Line[i] = t
	} else {
		o.Line = append(o.Line, t)
	}
	slices.SortStableFunc(o.Line, func(a, b turn) int { return cmp.Compare(b.Priority, a.Priority) })
}

// lastMove returns a Reply's Moved.
func (o *openScope) lastMove() time.Time {
	at, hasMoved := o.Moved[o.priority]
	if !hasMoved {
		return time.Time{}
	}
	return time.UnixMicro((at - o.Shift).Microseconds())
}

// nextMove returns a Reply's NextMove, for a call that the limits alone hold for wait.
func (o *openScope) nextMove(wait time.Duration) time.Duration {
	for _, t := range o.Line {
		if t.Priority == o.priority && o.isLive(t) {
			wait = min(wait, max(0, t.At-o.Clock)) // that call may be a lighter one
		}
	}
	return wait
}

// setPriority moves on to a call of the given priority. A process asks for its calls in
// order, so any turn that it has for a higher one is of no more use.
func (o *openScope) setPriority(priority int) {
	o.priority = priority
	o.Line = slices.DeleteFunc(o.Line, func(t turn) bool { return t.Member == o.member && t.Priority > priority })
}

// lastHigherTurn returns how long it is until the last turn of a higher priority, and
// whether there is any.
func (o *openScope) lastHigherTurn() (after time.Duration, found bool) {
	for _, t := range o.Line {
		if t.Priority > o.priority && o.isLive(t) {
			after, found = max(after, t.At-o.Clock), true
		}
	}
	return after, found
}

// isLive reports whether the line still waits for a turn.
func (o *openScope) isLive(t turn) bool { return t.At+horizon > o.Clock }

func (o *openScope) isMine(t turn) bool { return t.Member == o.member && t.Priority == o.priority }
