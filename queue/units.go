package queue

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"strings"
	"sync"
	"unicode"

	"github.com/sluice/sluice/internal/meter"
	"github.com/sluice/sluice/internal/quota"
)

// A misspelt unit would slip past a cap. But one context may serve several hosts, so a unit that
// this host does not count may be another's. So only a respelling of a cap's unit is
// taken for a mistake, and any other unit that may be one is reported once.

// errNoEstimate is in the event for a call that a cap on units can never count.
var errNoEstimate = errors.New("a call has no estimate and no Receipt to settle")

// A strayUnit is a unit that no limit on a call counts, though a cap counts some other.
type strayUnit struct {
	name   string // empty if there is no such unit, or if the call lacks the cap's
	capped string // the cap's unit: the one that name respells, if any
}

func (s strayUnit) isRespelling() bool { return s.name != "" && stem(s.name) == stem(s.capped) }

// isMistake reports whether the unit must have been meant as the cap's. One that learned
// quotas count has a use as it is, and presets estimate those.
func (s strayUnit) isMistake() bool { return s.isRespelling() && !quota.IsUnit(s.name) }

func (s strayUnit) String() string {
	return fmt.Sprintf("no limit counts the unit %q, and the cap counts %q", s.name, s.capped)
}

// stem returns a unit's name without its case, punctuation or plural.
func stem(unit string) string {
	words := strings.FieldsFunc(strings.ToLower(unit), func(r rune) bool { return strings.ContainsRune("-_.", r) || unicode.IsSpace(r) })
	return strings.TrimSuffix(strings.Join(words, ""), "s")
}

func lists(c meter.Charge, unit string) bool {
	return slices.ContainsFunc(c.Units, func(u meter.Unit) bool { return u.Name == unit })
}

// stray returns a unit if it is stray on p. A unit that is no respelling is in no doubt if
// learned quotas count it, or if stated lists the units of all the caps.
func (p *path) stray(unit string, stated meter.Charge) (found strayUnit) {
	if unit == "" || p.counts(unit) {
		return found
	}
	for rule := range p.rules {
		if !rule.IsCap() || rule.Unit == "" {
			continue
		}
		s := strayUnit{unit, rule.Unit}
		if s.isRespelling() {
			return s
		}
		if !quota.IsUnit(unit) && !lists(stated, rule.Unit) {
			found = s
		}
	}
	return found
}

func (p *path) counts(unit string) bool {
	for rule := range p.rules {
		if rule.Unit == unit {
			return true
		}
	}
	return false
}

// rules yields the rules of every limit on p.
func (p *path) rules(yield func(meter.Rule) bool) {
	for _, g := range p[routeLevel:] {
		if g == nil {
			continue
		}
		for _, rule := range g.meter.Limit().Rules() {
			if !yield(rule) {
				return
			}
		}
	}
}

// firstStray returns the first of c's units that is stray on p, or nil.
func (p *path) firstStray(c meter.Charge) *strayUnit {
	for _, u := range c.Units {
		if s := p.stray(u.Name, c); s.name != "" {
			return new(s)
		}
	}
	return nil
}

// unestimated returns the unit of a cap on p for which c has no estimate, or "". An estimate of zero is one.
func (p *path) unestimated(c meter.Charge) string {
	for rule := range p.rules {
		if rule.IsCap() && rule.Unit != "" && !lists(c, rule.Unit) {
			return rule.Unit
		}
	}
	return ""
}

// findStray returns what there is to report about the units of the call's first attempt, or nil.
func (c *Call) findStray(p *path) *strayUnit {
	if s := p.firstStray(c.attempt.charge); s != nil {
		return s
	}
	// Only a Receipt could still charge the call. An earlier hop of a redirect may have kept the estimate.
	if c.opts.receipt != nil || c.Follows != nil {
		return nil
	}
	if unit := p.unestimated(c.attempt.charge); unit != "" {
		return &strayUnit{capped: unit}
	}
	return nil
}

// misspelt refuses a charge that has a respelling of a cap's unit in place of that unit. It
// returns nil for any other.
func (p *path) misspelt(c meter.Charge) *Error {
	for _, u := range c.Units {
		if s := p.stray(u.Name, c); s.isMistake() && !lists(c, s.capped) {
			why := p.refusal(ErrCost, SettingWithUnits, "")
			why.detail = s.String() + "; spell them alike"
			return why
		}
	}
	return nil
}

// settledUnit returns the unit that Settle is to correct on b. The money has been spent by then,
// so a mistake is reported, and is charged to the cap. settledUnit takes the lock.
func (b *bill) settledUnit(ctx context.Context, unit string) string {
	b.mu.Lock()
	a := b.attempt
	b.mu.Unlock()
	if a.queue.store == nil || lists(a.charge, unit) { // a unit that is listed was checked as the call left
		return unit
	}
	gr, now, ok := a.lockQueue()
	if !ok {
		return unit
	}
	q := a.queue
	p := q.path(now, q.policy.sameRoute(b.route))
	s := p.stray(unit, meter.Charge{})
	late := Call{opts: b.opts, queue: q, host: q.name, policy: q.policy, route: b.route}
	gr.unlock(now)
	late.reportStray(ctx, s)
	if s.isMistake() {
		return s.capped
	}
	return unit
}

// reportStray reports a stray unit, unless that has been done for the call's policy. Money is at
// stake, so with no hook it goes to the default logger. No lock may be held.
func (c *Call) reportStray(ctx context.Context, s strayUnit) {
	e := c.queue.engine
	if s == (strayUnit{}) || !e.strays.add(c.policy.Pattern, s.name) {
		return
	}
	event := Event{Kind: EventUnknownUnit, Err: errors.New(s.String())}
	if s.name == "" {
		event.Err = fmt.Errorf("%w, so the cap on %q misses it; use WithUnits or Estimate, with 0 if it is free", errNoEstimate, s.capped)
	}
	if e.onEvent != nil {
		c.emit(ctx, event)
		return
	}
	level, message := describe(&event)
	slog.Log(ctx, level, message, "host", c.host, "error", event.Err)
}

// reportedUnits is the set of stray units that have been reported, by policy.
type reportedUnits struct {
	mu   sync.Mutex
	seen map[[2]string]bool
}

// add reports whether a unit is to be reported. A program that makes up names gets only the first of them.
func (r *reportedUnits) add(pattern, unit string) bool {
	const most = 128
	r.mu.Lock()
	defer r.mu.Unlock()
	key := [2]string{pattern, unit}
	if r.seen[key] || len(r.seen) >= most {
		return false
	}
	if r.seen == nil {
		r.seen = map[[2]string]bool{}
	}
	r.seen[key] = true
	return true
}
