// Package throttle describes how much a downstream allows.
//
// Most callers want [Leaky] for a costly or strict downstream and [Token] for
// one that tolerates bursts. A [Limit] is only a description: give it to
// package transport or package queue to have calls held to it. A limit controls when
// calls leave, but a network can bunch them on the way, so leave a little headroom.
//
// A [Store] shares one allowance among processes and across restarts.
package throttle

import (
	"slices"
	"time"

	"github.com/sluice/sluice/internal/meter"
)

// A Limit is an immutable description of an allowance. The zero Limit is no
// limit. The functions that make one never fail: a bad argument is reported by
// the New or Update that is given the Limit.
type Limit struct {
	boxedRules //nolint:unused // meter.Box and meter.Unbox use its promoted methods
}

// boxedRules keeps the name of an internal type out of the documentation.
type boxedRules = meter.Boxed //nolint:unused // as for the field

// Leaky spaces n calls evenly over each period, and saves nothing while idle.
// The first call goes at once, and a call of cost c delays the next by c
// intervals. After a late timer it catches up by 2 ms at most, so at most
// 1 + rate × (T + 2 ms) calls leave in any span of time T.
func Leaky(n int, per time.Duration) Limit {
	return limitOf(meter.Rule{Kind: meter.Leaky, N: int64(n), Per: per})
}

// Token allows n calls per period, and saves up to burst of them while idle.
// It starts full. At most burst + rate × T calls leave in any span of time T.
func Token(n int, per time.Duration, burst int) Limit {
	return limitOf(meter.Rule{Kind: meter.Token, N: int64(n), Per: per, Burst: int64(burst)})
}

// Window never passes more than n calls in any span of the given length,
// whereas Token(n, per, n) passes 2n in its first period. Its memory is
// bounded: for n above a thousand it may leave a thousandth unused.
func Window(n int, per time.Duration) Limit {
	return limitOf(meter.Rule{Kind: meter.Window, N: int64(n), Per: per})
}

// Daily is a spending cap of n calls per calendar day in loc. A spent cap
// refuses at once and says when it reopens. It needs a [Store], so that a restart
// does not forget what has been spent.
func Daily(n int, loc *time.Location) Limit {
	return limitOf(meter.Rule{Kind: meter.Daily, N: int64(n), Loc: loc})
}

// Monthly is like [Daily], per calendar month.
func Monthly(n int, loc *time.Location) Limit {
	return limitOf(meter.Rule{Kind: meter.Monthly, N: int64(n), Loc: loc})
}

// InFlight allows n calls to be under way at once, whatever they cost. Over HTTP a call is
// under way until its response body ends or is closed, or its context ends.
//
// Unlike MaxInFlight, it is shared through a [Store]. A process then holds its slots on a
// lease, so those of a process that dies come back within 30 s.
func InFlight(n int) Limit {
	return limitOf(meter.Rule{Kind: meter.InFlight, N: int64(n)})
}

// All applies every one of the limits. A call is charged to all of them at
// once, or to none.
func All(limits ...Limit) Limit {
	var rules []meter.Rule
	for _, l := range limits {
		rules = append(rules, meter.Unbox(l).Rules()...)
	}
	return limitOf(rules...)
}

// Of returns l counting a unit, such as "tokens" or "cents", instead of calls.
// Calls state their units with queue.WithUnits and correct them with
// queue.Receipt.Settle.
func (l Limit) Of(unit string) Limit {
	rules := slices.Clone(meter.Unbox(l).Rules())
	for i := range rules {
		rules[i].Unit = unit
	}
	return limitOf(rules...)
}

func limitOf(rules ...meter.Rule) Limit { return meter.Box[Limit](meter.NewLimit(rules...)) }
