package queue

import (
	"context"
	"time"

	"github.com/sluice/sluice/internal/meter"
	"github.com/sluice/sluice/internal/retry"
)

// A Call is one request's way through an [Engine], over one attempt or more. Set its
// exported fields, defer [Call.Finish], and pass it to [Engine.Run]. It belongs to one
// goroutine, and can stay on that one's stack.
type Call struct {
	To Destination
	// Request is the protocol's own request, for the funcs of Policy and EngineConfig.
	// The engine is done with it after Finish, unless a [Receipt] records the call.
	Request any
	// Cancel ends a wait as the context does. It may be nil.
	Cancel <-chan struct{}
	// Closed does too, but stands for the end of a connection, and not for a caller who hangs up.
	Closed <-chan struct{}
	// Follows is set if the call is a later hop of a redirect.
	Follows *Redirect

	opts   *options
	queue  *hostQueue
	policy *Policy
	route  *Route // matched under policy
	host   string
	stray  *strayUnit // to be reported as the call leaves

	arrival   meter.Time
	firstSent meter.Time
	movedAt   meter.Time // when its queue last moved
	seq       int64
	attempts  int           // how many have left
	lostRaces int           // see forgiveLostRace
	raceWait  time.Duration // the longest backoff after the latest of those
	early     earlyAttempts
	backoff   retry.State
	notBefore meter.Time // for the next attempt
	spreadTo  meter.Time // the same, for as long as no other call passes
	failures  failures

	attempt    attempt // the latest
	outcome    Outcome // its outcome, once that is reported
	bill       *bill   // its bill, if the call is tracked
	acted      bool    // some attempt may have been acted on
	hasWaited  bool    // in a queue that an Update has since left to another port
	unreported bool
	inFlight   bool
}

// Run makes the call's attempts: it waits for the queue, calls send, reports the
// outcome, and goes round again if the outcome and the retry rules allow.
//
// send makes one attempt, and calls [Call.Report]. It returns an error only if it could not
// even begin, and the attempt's charge is
// then given back. keep, which may be nil, is called once a retry is due. It lets go
// of the attempt's answer, or returns false to have that answer stand.
//
// Run returns nil if the last attempt's answer stands. Otherwise a further attempt could
// not be made, and it returns an [*Error], the context's error, or send's.
func (e *Engine) Run(ctx context.Context, c *Call, send func() error, keep func() bool) error {
	c.opts = optionsOf(ctx)
	if c.Follows != nil {
		c.opts.receipt.expose() // the hop before this one was answered
		defer c.endHop(ctx)
	}
	if c.queue == nil {
		if err := e.findQueue(ctx, c); err != nil {
			return err
		}
	}
	if c.Follows != nil {
		c.takeOver(ctx)
	}
	for {
		if err := c.admit(ctx); err != nil {
			return err
		}
		err := send()
		if err != nil {
			c.giveBack()
			return err
		}
		if c.unreported && c.Watched() {
			c.Report(ctx, Outcome{}, nil)
		}
		c.unreported, c.acted = false, c.acted || c.outcome.acted()
		if !c.outcome.Retry {
			return nil
		}
		wait, ok := c.planRetry(ctx, &c.outcome)
		if !ok || keep != nil && !keep() {
			return nil
		}
		c.Finish()
		c.emit(ctx, Event{Kind: EventRetry, Wait: wait, Status: c.outcome.Status, Err: c.outcome.plainErr()})
		c.outcome = Outcome{}
	}
}

// deadline returns ctx's deadline, or meter.Never.
func (e *Engine) deadline(ctx context.Context) meter.Time {
	at, ok := ctx.Deadline()
	if !ok {
		return meter.Never
	}
	return at.Sub(e.epoch)
}

// giveBack undoes an attempt that was admitted but cannot be sent.
func (c *Call) giveBack() {
	c.unreported, c.inFlight = false, false
	c.attempts--
	c.opts.receipt.cleared(false)
	c.attempt.charge.Units = c.takeUnits()
	gr, now := c.queue.lock()
	c.attempt.undo(now, c.attempts > 0)
	c.queue.flush(now)
	gr.unlock(now)
}

// Finish ends the last attempt, and frees its slot unless [Call.HandOver] has moved
// that. An attempt with no outcome, as after a panic, counts as failed. Finish may be
// called more than once.
func (c *Call) Finish() {
	if c.unreported {
		c.Report(context.Background(), Outcome{Result: ResultFailed, Err: errNoAnswer}, nil)
	}
	if c.inFlight {
		c.inFlight = false
		c.attempt.flight().end()
	}
}

// An Attempt is what a protocol may need to know to send one attempt of a [Call].
type Attempt struct {
	// Number counts from 1. Counted leaves out the attempts that MaxAttempts does not count, such
	// as the tests of an outage.
	Number, Counted int
	// An Update may have changed Policy and Route since the attempt before. Route may be nil.
	Policy *Policy
	Route  *Route
	// Layout is that of an earlier Outcome, if the attempt spends the same quotas and they are far
	// from spent. The protocol may then try [Call.ReportCounts]. Otherwise it is zero.
	Layout uint64

	// Capped means that the attempt counts against a cap. It must then reach the downstream once at most.
	Capped bool
	// Tracked means that a [Receipt] records the call. It is then worth some cost to tell
	// [ResultNotSent] from [ResultFailed].
	Tracked bool
	// HoldsSlot means that the attempt counts against MaxInFlight or an InFlight limit. See [Call.HandOver].
	HoldsSlot bool
}

// Attempt describes the latest attempt to have left. It returns the zero Attempt if none has.
func (c *Call) Attempt() Attempt {
	if c.attempts == 0 {
		return Attempt{}
	}
	return Attempt{
		Number: c.attempts, Counted: c.attemptsUsed(), Policy: c.policy, Route: c.route, Layout: c.attempt.mark.Layout,
		Capped: c.attempt.grants.capped, Tracked: c.opts.receipt != nil, HoldsSlot: c.holdsSlot(),
	}
}

// Watched reports whether the engine wants the quotas of the attempt's answer even if
// that is a plain success. If not, the protocol can save itself reading them.
func (c *Call) Watched() bool { return c.attempt.watched || c.queue.learning.Load() }

// emit completes an event and gives it to the user's hook. No lock may be held.
func (c *Call) emit(ctx context.Context, event Event) {
	e := c.queue.engine
	if e.onEvent == nil {
		return
	}
	for len(e.news) > 0 {
		if news, ok := e.nextNews(); ok {
			e.onEvent(ctx, news)
		}
	}
	event.Host, event.Pattern, event.Route, event.Attempt = c.host, c.policy.Pattern, c.route.name(), c.attempts
	event.Priority = Priority(c.opts.priority)
	e.onEvent(ctx, event)
}
