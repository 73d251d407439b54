package queue

import (
	"time"

	"github.com/sluice/sluice/internal/concurrency"
	"github.com/sluice/sluice/internal/meter"
	"github.com/sluice/sluice/internal/outage"
	"github.com/sluice/sluice/internal/pace"
	"github.com/sluice/sluice/internal/quota"
)

// A departure records what one try at a call was charged as it left. It is all that a Receipt
// keeps, so it has whatever Settle or a late throttle needs.
type departure struct {
	queue                 *hostQueue
	route, overall, total *gate // any may be nil
	sentAt                meter.Time
	charge                meter.Charge
	grants                grants
	paceStamp             pace.Stamp

	history outage.History // of its call, as it left
	heldBy  cause
	isRetry bool
}

// An attempt is a departure, with what the guesses need to know at its answer.
type attempt struct {
	departure

	id       Identity       // if identified is set
	tracker  *quota.Tracker // the one that was told of the attempt, if any
	mark     quota.Mark
	slot     *concurrency.Limit // the learned limit that counts it, if any
	inFlight int64              // its queue's calls in flight as it left
	endpoint uint32             // as in waiter

	outageStamp outage.Stamp
	testsOutage bool // and so it does not count against MaxAttempts

	heldWidth   width
	sampling    sampling
	identified  bool
	isLateRetry bool // it is the call's third, or a later one
	isTest      bool // it tests a pause or a hold
	watched     bool // its answer is to be timed and searched for quotas
	hasSlot     bool // it counts against a bound on calls in flight
	mayHangUp   bool // as in waiter
}

// A success that is not reported is timed only if it is watched. Until an answer has something
// to teach, one in each watchEvery is, after a burst. That spares Queue.Do a second lock.
const (
	watchEvery = 100 * time.Microsecond
	watchBurst = 256 * watchEvery
)

// charge spends a.charge at every gate at once, and fills in the rest of a. since is
// as for meter.Meter.Spend.
func (q *hostQueue) charge(now, since meter.Time, p *path, isRetry bool, a *attempt) {
	a.queue, a.route, a.overall, a.total, a.sentAt = q, p[routeLevel], p[overallLevel], p[totalLevel], now
	a.isRetry = isRetry
	for l := routeLevel; l < levels; l++ {
		g := p[l]
		if g == nil {
			continue
		}
		isProbe := g.spend(now, since, a.charge)
		a.isTest = a.isTest || isProbe
		a.hasSlot = a.hasSlot || g.maxInFlight.Load() > 0
	}
	a.inFlight = q.gate.inFlight()
	q.traffic.Add(now, a.charge.Cost)
	if q.hasGuesses() {
		q.tellGuesses(now, since, a)
	}
	if q.watchedTo < now+watchBurst {
		q.watchedTo, a.watched = max(q.watchedTo, now)+watchEvery, true
	}
	a.watched = a.watched || a.isTest || a.mayHangUp && q.gate.waiting() > 1
	q.lastSent = now
	if isRetry {
		q.counts.Retries++
	}
}

// release charges w and lets it go, or a sample in its place. due is when the timer should have fired.
func (q *hostQueue) release(now, due meter.Time, w *waiter, p *path, granted grants) {
	e := endings.Get().(*ending)
	e.policy = q.policy
	a := &e.attempt
	if sample := q.sampleFor(now, w, p); sample != nil {
		a.sampling = sample.samplingFor(w)
		w, p = sample, new(sample.path())
	}
	a.charge, a.heldBy, a.heldWidth, a.grants = w.Charge(), w.heldBy, w.heldWidth, granted
	a.history = w.history
	a.endpoint, a.mayHangUp = w.endpoint, w.mayHangUp
	if q.hasGuesses() {
		a.id = w.identity(p)
	}
	q.charge(now, max(due, w.Arrival), p, w.Retry, a)
	for _, g := range p {
		if g == nil {
			continue
		}
		g.waits.Serve(&w.Entry)
		priority := w.opts.class().Priority
		g.waits.leftAt[priority] = now
		if !a.isTest {
			g.waits.movedAt[priority] = now
		}
	}
	q.group.Load().remove(w)
	w.wake(e)
}

// settle corrects what a was charged by delta, in which a refund is negative.
func (a *departure) settle(now meter.Time, delta meter.Charge) {
	q := a.queue
	q.gate.meter.Settle(now, a.sentAt, delta)
	if a.route != nil {
		a.route.meter.Settle(now, a.sentAt, delta)
	}
	if a.total == q.group.Load().root {
		a.total.meter.Settle(now, a.sentAt, delta)
	}
	if o := q.overallQueue(a.overall); o != nil {
		o.gate.meter.Settle(now, a.sentAt, delta)
	}
	if q.store != nil {
		q.store.settle(now, a, delta)
		q.markAll() // the store's forecast for any route may have changed
		return
	}
	for _, g := range [...]*gate{a.route, &q.gate, q.overallGate()} {
		g.mark()
	}
}

// undo gives back the whole charge of an attempt that will not be sent after all.
func (a *attempt) undo(now meter.Time, isRetry bool) {
	q := a.queue
	a.endProbe(false)
	a.settle(now, a.charge.Negated())
	unsent := Outcome{Result: ResultNotSent, Err: errNoAnswer}
	q.learnQuotas(now, a, &unsent, nil)
	q.passed(now, a, &unsent)
	q.untellHealth(now, a)
	q.learnConcurrency(now, a, concurrency.Ignored)
	f := a.flight()
	f.count()
	if f.leased {
		q.store.freed(now, f)
	}
	q.markAll()
	q.counts.Sent--
	if isRetry {
		q.counts.Retries--
	}
}

// endProbe lets other calls follow, if a was the first after a pause. If a was not sent
// after all, the next call is the probe.
func (a *attempt) endProbe(sent bool) {
	for _, g := range [...]*gate{a.route, &a.queue.gate} {
		if g != nil && g.probeUntil == a.sentAt+probeTimeout {
			g.probeUntil, g.needsProbe = 0, !sent
			a.queue.markAll()
		}
	}
}
