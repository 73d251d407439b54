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
	api, url := &http.Client{Transport: t}, providerURL+"/"+role
	if role == "checkout" {
		time.Sleep(time.Second)
		err = send(queue.WithPriority(ctx, queue.High), api, url, 45, time.Second/30)
	} else {
		err = send(queue.WithPriority(ctx, queue.Low), api, url, 45, 0)
	}
	return errors.Join(err, t.Shutdown(ctx))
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
