package main

import (
	"context"
	"errors"
	"net/http"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/sluice/sluice/queue"
	"github.com/sluice/sluice/throttle"
	"github.com/sluice/sluice/throttle/redisstore"
	"github.com/sluice/sluice/transport"
)

const perSecond = 50

// play is what each process of the fleet runs.
func play(ctx context.Context, role, redisAddr, providerURL string) error {
	client := redis.NewClient(&redis.Options{Addr: redisAddr})
	defer client.Close() //nolint:errcheck // Nothing is left to write.
	t, err := transport.New(transport.Config{
		// Processes lets a process that starts during an outage know its share.
		Store: redisstore.New(client, redisstore.Options{Prefix: "example", Processes: 4}),
		// Every process is given the whole limit.
		Hosts: map[string]transport.Host{"*": {Limit: throttle.All(throttle.Leaky(perSecond, time.Second), throttle.InFlight(10))}},
	})
	if err != nil {
		return err
	}
	api := &http.Client{Transport: t}

	var gap time.Duration
	if role == "checkout" {
		gap = time.Second / 30
		time.Sleep(time.Second) // so that the batch has a backlog by then
	}
	err = send(withRole(ctx, role), api, providerURL+"/"+role, 45, gap)
	return errors.Join(err, t.Shutdown(ctx))
}

// withRole returns the context for a role's calls.
func withRole(ctx context.Context, role string) context.Context {
	if role == "checkout" {
		// A customer is waiting: go first, or be refused if even that takes too long.
		return queue.WithMaxWait(queue.WithPriority(ctx, queue.High), 5*time.Second)
	}
	// The batch takes what is left, however long checkout keeps it waiting.
	return queue.WithMaxWait(queue.WithPriority(ctx, queue.Low), queue.Forever)
}

// send starts so many calls, a gap apart, and waits for them all.
func send(ctx context.Context, api *http.Client, url string, calls int, gap time.Duration) (err error) {
	ended := make(chan error, calls)
	for range calls {
		go func() { ended <- get(ctx, api, url) }()
		time.Sleep(gap)
	}
	for range calls {
		err = errors.Join(err, <-ended)
	}
	return err
}

func get(ctx context.Context, api *http.Client, url string) error {
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, url, nil)
	if err != nil {
		return err
	}
	resp, err := api.Do(req)
	if err != nil {
		return err
	}
	return resp.Body.Close()
}
