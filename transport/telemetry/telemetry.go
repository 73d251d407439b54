// Package telemetry reports what queues and transports do to OpenTelemetry, as
// metrics and as events on the caller's span.
//
// Give [Telemetry.OnEvent] to each Config, for counts, waits and span events. Then
// pass the result to [Telemetry.Watch] or [Telemetry.WatchQueue], for the gauges.
// docs/operations.md lists the metrics, and alerts to set on them.
//
// Metrics are labelled by the key of Config.Hosts and the route's pattern, never
// by an actual host, key or tenant, so traffic cannot add to their number.
package telemetry

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"

	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/metric"

	"github.com/sluice/sluice/queue"
	"github.com/sluice/sluice/transport"
)

const scope = "github.com/sluice/sluice/transport/telemetry"

// Config describes a [Telemetry]. The zero Config is useful.
type Config struct {
	// MeterProvider gets the metrics. Nil means the global one.
	MeterProvider metric.MeterProvider
	// Next is given each event too, and may be nil. Set it to the result of
	// [queue.Log] to have logs as well.
	Next func(context.Context, queue.Event)
}

// A Telemetry reports on any number of queues and transports. Make one for each
// MeterProvider. It is safe for concurrent use, and has no goroutine.
type Telemetry struct {
	next  func(context.Context, queue.Event)
	waits metric.Float64Histogram
	hosts index[host]

	mu      sync.Mutex // also held to add to an index
	routes  int        // how many have a series, over all hosts
	sources map[*source]struct{}
}

// A source is a Transport or a Queue that is being watched.
type source struct {
	stats      func() map[string]queue.Stats
	allowances func(context.Context) ([]queue.Allowance, error)
}

// New returns a Telemetry, or the provider's error if it rejects an instrument.
func New(cfg Config) (*Telemetry, error) {
	if cfg.MeterProvider == nil {
		cfg.MeterProvider = otel.GetMeterProvider()
	}
	meter := cfg.MeterProvider.Meter(scope)
	t := &Telemetry{next: cfg.Next, sources: map[*source]struct{}{}}
	// Gauges are read first, so that a pattern which they find has its counters, at zero,
	// in the same collection.
	if err := errors.Join(t.registerGauges(meter), t.registerAllowances(meter), t.registerCounts(meter)); err != nil {
		return nil, fmt.Errorf("sluice: telemetry: %w", err)
	}
	return t, nil
}

// OnEvent is the hook for the OnEvent field of [transport.Config] or
// [queue.Config]. For a call that leaves at once it adds to one atomic counter,
// and allocates nothing.
func (t *Telemetry) OnEvent(ctx context.Context, e queue.Event) {
	h := t.hostOf(e.Pattern)
	s := h.series
	if e.Route != "" {
		s = t.routeOf(h, e.Route)
	}
	if e.Kind == queue.EventSent && e.Wait == 0 && e.Attempt == 1 {
		s.attempts.Add(1)
	} else {
		t.count(ctx, h, s, &e)
		annotate(ctx, &e)
	}
	if t.next != nil {
		t.next(ctx, e)
	}
}

// Watch reads tr's Stats and Allowances at each collection, for the gauges, until stop is
// called. With a Store, a collection therefore reads from that.
func (t *Telemetry) Watch(tr *transport.Transport) (stop func()) {
	return t.watch(source{tr.Stats, tr.Allowances})
}

// WatchQueue is [Telemetry.Watch] for a Queue. Its Name serves as the host's pattern.
func (t *Telemetry) WatchQueue(q *queue.Queue) (stop func()) {
	stats := func() map[string]queue.Stats { return map[string]queue.Stats{"": q.Stats()} }
	return t.watch(source{stats, q.Allowances})
}

func (t *Telemetry) watch(s source) (stop func()) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.sources[&s] = struct{}{}
	return func() {
		t.mu.Lock()
		defer t.mu.Unlock()
		delete(t.sources, &s)
	}
}

func (t *Telemetry) watched() []*source {
	t.mu.Lock()
	defer t.mu.Unlock()
	return slices.Collect(maps.Keys(t.sources))
}
