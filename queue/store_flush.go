package queue

import (
	"context"
	"time"

	"github.com/sluice/sluice/internal/meter"
)

// This file gets a queue's reports to its store, and lets callers wait for that.

// A delivery is closed once the store has some reports, or has failed. It may be nil.
type delivery chan struct{}

// deliveries holds those of a queue, of its Overall limit, and of its entry in the roster.
type deliveries [3]delivery

// wait keeps a process that exits next from taking the reports with it. It must be
// called with no lock held.
func (all deliveries) wait(ctx context.Context) {
	for _, d := range all {
		if d == nil {
			continue
		}
		select {
		case <-d:
		case <-ctx.Done():
		}
	}
}

func (d delivery) end() {
	if d != nil {
		close(d)
	}
}

// flush sees to it that what q has to report reaches its store, if it has one.
func (q *hostQueue) flush(now meter.Time) deliveries {
	if q.store == nil {
		return deliveries{}
	}
	return deliveries{q.store.flush(now), q.store.overall().flush(now), q.store.entered}
}

// flush is hostQueue.flush for one storeSide, which may be nil.
func (s *storeSide) flush(now meter.Time) delivery {
	switch {
	case s == nil || !s.client.HasReports():
		return nil
	case now < s.client.RetryAt():
		s.resendLater(now)
		return nil
	case s.trip == nil:
		s.start(&roundTrip{})
	}
	if s.client.Down() != nil {
		return nil
	}
	if s.delivered == nil {
		s.delivered = make(delivery)
	}
	return s.delivered
}

// lastFlush is flush for a process that is shutting down. It tries even a store that has just failed,
// or that fails the round trip that is under way.
func (s *storeSide) lastFlush() {
	switch {
	case s == nil:
	case s.trip != nil:
		s.trip.precedesLastFlush = true
	case s.client.HasReports():
		s.start(&roundTrip{})
	}
}

// resendLater delivers the reports even if no call comes to take them along. Until
// then other processes would spend what this one owes.
func (s *storeSide) resendLater(now meter.Time) {
	q, at := s.queue, s.client.ResendAt(now)
	if s.resend != nil || at == meter.Never || q.engine.closed.Load() {
		return
	}
	s.resend = time.AfterFunc(at-now, func() {
		gr, now := q.lock()
		defer gr.unlock(now)
		s.resend = nil
		if !q.engine.closed.Load() {
			q.flush(now)
		}
	})
}
