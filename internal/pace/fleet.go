package pace

import (
	"math"
	"time"

	"github.com/sluice/sluice/internal/meter"
	"github.com/sluice/sluice/internal/scope"
)

// A Fleet lets a Pace learn the limit of many processes together. Each process keeps its own
// copy of the Pace, and a store spaces all their calls at the Pace's rate. The store also
// counts those calls, and passes on each process's throttles. So every copy hears of all the
// traffic, as one process's Pace would, and the copy that has just cut the rate tells the others.
//
// A spent window refuses every process, and each would test it by itself. So a run of throttles
// with no pass among them holds every copy, ever longer. The store then spaces the tests, and
// the news of the first stops the rest. The process whose call passes tells the others.
//
// While the Pace holds calls back, some process sums it up again from time to time. So an old Summary is of a
// Pace that nobody is using, and the limit may be gone. Its copy is untested until a call is
// throttled: it climbs as fast as a guess, and is to hold only the calls that can wait.
//
// The zero Fleet has heard nothing.
type Fleet struct {
	count     int64      // the store's, at countedAt
	countedAt meter.Time // 0 until the store has answered
	othersAt  meter.Time // when the count last included another process's call
	dueAt     meter.Time // when the calls counted so far would have ended at the Pace's rate, idle time aside
	traffic   Traffic
	rate      float64 // the Pace's, at countedAt

	guesses   map[string]part  // by process, or "" for this one
	partial   *Pace            // one that began at the rate that a single process had accepted
	throttled int64            // the cost of this process's throttles
	heard     map[string]int64 // the same for each other process, as last heard

	run      int        // the fleet's throttles since a call last passed
	runBegan meter.Time // when the first of those calls left
}

// A part is one process's guess at its own part of the rate.
type part struct {
	rate float64
	at   meter.Time
}

const (
	// A process is alone once no other has made a call for this long.
	aloneAfter = 30 * time.Second
	// renewEvery is well within that, so that the Summary of a Pace in use never looks old.
	renewEvery = aloneAfter / 2
	// countLag is how far ahead of its departure a store may count a call.
	countLag = 30 * time.Millisecond
	// guessLife is how long a process's guess describes its traffic.
	guessLife = 10 * time.Second
	// minGuess tells a process that has had nothing accepted from one that has no guess.
	minGuess = 0.01
	// leastAdopted is one call an hour. A lower rate was never learned, and would stop every process.
	leastAdopted = 1.0 / 3600
	// shutAfter is the run of throttles that holds the fleet, and longestShut the longest between two tests.
	shutAfter, longestShut = 4, 7 * time.Second
	// maxReplayed bounds the work of one piece of news, and maxHeard the processes that are remembered.
	maxReplayed, maxHeard = 64, 256
)

// A Summary is what another process needs to copy a Pace. It is a stored format.
type Summary struct {
	Rate  float64 `json:"rate"`
	Doubt float64 `json:"doubt"`
	Unit  float64 `json:"unit"`

	Period  time.Duration `json:"period"`
	Fastest time.Duration `json:"fastest"`
	Window  time.Duration `json:"window,omitempty"`

	Who      []uint64 `json:"who,omitempty"`
	What     []uint64 `json:"what,omitempty"`
	Everyone bool     `json:"everyone,omitempty"`

	Busy bool `json:"busy,omitempty"` // it was started by Busy outcomes
	// Partial means that Rate is only what one process had accepted, and the others are to add theirs.
	Partial bool `json:"partial,omitempty"`
	// Renewal means that no throttle prompted it, so it is no news to a copy that has kept up.
	Renewal bool `json:"renewal,omitempty"`
}

// A Throttle tells other processes of this one's latest. It is a stored format.
type Throttle struct {
	// Guess is the rate that the process had accepted before its Pace began, if that is all that it knows.
	Guess float64 `json:"guess,omitempty"`

	Total int64         `json:"total"` // the cost of all its throttles, since news of some may be replaced unread
	Place int64         `json:"place"` // the store's count as the call left
	Trip  time.Duration `json:"trip"`
	Hint  time.Duration `json:"hint,omitempty"`
	Busy  bool          `json:"busy,omitempty"`
}

// A Pass tells other processes of the first call to pass after a throttle. It is a stored format.
type Pass struct {
	Place int64         `json:"place"` // as in Throttle
	Trip  time.Duration `json:"trip"`
}

// Summary returns p's.
func (f *Fleet) Summary(p *Pace) Summary {
	who, what := p.members.Parts()
	return Summary{p.rate, p.spread(), p.unit, p.period, p.fastest, p.window, who, what, p.isStated, p.isBusy, f.isPartial(p), false}
}

// Renewal returns a Summary to replace one that is so old, and false if none is due.
func (f *Fleet) Renewal(now meter.Time, p *Pace, age time.Duration) (Summary, bool) {
	if age < renewEvery || p.heldAt <= now-renewEvery || p.isUntested {
		return Summary{}, false
	}
	sum := f.Summary(p)
	sum.Partial, sum.Renewal = false, true
	return sum, true
}

// isOld reports whether a Summary of that age would have been renewed, had its Pace been in use.
// No call leaves while a window is spent, or between two calls of a slow Pace.
func (sum Summary) isOld(age time.Duration) bool {
	return age-aloneAfter > min(max(sum.Window, meter.Seconds(sum.Unit/sum.Rate)), time.Minute)
}

// IsUntested reports whether p, which may be nil, was copied from an old Summary, and no throttle has borne it out.
func (p *Pace) IsUntested() bool { return p != nil && p.isUntested }

// UntestedWait estimates how long an untested Pace holds the last of so many calls, if none is throttled.
func (p *Pace) UntestedWait(now meter.Time, calls int) time.Duration {
	if p.rate == 0 {
		return 0
	}
	// The rate grows e-fold in a second, but by only half at each call. So the intervals add up to three at least.
	const firstIntervals = 3
	return max(0, p.next-now) + firstIntervals*p.interval(p.unit) + meter.Seconds(math.Log1p(float64(calls)*p.unit/p.rate))
}

// Adopt copies a Pace that another process has summed up so long ago.
func (s *Set) Adopt(now meter.Time, key scope.Key, sum Summary, age time.Duration) {
	if !(sum.Rate >= leastAdopted && sum.Unit >= 1) {
		return
	}
	p := s.paces.Get(now, key)
	if sum.Renewal && p != nil && !p.isUntested {
		return
	}
	isUntested := sum.isOld(age)
	if isUntested {
		sum.Doubt, sum.Period, sum.Fastest = 1, 0, 0
	}
	if p == nil {
		p = &Pace{width: key.Width, basis: measured, unit: sum.Unit, leftAt: now, episode: episode{began: now, endedAt: now}}
		p.span.begin(now)
		p.restart(sum.Rate, sum.Doubt)
		p.planClimb(Outcome{SentAt: now})
		s.paces.Put(now, key, p)
	}
	p.restart(sum.Rate, sum.Doubt)
	p.basis, p.at, p.period, p.fastest, p.window = measured, now, sum.Period, sum.Fastest, sum.Window
	p.isUntested = isUntested
	p.sent = max(p.sent, 1) // so that it ignores the throttles of calls that it did not pace
	p.expires = max(p.expires, now+aloneAfter)
	p.members.AddParts(sum.Who, sum.What)
	p.isStated, p.isBusy = p.isStated || sum.Everyone, p.isBusy || sum.Busy
	s.expires = max(s.expires, p.expires)
}

// Get returns the Pace of a scope, or nil.
func (s *Set) Get(now meter.Time, key scope.Key) *Pace { return s.paces.Get(now, key) }

// IsShared reports whether other processes have lately sent calls at this pace.
func (f *Fleet) IsShared(now meter.Time) bool { return f.othersAt > 0 && now < f.othersAt+aloneAfter }

// Counted takes the store's count, of which own has just been granted to this process.
func (f *Fleet) Counted(now meter.Time, p *Pace, count, own int64) {
	from, others := f.countedAt, min(count-f.count-own, maxCost)
	f.count, f.countedAt, f.rate = count, now, p.rate
	if from == 0 || count < -others { // the count has only just begun, or has begun again
		return
	}
	if others < 0 { // grants that were taken for calls have been handed back, so later calls stand in for them
		f.count, others = count-others, 0
	}
	own = max(own, 0)
	f.traffic.Add(now, own+others)
	if others > 0 {
		f.othersAt = now
	}
	if !f.IsShared(now) || p.rate == 0 {
		return
	}

	// The rate climbs only while the fleet keeps up with it. Turns were given out at a
	// lower rate, and until those have passed nothing has tested the higher one.
	idle := max(0, now-from-p.interval(float64(own+others)+2*p.unit)-countLag)
	p.unheard = 2*others + int64(len(f.heard))*int64(p.unit)
	p.sent, p.at = p.sent+others, max(p.at, from+idle)
	steps := min(others, maxReplayed)
	for i := range steps {
		p.advance(now - (now-from-idle)*time.Duration(steps-i-1)/time.Duration(steps))
		p.pressure.pass()
		p.noise.pass()
	}
	if 4*idle < 3*(now-from) {
		p.heldAt, p.expires = now, max(p.expires, now+aloneAfter)
	}
	unused := f.unused(from, now, p, own+others)
	if !p.isWindowed() {
		p.span.idle += max(0, min(unused, now-p.episode.endedAt-time.Second))
	}
}

// unused returns the time between two counts in which calls could have left, and none came. Counts
// are uneven, so the fleet may fall a little behind the rate, but only once and not at each count.
func (f *Fleet) unused(from, now meter.Time, p *Pace, cost int64) time.Duration {
	slack := p.interval(2*p.unit) + countLag
	due := max(f.dueAt, from-slack) + p.interval(float64(cost))
	f.dueAt = min(due, now+slack)
	return max(0, now-slack-due)
}

// Sent is Set.Sent while the pace is shared. The time since this process's last call was
// not idle, and says nothing of whether the pace holds calls back.
func (f *Fleet) Sent(now meter.Time, s *Set, p *Pace, c scope.Call, cost int64) Stamp {
	heldAt := p.heldAt
	p.next = max(p.next, now)
	stamp := s.Sent(now, now, c, cost)
	p.heldAt = heldAt
	return stamp
}

// Restrain keeps p near the fleet's last rate while the store is down. A copy then hears only
// its own throttles. If it took those for noise and climbed, the other processes' calls would fail.
func (f *Fleet) Restrain(now meter.Time, p *Pace) {
	most := f.rate * (1 + trim*float64(now-f.countedAt)/float64(mostProbe))
	if most > 0 {
		p.rate = min(p.rate, most)
	}
}

// Recent returns the fleet's recent traffic, for an Outcome.
func (f *Fleet) Recent() Traffic { return f.traffic }

// Throttled returns the news of one of this process's throttles, and false if it is no news.
func (f *Fleet) Throttled(now meter.Time, p *Pace, o Outcome) (Throttle, bool) {
	if o.Busy && !p.isBusy {
		return Throttle{}, false
	}
	if o.Stamp.pace != p {
		switch {
		case p.basis == guessed:
			return f.offer(now, p, 0.7*p.mean), true
		case p.basis == measured && p.sent == 0 && f.partial != p: // regular throttles have just started it
			f.partial = p
			return f.offer(now, p, p.rate), true
		}
		return Throttle{}, false
	}
	f.throttled += min(o.Cost, maxCost)
	f.extendRun(p, o)
	return Throttle{Total: f.throttled, Place: f.place(p, o.Stamp), Trip: now - o.SentAt, Hint: o.Hint, Busy: o.Busy}, true
}

// place returns what the store's count was as a call left, and stamp undoes that.
func (f *Fleet) place(p *Pace, s Stamp) int64 { return f.count - (p.sent - s.sent) }

func (f *Fleet) stamp(p *Pace, place int64) Stamp {
	return Stamp{pace: p, sent: min(max(p.sent-(f.count-place), 1), p.sent), idle: p.span.idle}
}

// extendRun takes any process's throttle, and holds p's calls if the provider seems to be shut.
func (f *Fleet) extendRun(p *Pace, o Outcome) {
	if o.Stamp.sent < p.episode.newest {
		return // a later call has passed
	}
	if f.run == 0 {
		f.runBegan = o.SentAt
	}
	f.run++
	if f.run >= shutAfter && o.Hint == 0 && !o.Busy && f.IsShared(o.SentAt) && p.rate > 0 {
		p.next = max(p.next, o.SentAt+min((o.SentAt-f.runBegan)/2, longestShut))
	}
}

// Passed returns the news of a call that was not throttled, and false if it is no news.
func (f *Fleet) Passed(now meter.Time, p *Pace, o Outcome) (Pass, bool) {
	if o.Stamp.pace != p || !f.endRun(now, p, o) {
		return Pass{}, false
	}
	return Pass{f.place(p, o.Stamp), now - o.SentAt}, f.IsShared(now)
}

// endRun takes any process's pass, and reports whether it ends a run of throttles.
func (f *Fleet) endRun(now meter.Time, p *Pace, o Outcome) bool {
	if f.run == 0 || o.Stamp.sent <= p.span.edge {
		return false
	}
	if f.run >= shutAfter && p.rate > 0 {
		p.next = min(p.next, now+p.interval(p.unit))
	}
	f.run = 0
	return true
}

// HearPass takes the news of another process's pass, which is so old.
func (f *Fleet) HearPass(now meter.Time, p *Pace, pass Pass, age time.Duration) {
	o := Outcome{Stamp: f.stamp(p, pass.Place), SentAt: now - age - max(pass.Trip, 0), Cost: int64(p.unit)}
	if f.endRun(now, p, o) {
		p.pass(now, o)
	}
}

func (f *Fleet) isPartial(p *Pace) bool { return f.partial == p && p.failed == 0 }

// Join adds this process's traffic to a copy that has just been made from a Partial
// Summary, which is so old. It returns the news of that, and false if there is none.
func (f *Fleet) Join(now meter.Time, p *Pace, own Traffic, age time.Duration) (Throttle, bool) {
	if age >= guessLife {
		return Throttle{}, false
	}
	f.partial = p
	return f.offer(now, p, perSecond(own.recent(now))), true
}

// offer takes this process's guess, and returns the news of it.
func (f *Fleet) offer(now meter.Time, p *Pace, rate float64) Throttle {
	news := Throttle{Guess: max(rate, minGuess)}
	f.guess("", part{news.Guess, now})
	f.Pool(now, p)
	return news
}

func (f *Fleet) guess(process string, guessed part) {
	if f.guesses == nil || len(f.guesses) >= maxHeard {
		f.guesses = map[string]part{}
	}
	f.guesses[process] = guessed
}

// Pool starts a Pace that has measured nothing from the sum of all processes' guesses. Each
// has seen only its own part of the traffic.
func (f *Fleet) Pool(now meter.Time, p *Pace) {
	var sum float64
	for _, g := range f.guesses {
		if now-g.at < guessLife {
			sum += g.rate
		}
	}
	if p.failed > 0 {
		f.guesses = nil
	} else if sum > p.rate && (p.doubt >= 1 || f.isPartial(p)) {
		p.restart(p.capped(sum), p.doubt)
	}
}

// Hear takes the news of another process's throttles, which is so old. p may be nil.
func (f *Fleet) Hear(now meter.Time, p *Pace, process string, t Throttle, age time.Duration) {
	if t.Guess > 0 {
		f.guess(process, part{t.Guess, now - age})
		return
	}
	if len(f.heard) >= maxHeard || f.heard == nil {
		f.heard = map[string]int64{}
	}
	before, known := f.heard[process]
	f.heard[process] = t.Total
	if p == nil || f.countedAt == 0 {
		return // this copy is newer than the throttle
	}
	cost, calls := int64(p.unit), 1
	if known {
		calls = int(min(max((t.Total-before)/cost, 1), maxReplayed))
	}
	o := Outcome{
		Stamp:  f.stamp(p, t.Place),
		SentAt: now - age - max(t.Trip, 0), Cost: cost, Throttled: true, Busy: t.Busy,
		Hint: max(t.Hint, 0), Ceiling: p.ceiling, Recent: f.traffic, Widest: scope.AnyEverything,
	}
	for range calls {
		p.throttle(now-age, o)
		f.extendRun(p, o)
	}
}
