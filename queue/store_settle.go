package queue

import (
	"cmp"

	"github.com/sluice/sluice/internal/meter"
	"github.com/sluice/sluice/internal/storeclient"
)

// This file corrects what a store has charged. A store applies a correction to the limits that are
// set now, and an Update may have added or moved a cap since the call left. Such a cap takes the
// call's debts, but none of its refunds.

// settle corrects an attempt's charge by delta, in which a refund is negative.
func (s *storeSide) settle(now meter.Time, a *departure, delta meter.Charge) {
	correct := func(side *storeSide, route *storeclient.Scope, stamp storeclient.Stamp, hasPaid bool) {
		if hasPaid {
			side.client.Settle(now, route, stamp, delta)
		} else {
			side.client.Settle(now, route, cmp.Or(a.grants.own, a.grants.overall), delta.Debts())
		}
	}
	correct(s, s.routeScope(a.route), a.grants.own, s.hasPaid(a))
	if o := s.overall(); o != nil {
		correct(o, nil, a.grants.overall, s.hasPaidOverall(a))
	}
}

// unbill takes an attempt that was not acted on off its caps.
func (s *storeSide) unbill(a *departure) {
	if s.hasPaid(a) {
		s.client.Unbill(s.routeScope(a.route), a.grants.own, a.charge.Cost)
	}
	if s.hasPaidOverall(a) {
		s.overall().client.Unbill(nil, a.grants.overall, a.charge.Cost)
	}
}

// hasPaid reports whether an attempt was charged to all the caps that its queue and route have now.
func (s *storeSide) hasPaid(a *departure) bool {
	route := s.routeScope(a.route)
	return a.sentAt >= s.client.Queue.CapAddedAt && (route == nil || a.sentAt >= route.CapAddedAt)
}

// hasPaidOverall is hasPaid for the queue's Overall limit. It is false if there is none.
func (s *storeSide) hasPaidOverall(a *departure) bool {
	o := s.queue.overallQueue(a.overall)
	return o != nil && a.sentAt >= o.store.client.Queue.CapAddedAt
}
