package sched

import (
	"context"
	"fmt"
	"time"

	"github.com/sluice/sluice/internal/meter"
)

// Options are what a context says about a call. They do not change once shared.
type Options struct {
	Priority int8 // -1, 0 or 1
	HasCost  bool
	HasKey   bool
	Tenant   string
	Key      string
	Charge   meter.Charge
	MaxWait  time.Duration
	Receipt  *Receipt
}

type optionsKey struct{}

var noOptions Options

// OptionsOf returns ctx's options, never nil.
func OptionsOf(ctx context.Context) *Options {
	if o, ok := ctx.Value(optionsKey{}).(*Options); ok {
		return o
	}
	return &noOptions
}

// WithOptions returns a context that has ctx's options as change leaves them.
// All options live under one key, so that a call looks up the chain once.
func WithOptions(ctx context.Context, change func(*Options)) context.Context {
	c := &optionsCtx{ctx, *OptionsOf(ctx)}
	change(&c.opts)
	return c
}

// An optionsCtx is context.WithValue in one allocation. Printed, it shows no key.
type optionsCtx struct {
	context.Context
	opts Options
}

func (c *optionsCtx) Value(key any) any {
	if key == (optionsKey{}) {
		return &c.opts
	}
	return c.Context.Value(key)
}

func (c *optionsCtx) String() string { return fmt.Sprint(c.Context) + ".WithSluiceOptions" }

// costOn returns the cost of a call with these options on a route, which may be nil.
func (o *Options) costOn(r *Route) int64 {
	switch {
	case o.HasCost:
		return o.Charge.Cost
	case r != nil:
		return r.Cost
	}
	return 1
}

// priorities is how many there are, and rank numbers them from the lowest.
const priorities = 3

func (o *Options) rank() int { return int(o.Priority) + 1 }
