package telemetry

import (
	"maps"
	"strings"
	"sync"
	"sync/atomic"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/metric"
)

const (
	patternKey = attribute.Key("sluice.host.pattern")
	routeKey   = attribute.Key("sluice.route")
	heldByKey  = attribute.Key("sluice.held_by")
	errorKey   = attribute.Key("error.type")

	// other is OpenTelemetry's label value for everything beyond a bound on series.
	other = "_OTHER"
	// maxRoutes and maxPatterns bound the series, however many names Updates and
	// Queues bring. Each counter then stays under the 2,000 points at which the SDK
	// starts to merge them, in no fixed order. Refusals take five for each pattern.
	maxRoutes, maxPatterns = 1000, 350
)

// A series holds the counts of one set of labels. They are kept here and read at
// each collection, which costs a call far less than the SDK's own counters. It
// also reports zeros, without which Prometheus would miss the first rise.
//
// The counts in Stats would not do, since an Update can move them to another pattern.
type series struct {
	labels   []attribute.KeyValue
	observe  metric.ObserveOption
	byHolder sync.Map // from Event.HeldBy to []metric.RecordOption

	attempts, retries, throttles, failures, hangups atomic.Int64
}

// A host holds the counts of one pattern.
type host struct {
	*series  // of the calls that have no route
	routes   index[series]
	byReason [len(reasons)]metric.ObserveOption
	refusals [len(reasons)]atomic.Int64
}

// hostOf returns the counts of a pattern. Beyond maxPatterns, new patterns share one set.
func (t *Telemetry) hostOf(pattern string) *host {
	if h := t.hosts.all()[pattern]; h != nil {
		return h
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	if all := t.hosts.all(); all[pattern] == nil && len(all) >= maxPatterns {
		pattern = other
	}
	if h := t.hosts.all()[pattern]; h != nil {
		return h
	}
	h := &host{series: newSeries(patternKey, pattern)}
	for i, r := range reasons {
		h.byReason[i] = h.with(errorKey.String(r.name))
	}
	return t.hosts.addLocked(pattern, h)
}

// routeOf returns the counts of a route. Beyond maxRoutes, a new route uses its host's.
func (t *Telemetry) routeOf(h *host, route string) *series {
	if s := h.routes.all()[route]; s != nil {
		return s
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	if s := h.routes.all()[route]; s != nil {
		return s
	}
	if t.routes == maxRoutes {
		return h.series
	}
	t.routes++
	return h.routes.addLocked(route, newSeries(routeKey, route, h.labels...))
}

func newSeries(key attribute.Key, value string, more ...attribute.KeyValue) *series {
	// One label that is not UTF-8 would fail a whole export.
	s := &series{labels: append([]attribute.KeyValue{key.String(strings.ToValidUTF8(value, "?"))}, more...)}
	s.observe = s.with()
	return s
}

func (s *series) with(more ...attribute.KeyValue) metric.MeasurementOption {
	return metric.WithAttributeSet(attribute.NewSet(append(more, s.labels...)...))
}

func (s *series) heldBy(holder string) []metric.RecordOption {
	options, ok := s.byHolder.Load(holder)
	if !ok {
		options, _ = s.byHolder.LoadOrStore(holder, []metric.RecordOption{s.with(heldByKey.String(holder))})
	}
	return options.([]metric.RecordOption)
}

// An index is a map that every call reads, so it is replaced and never changed.
type index[V any] struct{ current atomic.Pointer[map[string]*V] }

func (x *index[V]) all() map[string]*V {
	if m := x.current.Load(); m != nil {
		return *m
	}
	return nil
}

func (x *index[V]) addLocked(key string, v *V) *V {
	m := map[string]*V{key: v}
	maps.Copy(m, x.all())
	x.current.Store(&m)
	return v
}
