package throttle

import (
	"maps"
	"slices"
	"time"

	"github.com/sluice/sluice/internal/meter"
)

// Processes that wait for a scope stand in a line, and each is told when its
// turn comes. It returns a little early and is granted a moment just ahead, so
// late timers and round trips cost the fleet no allowance.
const (
	// early is how long before its turn a process is told to return.
	early = 10 * time.Millisecond
	// horizon is how far ahead a request's first grant may be, and how long the
	// line waits for a process that has missed its turn.
	horizon = 25 * time.Millisecond
	// slice is how long after a request's first grant its others may be.
	slice = 4 * time.Millisecond
	// placeLife is how long a missed turn keeps its place, holding nobody up.
	// Without it a process far from the store would always be sent to the back.
	placeLife = time.Second
)

// A turn is a process's place in a line, with the charge of its first call.
type turn struct {
	Member string           `json:"member"`
	At     meter.Time       `json:"at"`
	Cost   int64            `json:"cost"`
	Units  map[string]int64 `json:"units,omitempty"`
}

// decide answers calls in order, until one has to wait for a turn.
func decide(books []*book, calls []Call) (reply Reply) {
	reach, granted := horizon, false
	for _, call := range calls {
		v := weigh(books, call)
		switch {
		case v.refused:
			reply.Decisions = append(reply.Decisions, Decision{Wait: v.due, Scope: v.scope, Capped: v.capped})
		case v.fair <= reach && v.wait < v.closes && !v.idlesHost:
			for _, i := range scopesOf(call) {
				books[i].grant(v.charge, v.wait)
			}
			if !granted {
				reach, granted = v.wait+slice, true
			}
			reply.Decisions = append(reply.Decisions, Decision{Granted: true, Wait: v.wait})
		default:
			// A call that waits for the host keeps its place in its route's line too,
			// or it could miss each of the two turns for the other, for ever.
			books[call.Scope].queueUp(call, v.due)
			books[v.scope].queueUp(call, v.due)
			reply.Turn, reply.TurnScope = v.turn(books[0]), v.scope
			return reply
		}
	}
	return reply
}

// A verdict is how one call stands.
type verdict struct {
	charge meter.Charge
	wait   time.Duration // until the limits let it go
	due    time.Duration // and those before it in line have had a call each
	fair   time.Duration // and they have had as many as this request has
	closes time.Duration // until a cap's period ends; a call counts in the one that it leaves in
	scope  int           // the scope that makes due what it is

	refused, capped bool
	// idlesHost means that a grant would book an evenly spaced host for a call
	// that only its route holds, and waste the intervals until then.
	idlesHost bool
}

func weigh(books []*book, call Call) verdict {
	v := verdict{charge: meter.Charge{Cost: call.Cost}, closes: meter.Never}
	for name, n := range call.Units {
		v.charge.Units = append(v.charge.Units, meter.Unit{Name: name, N: n})
	}
	for _, i := range scopesOf(call) {
		if !books[i].limit.Fits(v.charge) {
			return verdict{refused: true, due: meter.Far, scope: i}
		}
		reopens, closes := books[i].capsFor(v.charge)
		if v.closes = min(v.closes, closes); reopens > v.due {
			v.refused, v.capped, v.due, v.scope = true, true, reopens, i
		}
	}
	if v.refused {
		return v
	}
	for _, i := range scopesOf(call) {
		b := books[i]
		wait := b.wait(meter.Charge{}, v.charge)
		v.idlesHost = i > 0 && wait > v.wait+meter.CatchUp && books[0].isSpaced()
		v.wait = max(v.wait, wait)
		v.fair = max(v.fair, b.wait(b.ahead(max(1, b.granted)), v.charge))
		if due := b.wait(b.ahead(1), v.charge); due > v.due {
			v.due, v.scope = due, i
		}
	}
	v.refused = v.due > max(0, call.Within)
	return v
}

// turn returns when to ask again for a call that cannot be granted yet.
func (v verdict) turn(host *book) time.Duration {
	wait := v.due - early
	if v.idlesHost || v.scope > 0 && host.isSpaced() {
		wait = v.due - meter.CatchUp
	}
	if v.wait >= v.closes {
		wait = max(wait, v.closes)
	}
	return max(0, wait)
}

func scopesOf(call Call) []int {
	if call.Scope == 0 {
		return []int{0}
	}
	return []int{0, call.Scope}
}

// ahead returns the charge of so many calls from each process that is before
// this one in line.
func (b *book) ahead(calls int) meter.Charge {
	var sum meter.Charge
	add := func(unit string, n int64) {
		sum = sum.With(unit, min(sum.Of(unit)+min(n, meter.MaxAmount)*int64(calls), meter.MaxAmount))
	}
	for _, t := range b.Line {
		if b.isMine(t) {
			break
		}
		if t.At+horizon > b.Clock {
			add("", t.Cost)
			for unit, n := range t.Units {
				add(unit, n)
			}
		}
	}
	return sum
}

// queueUp books the member a turn after wait, in the place that it has or else the last.
func (b *book) queueUp(call Call, wait time.Duration) {
	if b.limit.IsZero() {
		return
	}
	t := turn{Member: b.member, At: b.Clock + wait, Cost: call.Cost, Units: maps.Clone(call.Units)}
	if i := slices.IndexFunc(b.Line, b.isMine); i >= 0 {
		b.Line[i] = t
	} else {
		b.Line = append(b.Line, t)
	}
}

func (b *book) isMine(t turn) bool { return t.Member == b.member }
