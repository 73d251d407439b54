package sched

import (
	"cmp"
	"strconv"
	"time"

	"github.com/sluice/sluice/internal/meter"
)

// refusal starts the account of why a call on this path is refused.
func (p *path) refusal(reason error, setting, value string) *Refusal {
	return &Refusal{
		Reason: reason, Setting: setting, Value: value,
		Host: p[queueLevel].q.name, Route: p[routeLevel].pattern(),
	}
}

// misfit refuses a charge that could never pass.
func (p *path) misfit(c meter.Charge) *Refusal {
	if c.Cost < 0 || c.Cost > meter.MaxAmount {
		return p.refusal(ErrCost, "WithCost", strconv.FormatInt(c.Cost, 10))
	}
	for _, u := range c.Units {
		if u.N < 0 || u.N > meter.MaxAmount {
			return p.refusal(ErrCost, "WithUnits", strconv.FormatInt(u.N, 10))
		}
	}
	for _, g := range p[routeLevel:] {
		if g != nil && !g.meter.Limit().Fits(c) {
			return p.refusal(ErrCost, g.limitName().String(), "")
		}
	}
	return nil
}

func (p *path) noRoom(now meter.Time, g *gate) *Refusal {
	why := p.refusal(ErrFull, "Capacity", strconv.Itoa(g.capacity))
	if g.level == totalLevel {
		why.Setting = "Total.Capacity"
	}
	var at meter.Time // when a place frees
	for _, g := range p {
		if g != nil {
			t, _ := g.estimate(now, meter.Charge{}, meter.Charge{Cost: 1})
			at = max(at, t)
		}
	}
	why.RetryAfter = p.retryAfter(now, at)
	return why
}

// tooLate refuses w, which could leave at the given time at best.
func (w *waiter) tooLate(now meter.Time, p *path, at meter.Time) *Refusal {
	wait := p[queueLevel].q.maxWait(w.opts)
	why := p.refusal(ErrTooLate, "MaxWait", wait.String())
	if wait == NoWait {
		why.Value = "NoWait"
	}
	if w.opts.MaxWait != 0 {
		why.Setting = "WithMaxWait"
	}
	if room := p.timed().latency.room(); w.deadline-room < meter.Add(w.arrival, wait) && w.deadline != meter.Never {
		why.Setting, why.Value = SettingDeadline, ""
		if room >= time.Millisecond {
			why.Value = "less " + room.Round(time.Millisecond).String() + " for the answer"
		}
	}
	why.HeldBy, why.RetryAfter = w.heldBy.String(), p.retryAfter(now, at)
	return why
}

// overdue refuses a seated waiter whose time has run out.
func (w *waiter) overdue(now meter.Time) *Refusal {
	p := w.path()
	at, _, _ := holderLocked(now, w, &p)
	return w.tooLate(now, &p, at)
}

// retryAfter turns the time at which a call could go into advice. If that hangs
// on an answer, the advice is how long answers take.
func (p *path) retryAfter(now, at meter.Time) time.Duration {
	if at > now && at != meter.Never {
		return at - now
	}
	return cmp.Or(p.timed().latency.mean, time.Second)
}
