// Package queue holds calls to a downstream until its allowance lets them go.
//
// Wrap any call in [Queue.Do]. For HTTP use package transport, which puts a queue
// in front of each host. Both read a call's priority, tenant and cost from its
// context, and both refuse with an [*Error].
//
// Allowance is spent when a call leaves, so a caller who hangs up costs nothing.
// Calls leave by priority, then in fair shares among tenants, then first in, first out, unless
// most callers hang up while they wait. A call that cannot leave in time is refused as soon as that is known.
//
// Both run on an [Engine]. Most programs can ignore that type and those that it names:
// they are the way to add a protocol.
package queue

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"net"
	"time"

	"github.com/sluice/sluice/throttle"
)

// Special values of MaxWait.
const (
	// NoWait refuses a call with [ErrTooLate] unless it can leave at once, and allows no
	// retry that would have to wait. The call may still wait for a round trip to a store.
	NoWait time.Duration = -1
	// Forever leaves only the context's deadline to bound a wait.
	Forever time.Duration = math.MaxInt64
)

// Config describes a [Queue]. The zero Config limits nothing until a call
// returns [Throttled] or [Failed].
type Config struct {
	// Limit is the allowance. Zero means none.
	Limit throttle.Limit
	// Capacity bounds the calls that wait. Under a leaky limit, the last call that left
	// also counts, until the next one may leave. Zero means 10,000.
	Capacity int
	// MaxInFlight bounds the calls that run at once in this process. Zero means no bound.
	// To bound those of a whole fleet, add [throttle.InFlight] to Limit.
	MaxInFlight int
	// MaxWait bounds how long a call waits. It never cancels a call that has left.
	// With zero, a call waits until the queue has not moved for 90 s. See also
	// [NoWait] and [Forever].
	MaxWait time.Duration
	// MaxPause bounds how long the downstream can pause the queue. After that, one call
	// goes as a probe. It also bounds how long an outage makes calls wait.
	// Zero means ten minutes.
	MaxPause time.Duration
	// MaxAttempts bounds how often a call that returns [Failed] or [Throttled] is run.
	// Zero means 1, so that no call is repeated. If it is above 1, a run that tests an outage
	// is not counted, so a call may be run more often for as long as MaxWait lets it wait.
	MaxAttempts int
	// NoLearning keeps [Throttled] from lowering the pace, and failures from holding
	// calls. Pauses still apply.
	NoLearning bool

	// Name stands for the downstream in errors and events, and names its
	// allowance in the Store. Empty means "queue".
	Name string
	// Store shares the limit, priority and pauses with other queues of the same Name,
	// in any process. Nil keeps them in memory.
	Store throttle.Store
	// OnEvent is told what the queue does. See [Event].
	OnEvent func(context.Context, Event)
}

// A Queue paces calls to one downstream. It is safe for concurrent use, and has
// no goroutine or timer while nobody waits, except to keep a Store up to date.
type Queue struct {
	engine *Engine
	only   *hostQueue
	name   string
}

// New returns a Queue, or an error that says which setting is invalid and how to fix it.
func New(cfg Config) (*Queue, error) {
	q := &Queue{name: cmp.Or(cfg.Name, "queue")}
	engineConfig, err := q.engineConfig(cfg, cfg.Store != nil)
	if err != nil {
		return nil, err
	}
	q.engine = NewEngine(engineConfig)
	q.engine.forHosts = false
	q.only, err = q.engine.open(Destination{}, "", true)
	if err != nil {
		return nil, err
	}
	return q, nil
}

func (q *Queue) engineConfig(cfg Config, hasStore bool) (EngineConfig, error) {
	p := &Policy{
		Pattern: q.name, Limit: cfg.Limit, Capacity: cfg.Capacity, MaxInFlight: cfg.MaxInFlight,
		MaxWait: cfg.MaxWait, MaxPause: cfg.MaxPause, NoLearning: cfg.NoLearning, MaxAttempts: cmp.Or(cfg.MaxAttempts, 1),
		Key: func(any) string { return "" }, // one allowance, whatever the context's key
	}
	if err := p.Prepare(hasStore); err != nil {
		return EngineConfig{}, fmt.Errorf("sluice: %s: %w", q.name, err)
	}
	resolve := func(Destination) (string, *Policy) { return q.name, p }
	return EngineConfig{Resolve: resolve, Store: cfg.Store, OnEvent: cfg.OnEvent}, nil
}

// Do waits until the allowance lets call go, runs it on this goroutine, and returns its
// error. If that is from [Failed] or [Throttled], Do runs it again as far as MaxAttempts
// allows. It returns the error of the last run that may have been acted on, or else of the
// last throttle. If call does not run at all, Do returns an [*Error].
// If the caller hangs up during a wait, Do returns the context's error.
func (q *Queue) Do(ctx context.Context, call func(context.Context) error) error {
	c := Call{queue: q.only}
	defer c.Finish()
	var callErr error
	err := q.engine.Run(ctx, &c, func() error {
		err := call(ctx)
		if err == nil {
			callErr = nil
			return nil
		}
		var outcome Outcome
		err = judge(ctx, err, &outcome)
		if outcome.acted() || !c.acted { // a throttle must not hide a run that may have been acted on
			callErr = err
		}
		c.Report(ctx, outcome, nil)
		return nil
	}, nil)
	if err != nil && (c.attempts == 0 || errors.Is(err, context.Canceled)) {
		return err
	}
	return callErr
}

// judge sets the outcome of a call that returned err, and returns the error for its caller.
func judge(ctx context.Context, err error, o *Outcome) error {
	m, isMarked := errors.AsType[*marked](err)
	if isMarked && m.result != ResultDone {
		o.Result, o.Retry = m.result, true
	} else if ctx.Err() != nil {
		o.Result = ResultFailed
	}
	_, isNetwork := errors.AsType[*net.OpError](err)
	switch {
	case o.Result == ResultThrottled:
		o.Slow, o.OnQueue, o.After = true, true, max(m.after, 0)
	case o.Result == ResultFailed && (isNetwork || ctx.Err() != nil):
		o.Err = err // no answer came
	}
	if isMarked {
		return unmark(err)
	}
	return err
}

// unmark returns err in a form that means nothing to an enclosing Do. That one's call may
// have done other work, and must be neither repeated nor refunded for this one's sake.
func unmark(err error) error {
	m, isMarked := errors.AsType[*marked](err)
	switch {
	case !isMarked:
		return err
	case err == error(m): //nolint:errorlint // only an outermost mark can be taken off
		return unmark(m.err)
	}
	return &marked{err: err, result: ResultDone}
}

// Throttled is for a call to return when its downstream has turned it away for
// going too fast. The queue pauses for the given time or, if that is zero, slows
// down. The call's units are refunded, and it counts against no cap. [Queue.Do] returns
// err, unless MaxAttempts allows another attempt. The work has not been done, so a nil err
// is replaced by an error that says "throttled".
func Throttled(err error, after time.Duration) error {
	if err == nil {
		err = errThrottled
	}
	return &marked{err, ResultThrottled, after}
}

var errThrottled = errors.New("throttled")

// Failed is for a call to return when its downstream has failed, and the call is safe to
// repeat. When nearly every call fails, the rest wait while one at a time tests the
// downstream. [Queue.Do] returns err, unless MaxAttempts allows another attempt.
// Failed(nil) is nil.
func Failed(err error) error {
	if err == nil {
		return nil
	}
	return &marked{err: err, result: ResultFailed}
}

// A marked error tells Do what became of the attempt. A mark of ResultDone hides those inside it.
type marked struct {
	err    error
	result Result
	after  time.Duration
}

func (m *marked) Unwrap() error { return m.err }

func (m *marked) Error() string { return m.err.Error() }

// Update changes the settings. They also apply to calls that are already waiting, and
// any of those that no longer fit Capacity or MaxWait are refused. What has been spent
// stays spent, and pauses stay in force, so an Update never allows an extra burst.
// Name, Store and OnEvent stay as New set them. On an error nothing changes.
func (q *Queue) Update(cfg Config) error {
	if cfg.Store != nil && q.engine.link == nil {
		return errors.New("sluice: Store cannot be added by Update; give it to New")
	}
	engineConfig, err := q.engineConfig(cfg, q.engine.link != nil)
	if err != nil {
		return err
	}
	return q.engine.Update(engineConfig)
}

// Shutdown refuses new calls with [ErrClosed], and returns nil once all that
// were waiting have left. If ctx ends first, it refuses the rest and returns
// ctx's error. It neither cancels nor waits for calls that are running.
func (q *Queue) Shutdown(ctx context.Context) error { return q.engine.Shutdown(ctx) }

// Allowances returns what is left of each rule of the queue's Limit, and of its MaxInFlight.
// With a Store the Limit's figures are those of all processes. If the store fails, they
// are left out, and the error matches [ErrStore].
func (q *Queue) Allowances(ctx context.Context) ([]Allowance, error) { return q.engine.Allowances(ctx) }

// Stats returns a snapshot of the queue.
func (q *Queue) Stats() Stats { return q.engine.Stats()[q.name] }
