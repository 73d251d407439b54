// Fleet shows four pods sharing one allowance through Redis. Each pod is a
// client with its own transport and its own connection to Redis, as it would be
// in a process of its own. They call an embedded provider that allows 50 calls a
// second, first each on its own, and then together.
//
//	redis-server --save '' &
//	go run ./examples/fleet -redis localhost:6379
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"log"
	"net/http"
	"os"
	"sync"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/sluice/sluice/throttle"
	"github.com/sluice/sluice/throttle/redisstore"
	"github.com/sluice/sluice/transport"
	"github.com/sluice/sluice/transport/transporttest"
)

const pods, callsEach, perSecond = 4, 20, 50

func main() {
	addr := flag.String("redis", "localhost:6379", "the address of a Redis server")
	flag.Parse()
	if err := compare(context.Background(), os.Stdout, *addr); err != nil {
		log.Fatal(err)
	}
}

func compare(ctx context.Context, out io.Writer, addr string) error {
	shared := make([]throttle.Store, pods)
	for i := range shared {
		client := redis.NewClient(&redis.Options{Addr: addr})
		defer client.Close() //nolint:errcheck // Nothing is left to write.
		if err := client.Ping(ctx).Err(); err != nil {
			return fmt.Errorf("this example needs Redis at %s; start redis-server, or set -redis: %w", addr, err)
		}
		// Processes lets a pod that starts during an outage know its share.
		shared[i] = redisstore.New(client, redisstore.Options{Prefix: "example", Processes: pods})
	}
	if err := run(ctx, out, "each on its own", make([]throttle.Store, pods)); err != nil {
		return err
	}
	return run(ctx, out, "through Redis", shared)
}

// run has one pod for each store send its calls, and prints what the provider saw.
func run(ctx context.Context, out io.Writer, title string, stores []throttle.Store) error {
	provider := transporttest.New(transporttest.Config{Limit: transporttest.Bucket(perSecond, time.Second, 10)})
	start, errs := time.Now(), make([]error, len(stores))
	var wg sync.WaitGroup
	for i, store := range stores {
		wg.Go(func() { errs[i] = pod(ctx, provider, store) })
	}
	wg.Wait()

	throttled := 0
	for _, a := range provider.Arrivals() {
		if a.Throttled {
			throttled++
		}
	}
	fmt.Fprintf(out, "%-16s %d calls in %.1f s, %d got 429\n", title+":", len(provider.Arrivals()), time.Since(start).Seconds(), throttled)
	return errors.Join(errs...)
}

func pod(ctx context.Context, provider http.RoundTripper, store throttle.Store) error {
	t, err := transport.New(transport.Config{
		Base:  provider,
		Store: store,
		Hosts: map[string]transport.Host{
			// Every pod is given the whole limit. Retries and learning are off
			// only so that the 429s show.
			"api.example.com": {Limit: throttle.Leaky(perSecond, time.Second), MaxAttempts: 1, NoLearning: true},
		},
	})
	if err != nil {
		return err
	}
	client := &http.Client{Transport: t}
	for range callsEach {
		req, err := http.NewRequestWithContext(ctx, http.MethodGet, "https://api.example.com/v1/items", nil)
		if err != nil {
			return err
		}
		resp, err := client.Do(req)
		if err != nil {
			return err
		}
		resp.Body.Close()
	}
	return t.Shutdown(ctx)
}
