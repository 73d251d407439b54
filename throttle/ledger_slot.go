package throttle

import (
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/sluice/sluice/internal/meter"
	"github.com/sluice/sluice/internal/pattern"
)

// Each process has a lease on the slots that it holds, and states their number with every
// request. So a lost request or reply is put right by the next, and so is a store that
// has lost its data. Nobody knows when a slot will be freed, so a process that needs one
// asks again and again, and a free slot is kept for the process that holds fewest.
const (
	// leaseLife is how long a lease lasts unless it is renewed. Clients renew far sooner.
	leaseLife = 20 * time.Second
	// A process that needs a slot asks again after a part of the time since one was last
	// freed, within these bounds. The slot then stays idle for a small part of a call.
	minPoll, maxPoll = 5 * time.Millisecond, 500 * time.Millisecond
	pollsPerQuiet    = 8
	// A process that is not next in line asks up to maxPollFactor times less often.
	maxPollFactor = 4
)

// A slotState is the leases on one scope's slots. It is a stored format.
type slotState struct {
	Freed  meter.Time       `json:"freed"` // when a slot was last given back
	Leases map[string]lease `json:"leases"`
}

type lease struct {
	Slots int64      `json:"slots"`
	Seq   uint64     `json:"seq"` // a request that arrives after a later one must not undo that
	Until meter.Time `json:"until"`
}

// expires returns when the last lease lapses. state may be nil.
func (state *slotState) expires() (at meter.Time) {
	if state == nil {
		return 0
	}
	for _, l := range state.Leases {
		at = max(at, l.Until)
	}
	return at
}

// openSlots returns a scope's leases, after renewing the process's own.
func (s *ledgerState) openSlots(wall meter.Time, scope Scope, req Request) *slotState {
	route := pattern.Canonical(strings.ToValidUTF8(scope.Route, "\uFFFD"))
	state := s.Slots[route]
	if state == nil {
		state = &slotState{Freed: wall, Leases: map[string]lease{}}
		put(&s.Slots, route, state)
	}
	maps.DeleteFunc(state.Leases, func(_ string, l lease) bool { return l.Until <= wall })
	for member, l := range state.Leases {
		l.Until = min(l.Until, wall+leaseLife) // the clock may have been set back
		state.Leases[member] = l
	}
	own := state.Leases[req.Member]
	if req.Seq < own.Seq {
		return state
	}
	if scope.Slots < own.Slots {
		state.Freed = wall
	}
	state.Leases[req.Member] = lease{Slots: max(0, scope.Slots), Seq: req.Seq, Until: wall + leaseLife}
	return state
}

// takeSlot adds a slot to the process's lease.
func (o *openScope) takeSlot() {
	own := o.slots.Leases[o.member]
	own.Slots++
	o.slots.Leases[o.member] = own
}

// slotPoll returns 0 if the process may take a slot, and otherwise how soon it should ask again.
func (o *openScope) slotPoll(within time.Duration) time.Duration {
	if o.slots == nil {
		return 0
	}
	free, held := o.limit.Slots()-o.slots.taken(), o.slots.Leases[o.member].Slots
	var ahead int64
	behind := false
	for _, t := range o.Line {
		behind = behind || o.isMine(t)
		theirs := o.slots.Leases[t.Member].Slots
		goesFirst := !behind // a slot is kept for a call that waits only for a rate
		if t.Slot && theirs != held {
			goesFirst = theirs < held
		}
		if goesFirst && t.Priority == o.priority && o.isLive(t) {
			ahead++
		}
	}
	if free > ahead {
		return 0
	}
	poll := max(minPoll, ((o.wall-o.slots.Freed)/pollsPerQuiet).Truncate(meter.Tick)) * time.Duration(min(1+ahead, maxPollFactor))
	return max(minPoll, min(poll, maxPoll, (within/2).Truncate(meter.Tick)))
}

// lacksSlot returns the narrowest of a call's scopes that has no slot for it, and how soon to
// ask again. That is 0 if each has one.
func lacksSlot(scopes []*openScope, call Call) (scope int, poll time.Duration) {
	for _, i := range slices.Backward(scopesOf(call)) {
		poll = scopes[i].slotPoll(call.Within)
		if poll > 0 {
			return i, poll
		}
	}
	return 0, 0
}
