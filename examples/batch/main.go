// Batch works through thousands of calls with a pool of workers and nothing
// configured. Sluice finds the provider's limit from its answers, so no call
// fails. It needs no network and takes about ten seconds.
//
//	go run ./examples/batch
package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log"
	"net/http"
	"os"
	"os/signal"
	"sync"

	"github.com/sluice/sluice/transport"
)

const (
	items   = 3000
	workers = 50
)

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	err := run(ctx, os.Stdout, newProvider())
	stop()
	if err != nil {
		log.Fatal(err)
	}
}

func run(ctx context.Context, out io.Writer, base http.RoundTripper) error {
	// The client has no Timeout, because that would count the time that a call waits for its turn.
	t, err := transport.New(transport.Config{Base: base}) // leave Base out to use the network
	if err != nil {
		return err
	}
	client := &http.Client{Transport: t}

	ids := make(chan int, items)
	for id := range items {
		ids <- id
	}
	close(ids)

	bar := startProgress(out, items)
	errs := make([]error, items)
	var pool sync.WaitGroup
	for range workers {
		pool.Go(func() {
			// The worker neither sleeps nor retries. Each call waits until the provider has room.
			for id := range ids {
				errs[id] = fetch(ctx, client, id)
				if errs[id] == nil {
					bar.advance()
				}
			}
		})
	}
	pool.Wait()
	bar.stop()

	if ctx.Err() != nil {
		return context.Cause(ctx)
	}
	stats := t.Stats()[host]
	fmt.Fprintf(out, "%d requests, %d throttled\n", stats.Sent, stats.Throttled)
	return errors.Join(errs...)
}

func fetch(ctx context.Context, client *http.Client, id int) error {
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, fmt.Sprintf("https://%s/v1/items/%d", host, id), nil)
	if err != nil {
		return err
	}
	resp, err := client.Do(req)
	if err != nil {
		return err
	}
	defer resp.Body.Close()
	if resp.StatusCode != http.StatusOK {
		return fmt.Errorf("item %d: %s", id, resp.Status)
	}
	_, err = io.Copy(io.Discard, resp.Body)
	return err
}
