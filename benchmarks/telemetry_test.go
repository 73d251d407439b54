package benchmarks

import (
	"context"
	"io"
	"log/slog"
	"testing"

	"github.com/stretchr/testify/require"
	"go.opentelemetry.io/otel/sdk/metric"

	"github.com/sluice/sluice/queue"
	"github.com/sluice/sluice/transport"
	"github.com/sluice/sluice/transport/telemetry"
)

type eventHook = func(context.Context, queue.Event)

var telemetryRace = race{
	rivals: rivals(callCase{}.plain),
	entries: []entry{
		{"No hook", hooked(func(testing.TB) eventHook { return nil })},
		{"Log", hooked(logHook)},
		{"Telemetry", hooked(func(tb testing.TB) eventHook { return telemetryHook(tb, nil) })},
		{"Telemetry and Log", hooked(func(tb testing.TB) eventHook { return telemetryHook(tb, logHook(tb)) })},
	},
	time: versusBest, allocs: atMost(0),
}

func init() {
	register("speed-telemetry", "RoundTrip inside its limit with logs and metrics on, beside the peers' plain stacks", telemetryRace.report)
}

func BenchmarkTelemetry(b *testing.B) { telemetryRace.benchmark(b) }

func hooked(hook func(testing.TB) eventHook) workload {
	return func(tb testing.TB) func(int) func() bool {
		return callCase{}.callers(tb, newTransport(tb, transport.Config{
			Base: newCanned(), Hosts: everyHost(transport.Host{Limit: ampleToken}), OnEvent: hook(tb),
		}))
	}
}

func logHook(testing.TB) eventHook { return queue.Log(slog.New(slog.NewJSONHandler(io.Discard, nil))) }

func telemetryHook(tb testing.TB, next eventHook) eventHook {
	provider := metric.NewMeterProvider(metric.WithReader(metric.NewManualReader()))
	tel, err := telemetry.New(telemetry.Config{MeterProvider: provider, Next: next})
	require.NoError(tb, err)
	return tel.OnEvent
}
