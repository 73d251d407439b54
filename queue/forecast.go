package queue

import (
	"context"
	"time"

	"github.com/sluice/sluice/internal/meter"
)

// This file tells a caller how long a call would wait. It puts an imagined waiter through
// the checks of admission, and has it join no gate.

// Forecast returns how long c would wait if it were passed to [Engine.Run] now, or the error
// that it would be refused with. It is as transport.Transport.Forecast describes. c needs no
// [Call.Finish], and must not be used again.
func (e *Engine) Forecast(ctx context.Context, c *Call) (time.Duration, error) {
	err := ctx.Err()
	if err != nil {
		return 0, err
	}
	deliveries{e.checkPauses()}.wait(ctx)
	c.opts = new(*optionsOf(ctx))
	c.opts.imagined = true
	var id queueID
	id.name, c.policy = e.settings.Load().Resolve(c.To)
	id.key = c.describe()
	c.queue = e.find(id)
	if c.queue == nil {
		c.queue, err = e.standIn(c.To, id, c.policy)
		if err != nil {
			return 0, err
		}
	}
	if e.slots.mayHoldAny.Load() {
		e.slots.watch() // or the slot of an abandoned response would seem to be taken
	}

	shared, err := c.readStore(ctx)
	if err != nil {
		return 0, err
	}
	gr, now := c.queue.lock()
	defer gr.unlock(now)
	gr.dispatch(now) // what is due goes first
	w, p := c.imagine(ctx, now)
	at, why := gr.foresee(now, w, &p, shared)
	if why != nil {
		return 0, why
	}
	return at - now, nil
}

// standIn returns a queue like the one that a first call would make. The engine does not keep it.
func (e *Engine) standIn(to Destination, id queueID, p *Policy) (*hostQueue, error) {
	limit, err := p.limitFor(id.key, e.link != nil)
	if err != nil {
		return nil, err
	}
	q := &hostQueue{engine: e, to: to, name: id.name, key: id.key}
	e.mu.Lock()
	defer e.mu.Unlock()
	now := e.now()
	why := e.roomFor(now, q, p, limit)
	if why != nil {
		return nil, why
	}
	q.overall = e.overalls[id.name]
	if overall := meter.Unbox(p.Overall); q.overall == nil && !overall.IsZero() {
		q.overall = e.newOverall(id.name)
		q.overall.setOverallPolicy(now, p, overall)
	}
	q.setUp(now, p, limit)
	return q, nil
}

// imagine returns the waiter that the call would be if it arrived now, and its path. It needs the queue's lock.
func (c *Call) imagine(ctx context.Context, now meter.Time) (*waiter, path) {
	q := c.queue
	c.setPolicy(q.policy)
	c.arrival, c.movedAt, c.seq = now, now, q.engine.seq.Load()+1
	c.attempt.charge.Cost = c.opts.costOn(c.route)
	w, p := c.newWaiter(ctx, now), q.path(now, c.route)
	w.setApartIfBrief(&p)

	// This is addGuessGate, but it keeps no gate, and does not begin the ramp.
	var key guessKey
	if q.hasGuesses() {
		key = q.guessesOn(now, w.aimsFor(now, &p), w.identity(&p), 0, p[routeLevel])
	}
	key.ramp = key == guessKey{} && q.ramp.IsOn(now) && q.takesRamp(now, w, &p)
	p[guessLevel] = q.peekGuessGate(key)
	return w, p
}

// peekGuessGate returns the gate of the given guesses, or nil if there are none. The queue does not keep a new one.
func (q *hostQueue) peekGuessGate(key guessKey) *gate {
	if g := q.guessGates[key]; g != nil || key == (guessKey{}) {
		return g
	}
	return q.newGuessGate(key)
}

// limitsBehindBreaker returns the gate of the learned limits that w will meet once the
// breaker that holds it opens, or nil.
func (w *waiter) limitsBehindBreaker(now meter.Time, p *path) *gate {
	q, g := p.queue(), p[guessLevel]
	if g == nil || g.guesses.door == nil && !g.guesses.outage.IsSet() {
		return nil
	}
	return q.peekGuessGate(q.limitsOn(now, w.aimsFor(now, p), w.identity(p), p[routeLevel]))
}

// foresee returns when an imagined waiter can be expected to leave, or why it would be refused.
func (gr *group) foresee(now meter.Time, w *waiter, p *path, shared readings) (meter.Time, *Error) {
	why := p.barred(w.Charge())
	if why == nil {
		why = shared.refusal(now, gr, w, p)
	}
	if why != nil {
		return 0, why
	}
	f := gr.forecast(now, w, p, totalLevel)
	shared.addPauses(now, w, p, &f)
	why = w.check(now, &f, p, totalLevel, true)
	if why != nil {
		return 0, why
	}

	// Admission refuses only for what is sure. A caller who has a choice needs the likely waits too.
	at := f.at
	for _, g := range append(p[:], w.limitsBehindBreaker(now, p)) {
		if g == nil {
			continue
		}
		ahead := gr.ahead(w, g)
		likely, by := g.likelyAt(now, w, p, ahead)
		isHeld := likely > now && by != byQuota // an untested quota lets a call go sooner than refuse it
		if isHeld && (w.noWait || by == byOutage && likely >= w.leaveBy(p)) {
			w.heldBy, w.heldWidth = by, g.widthOf(by)
			return 0, w.tooLate(now, p, likely)
		}
		at = max(at, likely, meter.Add(now, shared[g].RateWait(ahead, w.Charge())))
	}
	return at, nil
}

// likelyAt returns when w will probably pass g behind a backlog, and what holds it until
// then. Where that depends on answers, it expects them to take their usual time.
func (g *gate) likelyAt(now meter.Time, w *waiter, p *path, ahead meter.Charge) (meter.Time, cause) {
	calls := min(ahead.Cost, int64(g.waiting()))
	at, by := g.readyAt(now, &query{own: w.Charge(), ahead: ahead, callsAhead: calls})
	if at != meter.Never && by != byConcurrency {
		return at, by
	}
	slots := g.maxInFlight.Load()
	rounds := int64(1)
	if by == byConcurrency {
		rounds += calls / int64(max(1, g.queue.learnedConcurrency(now)))
	} else if slots > 0 {
		rounds = max(1, (g.inFlight()+calls)/slots)
	}
	return min(at, now+time.Duration(rounds)*p.retryAfter(now, meter.Never)), by
}
