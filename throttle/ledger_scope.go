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

// An account is the stored state of one scope.
type account struct {
	// Clock is the scope's own time at its last request. It runs Shift ahead of
	// the store's, so that it never goes back. Only Caps use the store's time.
	Clock  meter.Time             `json:"clock"`
	Shift  time.Duration          `json:"shift,omitempty"`
	Paused meter.Time             `json:"paused,omitempty"`
	Line   []turn                 `json:"line,omitempty"`
	Rates  map[string]meter.State `json:"rates,omitempty"`
	Caps   map[string]*capRecord  `json:"caps,omitempty"`
}

func (a *account) valid() bool {
	if a == nil {
		return false
	}
	for _, s := range a.Rates {
		if s.N <= 0 {
			return false
		}
	}
	for _, t := range a.Caps {
		if t == nil || t.Used < 0 {
			return false
		}
	}
	return true
}

// expires returns when a has nothing left to say, in the store's time.
func (a *account) expires() meter.Time {
	at := a.Paused
	for _, t := range a.Line {
		at = max(at, t.At+placeLife)
	}
	for _, s := range a.Rates {
		at = max(at, s.Rest)
	}
	at -= a.Shift
	for _, t := range a.Caps {
		at = max(at, t.End)
	}
	return at
}

// A book is an account that one request has open. Its methods speak of time as
// waits from now, in whole ticks.
type book struct {
	*account
	member  string
	wall    meter.Time
	limit   meter.Limit
	meter   meter.Meter
	caps    []openCap
	granted int // calls so far in this request
}

type openCap struct {
	meter.Rule
	*capRecord
	id string
}

// open brings a scope up to now, and applies its pause.
func (s *ledgerState) open(now time.Time, scope Scope, req Request) *book {
	wall, member := meter.Time(now.UnixNano()), req.Member
	route := s.storedRoute(wall, scope)
	a := s.Scopes[route]
	if a == nil {
		a = &account{}
		put(&s.Scopes, route, a)
	}
	a.Shift = max(a.Shift, a.Clock-wall)
	a.Clock = wall + a.Shift
	maps.DeleteFunc(a.Rates, func(_ string, s meter.State) bool { return s.Rest <= a.Clock })
	maps.DeleteFunc(a.Caps, func(_ string, t *capRecord) bool { return t.End <= wall })
	a.Line = slices.DeleteFunc(a.Line, func(t turn) bool {
		return t.At+placeLife <= a.Clock || scope.Leave && t.Member == member
	})

	b := &book{account: a, member: member, wall: wall, limit: meter.Unbox(scope.Limit)}
	b.meter = meter.Restore(a.Clock, b.limit, a.Rates)
	for i, id := range b.limit.IDs() {
		if r := b.limit.Rules()[i]; r.IsCap() {
			if a.Caps[id] == nil {
				start, end := r.Period(now)
				put(&a.Caps, id, &capRecord{
					Start: meter.Time(start.UnixNano()), End: meter.Time(end.UnixNano()),
					Record: fmt.Sprintf("%s/%020d", member, req.Seq),
				})
			}
			b.caps = append(b.caps, openCap{r, a.Caps[id], id})
		}
	}

	if pause := max(b.paused(), meter.Ticks(scope.Pause)); pause > 0 {
		a.Paused = a.Clock + pause
		b.meter.Hold(a.Clock, a.Paused)
	} else {
		a.Paused = 0
	}
	return b
}

// storedRoute returns the name of a scope's account. A cap stays under the spelling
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

// countsCaps reports whether a, which may be nil, has a cap's record for this period.
func (a *account) countsCaps(wall meter.Time) bool {
	if a == nil {
		return false
	}
	for _, c := range a.Caps {
		if c.End > wall {
			return true
		}
	}
	return false
}

// merge adds what a process has seen to the caps, and reports whether any had been lost.
func (b *book) merge(seen []Tally) (restored bool) {
	for _, t := range seen {
		for _, c := range b.caps {
			if c.id == t.Rule && c.Start == meter.Time(t.Start.UnixNano()) {
				restored = c.merge(b.wall, t) || restored
			}
		}
	}
	return restored
}

func (b *book) tallies() (all []Tally) {
	for _, c := range b.caps {
		all = append(all, c.tally(c.id))
	}
	return all
}

func (b *book) close() {
	if b.Rates == nil {
		b.Rates = map[string]meter.State{}
	}
	b.meter.Save(b.Clock, b.Rates)
	maps.DeleteFunc(b.Caps, func(_ string, t *capRecord) bool { return t.Used == 0 && t.Charged == 0 })
}

func (b *book) paused() time.Duration { return max(0, b.Paused-b.Clock) }

func (b *book) settle(s Settlement) {
	at := meter.Time(s.At.UnixMicro()) * meter.Tick
	if !s.CapsOnly {
		b.meter.SettleBooked(b.Clock, at+b.Shift, s.Unit, s.Delta)
	}
	for _, c := range b.caps {
		if c.Unit == s.Unit && (s.Delta > 0 || c.refunds(at)) {
			c.add(s.Delta)
		}
	}
}

// wait returns how long c has to wait once ahead has gone.
func (b *book) wait(ahead, c meter.Charge) time.Duration {
	return max(b.paused(), meter.Ticks(b.meter.ReadyAt(b.Clock, ahead, c)-b.Clock))
}

// capsFor returns how long until every cap that c would overspend has reopened,
// and how long until the first of the caps' periods ends.
func (b *book) capsFor(c meter.Charge) (reopens, closes time.Duration) {
	closes = meter.Never
	for _, p := range b.caps {
		if n := c.Of(p.Unit); n > p.N-p.Used && (n > 0 || p.Unit != "") {
			reopens = max(reopens, p.End-b.wall)
		}
		closes = min(closes, p.End-b.wall)
	}
	return reopens, closes
}

// grant charges c for leaving after wait. That uses up the member's turn.
func (b *book) grant(c meter.Charge, wait time.Duration) {
	b.meter.Book(b.Clock, b.Clock+wait, c)
	for _, p := range b.caps {
		p.add(c.Of(p.Unit))
	}
	b.Line = slices.DeleteFunc(b.Line, b.isMine)
	b.granted++
}

func (b *book) isSpaced() bool {
	return slices.ContainsFunc(b.limit.Rules(), func(r meter.Rule) bool { return r.Kind == meter.Leaky })
}
