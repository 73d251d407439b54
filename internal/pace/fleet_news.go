package pace

import (
	"time"

	"github.com/sluice/sluice/internal/meter"
	"github.com/sluice/sluice/internal/scope"
)

// This file tells each copy of a Pace what became of the other processes' calls.
//
// A spent window refuses every process, and each would test it by itself. So a run of throttles
// with no pass among them holds every copy, ever longer. The store then spaces the tests, and
// the news of the first stops the rest. The process whose call passes tells the others.

// shutAfter is the run of throttles that holds the fleet, and longestShut the longest between two tests.
const shutAfter, longestShut = 4, 7 * time.Second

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
	o.Hint = p.believed(o)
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
