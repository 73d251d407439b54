package telemetry

import (
	"context"
	"errors"
	"strings"
	"time"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/metric"

	"github.com/sluice/sluice/queue"
)

// maxAllowances keeps each gauge under the 2,000 points at which the SDK starts to merge them.
const maxAllowances = 1900

// allowanceLabels tells series apart. It leaves out the rule's text, which a KeyLimit can vary with each key.
type allowanceLabels struct{ pattern, route, setting, kind, period, unit string }

func labelsOf(a *queue.Allowance) allowanceLabels {
	l := allowanceLabels{pattern: a.Pattern, route: a.Route, setting: a.Setting, kind: a.Kind, unit: a.Unit}
	if a.Kind == queue.AllowanceCap {
		l.period, _, _ = strings.Cut(a.Rule, " ")
	}
	return l
}

func (l allowanceLabels) option() metric.ObserveOption {
	var attrs []attribute.KeyValue
	for key, value := range map[attribute.Key]string{
		patternKey: l.pattern, routeKey: l.route, "sluice.setting": l.setting,
		"sluice.allowance.kind": l.kind, "sluice.allowance.period": l.period, "sluice.allowance.unit": l.unit,
	} {
		if value != "" {
			attrs = append(attrs, key.String(strings.ToValidUTF8(value, "?")))
		}
	}
	return metric.WithAttributes(attrs...)
}

func (t *Telemetry) registerAllowances(meter metric.Meter) error {
	var errs []error
	gauge := func(name, unit, description string) metric.Float64Observable {
		g, err := meter.Float64ObservableGauge(name, metric.WithUnit(unit), metric.WithDescription(description))
		errs = append(errs, err)
		return g
	}
	size := gauge("sluice.allowance.size", "", "What a limit, cap or learned quota holds when it is whole.")
	remaining := gauge("sluice.allowance.remaining", "", "What is left of it.")
	spent := gauge("sluice.allowance.spent", "1", "The part of it that is used, from 0 to 1.")
	reset := gauge("sluice.allowance.reset", "s", "How long it is until it resets, or 0.")
	_, err := meter.RegisterCallback(func(ctx context.Context, o metric.Observer) error {
		for labels, a := range t.readAllowances(ctx) {
			option := labels.option()
			o.ObserveFloat64(size, float64(a.Size), option)
			o.ObserveFloat64(remaining, float64(a.Remaining), option)
			o.ObserveFloat64(spent, a.Spent(), option)
			o.ObserveFloat64(reset, max(0, time.Until(a.Reset).Seconds()), option)
		}
		return nil
	}, size, remaining, spent, reset)
	return errors.Join(append(errs, err)...)
}

// readAllowances returns the most spent allowance for each set of labels.
func (t *Telemetry) readAllowances(ctx context.Context) map[allowanceLabels]queue.Allowance {
	worst := map[allowanceLabels]queue.Allowance{}
	for _, source := range t.watched() {
		// A store's failure leaves its gauges out. To return it would lose the whole export, just when that is needed.
		all, _ := source.allowances(ctx)
		for _, a := range all {
			labels := labelsOf(&a)
			other, seen := worst[labels]
			if seen && a.Spent() > other.Spent() || !seen && len(worst) < maxAllowances {
				worst[labels] = a
			}
		}
	}
	return worst
}
