package telemetry

import (
	"context"
	"errors"

	"go.opentelemetry.io/otel/metric"

	"github.com/sluice/sluice/queue"
)

var reasons = [...]struct {
	err  error
	name string
}{
	{queue.ErrClosed, "closed"}, {queue.ErrCost, "cost"}, {queue.ErrFull, "full"},
	{queue.ErrTooLate, "too_late"}, {queue.ErrStore, "store"},
}

// reasonOf returns a refusal's index in reasons, or -1. It ignores the refusal's Cause.
func reasonOf(err error) int {
	if refusal, ok := errors.AsType[*queue.Error](err); ok {
		for i, r := range reasons {
			if errors.Is(refusal.Reason, r.err) {
				return i
			}
		}
	}
	return -1
}

func (t *Telemetry) count(ctx context.Context, h *host, s *series, e *queue.Event) {
	switch e.Kind {
	case queue.EventSent:
		s.attempts.Add(1)
		if e.Attempt > 1 {
			s.retries.Add(1)
		}
		if e.Wait > 0 {
			t.waits.Record(ctx, e.Wait.Seconds(), s.heldBy(e.HeldBy)...)
		}
	case queue.EventThrottled:
		s.throttles.Add(1)
	case queue.EventFailed:
		s.failures.Add(1)
	case queue.EventAbandoned:
		s.hangups.Add(1)
	case queue.EventRefused:
		if i := reasonOf(e.Err); i >= 0 {
			h.refusals[i].Add(1)
		}
	}
}

func (t *Telemetry) registerCounts(meter metric.Meter) error {
	var errs []error
	counter := func(name, unit, description string) metric.Int64Observable {
		c, err := meter.Int64ObservableCounter(name, metric.WithUnit(unit), metric.WithDescription(description))
		errs = append(errs, err)
		return c
	}
	attempts := counter("sluice.attempts", "{attempt}", "Attempts that left a queue.")
	retries := counter("sluice.retries", "{attempt}", "Attempts that were not a call's first.")
	throttles := counter("sluice.throttles", "{answer}", "Answers that said to slow down.")
	failures := counter("sluice.failures", "{attempt}", "Attempts that got a server's error, lost their connection or timed out.")
	hangups := counter("sluice.hangups", "{call}", "Callers who hung up while they waited.")
	refusals := counter("sluice.refusals", "{refusal}", "Attempts that were refused locally, and not sent.")
	observe := func(o metric.Observer, s *series) {
		o.ObserveInt64(attempts, s.attempts.Load(), s.observe)
		o.ObserveInt64(retries, s.retries.Load(), s.observe)
		o.ObserveInt64(throttles, s.throttles.Load(), s.observe)
		o.ObserveInt64(failures, s.failures.Load(), s.observe)
		o.ObserveInt64(hangups, s.hangups.Load(), s.observe)
	}
	_, err := meter.RegisterCallback(func(_ context.Context, o metric.Observer) error {
		for _, h := range t.hosts.all() {
			observe(o, h.series)
			for _, route := range h.routes.all() {
				observe(o, route)
			}
			for i := range reasons {
				o.ObserveInt64(refusals, h.refusals[i].Load(), h.byReason[i])
			}
		}
		return nil
	}, attempts, retries, throttles, failures, hangups, refusals)
	errs = append(errs, err)

	t.waits, err = meter.Float64Histogram("sluice.wait.duration", metric.WithUnit("s"),
		metric.WithDescription("How long attempts waited before they left. Those that left at once are not recorded."),
		metric.WithExplicitBucketBoundaries(0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120))
	return errors.Join(append(errs, err)...)
}
