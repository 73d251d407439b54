package queue

import (
	"context"
	"time"

	"github.com/sluice/sluice/internal/sched"
)

// Priority orders waiting calls. A higher one always goes first, so Low may starve.
type Priority int

// The priorities. Normal is the default.
const (
	Low Priority = iota - 1
	Normal
	High
)

// WithPriority sets the priority of calls made with the context. A full queue
// makes room for a call by refusing one of a lower priority.
func WithPriority(ctx context.Context, p Priority) context.Context {
	return sched.WithOptions(ctx, func(o *sched.Options) { o.Priority = int8(min(max(p, Low), High)) })
}

// WithTenant names whom calls are made for. Tenants of one priority share an
// allowance equally, by cost and units, and a full queue makes room for a small
// tenant at the expense of the largest. Calls with no tenant count as one.
func WithTenant(ctx context.Context, name string) context.Context {
	return sched.WithOptions(ctx, func(o *sched.Options) { o.Tenant = name })
}

// WithCost makes each call count as n calls, whatever its route says. The default
// is 1. A cost that is negative or can never fit is refused with [ErrCost].
func WithCost(ctx context.Context, n int) context.Context {
	return sched.WithOptions(ctx, func(o *sched.Options) { o.Charge.Cost, o.HasCost = int64(n), true })
}

// WithUnits estimates how much of a unit each call spends, for limits made with
// [throttle.Limit.Of]. The estimate stands unless [Receipt.Settle] corrects it.
func WithUnits(ctx context.Context, unit string, n int) context.Context {
	if unit == "" {
		return WithCost(ctx, n)
	}
	return sched.WithOptions(ctx, func(o *sched.Options) { o.Charge = o.Charge.With(unit, int64(n)) })
}

// WithMaxWait replaces the queue's MaxWait for calls made with the context.
// Unlike a deadline it never cuts a call that has left, such as a long stream.
// Zero means the queue's own, and a negative d means [NoWait].
func WithMaxWait(ctx context.Context, d time.Duration) context.Context {
	return sched.WithOptions(ctx, func(o *sched.Options) { o.MaxWait = max(d, NoWait) })
}
