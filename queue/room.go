package queue

import (
	"time"

	"github.com/sluice/sluice/internal/meter"
	"github.com/sluice/sluice/internal/scope"
)

// Room for the answer is the time that a call should have left before its deadline when it
// leaves. That is a guess, so it only decides who gets scarce allowance: a call that has run
// out of room yields to a rival, which is a call of its priority that has room and wants the
// same allowance. With no rival it may leave until its deadline.

const (
	// A call can leave almost at once if it waits for less than its time divided by almostAtOnce.
	almostAtOnce = 10
	// contestedFor is how long after a call has yielded a new one is expected to find a rival too.
	contestedFor = 5 * time.Second
)

func endpointKey(endpoint uint32) scope.Key {
	return scope.Key{Width: scope.AnyEndpoint, What: uint64(endpoint)}
}

// findEndpoint sets the endpoint of a new waiter that needs room. Only such calls are timed by
// endpoint, so that no other pays for being identified. A route is an endpoint already.
func (q *hostQueue) findEndpoint(now meter.Time, w *waiter, p *path) {
	if w.deadline == meter.Never || p[routeLevel] != nil {
		return
	}
	// The identity is not kept, since most waiters need it for nothing else.
	w.endpoint = uint32(q.identify(w.protocolRequest(), nil).Endpoint) //nolint:gosec // half of a hash is enough
	key := endpointKey(w.endpoint)
	if w.endpoint != 0 && q.latencies.Get(now, key) == nil {
		// The host's latency stands in until the first sample, and fades if none comes.
		q.latencies.Put(now, key, &latency{mean: q.gate.latency.room(now), sampledAt: now})
	}
}

// timeRoom updates the latency of a's route or queue, and that of its endpoint.
func (a *attempt) timeRoom(now meter.Time, o *Outcome) {
	own := a.route
	if own == nil {
		own = &a.queue.gate
	}
	own.latency.add(now, now-a.sentAt, o)
	if a.endpoint == 0 {
		return
	}
	key := endpointKey(a.endpoint)
	l := a.queue.latencies.Get(now, key)
	if l == nil {
		l = &latency{sampledAt: now}
		a.queue.latencies.Put(now, key, l)
	}
	l.add(now, now-a.sentAt, o)
}

// room returns the room that w needs for its answer.
func (w *waiter) room(now meter.Time, p *path) time.Duration {
	l := &p.own().latency
	if w.endpoint != 0 {
		l = p.queue().latencies.Get(now, endpointKey(w.endpoint))
	}
	var room time.Duration
	if l != nil {
		room = l.room(now)
	}
	if t := p.queue().throttles; t != nil {
		room = max(room, 2*t.trip) // the latency fades while every answer is a throttle
	}
	if limit := p[guessLevel].concurrencyLimit(); limit != nil {
		return 2 * max(room, limit.Latency()) // a limit that grows can double the latency at a stroke
	}
	return room
}

// roomEnds returns when w runs out of room.
func (w *waiter) roomEnds(now meter.Time, p *path) meter.Time {
	if w.deadline == meter.Never {
		return meter.Never
	}
	return max(w.deadline-w.room(now, p), w.Arrival+(w.deadline-w.Arrival)/almostAtOnce)
}

// yield refuses w, and reports that, if it is out of room and has a rival.
func (gr *group) yield(now meter.Time, w *waiter, p *path) bool {
	if now < w.roomEnds(now, p) {
		return false
	}
	for _, g := range p {
		if g != nil && g.hasRival(now, w) && g.isScarce(now, w) {
			g.waits.contestedUntil[w.opts.class().Priority] = now + contestedFor
			gr.refuse(w, w.outOfRoom(now, p, now+g.expectedWait(now)))
			return true
		}
	}
	return false
}

// hasRival reports whether a call of w's priority waits for g and has room. It looks only at
// the newest calls, which are the likeliest.
func (g *gate) hasRival(now meter.Time, w *waiter) bool {
	for _, other := range g.newest(w) {
		if other != nil && other != w && !other.backingOff && g.waits.Counts(&other.Entry) && now < other.roomEnds(now, new(other.path())) {
			return true
		}
	}
	return false
}

// isScarce reports whether the calls that wait for g hold each other up. A pause holds all alike.
func (g *gate) isScarce(now meter.Time, w *waiter) bool {
	if most := g.maxInFlight.Load(); most > 0 && g.inFlight()+int64(g.waiting()) > most {
		return true
	}
	if limit := g.concurrencyLimit(); limit != nil && limit.ReadyAt(now, g.waiting()-1) > now {
		return !limit.IsOnTrial() // a guess is tested before it refuses a call
	}
	if g.guesses != nil && g.guesses.door != nil {
		return true // a door lets calls through one test at a time, or by a ramp
	}
	if g.guesses != nil && (g.guesses.quota != nil || g.guesses.pace != nil && g.guesses.pace.Rate() > 0) {
		return true // it has a line, even while it is too unsure to forecast for one
	}
	others := g.waits.Backlog()
	if g.waits.Counts(&w.Entry) {
		others.Add(w.Charge(), -1)
	}
	first, _ := g.readyAt(now, &query{own: w.Charge(), forecast: true})
	last, _ := g.readyAt(now, &query{own: w.Charge(), ahead: others, forecast: true})
	return last > max(first, now)
}

// bestTest returns the call to send in place of w, which is at the front of g's line. In an
// outage or a limit's trial calls wait until their time is up, so the first in line would be a test that is
// cut short before any answer could come.
func (g *gate) bestTest(now meter.Time, w *waiter) *waiter {
	limit := g.concurrencyLimit()
	isTrial := limit != nil && (limit.IsDraining() || limit.IsOnTrial() && now >= w.roomEnds(now, new(w.path())))
	if g.downSince() == meter.Never && !isTrial {
		return w
	}
	wantsNewest := g.downSince() != meter.Never && g.guesses.outage.WantsNewest()
	for _, other := range g.newest(w) {
		if other == nil || !g.waits.InLine(&other.Entry) {
			continue
		}
		if other.deadline <= w.deadline && !wantsNewest {
			continue
		}
		// With a store, g may be open for one call and not for another. Dispatch would send that one back for ever.
		if at, _ := g.readyFor(now, other); at <= now {
			w = other
		}
	}
	return w
}

// newest returns g's newest waiter of w's priority, which may be nil, and that of w's flow.
func (g *gate) newest(w *waiter) [2]*waiter {
	return [...]*waiter{g.waits.latest[w.opts.class().Priority], g.waits.Newest(&w.Entry)}
}

// willYield reports whether a new waiter, which could leave at the given time at best, is
// bound to yield. To refuse it at once spares its caller the wait.
func (w *waiter) willYield(now, at meter.Time, p *path) bool {
	g := p[w.holder]
	return g.waits != nil && now < g.waits.contestedUntil[w.opts.class().Priority] && at > now && at >= w.roomEnds(now, p)
}

// outOfRoom refuses w for lack of room. A call could leave at the given time.
func (w *waiter) outOfRoom(now meter.Time, p *path, at meter.Time) *Error {
	waitedFor := describeHold(w.heldBy.String(), w.heldWidth.String())
	w.heldBy, w.heldWidth = byRoom, 0
	why := p.refusal(ErrTooLate, SettingDeadline, "less "+w.room(now, p).Round(time.Millisecond).String()+" for the answer")
	why.HeldBy, why.RetryAfter = w.heldBy.String(), p.retryAfter(now, at)
	w.blameOutage(now, p, why)
	if why.HeldBy == HeldByRoom && waitedFor != "" {
		why.detail = "it had to wait for " + waitedFor
	}
	return why
}
