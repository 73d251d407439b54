package telemetry

import (
	"context"
	"errors"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/trace"

	"github.com/sluice/sluice/queue"
)

// annotate adds e to the caller's span, if that is being recorded.
func annotate(ctx context.Context, e *queue.Event) {
	span := trace.SpanFromContext(ctx)
	if !span.IsRecording() || e.Kind == queue.EventSent && e.Wait == 0 {
		return
	}
	attrs := []attribute.KeyValue{attribute.String("sluice.host.name", e.Host)}
	add := func(set bool, attr attribute.KeyValue) {
		if set {
			attrs = append(attrs, attr)
		}
	}
	name, wait := "sluice."+e.Kind, "sluice.wait.duration"
	switch e.Kind {
	case queue.EventSent:
		name = "sluice.waited"
	case queue.EventThrottled, queue.EventPaused:
		wait = "sluice.pause.duration"
	case queue.EventUp:
		wait = "sluice.outage.age"
	}
	if refusal, ok := errors.AsType[*queue.Error](e.Err); ok && reasonOf(refusal) >= 0 {
		attrs = append(attrs, errorKey.String(reasons[reasonOf(refusal)].name), attribute.String("sluice.setting", refusal.Setting))
	}
	add(e.Route != "", routeKey.String(e.Route))
	add(e.Priority != queue.Normal, attribute.String("sluice.priority", e.Priority.String()))
	add(e.Attempt > 0, attribute.Int("sluice.attempt", e.Attempt))
	add(e.Status != 0, attribute.Int("http.response.status_code", e.Status))
	add(e.Wait > 0, attribute.Float64(wait, e.Wait.Seconds()))
	add(e.HeldBy != "", heldByKey.String(e.HeldBy))
	add(e.Scope != "", attribute.String("sluice.scope", e.Scope))
	add(e.LearnedRate > 0, attribute.Float64("sluice.rate.learned", e.LearnedRate))
	add(e.Kind == queue.EventConcurrency, attribute.Int("sluice.concurrency.learned", e.LearnedConcurrency))
	span.AddEvent(name, trace.WithAttributes(attrs...))
}
