package queue

import (
	"cmp"
	"fmt"
	"slices"
	"strconv"
	"time"

	"github.com/sluice/sluice/internal/meter"
	"github.com/sluice/sluice/throttle"
)

// refusal starts the error for a call on this path.
func (p *path) refusal(reason error, setting, value string) *Error {
	return &Error{Reason: reason, Setting: setting, Value: value, Host: p.queue().name, Route: p[routeLevel].routeName()}
}

// barred refuses a call that no wait could help. It returns nil for any other.
func (p *path) barred(c meter.Charge) *Error {
	if p.queue().engine.closed.Load() {
		return p.refusal(ErrClosed, SettingShutdown, "")
	}
	return p.misfit(c)
}

// misfit refuses a charge that could never pass. It returns nil for any other.
func (p *path) misfit(c meter.Charge) *Error {
	if c.Cost < 0 || c.Cost > meter.MaxAmount {
		return p.badAmount(SettingWithCost, strconv.FormatInt(c.Cost, 10), c, "", meter.MaxAmount)
	}
	for _, u := range c.Units {
		if u.N < 0 || u.N > meter.MaxAmount {
			return p.badAmount(SettingWithUnits, strconv.FormatInt(u.N, 10), c, u.Name, meter.MaxAmount)
		}
	}
	for _, g := range p[routeLevel:] {
		if g != nil && !g.meter.Limit().Fits(c) {
			rule := *g.meter.Limit().Misfit(c)
			text := meter.Box[throttle.Limit](meter.NewLimit(rule)).String()
			return p.badAmount(g.settingOf(rule), text, c, rule.Unit, rule.Most())
		}
	}
	if p.queue().store == nil { // then it has no cap
		return nil
	}
	return p.misspelt(c)
}

// badAmount refuses a charge whose amount of a unit is negative, or is more than most.
func (p *path) badAmount(setting, value string, c meter.Charge, unit string, most int64) *Error {
	why, n, name := p.refusal(ErrCost, setting, value), c.Of(unit), cmp.Or(unit, "calls")
	why.detail = fmt.Sprintf("the call counts as %d %s, and the most is %d", n, name, most)
	if n < 0 {
		why.detail = fmt.Sprintf("the call counts as %d %s, and the least is 0", n, name)
	}
	return why
}

// settingOf names the setting from which g has a rule.
func (g *gate) settingOf(rule meter.Rule) string {
	if g.level == queueLevel && g.queue.policy.KeyLimit != nil && !slices.Contains(meter.Unbox(g.queue.policy.Limit).Rules(), rule) {
		return SettingKeyLimit
	}
	return g.limitCause().String()
}

// noRoom refuses w because the gate full has no room for it.
func (w *waiter) noRoom(now meter.Time, p *path, full *gate) *Error {
	why := p.refusal(ErrFull, SettingCapacity, strconv.Itoa(full.capacity))
	if full.level == totalLevel {
		why.Setting = SettingTotalCapacity
	}
	var nextLeaves meter.Time
	for _, g := range p {
		if g != nil {
			at, _ := g.readyAt(now, &query{own: meter.Charge{Cost: 1}, forecast: true})
			nextLeaves = max(nextLeaves, at)
		}
	}
	why.RetryAfter = max(p.retryAfter(now, nextLeaves), w.statedWait(now, p))
	return why
}

// tooLate refuses w, which could leave at the given time at best.
func (w *waiter) tooLate(now meter.Time, p *path, at meter.Time) *Error {
	wait := p.queue().policy.maxWait(w.opts)
	why := p.refusal(ErrTooLate, SettingMaxWait, wait.String())
	if wait == NoWait {
		why.Value = "NoWait"
	}
	if w.opts.maxWait != 0 {
		why.Setting = SettingWithMaxWait
	}
	if last := w.lastChance(p); last < w.waitEnds(p) || at >= last && last != meter.Never && p.queue().policy.boundsStall(w.opts, w.patience) {
		why.Setting, why.Value = SettingDeadline, ""
	}
	if w.heldBy == byConcurrency {
		at = meter.Never // an answer will free a slot long before the limit lapses
	}
	why.HeldBy, why.Scope, why.RetryAfter = w.heldBy.String(), w.heldWidth.String(), p.retryAfter(now, at)
	why.RetryAfter = max(why.RetryAfter, w.statedWait(now, p))
	w.blameOutage(now, p, why)
	if p[queueLevel].stoppedUntil > now { // a host is often paused because something else is wrong too
		w.heldBy, w.heldWidth = byManualPause, 0
		why.HeldBy, why.Scope = HeldByManualPause, ""
		why.RetryAfter = max(why.RetryAfter, p[queueLevel].stoppedUntil-now)
	}
	return why
}

// overdue refuses a waiter whose time has run out.
func (w *waiter) overdue(now meter.Time) *Error {
	p := w.path()
	return w.tooLate(now, &p, w.wait(now, &p).until)
}

// retryAfter turns the time at which a call could go into advice for its caller. If
// that time depends on an answer, the advice is how long answers take.
func (p *path) retryAfter(now, at meter.Time) time.Duration {
	if at > now && at != meter.Never {
		return at - now
	}
	return cmp.Or(p.own().latency.mean, time.Second)
}
