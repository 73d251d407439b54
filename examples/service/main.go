// Service runs Sluice as a long-lived program would: with its settings in a file
// that SIGHUP reloads, with logs, Prometheus metrics and a status page. It calls
// a provider inside the process, so it needs no network. From the repository's root:
//
//	go run ./examples/service
//
// It logs its pid and the URLs of its metrics and its status page. Edit
// examples/service/sluice.yaml, then run kill -HUP with that pid. A bad file is
// logged, and changes nothing.
package main

import (
	"context"
	"errors"
	"flag"
	"log/slog"
	"net"
	"net/http"
	"net/url"
	"os"
	"os/signal"
	"sync"
	"syscall"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	exporter "go.opentelemetry.io/otel/exporters/prometheus"
	"go.opentelemetry.io/otel/sdk/metric"

	"github.com/sluice/sluice/queue"
	"github.com/sluice/sluice/transport"
	"github.com/sluice/sluice/transport/configfile"
	"github.com/sluice/sluice/transport/statuspage"
	"github.com/sluice/sluice/transport/telemetry"
	"github.com/sluice/sluice/transport/transporttest"
)

func main() {
	path := flag.String("config", "examples/service/sluice.yaml", "the settings `file`")
	addr := flag.String("listen", "127.0.0.1:0", "the `address` at which to serve /metrics and /debug/sluice; port 0 picks a free one")
	flag.Parse()
	logger := slog.New(slog.NewTextHandler(os.Stderr, nil))

	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	err := run(ctx, *path, *addr, logger)
	stop()
	if err != nil {
		logger.Error("stopped", "error", err)
		os.Exit(1)
	}
}

func run(ctx context.Context, path, addr string, logger *slog.Logger) error {
	hangups := make(chan os.Signal, 1)
	signal.Notify(hangups, syscall.SIGHUP)
	defer signal.Stop(hangups)

	t, metrics, err := newTransport(path, logger)
	if err != nil {
		return err
	}
	listener, err := net.Listen("tcp", addr)
	if err != nil {
		return err
	}
	mux := http.NewServeMux()
	mux.Handle("GET /metrics", metrics)
	mux.Handle("GET /debug/sluice", statuspage.Handler(t))
	server, failed := &http.Server{Handler: mux, ReadHeaderTimeout: 10 * time.Second}, make(chan error, 1)
	go func() { failed <- server.Serve(listener) }()
	defer func() { _ = server.Close() }()
	origin := "http://" + listener.Addr().String()
	logger.Info("serving", "pid", os.Getpid(), "metrics", origin+"/metrics", "status", origin+"/debug/sluice")

	var calls sync.WaitGroup
	defer calls.Wait()
	client, work := &http.Client{Transport: t}, time.Tick(50*time.Millisecond)
	for {
		select {
		case <-work:
			calls.Go(func() { search(client, logger) })
		case <-hangups:
			if err := reload(t, path); err != nil {
				logger.Error("kept the old settings", "error", err)
			} else {
				logger.Info("reloaded", "file", path)
			}
		case err := <-failed:
			return err
		case <-ctx.Done():
			grace, cancel := context.WithTimeout(context.Background(), 5*time.Second)
			err := t.Shutdown(grace)
			cancel()
			return err
		}
	}
}

// newTransport returns a Transport with the file's settings, and the page of its metrics.
func newTransport(path string, logger *slog.Logger) (*transport.Transport, http.Handler, error) {
	cfg, err := configfile.Load(path)
	if err != nil {
		return nil, nil, err
	}
	registry := prometheus.NewRegistry()
	reader, err := exporter.New(exporter.WithRegisterer(registry), exporter.WithoutScopeInfo())
	if err != nil {
		return nil, nil, err
	}
	tel, err := telemetry.New(telemetry.Config{
		MeterProvider: metric.NewMeterProvider(metric.WithReader(reader)),
		Next:          queue.Log(logger),
	})
	if err != nil {
		return nil, nil, err
	}
	cfg.OnEvent = tel.OnEvent
	// Leave Base out to call the network.
	cfg.Base = transporttest.New(transporttest.Config{Limit: transporttest.Bucket(50, time.Second, 10), RetryAfter: true})
	t, err := transport.New(cfg)
	if err != nil {
		return nil, nil, err
	}
	tel.Watch(t)
	return t, promhttp.HandlerFor(registry, promhttp.HandlerOpts{}), nil
}

// reload changes nothing if it fails.
func reload(t *transport.Transport, path string) error {
	cfg, err := configfile.Load(path)
	if err != nil {
		return err
	}
	return t.Update(cfg)
}

// search stands for the service's own work.
func search(client *http.Client, logger *slog.Logger) {
	resp, err := client.Get("https://search.example.com/?q=sluice")
	if err == nil {
		_ = resp.Body.Close()
		return
	}
	// Refusals are logged by queue.Log, which keeps a storm of them to a few lines.
	if refusal := (*queue.Error)(nil); errors.As(err, &refusal) {
		return
	}
	if outer, ok := errors.AsType[*url.Error](err); ok {
		err = outer.Err // the URL may hold a secret
	}
	logger.Warn("search failed", "error", err)
}
