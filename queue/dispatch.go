package queue

import (
	"slices"
	"sync"
	"time"

	"github.com/sluice/sluice/internal/heap"
	"github.com/sluice/sluice/internal/meter"
)

// A group is the gates and waiters that one lock and one timer cover: a queue, or all
// the queues under a total. Its methods need the lock. Users' code never runs under it.
//
// Every waiter starts in the line of the group's widest gate, the root, and dispatch
// releases that line from the front. If a narrower gate holds the front call, the call
// is parked in that gate's line, out of the others' way. When that gate opens, it sends
// one candidate at a time back to the root.
type group struct {
	mu      sync.Mutex
	root    *gate   // nil in a queue's own group while it uses the shared one
	marked  []*gate // gates that have changed since they were last looked at
	waiters heap.Run[waiter, byAlarm]
	timerAt meter.Time // meter.Never unless the timer is armed
	timer   *time.Timer
	alarms  heap.Heap[*alarm, byTime]
	engine  *Engine
	scratch meter.Charge
}

// An alarm marks a gate, or runs a queue's upkeep.
type alarm struct {
	at    meter.Time
	index int32
	gate  *gate
	queue *hostQueue
}

type byTime struct{}

func (byTime) Less(a, b *alarm) bool { return a.at < b.at }
func (byTime) Index(a *alarm) *int32 { return &a.index }

// setAlarm sets a for the given time, or clears it if that is meter.Never.
func (gr *group) setAlarm(a *alarm, at meter.Time) {
	a.at = at
	if at == meter.Never {
		gr.alarms.Remove(a)
	} else {
		gr.alarms.Put(a)
	}
}

// unlock dispatches, and then unlocks. So a change only has to mark its gate.
func (gr *group) unlock(now meter.Time) {
	if !gr.waiters.Empty() || len(gr.marked) > 0 || gr.timerAt != meter.Never {
		gr.dispatch(now)
	}
	gr.mu.Unlock()
}

// tick is the timer's func. It needs no lock.
func (gr *group) tick() {
	gr.mu.Lock()
	gr.unlock(gr.engine.now())
}

// startUp is the part of meter.CatchUp that is left for a released goroutine to start
// running, so that the bound also holds as the downstream sees it.
const startUp = 500 * time.Microsecond

// dispatch releases every call that can leave now, refuses those whose time is up, and
// arms the timer for the next event.
func (gr *group) dispatch(now meter.Time) {
	// Had the timer been punctual, these calls would have left when it was due.
	due := max(min(gr.timerAt, now), now-meter.CatchUp+startUp)
	gr.ringAlarms(now)
	for gr.root != nil {
		gr.refresh(now)
		w := gr.root.front()
		if w == nil {
			break
		}
		q := w.queue()
		p := q.currentPath(now, w)
		if gr.expire(now, w, &p) {
			continue
		}
		held := w.wait(now, &p)
		switch {
		case held.shut && w.noWait:
			gr.refuse(w, w.tooLate(now, &p, held.until))
		case held.gate == gr.root && len(gr.marked) > 0: // w has moved to another gate of guesses
		case held.gate == gr.root:
			gr.armTimer(now, held.until)
			return
		case held.gate != nil:
			gr.park(now, w, held.gate)
		case q.preferNewest(w, &p):
		case q.store != nil:
			q.store.dispatch(now, due, w, &p)
		default:
			q.release(now, due, w, &p, grants{})
		}
	}
	gr.armTimer(now, meter.Never)
}

// ringAlarms attends to the waiters and alarms whose time has come.
func (gr *group) ringAlarms(now meter.Time) {
	for w := gr.waiters.First(); w != nil && w.alarmAt <= now; w = gr.waiters.First() {
		p := w.path()
		if gr.expire(now, w, &p) {
			continue
		}
		if w.backingOff {
			w.backingOff = false
			p.queue().forgetSpread(w)
			p[queueLevel].waits.Count(&w.Entry, true)
			gr.root.waits.Enqueue(&w.Entry)
		}
		w.recheckLine(now, &p)
		gr.setExpiry(now, w, &p)
	}
	for a := gr.alarms.First(); a != nil && a.at <= now; a = gr.alarms.First() {
		gr.alarms.Remove(a)
		if a.gate != nil {
			a.gate.mark()
		} else {
			a.queue.runUpkeep(now)
		}
	}
}

func (gr *group) setExpiry(now meter.Time, w *waiter, p *path) {
	w.alarmAt = w.aimsFor(now, p)
	if w.alarmAt <= now {
		w.alarmAt = max(w.leaveBy(p), now+1)
	}
	if at := w.rechecksAt(p); at > now {
		w.alarmAt = min(w.alarmAt, at)
	}
	gr.waiters.Put(w)
}

// expire refuses w if it is too late to leave now. A call that has only just come has
// not waited, and so is not late.
func (gr *group) expire(now meter.Time, w *waiter, p *path) bool {
	if now == w.Arrival {
		return false
	}
	if now < w.leaveBy(p) {
		return gr.yield(now, w, p)
	}
	why := w.overdue(now) // which finds out what holds it now
	if now < w.leaveBy(p) {
		return false
	}
	gr.refuse(w, why)
	return true
}

// refresh looks at each marked gate. A gate that can pass the front of its line makes
// that call its candidate. Any other sets its alarm.
func (gr *group) refresh(now meter.Time) {
	for i := 0; i < len(gr.marked); i++ { //nolint:intrange // the slice grows inside the loop
		g := gr.marked[i]
		waits, opens := g.waits, meter.Never
		waits.marked = false
		if waits.Len() == 0 {
			g.waits = nil
			if g.scope != nil {
				g.scope.HasWaiters = false
			}
			if g.queue != nil {
				g.queue.emptied(now, g)
			}
		} else if w := waits.Front(); w != nil && g != gr.root && waits.candidate == nil {
			opens, _ = g.readyFor(now, w)
			if opens <= now {
				w = g.bestTest(now, w)
				gr.root.waits.Enqueue(&w.Entry)
				waits.candidate, opens = w, meter.Never
			} else {
				g.giveUpTurns()
			}
		}
		gr.setAlarm(&waits.opens, opens)
	}
	clear(gr.marked)
	gr.marked = gr.marked[:0]
}

// giveUpTurns is for a gate that is shut. The calls in a route's line then stop being
// the candidates of breakers and ramps. Those serve all routes, and must not wait for one.
// While the route is open they keep their turns, or they would go to and fro for ever.
func (g *gate) giveUpTurns() {
	for _, w := range g.waits.borrowed {
		guess := w.Resource(guessLevel.layer())
		if guess != nil && guess.waits.candidate == w && g.waits.InLine(&w.Entry) {
			guess.waits.candidate = nil
			guess.mark()
		}
	}
	g.waits.borrowed = nil
}

// park moves w to the line of g, which holds it.
func (gr *group) park(now meter.Time, w *waiter, g *gate) {
	g.waits.Enqueue(&w.Entry)
	g.waits.Count(&w.Entry, true)
	g.mark()

	// The call still counts at a wider gate if that, and not g, will hold it longest.
	wait := g.expectedWait(now)
	if _, by := g.readyAt(now, &query{own: w.Charge()}); by == bySlots || by == byInFlight || by == byConcurrency || by == byPause || by == byManualPause || by == byOutage {
		wait = meter.Never
	}
	p := w.path()
	if guess := p[guessLevel]; g.level == routeLevel && guess != nil && guess.guesses.route == nil && guess.waits.candidate == w {
		isStale := func(other *waiter) bool { return other == w || !g.waits.InLine(&other.Entry) }
		g.waits.borrowed = append(slices.DeleteFunc(g.waits.borrowed, isStale), w)
	}
	for _, wider := range p[g.level+1:] {
		if wider == nil {
			continue
		}
		wider.waits.Count(&w.Entry, wider.expectedWait(now) >= wait)
		if wider.waits.candidate == w {
			wider.waits.candidate = nil
			wider.mark()
		}
	}

	// An earlier candidate comes back too. It may have a lower priority than w, and
	// while it starved at the root no other call would be sent there.
	earlier := g.waits.candidate
	g.waits.candidate = nil
	if earlier != nil && earlier != w {
		gr.park(now, earlier, g)
	}
}

// refuse ends w's wait with an error.
func (gr *group) refuse(w *waiter, why *Error) {
	q := w.queue()
	p := gr.remove(w)
	p[guessLevel].blameGuesses()
	q.turnDown(w, why)
}

// turnDown is refuse for a waiter that has been removed.
func (q *hostQueue) turnDown(w *waiter, why *Error) {
	q.forgetSpread(w)
	q.counts.countRefusal(why)
	w.wake(&ending{err: why})
}

// remove takes w out of its gates, and returns the path that it had.
func (gr *group) remove(w *waiter) path {
	p := w.path()
	for _, g := range p {
		if g != nil {
			g.leave(w)
		}
	}
	gr.waiters.Remove(w)
	return p
}

// keptRoom is how many waiters an idle group keeps memory for.
const keptRoom = 256

// armTimer sets the timer for the earliest of next, the alarms and the waiters' own.
func (gr *group) armTimer(now, next meter.Time) {
	if a := gr.alarms.First(); a != nil {
		next = min(next, a.at)
	}
	if w := gr.waiters.First(); w != nil {
		next = min(next, w.alarmAt)
	} else if gr.waiters.Cap() > keptRoom {
		gr.waiters, gr.marked = heap.Run[waiter, byAlarm]{}, nil
	}
	switch {
	case next == gr.timerAt:
	case next == meter.Never:
		gr.timer.Stop()
	case gr.timer == nil:
		gr.timer = time.AfterFunc(next-now, gr.tick)
	default:
		gr.timer.Reset(next - now)
	}
	gr.timerAt = next
}
