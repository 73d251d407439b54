// Package queue holds calls to a downstream until its allowance lets them go.
//
// Wrap any call in [Queue.Do]. For HTTP use package transport, which puts a queue
// in front of each host. Both read a call's priority, tenant and cost from its
// context, and both refuse with an [*Error].
//
// Allowance is spent when a call leaves, so a caller who hangs up costs nothing.
// Calls leave by priority, then tenants in turn, then first in, first out. A call
// that cannot leave in time is refused as soon as that is known.
package queue

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/sluice/sluice/internal/meter"
	"github.com/sluice/sluice/internal/sched"
	"github.com/sluice/sluice/throttle"
)

// Special values of MaxWait.
const (
	// NoWait means now or [ErrTooLate], and no delayed retry. A round trip to a
	// store is not a wait.
	NoWait time.Duration = sched.NoWait
	// Forever leaves only the context's deadline to bound a wait.
	Forever time.Duration = sched.Forever
)

// Config describes a [Queue]. The zero Config limits nothing until a call
// returns [Throttled].
type Config struct {
	// Limit is the allowance. Zero means none.
	Limit throttle.Limit
	// Capacity bounds the calls that wait, plus, under a leaky limit, the one
	// whose interval is still running. Zero means 10,000.
	Capacity int
	// MaxInFlight bounds the calls that run at once. Zero means no bound.
	MaxInFlight int
	// MaxWait bounds how long a call waits. It never cuts one that has left.
	// Zero means 90 s. See also [NoWait] and [Forever].
	MaxWait time.Duration
	// MaxPause bounds a pause, after which one call may test the downstream.
	// Zero means ten minutes.
	MaxPause time.Duration
	// NoLearning keeps [Throttled] from lowering the pace. Pauses still apply.
	NoLearning bool

	// Name stands for the downstream in errors and events, and names its
	// allowance in the Store. Empty means "queue".
	Name string
	// Store shares the limit and pauses with other queues of the same Name, in
	// any process. Nil keeps them in memory.
	Store throttle.Store
	// OnEvent is told what the queue does. See [Event].
	OnEvent func(context.Context, Event)
}

// A Queue paces calls to one downstream. It is safe for concurrent use, and has
// no goroutine or timer while nobody waits.
type Queue struct {
	set    *sched.Set
	queue  *sched.Queue
	name   string
	stored bool
}

// New returns a Queue, or an error that names the bad setting and its mend.
func New(cfg Config) (*Queue, error) {
	q := &Queue{name: cmp.Or(cfg.Name, "queue"), stored: cfg.Store != nil}
	settings, err := q.settings(cfg)
	if err != nil {
		return nil, err
	}
	hooks := sched.Hooks{Store: cfg.Store, Refusal: func(r *sched.Refusal) error { return (*Error)(r) }}
	if cfg.OnEvent != nil {
		hooks.OnEvent = func(ctx context.Context, e sched.Event) { cfg.OnEvent(ctx, Event(e)) }
	}
	q.set = sched.NewSet(hooks, settings)
	if q.queue, err = q.set.Open(context.Background(), sched.Place{}, ""); err != nil {
		return nil, err
	}
	return q, nil
}

func (q *Queue) settings(cfg Config) (*sched.Settings, error) {
	p := &sched.Policy{
		Bounds:  sched.Bounds{Limit: meter.Limit(cfg.Limit), Capacity: cfg.Capacity, MaxInFlight: cfg.MaxInFlight},
		Pattern: q.name, MaxWait: cfg.MaxWait, MaxPause: cfg.MaxPause, NoLearning: cfg.NoLearning,
	}
	if err := p.Validate(q.stored); err != nil {
		return nil, fmt.Errorf("sluice: %s: %w", q.name, err)
	}
	return &sched.Settings{Resolve: func(sched.Place) (string, *sched.Policy) { return q.name, p }}, nil
}

// Do waits until the allowance lets call go, runs it once on this goroutine, and
// returns its error. If call does not run, Do returns an [*Error], or the
// context's error if the caller hung up.
func (q *Queue) Do(ctx context.Context, call func(context.Context) error) error {
	c := sched.Call{Queue: q.queue, Options: sched.OptionsOf(ctx)}
	defer c.Finish()
	if err := c.Admit(ctx); err != nil {
		return err
	}
	err := call(ctx)
	if err == nil && !c.Watched() {
		c.Succeeded()
		return nil
	}
	answer := sched.Answer{Acted: true, Heard: ctx.Err() == nil}
	if t, ok := errors.AsType[*throttled](err); ok {
		answer = sched.Answer{Heard: true, Slow: sched.SlowQueue, After: max(t.after, 0)}
		if err == error(t) { //nolint:errorlint // one that is wrapped is returned as it is
			err = t.err
		}
	}
	c.Answered(ctx, &answer)
	return err
}

// Throttled is for a call to return when its downstream has turned it away for
// going too fast. The queue pauses for the given time or, if that is zero, slows
// down. The call's units are refunded, it counts against no cap, and [Queue.Do] returns err with no retry.
func Throttled(err error, after time.Duration) error { return &throttled{err, after} }

type throttled struct {
	err   error
	after time.Duration
}

func (t *throttled) Unwrap() error { return t.err }

func (t *throttled) Error() string {
	if t.err == nil {
		return "throttled"
	}
	return t.err.Error()
}

// Update changes the settings, for calls that already wait too: any that no
// longer fit are refused. It keeps debts and pauses, and grants no fresh burst.
// Name, Store and OnEvent stay as New set them. On an error nothing changes.
func (q *Queue) Update(cfg Config) error {
	if cfg.Store != nil && !q.stored {
		return errors.New("sluice: Store cannot be added by Update; give it to New")
	}
	settings, err := q.settings(cfg)
	if err != nil {
		return err
	}
	return q.set.Update(settings, func() {})
}

// Shutdown refuses new calls with [ErrClosed], and returns nil once all that
// were waiting have left. If ctx ends first, it refuses the rest and returns
// ctx's error. It neither cancels nor waits for calls that are running.
func (q *Queue) Shutdown(ctx context.Context) error { return q.set.Shutdown(ctx) }

// Stats returns a snapshot of the queue.
func (q *Queue) Stats() Stats { return Stats(q.set.Stats()[q.name]) }
