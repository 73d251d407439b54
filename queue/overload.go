package queue

import (
	"context"
	"errors"

	"github.com/sluice/sluice/internal/concurrency"
	"github.com/sluice/sluice/internal/meter"
	"github.com/sluice/sluice/internal/outage"
)

// This file joins the learned concurrency limit to a queue. A queue has a controller from
// its first loss until that has been forgotten. Otherwise it keeps only a baseline.

// concurrencyLimit returns the limit that covers a call, or nil. An open breaker takes over from
// the limit, so that its tests can go and its refusals say that the downstream is down.
func (q *hostQueue) concurrencyLimit(now, leaveBy meter.Time, id Identity) *concurrency.Limit {
	if q.overload == nil {
		return nil
	}
	l := q.overload.Find(now, id.whole())
	if l != nil && q.health != nil && q.health.IsTest(now, outage.Call{Call: id.whole(), TimeLeft: leaveBy - now}) {
		return nil
	}
	return l
}

// concurrencyLimit returns the limit that holds calls at g, which may be nil, or nil if none does.
func (g *gate) concurrencyLimit() *concurrency.Limit {
	if g == nil || g.guesses == nil {
		return nil
	}
	return g.guesses.concurrency
}

// learnedConcurrency returns the size of the limit that is in force, or zero.
func (q *hostQueue) learnedConcurrency(now meter.Time) int {
	if q.overload == nil || q.overload.Limit(now) == nil {
		return 0
	}
	return q.overload.Limit(now).Size()
}

// loadResult says what an outcome shows of the downstream's load. ended is the context's error.
func (a *attempt) loadResult(now meter.Time, o *Outcome, ended error) concurrency.Result {
	switch {
	case o.Result == ResultDone:
		return concurrency.Succeeded
	case o.Result == ResultThrottled || o.Slow || errors.Is(o.Err, errNoAnswer):
		return concurrency.Ignored
	case o.Err != nil && ended != nil:
		return a.queue.baseline.HungUp(now-a.sentAt, errors.Is(ended, context.DeadlineExceeded))
	}
	return concurrency.Failed
}

// learnConcurrency takes an attempt's result. It reports whether that has cut or lifted the limit.
func (q *hostQueue) learnConcurrency(now meter.Time, a *attempt, result concurrency.Result) (changed bool) {
	if q.overload == nil && result.IsLoss() && !q.policy.NoLearning {
		q.overload = new(concurrency.Controller)
	}
	if q.overload == nil || !a.identified {
		return false
	}
	l := q.overload.Limit(now)
	wasFull := l != nil && l.ReadyAt(now, 0) > now
	outcome := concurrency.Outcome{Call: a.id.whole(), SentAt: a.sentAt, Result: result, Slot: a.slot, InFlight: int(a.inFlight)}
	changed = q.overload.Answered(now, outcome, &q.baseline)
	if wasFull {
		for key, g := range q.guessGates {
			if key.concurrency == l {
				g.mark()
			}
		}
	}
	if now >= q.overload.Expires() {
		q.overload = nil
	}
	return changed
}

// setsPaceAside reports whether a call's pace was learned from 503s that a limit now explains.
// A pace that began in an overload would keep the downstream idle long after it. The pace
// applies again if the limit proves useless.
func (q *hostQueue) setsPaceAside(now meter.Time, id Identity) bool {
	return q.overload != nil && q.throttles != nil && q.overload.Explains(now, id.whole()) && q.throttles.paces.TakesBusy(now, q.scopes(id))
}

// concurrencyEvent reports the limit as it is now.
func (q *hostQueue) concurrencyEvent(now meter.Time) Event {
	event := Event{Kind: EventConcurrency, LearnedConcurrency: q.learnedConcurrency(now)}
	if event.LearnedConcurrency > 0 {
		event.Scope = q.overload.Width().String()
	}
	return event
}
