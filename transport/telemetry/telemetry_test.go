package telemetry_test

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"regexp"
	"strconv"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.opentelemetry.io/otel/attribute"
	exporter "go.opentelemetry.io/otel/exporters/prometheus"
	"go.opentelemetry.io/otel/sdk/metric"
	"go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/sdk/trace/tracetest"

	"github.com/sluice/sluice/queue"
	"github.com/sluice/sluice/throttle"
	"github.com/sluice/sluice/throttle/memstore"
	"github.com/sluice/sluice/transport"
	"github.com/sluice/sluice/transport/telemetry"
	"github.com/sluice/sluice/transport/transporttest"
)

// A rig is a Telemetry over the real SDK and its Prometheus exporter.
type rig struct {
	*telemetry.Telemetry
	t       *testing.T
	metrics http.Handler
}

func newRig(t *testing.T, next func(context.Context, queue.Event)) *rig {
	t.Helper()
	registry := prometheus.NewRegistry()
	reader, err := exporter.New(exporter.WithRegisterer(registry), exporter.WithoutScopeInfo(), exporter.WithoutTargetInfo())
	require.NoError(t, err)
	tel, err := telemetry.New(telemetry.Config{MeterProvider: metric.NewMeterProvider(metric.WithReader(reader)), Next: next})
	require.NoError(t, err)
	return &rig{tel, t, promhttp.HandlerFor(registry, promhttp.HandlerOpts{})}
}

func (r *rig) transport(base http.RoundTripper, hosts map[string]transport.Host) *transport.Transport {
	tr, err := transport.New(transport.Config{Base: base, Hosts: hosts, OnEvent: r.OnEvent})
	require.NoError(r.t, err)
	r.Watch(tr)
	return tr
}

// scrape returns each sample's value, by its name and labels as Prometheus sees them.
func (r *rig) scrape() map[string]float64 {
	page := httptest.NewRecorder()
	r.metrics.ServeHTTP(page, httptest.NewRequest(http.MethodGet, "/metrics", nil))
	require.Equal(r.t, http.StatusOK, page.Code, page.Body.String())
	samples := map[string]float64{}
	for line := range strings.Lines(page.Body.String()) {
		if space := strings.LastIndexByte(line, ' '); line[0] != '#' {
			value, err := strconv.ParseFloat(strings.TrimSpace(line[space:]), 64)
			require.NoError(r.t, err)
			samples[line[:space]] = value
		}
	}
	return samples
}

func get(ctx context.Context, rt http.RoundTripper, url string) {
	if resp, err := rt.RoundTrip(httptest.NewRequestWithContext(ctx, http.MethodGet, url, nil)); err == nil {
		_ = resp.Body.Close()
	}
}

func TestScrapeFollowsABacklog(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t, nil)
		provider := transporttest.New(transporttest.Config{Latency: func() time.Duration { return 100 * time.Millisecond }})
		tr := r.transport(provider, map[string]transport.Host{
			"pay.example": {Limit: throttle.Leaky(2, time.Second), Capacity: 5, Routes: map[string]transport.Route{"/hooks/{id}": {}}},
		})
		var wg sync.WaitGroup
		for range 8 {
			wg.Go(func() { get(t.Context(), tr, "https://pay.example/hooks/SECRET?key=SECRET") })
		}
		synctest.Wait()
		assert.Subset(t, r.scrape(), map[string]float64{
			`sluice_queue_open{sluice_host_pattern="pay.example"}`:                           1,
			`sluice_call_waiting{sluice_host_pattern="pay.example"}`:                         4,
			`sluice_call_active{sluice_host_pattern="pay.example"}`:                          1,
			`sluice_rate_configured_per_second{sluice_host_pattern="pay.example"}`:           2,
			`sluice_wait_expected_seconds{sluice_host_pattern="pay.example"}`:                2.5,
			`sluice_store_down{sluice_host_pattern="pay.example"}`:                           0,
			`sluice_refusals_total{error_type="full",sluice_host_pattern="pay.example"}`:     3,
			`sluice_refusals_total{error_type="too_late",sluice_host_pattern="pay.example"}`: 0,
		})

		wg.Wait()
		const labels = `sluice_held_by="Limit",sluice_host_pattern="pay.example",sluice_route="/hooks/{id}"`
		samples := r.scrape()
		assert.Subset(t, samples, map[string]float64{
			`sluice_call_waiting{sluice_host_pattern="pay.example"}`:                              0,
			`sluice_answer_latency_seconds{sluice_host_pattern="pay.example"}`:                    0.1,
			`sluice_attempts_total{sluice_host_pattern="pay.example",sluice_route="/hooks/{id}"}`: 5,
			`sluice_wait_duration_seconds_count{` + labels + `}`:                                  4,
			`sluice_wait_duration_seconds_sum{` + labels + `}`:                                    5,
			`sluice_wait_duration_seconds_bucket{` + labels + `,le="1"}`:                          2,
		})
		assert.NotContains(t, samples, `sluice_rate_learned_per_second{sluice_host_pattern="pay.example"}`)
		assert.NotContains(t, fmt.Sprint(samples), "SECRET")
	})
}

func TestScrapeAndSpanFollowABan(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r, spans := newRig(t, nil), tracetest.NewSpanRecorder()
		ctx, span := trace.NewTracerProvider(trace.WithSpanProcessor(spans)).Tracer("").Start(t.Context(), "checkout")
		provider := transporttest.New(transporttest.Config{RetryAfter: true})
		tr := r.transport(provider, map[string]transport.Host{"*": {NoLearning: true}})
		get(ctx, tr, "https://a.example")
		provider.Ban(6 * time.Second)
		var wg sync.WaitGroup
		wg.Go(func() { get(ctx, tr, "https://a.example") })
		time.Sleep(2 * time.Second)
		assert.Subset(t, r.scrape(), map[string]float64{`sluice_pause_remaining_seconds{sluice_host_pattern="*"}`: 4})
		get(queue.WithMaxWait(ctx, time.Second), tr, "https://a.example")
		impatient, hangUp := context.WithCancel(ctx)
		time.AfterFunc(time.Second, hangUp)
		get(impatient, tr, "https://a.example")
		wg.Wait()
		span.End()

		assert.Subset(t, r.scrape(), map[string]float64{
			`sluice_attempts_total{sluice_host_pattern="*"}`:                       3,
			`sluice_retries_total{sluice_host_pattern="*"}`:                        1,
			`sluice_hangups_total{sluice_host_pattern="*"}`:                        1,
			`sluice_throttles_total{sluice_host_pattern="*"}`:                      1,
			`sluice_refusals_total{error_type="too_late",sluice_host_pattern="*"}`: 1,
		})
		var events []string
		for _, e := range spans.Ended()[0].Events() {
			attrs := attribute.NewSet(e.Attributes...)
			events = append(events, e.Name+" "+attrs.Encoded(attribute.DefaultEncoder()))
		}
		assert.Equal(t, []string{
			"sluice.throttled http.response.status_code=429,sluice.attempt=1,sluice.host.name=a.example,sluice.pause.duration=6",
			"sluice.retry http.response.status_code=429,sluice.attempt=1,sluice.host.name=a.example,sluice.wait.duration=6",
			"sluice.refused error.type=too_late,sluice.held_by=pause,sluice.host.name=a.example,sluice.setting=WithMaxWait",
			"sluice.abandoned sluice.held_by=pause,sluice.host.name=a.example,sluice.wait.duration=1",
			"sluice.waited sluice.attempt=2,sluice.held_by=pause,sluice.host.name=a.example,sluice.wait.duration=6",
		}, events)
	})
}

func TestScrapeAndSpanFollowAnOutage(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r, spans := newRig(t, nil), tracetest.NewSpanRecorder()
		ctx, span := trace.NewTracerProvider(trace.WithSpanProcessor(spans)).Tracer("").Start(t.Context(), "checkout")
		ends := time.Now().Add(10 * time.Second)
		provider := transporttest.New(transporttest.Config{Handler: http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
			if time.Now().Before(ends) {
				w.WriteHeader(http.StatusBadGateway)
			}
		})})
		tr := r.transport(provider, map[string]transport.Host{"*": {MaxAttempts: 1}})
		for i := range 12 {
			get(ctx, tr, fmt.Sprint("https://a.example/SECRET/", i))
		}
		time.Sleep(10 * time.Second)
		assert.Subset(t, r.scrape(), map[string]float64{
			`sluice_failures_total{sluice_host_pattern="*"}`:     12,
			`sluice_outage_age_seconds{sluice_host_pattern="*"}`: 10,
		})
		get(ctx, tr, "https://a.example/SECRET/0")
		assert.Subset(t, r.scrape(), map[string]float64{`sluice_outage_age_seconds{sluice_host_pattern="*"}`: 0})
		span.End()

		var events []string
		for _, e := range spans.Ended()[0].Events()[11:] {
			attrs := attribute.NewSet(e.Attributes...)
			events = append(events, e.Name+" "+attrs.Encoded(attribute.DefaultEncoder()))
		}
		assert.Equal(t, []string{
			"sluice.failed http.response.status_code=502,sluice.attempt=1,sluice.host.name=a.example",
			"sluice.down http.response.status_code=502,sluice.attempt=1,sluice.host.name=a.example,sluice.scope=credential and endpoint",
			"sluice.up sluice.attempt=1,sluice.host.name=a.example,sluice.outage.age=10,sluice.scope=credential and endpoint",
		}, events)
	})
}

func TestTrafficAddsNoSeries(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t, nil)
		tr := r.transport(transporttest.New(transporttest.Config{}), map[string]transport.Host{"*.example": {
			KeyLimit: func(key string) throttle.Limit { return throttle.Leaky(len(key), time.Second) },
		}})
		call := func(i int) {
			name := fmt.Sprint("SECRET", i)
			get(queue.WithTenant(transport.WithKey(t.Context(), name), name), tr, "https://"+name+".example/"+name)
		}
		call(0)
		few := r.scrape()
		for i := range 999 {
			call(1 + i)
		}
		many := r.scrape()
		assert.Len(t, many, len(few))
		assert.Subset(t, many, map[string]float64{
			`sluice_attempts_total{sluice_host_pattern="*.example"}`:             1000,
			`sluice_queue_open{sluice_host_pattern="*.example"}`:                 1000,
			`sluice_rate_configured_per_second{sluice_host_pattern="*.example"}`: 7,
		})
	})
}

func TestEndlessNamesShareASeries(t *testing.T) {
	r := newRig(t, nil)
	for i := range 1100 {
		r.OnEvent(t.Context(), queue.Event{Kind: queue.EventSent, Attempt: 1, Pattern: "a\xff", Route: fmt.Sprint("/", i)})
	}
	for i := range 400 {
		r.OnEvent(t.Context(), queue.Event{Kind: queue.EventSent, Attempt: 1, Pattern: fmt.Sprint(i), Route: "/"})
	}
	samples := r.scrape()
	assert.Subset(t, samples, map[string]float64{
		`sluice_attempts_total{sluice_host_pattern="a?"}`:     100,
		`sluice_attempts_total{sluice_host_pattern="_OTHER"}`: 51,
	})
	assert.NotContains(t, fmt.Sprint(samples), "otel_metric_overflow")
}

// Prometheus reads a fall as a restart, and then the whole count as a rise.
func TestCountsStayPutWhenAHostChangesPattern(t *testing.T) {
	r := newRig(t, nil)
	tr := r.transport(transporttest.New(transporttest.Config{}), nil)
	get(t.Context(), tr, "https://a.example")
	require.NoError(t, tr.Update(transport.Config{Hosts: map[string]transport.Host{"a.example": {}}}))
	assert.Subset(t, r.scrape(), map[string]float64{
		`sluice_attempts_total{sluice_host_pattern="*"}`:         1,
		`sluice_attempts_total{sluice_host_pattern="a.example"}`: 0,
	})
}

type brokenStore struct{}

func (brokenStore) Policy() throttle.Policy { return throttle.Policy{} }

func (brokenStore) Spend(context.Context, throttle.Request) (throttle.Reply, error) {
	return throttle.Reply{}, errors.New("no answer")
}

func TestPlainQueueIsWatchedUntilStopped(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var kinds []string
		r := newRig(t, func(_ context.Context, e queue.Event) { kinds = append(kinds, e.Kind) })
		q, err := queue.New(queue.Config{Name: "mail", Limit: throttle.Leaky(1, time.Second), Store: brokenStore{}, OnEvent: r.OnEvent})
		require.NoError(t, err)
		stop := r.WatchQueue(q)
		require.ErrorIs(t, q.Do(t.Context(), func(context.Context) error { return nil }), queue.ErrStore)

		const down = `sluice_store_down{sluice_host_pattern="mail"}`
		assert.Subset(t, r.scrape(), map[string]float64{down: 1, `sluice_refusals_total{error_type="store",sluice_host_pattern="mail"}`: 1})
		assert.Equal(t, []string{queue.EventStoreDown, queue.EventRefused}, kinds)
		stop()
		assert.NotContains(t, r.scrape(), down)
	})
}

func TestManualNamesWhatIsScraped(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t, nil)
		provider := transporttest.New(transporttest.Config{Limit: transporttest.Bucket(2, time.Second, 1)})
		tr := r.transport(provider, map[string]transport.Host{
			"*": {Limit: throttle.Leaky(10, time.Second), Routes: map[string]transport.Route{"/": {}}},
		})
		for range 30 {
			get(t.Context(), tr, "https://a.example/")
		}
		q, err := queue.New(queue.Config{})
		require.NoError(t, err)
		r.WatchQueue(q)
		budget, err := queue.New(queue.Config{Name: "budget", Limit: throttle.Daily(5, time.UTC).Of("tokens"), Store: memstore.New()})
		require.NoError(t, err)
		r.WatchQueue(budget)
		overload(t, q)
		names := func(text string) map[string]bool {
			set := map[string]bool{}
			for _, name := range regexp.MustCompile(`\b(sluice|error)_[a-z_]+`).FindAllString(text, -1) {
				set[regexp.MustCompile(`seconds_(bucket|count|sum)$`).ReplaceAllString(name, "seconds")] = true
			}
			return set
		}
		manual, err := os.ReadFile("../../docs/operations.md")
		require.NoError(t, err)
		assert.Equal(t, names(fmt.Sprint(r.scrape())), names(string(manual)))
	})
}

func TestCallsAllocateNothing(t *testing.T) {
	q, err := queue.New(queue.Config{OnEvent: newRig(t, queue.Log(nil)).OnEvent})
	require.NoError(t, err)
	assert.Zero(t, testing.AllocsPerRun(100, func() {
		_ = q.Do(t.Context(), func(context.Context) error { return nil })
	}))
}
