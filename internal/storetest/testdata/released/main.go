// This program is built against the first release, for the tests of an upgrade. It prints
// "ready", waits for its input to end, makes its calls, and prints how many were served.
package main

import (
	"flag"
	"fmt"
	"io"
	"log"
	"net/http"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/sluice/sluice/throttle"
	"github.com/sluice/sluice/throttle/filestore"
	"github.com/sluice/sluice/throttle/redisstore"
	"github.com/sluice/sluice/transport"
)

func main() {
	var limit, routeLimit throttle.Limit
	flag.TextVar(&limit, "limit", limit, "the host's limit")
	flag.TextVar(&routeLimit, "route", routeLimit, "the limit of /orders/{id}")
	addr, path := flag.String("redis", "", "the address of Redis"), flag.String("file", "", "the path of a file store")
	url, calls := flag.String("url", "", "what to call"), flag.Int("calls", 1, "how many calls to make at once")
	flag.Parse()

	var store throttle.Store = redisstore.New(redis.NewClient(&redis.Options{Addr: *addr}), redisstore.Options{Timeout: 1 << 36})
	if *path != "" {
		store = must(filestore.Open(*path))
	}
	client := &http.Client{Timeout: 15 * time.Second, Transport: must(transport.New(transport.Config{Store: store, Hosts: map[string]transport.Host{
		"*": {Limit: limit, MaxAttempts: 1, Routes: map[string]transport.Route{"/orders/{id}": {Limit: routeLimit}}},
	}}))}
	fmt.Println("ready")
	must(io.ReadAll(os.Stdin))

	var served atomic.Int64
	var wg sync.WaitGroup
	for range *calls {
		wg.Go(func() {
			resp, err := client.Get(*url)
			if err == nil {
				resp.Body.Close()
				served.Add(1)
			}
		})
	}
	wg.Wait()
	fmt.Println(served.Load())
}

func must[T any](v T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return v
}
