// Fleet runs checkout and a batch job as separate processes, which share one allowance
// of 50 calls a second through Redis, and draws who got it. The batch takes all that it
// can. Checkout sends 30 calls a second for a while, and goes ahead of the batch.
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
	"net/http/httptest"
	"os"
	"os/exec"
	"strings"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/sluice/sluice/transport/transporttest"
)

func main() {
	addr := flag.String("redis", "localhost:6379", "the address of a Redis server")
	flag.Parse()
	if err := run(context.Background(), os.Stdout, *addr); err != nil {
		log.Fatal(err)
	}
}

// run starts the provider and the fleet, or else plays one role in a fleet that it has started.
func run(ctx context.Context, out io.Writer, addr string) error {
	if role := os.Getenv("FLEET_ROLE"); role != "" {
		return play(ctx, role, os.Getenv("FLEET_REDIS"), os.Getenv("FLEET_PROVIDER"))
	}
	client := redis.NewClient(&redis.Options{Addr: addr})
	if err := errors.Join(client.Ping(ctx).Err(), client.Close()); err != nil {
		return fmt.Errorf("this example needs Redis at %s; start redis-server, or set -redis: %w", addr, err)
	}
	self, err := os.Executable()
	if err != nil {
		return err
	}
	provider := transporttest.New(transporttest.Config{Limit: transporttest.Bucket(perSecond, time.Second, 25)})
	server := httptest.NewServer(provider)
	defer server.Close()

	roles := []string{"checkout", "batch", "batch", "batch"}
	ended := make(chan error, len(roles))
	for _, role := range roles {
		process := exec.CommandContext(ctx, self)
		process.Env = append(os.Environ(), "FLEET_ROLE="+role, "FLEET_REDIS="+addr, "FLEET_PROVIDER="+server.URL)
		process.Stderr = os.Stderr
		go func() { ended <- process.Run() }()
	}
	for range roles {
		err = errors.Join(err, <-ended)
	}
	if err != nil {
		return err
	}
	draw(out, provider.Arrivals())
	return nil
}

// draw prints a row for each half second, with a mark for each call that the provider saw.
func draw(out io.Writer, arrivals []transporttest.Arrival) {
	const row = 500 * time.Millisecond
	fmt.Fprintln(out, "# checkout   . batch")
	var rows []map[string]int
	total, throttled := map[string]int{}, 0
	for _, a := range arrivals {
		i := int(a.Time.Sub(arrivals[0].Time) / row)
		for len(rows) <= i {
			rows = append(rows, map[string]int{})
		}
		rows[i][a.Path]++
		total[a.Path]++
		if a.Throttled {
			throttled++
		}
	}
	for i, calls := range rows {
		fmt.Fprintf(out, "%4.1f s  %s%s\n", (time.Duration(i) * row).Seconds(), strings.Repeat("#", calls["/checkout"]), strings.Repeat(".", calls["/batch"]))
	}
	fmt.Fprintf(out, "checkout: %d calls, batch: %d calls, %d got 429\n", total["/checkout"], total["/batch"], throttled)
}
