package transporttest_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"net/http"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/sluice/sluice/queue"
	"github.com/sluice/sluice/transport"
	"github.com/sluice/sluice/transport/transporttest"
)

// This file holds the code of docs/testing.md.

// post stands for the user's own code.
func post(ctx context.Context, client *http.Client, key, text string) error {
	req, err := http.NewRequestWithContext(ctx, http.MethodPost, "https://api.example.com/v1/chat", strings.NewReader(text))
	if err != nil {
		return err
	}
	req.Header.Set("Authorization", key)
	resp, err := client.Do(req)
	if err != nil {
		return err
	}
	defer resp.Body.Close()
	if resp.StatusCode != http.StatusOK {
		return errors.New(resp.Status)
	}
	return nil
}

// Each credential has 1,000 tokens an hour, and here a token is a byte of the body.
func Example_tokensByCredential() {
	provider := transporttest.New(transporttest.Config{
		RetryAfter: true,
		Rules: []transporttest.Rule{{
			Limit: transporttest.SlidingWindow(1000, time.Hour),
			Key:   transport.KeyByHeader("Authorization"),
			Cost:  func(r *http.Request) int { return int(r.ContentLength) },
		}},
	})
	sluice, err := transport.New(transport.Config{Base: provider}) // and your Hosts
	if err != nil {
		log.Fatal(err)
	}
	client := &http.Client{Transport: sluice}

	for _, key := range []string{"alice", "alice", "alice", "bob"} {
		err := post(context.Background(), client, key, strings.Repeat("x", 600)) // your code
		fmt.Println(key, "passed:", err == nil, "refused unsent:", errors.Is(err, queue.ErrTooLate))
	}
	for _, call := range provider.Calls() {
		fmt.Println(call.Header.Get("Authorization"), "throttled:", call.Throttled)
	}
	// Output:
	// alice passed: true refused unsent: false
	// alice passed: false refused unsent: false
	// alice passed: false refused unsent: true
	// bob passed: true refused unsent: false
	// alice throttled: false
	// alice throttled: true
	// bob throttled: false
}

func TestRidesOutAnOutage(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		provider := transporttest.New(transporttest.Config{})
		sluice, err := transport.New(transport.Config{Base: provider})
		if err != nil {
			t.Fatal(err)
		}
		client := &http.Client{Transport: sluice}
		if err := post(t.Context(), client, "alice", "first"); err != nil {
			t.Fatal(err)
		}

		provider.Outage(time.Second, transporttest.Unreachable)
		if err := post(t.Context(), client, "alice", "second"); err != nil {
			t.Fatal(err)
		}
		if n := len(provider.Calls()); n != 2 {
			t.Errorf("%d calls arrived; want each of the 2 once", n)
		}
	})
}
