package meter

import (
	"slices"
	"sort"
	"strconv"
	"strings"
	"time"
)

// This file is what a store needs of a Meter: to save it between requests, and
// to charge calls that leave a little later. redisstore's Lua mirrors it.

// Tick is the resolution of a store's clock, which is that of Redis's.
const Tick = time.Microsecond

// Far stands for Never in a store, where times must stay exact as floats.
const Far = 100 * 365 * 24 * time.Hour

// noise is the rounding error that Ticks ignores, so that a time which should fall
// exactly on a tick is not rounded up to the next.
const noise = 50 * time.Nanosecond

// Ticks rounds d up to whole ticks, and holds it between zero and Far.
func Ticks(d time.Duration) time.Duration {
	return (min(max(d, 0), Far) + Tick - noise).Truncate(Tick)
}

// IDs returns the name under which a store keeps each rule. It leaves out n and
// the burst, so that a change to those keeps what was spent.
func (l Limit) IDs() []string {
	ids := make([]string, len(l.rules))
	for i, r := range l.rules {
		twins := 0
		for _, o := range l.rules[:i] {
			if o.Kind == r.Kind && o.Per == r.Per && o.Unit == r.Unit {
				twins++
			}
		}
		ids[i] = kindIDs[r.Kind] + "/" + r.Per.String() + "/" + strconv.Itoa(twins) + "/" + strings.ToValidUTF8(r.Unit, "\uFFFD")
	}
	return ids
}

// HasCapBeyond reports whether l has a cap that a store would count apart from those of other.
func (l Limit) HasCapBeyond(other Limit) bool {
	return slices.ContainsFunc(l.rules, func(r Rule) bool {
		return r.IsCap() && !slices.ContainsFunc(other.rules, func(o Rule) bool { return o.Kind == r.Kind && o.Unit == r.Unit })
	})
}

var kindIDs = [...]string{Leaky: "leaky", Token: "token", Window: "window", Daily: "daily", Monthly: "monthly", InFlight: "inflight"}

// LostRecord begins the name under which a cap's record holds the count of a record
// that the store has lost. It is part of a stored format.
const LostRecord = "lost record "

// A State is what one rule has spent. Its JSON is part of a stored format.
type State struct {
	Rest  Time  `json:"rest"` // when everything spent has been regained
	N     int64 `json:"n"`
	Burst int64 `json:"burst,omitempty"`

	Next Time   `json:"next,omitempty"` // Leaky
	Frac uint64 `json:"frac,omitempty"`
	Last Time   `json:"last,omitempty"`
	// Recent is what a Leaky rule has let go lately: first, last and amount.
	Recent [2][3]int64 `json:"recent,omitzero"`

	Level float64     `json:"level,omitempty"` // Token: Level at From
	From  Time        `json:"from,omitempty"`
	Peaks []savedPeak `json:"peaks,omitempty"`

	Log [][3]int64 `json:"log,omitempty"` // Window: first, last, amount
}

type savedPeak struct {
	At    Time    `json:"at"`
	Level float64 `json:"level"`
}

// A storedCounter is a counter that a store can keep.
type storedCounter interface {
	save(now Time, s *State)
	load(now Time, s State)
	// reserve charges n for a call that leaves at the time at, which is a whole tick
	// no earlier than now. Later reservations may be for earlier times.
	reserve(now, at Time, n int64)
}

// Restore returns a Meter for l that carries on from the states that Save wrote.
func Restore(now Time, l Limit, states map[string]State) Meter {
	m := Meter{limit: l}
	for i, id := range l.IDs() {
		r := &l.rules[i]
		if !r.IsRate() {
			continue
		}
		s, ok := states[id]
		was := *r
		if ok {
			was.N, was.Burst = s.N, s.Burst
		}
		c := newCounter(now, &was, nil)
		if ok {
			c.(storedCounter).load(now, s)
		} else if fresh, isLeaky := c.(*leaky); isLeaky {
			fresh.last = now // the intervals of forgotten charges are over, so none can be refunded
		}
		if was != *r {
			c = newCounter(now, r, c)
		}
		m.metered = append(m.metered, meteredRule{r, c})
	}
	return m
}

// Save writes the state of each rule to states, or removes it if it is at rest.
func (m *Meter) Save(now Time, states map[string]State) {
	metered := m.metered
	for i, id := range m.limit.IDs() {
		if !m.limit.rules[i].IsRate() {
			continue
		}
		mr := metered[0]
		metered = metered[1:]
		s := State{Rest: now + Ticks(mr.unusedAt(now)-now), N: mr.N, Burst: mr.Burst}
		delete(states, id)
		if s.Rest > now {
			mr.counter.(storedCounter).save(now, &s)
			states[id] = s
		}
	}
}

// Reserve charges c for a call that leaves at the time at, shortly after now.
func (m *Meter) Reserve(now, at Time, c Charge) {
	for _, mr := range m.metered {
		if n := c.Of(mr.Unit); n > 0 {
			mr.counter.(storedCounter).reserve(now, at, n)
		}
	}
}

// SettleReserved is Settle for a Meter that is charged by Reserve.
func (m *Meter) SettleReserved(now, at Time, unit string, delta int64) {
	for _, mr := range m.metered {
		if mr.Unit != unit || delta == 0 {
			continue
		}
		if w, ok := mr.counter.(*window); ok && delta > 0 {
			w.reserve(now, now, delta) // its log may run past now
		} else {
			mr.settle(now, at, delta)
		}
	}
}

// Postpone has the windows of calls count a cost that was reserved for one time from a later one.
func (m *Meter) Postpone(now, at, by Time, cost int64) {
	for _, mr := range m.metered {
		w, isWindow := mr.counter.(*window)
		if isWindow && mr.Unit == "" && now-(at+by) < mr.Per {
			w.settle(now, at, -cost)
			w.reserve(now, at+by, cost)
		}
	}
}

// Record counts an amount that left at an earlier time without having been reserved. It
// fills windows and drains buckets. It puts none into debt, since it left at their rate.
func (m *Meter) Record(now, at Time, unit string, n int64) {
	for _, mr := range m.metered {
		if mr.Unit != unit || n <= 0 {
			continue
		}
		switch c := mr.counter.(type) {
		case *window:
			if now-at < mr.Per {
				c.reserve(now, at, n)
			}
		case *bucket:
			level := c.level(now)
			c.set(now, max(min(level, 0), level-float64(n)))
		}
	}
}

// Used returns what the window's log of a State holds.
func (s State) Used() (n int64) {
	for _, e := range s.Log {
		n += e[2]
	}
	return n
}

func (l *leaky) save(_ Time, s *State) {
	s.Next, s.Frac, s.Last = l.next, l.frac, l.last
	for i, span := range l.recent {
		s.Recent[i] = [3]int64{int64(span.first), int64(span.last), span.n}
	}
}

func (l *leaky) load(now Time, s State) {
	l.next, l.frac, l.last = s.Next, s.Frac, s.Last
	if Ticks(l.next-now) == 0 { // the state was kept only for its recent use
		l.next, l.frac, l.last = 0, 0, now
	}
	for i, span := range s.Recent {
		l.recent[i] = entry{Time(span[0]), Time(span[1]), span[2]}
	}
}

func (l *leaky) reserve(now, at Time, n int64) {
	l.recent.add(now, l.period(), n)
	since := at
	if at-l.next <= Tick-noise {
		since = l.next // only rounding made it late, and that must not slow the pace
	}
	l.advance(max(at, l.last), since, n)
}

func (b *bucket) save(now Time, s *State) {
	s.Level, s.From = b.level(now), max(now, b.from)
	for _, p := range b.peaks {
		s.Peaks = append(s.Peaks, savedPeak{p.at, p.level})
	}
}

func (b *bucket) load(_ Time, s State) {
	b.from = s.From
	b.set(s.From, s.Level)
	for _, p := range s.Peaks {
		b.peaks = append(b.peaks, peak{p.At, p.Level})
	}
}

// reserve takes the tokens now, and also any refill that a full bucket would lose before at.
func (b *bucket) reserve(now, at Time, n int64) {
	refill := max(0, at-max(now, b.from)).Seconds() * b.rule.Rate()
	spill := max(0, b.level(now)+refill-float64(b.rule.Burst))
	b.spend(now, now, n)
	if spill > 0 {
		b.set(now, b.level(now)-spill)
	}
}

func (w *window) save(_ Time, s *State) {
	for _, e := range w.log[w.head:] {
		s.Log = append(s.Log, [3]int64{int64(e.first), int64(e.last), e.n})
	}
}

func (w *window) load(now Time, s State) {
	w.log = slices.Grow(w.log, len(s.Log)+1)
	for _, e := range s.Log {
		w.log = append(w.log, entry{Time(e[0]), Time(e[1]), e[2]})
		w.used += e[2]
	}
	w.expire(now)
}

// reserve keeps the log in order: a charge joins the next entry if there is one.
func (w *window) reserve(_, at Time, n int64) {
	live := w.log[w.head:]
	i := sort.Search(len(live), func(i int) bool { return live[i].last >= at })
	if i == len(live) {
		w.spend(at, at, n)
		return
	}
	live[i].first = min(live[i].first, at)
	live[i].n += n
	w.used += n
}
