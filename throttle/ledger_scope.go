package throttle

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/sluice/sluice/internal/meter"
	"github.com/sluice/sluice/internal/pattern"
)

// countLife is how long a count is kept after its last grant.
const countLife = time.Minute

// A scopeState is the stored state of one scope.
type scopeState struct {
	// Clock is the scope's own time at its last request. It runs Shift ahead of
	// the store's, so that it never goes back. Only Caps use the store's time.
	Clock  meter.Time             `json:"clock"`
	Shift  time.Duration          `json:"shift,omitempty"`
	Paused meter.Time             `json:"paused,omitempty"`
	Line   []turn                 `json:"line,omitempty"`
	Rates  map[string]meter.State `json:"rates,omitempty"`
	Caps   map[string]*capRecord  `json:"caps,omitempty"`

	// Count is the cost granted in a counted scope, less refunds. It is forgotten at CountedTo.
	Count     int64      `json:"count,omitempty"`
	CountedTo meter.Time `json:"countedTo,omitempty"`

	// Moved is when a call of each priority last had a grant.
	Moved map[int]meter.Time `json:"moved,omitempty"`
}

func (state *scopeState) valid() bool {
	if state == nil {
		return false
	}
	for _, s := range state.Rates {
		if s.N <= 0 {
			return false
		}
	}
	for _, t := range state.Caps {
		if t == nil || t.Used < 0 {
			return false
		}
	}
	return true
}

// expires returns when the last pause, turn, rate or cap runs out, in the store's time.
func (state *scopeState) expires() meter.Time {
	at := max(state.Paused, state.CountedTo)
	for _, t := range state.Line {
		at = max(at, t.At+turnLife)
	}
	for _, moved := range state.Moved {
		at = max(at, moved+turnLife) // a process that has just lost a slot may have yet to join the line
	}
	for _, s := range state.Rates {
		at = max(at, s.Rest)
	}
	at -= state.Shift
	for _, t := range state.Caps {
		at = max(at, t.End)
	}
	return at
}

// An openScope is a scopeState while one request is applied to it. Its methods take and
// return times as waits from now, in whole ticks.
type openScope struct {
	*scopeState
	member   string
	wall     meter.Time
	limit    meter.Limit
	meter    meter.Meter
	slots    *slotState // nil unless the limit has slots
	caps     []openCap
	counted  bool
	granted  int // calls so far in this request
	priority int // of the call that is being decided
}

// An openCap pairs a cap with its record for the current period.
type openCap struct {
	meter.Rule
	*capRecord
	id string
}

// open brings a scope up to now, and applies its pause.
func (s *ledgerState) open(now time.Time, scope Scope, req Request) *openScope {
	wall, member := meter.Time(now.UnixNano()), req.Member
	route := s.storedRoute(wall, scope)
	state := s.Scopes[route]
	if state == nil {
		state = &scopeState{}
		put(&s.Scopes, route, state)
	}
	state.Shift = max(state.Shift, state.Clock-wall)
	state.Clock = wall + state.Shift
	maps.DeleteFunc(state.Rates, func(_ string, s meter.State) bool { return s.Rest <= state.Clock })
	maps.DeleteFunc(state.Caps, func(_ string, t *capRecord) bool { return t.End <= wall })
	if state.CountedTo <= state.Clock {
		state.Count, state.CountedTo = 0, 0
	}
	state.Line = slices.DeleteFunc(state.Line, func(t turn) bool {
		return t.At+turnLife <= state.Clock || scope.Leave && t.Member == member
	})

	o := &openScope{scopeState: state, member: member, wall: wall, limit: meter.Unbox(scope.Limit), counted: scope.Counted}
	o.meter = meter.Restore(state.Clock, o.limit, state.Rates)
	if o.limit.Slots() > 0 {
		o.slots = s.openSlots(wall, scope, req)
	}
	for i, id := range o.limit.IDs() {
		if r := o.limit.Rules()[i]; r.IsCap() {
			if state.Caps[id] == nil {
				start, end := r.Period(now)
				put(&state.Caps, id, &capRecord{
					Start: meter.Time(start.UnixNano()), End: meter.Time(end.UnixNano()),
					Record: fmt.Sprintf("%s/%020d", member, req.Seq),
				})
			}
			o.caps = append(o.caps, openCap{r, state.Caps[id], id})
		}
	}

	if pause := max(o.paused(), meter.Ticks(scope.Pause)); pause > 0 {
		state.Paused = state.Clock + pause
		o.meter.Hold(state.Clock, state.Paused)
	} else {
		state.Paused = 0
	}
	return o
}

// storedRoute returns the key of a scope in s.Scopes. A cap stays under the spelling
// of its route that it was first counted under, until its period ends.
func (s *ledgerState) storedRoute(wall meter.Time, scope Scope) string {
	route := strings.ToValidUTF8(scope.Route, "\uFFFD") // as JSON would have it
	if route == "" || !meter.Unbox(scope.Limit).HasCap() || s.Scopes[route].countsCaps(wall) {
		return route
	}
	for _, other := range slices.Sorted(maps.Keys(s.Scopes)) {
		if s.Scopes[other].countsCaps(wall) && pattern.Canonical(other) == pattern.Canonical(route) {
			return other
		}
	}
	return route
}

// countsCaps reports whether state, which may be nil, has a cap's record for this period.
func (state *scopeState) countsCaps(wall meter.Time) bool {
	if state == nil {
		return false
	}
	for _, c := range state.Caps {
		if c.End > wall {
			return true
		}
	}
	return false
}

// merge adds what a process has seen to the caps, and reports whether any had been lost.
func (o *openScope) merge(seen []Tally) (restored bool) {
	for _, t := range seen {
		for _, c := range o.caps {
			if c.id == t.Rule && c.Start == meter.Time(t.Start.UnixNano()) {
				lost := c.merge(o.wall, t)
				restored = restored || lost
			}
		}
	}
	levelTwins(o.caps)
	if restored {
		o.Paused = max(o.Paused, o.Clock+restoreHold)
		o.meter.Hold(o.Clock, o.Paused)
	}
	return restored
}

func (o *openScope) tallies() (all []Tally) {
	for _, c := range o.caps {
		all = append(all, c.tally(c.id))
	}
	return all
}

// close saves the rates, and drops an empty lease and the records of caps that were never charged.
func (o *openScope) close() {
	if o.Rates == nil {
		o.Rates = map[string]meter.State{}
	}
	o.meter.Save(o.Clock, o.Rates)
	maps.DeleteFunc(o.Caps, func(_ string, t *capRecord) bool { return t.Used == 0 && t.Charged == 0 })
	if o.slots != nil && o.slots.Leases[o.member].Slots == 0 {
		delete(o.slots.Leases, o.member)
	}
}

func (o *openScope) paused() time.Duration { return max(0, o.Paused-o.Clock) }

// settle corrects an earlier grant in the rates and the caps.
func (o *openScope) settle(s Settlement) {
	at := meter.Time(s.At.UnixMicro()) * meter.Tick
	if !s.CapsOnly {
		o.meter.SettleReserved(o.Clock, at+o.Shift, s.Unit, s.Delta)
	}
	if s.Cost > 0 {
		o.meter.Postpone(o.Clock, at+o.Shift, meter.Ticks(s.Late), s.Cost)
	}
	if o.Count > 0 && !s.CapsOnly && s.Unit == "" && s.Delta < 0 {
		o.Count = max(0, o.Count+s.Delta)
	}
	for _, c := range o.caps {
		if c.Unit == s.Unit && (s.Delta > 0 || c.refunds(at)) {
			c.add(s.Delta)
		}
	}
}

func (o *openScope) record(s Sent) {
	o.meter.Record(o.Clock, o.Clock-meter.Ticks(s.Ago), s.Unit, s.Amount)
}

// windows returns the usage of the scope's windows, once it has been closed.
func (o *openScope) windows() (all []Usage) {
	for i, id := range o.limit.IDs() {
		if o.limit.Rules()[i].Kind == meter.Window {
			state := o.Rates[id]
			all = append(all, Usage{Rule: id, Used: state.Used(), Rest: max(0, state.Rest-o.Clock)})
		}
	}
	return all
}

// wait returns how long c has to wait once ahead has gone.
func (o *openScope) wait(ahead, c meter.Charge) time.Duration {
	return max(o.paused(), meter.Ticks(o.meter.ReadyAt(o.Clock, ahead, c)-o.Clock))
}

// capsFor returns how long until every cap that c would overspend has reopened,
// and how long until the first of the caps' periods ends.
func (o *openScope) capsFor(c meter.Charge) (reopens, closes time.Duration) {
	closes = meter.Never
	for _, p := range o.caps {
		if n := c.Of(p.Unit); n > p.N-p.Used && (n > 0 || p.Unit != "") {
			reopens = max(reopens, p.End-o.wall)
		}
		closes = min(closes, p.End-o.wall)
	}
	return reopens, closes
}

// grant charges c for a call that leaves after wait, and removes the member from the line.
func (o *openScope) grant(c meter.Charge, wait time.Duration) {
	o.meter.Reserve(o.Clock, o.Clock+wait, c)
	for _, p := range o.caps {
		p.add(c.Of(p.Unit))
	}
	o.Line = slices.DeleteFunc(o.Line, o.isMine)
	if o.slots != nil {
		o.takeSlot()
	}
	if o.counted {
		o.Count, o.CountedTo = o.Count+c.Cost, o.Clock+countLife
	}
	if !o.limit.IsZero() {
		put(&o.Moved, o.priority, o.Clock+wait)
	}
	o.granted++
}

// isSpaced reports whether the scope spaces its calls evenly, and so cannot save up idle time.
func (o *openScope) isSpaced() bool {
	return slices.ContainsFunc(o.limit.Rules(), func(r meter.Rule) bool { return r.Kind == meter.Leaky })
}
