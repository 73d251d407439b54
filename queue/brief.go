package queue

import (
	"time"

	"github.com/sluice/sluice/internal/scope"
)

// This file tells brief calls from the rest. scope.Call says why.

// briefTenant is the tenant of the brief calls that have none. No user would give that name.
const briefTenant = "\x00brief"

// isBrief reports whether a call is brief.
func (p *Policy) isBrief(o *options, patience patienceKind, untilDeadline time.Duration) bool {
	return min(p.maxWait(o), untilDeadline) < scope.BriefWait || patience == interactive && p.boundsStall(o, patient)
}

func (w *waiter) isBrief(q *hostQueue) bool {
	return q.policy.isBrief(w.opts, w.patience, w.deadline-w.Arrival)
}

// setApartIfBrief gives a new waiter a fair share beside a job, if it is brief and only guesses can hold it. With a plain
// client it would take its chance among the job's calls. Behind the job's line it would always be too late.
func (w *waiter) setApartIfBrief(p *path) {
	if w.opts.tenant != "" || !w.isBrief(p.queue()) {
		return
	}
	for _, g := range p[routeLevel:] {
		if g != nil && (!g.meter.Limit().IsZero() || g.maxInFlight.Load() > 0) {
			return
		}
	}
	opts := *w.opts
	opts.tenant = briefTenant
	w.opts = &opts
}
