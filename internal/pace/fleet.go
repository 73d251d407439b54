package pace

import (
	"time"

	"github.com/sluice/sluice/internal/meter"
	"github.com/sluice/sluice/internal/scope"
)

// A Fleet lets a Pace learn the limit of many processes together. Each process keeps its own
// copy of the Pace, and a store spaces all their calls at the Pace's rate. The store also
// counts those calls, and passes on each process's throttles. So every copy hears of all the
// traffic, as one process's Pace would, and the copy that has just cut the rate tells the others.
//
// The zero Fleet has heard nothing.
type Fleet struct {
	count     int64      // the store's, at countedAt
	countedAt meter.Time // 0 until the store has answered
	othersAt  meter.Time // when the count last included another process's call
	dueAt     meter.Time // when the calls counted so far would have ended at the Pace's rate, idle time aside
	traffic   Traffic
	rate      float64 // the Pace's, at countedAt
	wasCutOff bool    // the store has been down since

	guesses   map[string]part  // by process, or "" for this one
	partial   *Pace            // one that began at the rate that a single process had accepted
	throttled int64            // the cost of this process's throttles
	heard     map[string]int64 // the same for each other process, as last heard

	run      int        // the fleet's throttles since a call last passed
	runBegan meter.Time // when the first of those calls left
}

const (
	// A process is alone once no other has made a call for this long.
	aloneAfter = 30 * time.Second
	// countLag is how far ahead of its departure a store may count a call.
	countLag = 30 * time.Millisecond
	// maxReplayed bounds the work of one piece of news, and maxHeard the processes that are remembered.
	maxReplayed, maxHeard = 64, 256
)

// Get returns the Pace of a scope, or nil.
func (s *Set) Get(now meter.Time, key scope.Key) *Pace { return s.paces.Get(now, key) }

// IsShared reports whether other processes have lately sent calls at this pace.
func (f *Fleet) IsShared(now meter.Time) bool { return f.othersAt > 0 && now < f.othersAt+aloneAfter }

// Counted takes the store's count, of which own has just been granted to this process.
func (f *Fleet) Counted(now meter.Time, p *Pace, count, own int64) {
	if f.wasCutOff && p.rate > 0 && p.rate < f.rate { // what one process met by itself says little of the fleet's rate
		p.restart(f.rate, p.doubt)
	}
	f.wasCutOff = false
	from, others := f.countedAt, min(count-f.count-own, maxCost)
	f.count, f.countedAt, f.rate = count, now, p.rate
	if from == 0 {
		return
	}
	if count < -others { // the count has begun again, so nothing is known of the time since the last
		if f.IsShared(now) { // a process that is alone notes its own idle time
			p.noteIdle(now, now-from)
		}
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
	p.noteIdle(now, f.unused(from, now, p, own+others))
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
	f.wasCutOff = true
	most := f.rate * (1 + trim*float64(now-f.countedAt)/float64(mostProbe))
	if most > 0 {
		p.rate = min(p.rate, most)
	}
}

// Recent returns the fleet's recent traffic, for an Outcome.
func (f *Fleet) Recent() Traffic { return f.traffic }
