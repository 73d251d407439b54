package telemetry_test

import (
	"context"
	"fmt"
	"log"
	"log/slog"
	"net/http"

	"go.opentelemetry.io/otel/sdk/metric"
	"go.opentelemetry.io/otel/sdk/metric/metricdata"

	"github.com/sluice/sluice/queue"
	"github.com/sluice/sluice/transport"
	"github.com/sluice/sluice/transport/telemetry"
	"github.com/sluice/sluice/transport/transporttest"
)

// Metrics, span events and logs for one transport.
func Example() {
	reader := metric.NewManualReader() // or an exporter's
	tel, err := telemetry.New(telemetry.Config{
		MeterProvider: metric.NewMeterProvider(metric.WithReader(reader)),
		Next:          queue.Log(slog.Default()),
	})
	if err != nil {
		log.Fatal(err)
	}
	t, err := transport.New(transport.Config{Base: transporttest.New(transporttest.Config{}), OnEvent: tel.OnEvent})
	if err != nil {
		log.Fatal(err)
	}
	tel.Watch(t)

	client := &http.Client{Transport: t}
	for _, url := range []string{"https://a.example.com", "https://b.example.com"} {
		resp, err := client.Get(url)
		if err != nil {
			log.Fatal(err)
		}
		_ = resp.Body.Close()
	}

	var collected metricdata.ResourceMetrics
	if err := reader.Collect(context.Background(), &collected); err != nil {
		log.Fatal(err)
	}
	for _, m := range collected.ScopeMetrics[0].Metrics {
		if m.Name == "sluice.attempts" {
			point := m.Data.(metricdata.Sum[int64]).DataPoints[0]
			pattern, _ := point.Attributes.Value("sluice.host.pattern")
			fmt.Println(point.Value, "attempts under", pattern.AsString())
		}
	}
	// Output: 2 attempts under *
}
