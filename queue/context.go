package queue

import (
	"context"
	"fmt"
	"time"

	"github.com/sluice/sluice/internal/fair"
	"github.com/sluice/sluice/internal/meter"
)

// Priority orders waiting calls. A higher one always goes first, so Low may starve.
type Priority int

// The priorities. Normal is the default.
const (
	Low Priority = iota - 1
	Normal
	High
)

// String returns "low", "normal" or "high". Any priority above High counts as that, and likewise below Low.
func (p Priority) String() string {
	return [...]string{"low", "normal", "high"}[min(max(p, Low), High)-Low]
}

// WithPriority sets the priority of calls made with the context. A full queue
// makes room for a call by refusing one of a lower priority.
func WithPriority(ctx context.Context, p Priority) context.Context {
	return withOptions(ctx, func(o *options) { o.priority = int8(min(max(p, Low), High)) })
}

// WithTenant names whom calls are made for. Tenants of one priority share an
// allowance equally, by cost and units, and a full queue makes room for a small
// tenant at the expense of the largest. Calls with no tenant count as one.
func WithTenant(ctx context.Context, name string) context.Context {
	return withOptions(ctx, func(o *options) { o.tenant = name })
}

// WithCost makes each call count as n calls, whatever its route says. The default
// is 1. A cost that is negative or can never fit is refused with [ErrCost].
func WithCost(ctx context.Context, n int) context.Context {
	return withOptions(ctx, func(o *options) { o.charge.Cost, o.hasCost = int64(n), true })
}

// WithUnits estimates how much of a unit each call spends, for limits made with
// [throttle.Limit.Of]. The estimate stands unless [Receipt.Settle] corrects it.
// A host ignores units that it does not count, but refuses with [ErrCost] one that differs
// from its cap's only in case, punctuation or a final s. See also [EventUnknownUnit].
func WithUnits(ctx context.Context, unit string, n int) context.Context {
	if unit == "" {
		return WithCost(ctx, n)
	}
	return withOptions(ctx, func(o *options) { o.charge = o.charge.With(unit, int64(n)) })
}

// WithMaxWait replaces the queue's MaxWait for calls made with the context.
// Unlike a deadline it never cuts a call that has left, such as a long stream.
// Zero means the queue's own, and a negative d means [NoWait].
func WithMaxWait(ctx context.Context, d time.Duration) context.Context {
	return withOptions(ctx, func(o *options) { o.maxWait = max(d, NoWait) })
}

// WithKey sets the key whose allowance calls made with the context spend, as
// transport.WithKey explains. A [Queue] has one allowance, and ignores it.
func WithKey(ctx context.Context, key string) context.Context {
	return withOptions(ctx, func(o *options) { o.key, o.hasKey = key, true })
}

// options are what a context says about a call. They do not change once shared.
type options struct {
	priority     int8
	hasCost      bool
	hasKey       bool
	imagined     bool // the call is only forecast, and so cannot test a guess
	hasRouteCost bool // in a waiter's copy, the charge has its route's cost
	tenant       string
	key          string
	charge       meter.Charge
	maxWait      time.Duration
	receipt      *Receipt
	to           *Destination // in a waiter's copy, where it goes if its queue was opened for another port or spelling
}

type optionsKey struct{}

var noOptions options

// optionsOf returns ctx's options, never nil.
func optionsOf(ctx context.Context) *options {
	if o, ok := ctx.Value(optionsKey{}).(*options); ok {
		return o
	}
	return &noOptions
}

// withOptions returns a context that has ctx's options as change leaves them. All
// options live under one key, so that a call walks the chain of contexts once.
func withOptions(ctx context.Context, change func(*options)) context.Context {
	c := &optionsContext{ctx, *optionsOf(ctx)}
	change(&c.opts)
	return c
}

// An optionsContext is context.WithValue in one allocation. Printed, it shows no key.
type optionsContext struct {
	context.Context
	opts options
}

func (c *optionsContext) Value(key any) any {
	if key == (optionsKey{}) {
		return &c.opts
	}
	return c.Context.Value(key)
}

func (c *optionsContext) String() string { return fmt.Sprint(c.Context) + ".WithSluiceOptions" }

// withEstimate returns o with those of the units that it lacks.
func (o *options) withEstimate(units map[string]int) *options {
	if len(units) == 0 {
		return o
	}
	estimated := *o
	estimated.charge = o.charge.WithDefaults(units)
	return &estimated
}

// costOn returns the cost of a call with these options on a route, which may be nil.
func (o *options) costOn(r *Route) int64 {
	switch {
	case o.hasCost:
		return o.charge.Cost
	case r != nil:
		return int64(r.Cost)
	}
	return 1
}

func (o *options) class() fair.Class {
	return fair.Class{Priority: int(o.priority) - int(Low), Tenant: o.tenant}
}
