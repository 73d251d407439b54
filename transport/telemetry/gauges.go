package telemetry

import (
	"context"
	"errors"

	"go.opentelemetry.io/otel/metric"

	"github.com/sluice/sluice/queue"
)

// A gauge is one figure of Stats.
type gauge struct {
	name, unit, description string
	over                    merge
	read                    func(*queue.Stats) float64
}

// A merge says how to combine the figures of the hosts that share a pattern.
type merge uint8

const (
	sum     merge = iota
	longest       // the greatest
	slowest       // the least, where 0 means none and is not reported
)

var gauges = [...]gauge{
	{"sluice.queue.open", "{queue}", "Queues that exist, one for each host and key.",
		sum, func(s *queue.Stats) float64 { return float64(s.Queues) }},
	{"sluice.call.waiting", "{call}", "Calls that wait in a queue.",
		sum, func(s *queue.Stats) float64 { return float64(s.Waiting) }},
	{"sluice.call.active", "{call}", "Calls in flight.",
		sum, func(s *queue.Stats) float64 { return float64(s.InFlight) }},
	{"sluice.rate.configured", "{call}/s", "The configured rate.",
		slowest, func(s *queue.Stats) float64 { return s.Rate }},
	{"sluice.rate.learned", "{call}/s", "The rate that quota headers or 429s have shown.",
		slowest, func(s *queue.Stats) float64 { return s.LearnedRate }},
	{"sluice.concurrency.learned", "{call}", "How many calls an overloaded downstream is sent at once.",
		slowest, func(s *queue.Stats) float64 { return float64(s.LearnedConcurrency) }},
	{"sluice.pause.remaining", "s", "What is left of a pause.",
		longest, func(s *queue.Stats) float64 { return s.Paused.Seconds() }},
	{"sluice.wait.expected", "s", "How long a new call would wait.",
		longest, func(s *queue.Stats) float64 { return s.ExpectedWait.Seconds() }},
	{"sluice.answer.latency", "s", "The recent mean time from leaving to an answer.",
		longest, func(s *queue.Stats) float64 { return s.Latency.Seconds() }},
	{"sluice.outage.age", "s", "How long an outage that holds calls has lasted, or 0.",
		longest, func(s *queue.Stats) float64 { return s.Down.Seconds() }},
	{"sluice.store.down", "", "1 if the last round trip to the store failed, else 0.",
		longest, func(s *queue.Stats) float64 { return map[bool]float64{true: 1}[s.StoreDown] }},
}

func (m merge) of(a, b float64) float64 {
	switch {
	case m == sum:
		return a + b
	case m == slowest && a > 0 && b > 0:
		return min(a, b)
	}
	return max(a, b)
}

func (t *Telemetry) registerGauges(meter metric.Meter) error {
	var (
		instruments [len(gauges)]metric.Float64Observable
		all         []metric.Observable
		errs        [len(gauges)]error
	)
	for i, g := range gauges {
		unit, description := metric.WithUnit(g.unit), metric.WithDescription(g.description)
		if g.over == sum {
			instruments[i], errs[i] = meter.Float64ObservableUpDownCounter(g.name, unit, description)
		} else {
			instruments[i], errs[i] = meter.Float64ObservableGauge(g.name, unit, description)
		}
		all = append(all, instruments[i])
	}
	_, err := meter.RegisterCallback(func(_ context.Context, o metric.Observer) error {
		for s, values := range t.readGauges() {
			for i, value := range values {
				if value > 0 || gauges[i].over != slowest {
					o.ObserveFloat64(instruments[i], value, s.observe)
				}
			}
		}
		return nil
	}, all...)
	return errors.Join(append(errs[:], err)...)
}

func (t *Telemetry) readGauges() map[*series][len(gauges)]float64 {
	all := map[*series][len(gauges)]float64{}
	var stats queue.Stats // declared once, as it escapes
	for _, source := range t.watched() {
		for _, stats = range source.stats() {
			s := t.hostOf(stats.Pattern).series
			values := all[s]
			for i, g := range gauges {
				values[i] = g.over.of(values[i], g.read(&stats))
			}
			all[s] = values
		}
	}
	return all
}
