package main

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"sync"
	"sync/atomic"
	"time"

	"github.com/sluice/sluice/queue"
	"github.com/sluice/sluice/throttle"
	"github.com/sluice/sluice/transport"
)

const (
	jobURL  = "https://llm.example.com/v1/complete"
	workers = 32
)

var (
	keys          = []string{"key-a", "key-b", "key-c"}
	tokensAMinute = map[string]int{"key-a": 1_000_000, "key-b": 450_000, "key-c": 100_000}
)

// tokensOf returns the size of a job's nth prompt: from 500 to 3,500 tokens, and 2,000 on average.
func tokensOf(n int) int { return 500 + n%7*500 }

// A spreader sends each prompt with the key that has room soonest.
type spreader struct {
	sluice *transport.Transport
	client *http.Client
}

func newSpreader(base http.RoundTripper) (*spreader, error) {
	t, err := transport.New(transport.Config{Base: base, Hosts: map[string]transport.Host{"llm.example.com": {
		Key: transport.KeyByHeader("X-Api-Key"),
		KeyLimit: func(key string) throttle.Limit {
			n := tokensAMinute[key] * 99 / 100 // a network can bunch arrivals
			return throttle.Token(n, time.Minute, n).Of("tokens")
		},
	}}})
	return &spreader{t, &http.Client{Transport: t}}, err
}

// soonest returns the request that would leave first, or the refusals if none could leave.
func soonest(t *transport.Transport, choices []*http.Request) (*http.Request, error) {
	var best *http.Request
	var least time.Duration
	var refusals error
	for _, req := range choices {
		wait, err := t.Forecast(req)
		refusals = errors.Join(refusals, err)
		if err == nil && (best == nil || wait < least) {
			best, least = req, wait
		}
	}
	if best == nil {
		return nil, refusals
	}
	return best, nil
}

// choicesFor returns a request for each key.
func choicesFor(ctx context.Context, body []byte, tokens int) (choices []*http.Request, err error) {
	ctx = queue.WithUnits(ctx, "tokens", tokens)
	for _, key := range keys {
		req, err := http.NewRequestWithContext(ctx, http.MethodPost, jobURL, bytes.NewReader(body))
		if err != nil {
			return nil, err
		}
		req.Header.Set("X-Api-Key", key)
		choices = append(choices, req)
	}
	return choices, nil
}

func (s *spreader) send(ctx context.Context, r request) error {
	body, err := json.Marshal(r)
	if err != nil {
		return err
	}
	choices, err := choicesFor(ctx, body, r.MaxTokens)
	if err != nil {
		return err
	}
	req, err := soonest(s.sluice, choices)
	if err != nil {
		return err
	}
	resp, err := s.client.Do(req)
	if err != nil {
		return err
	}
	defer resp.Body.Close()
	if resp.StatusCode != http.StatusOK {
		return errors.New(resp.Status)
	}
	return nil
}

// sendAll sends so many prompts from a pool of workers. A worker stops at its first error.
func (s *spreader) sendAll(ctx context.Context, prompts int) error {
	var next atomic.Int64
	var wg sync.WaitGroup
	errs := make([]error, workers)
	for i := range workers {
		wg.Go(func() {
			for errs[i] == nil {
				n := int(next.Add(1))
				if n > prompts {
					return
				}
				errs[i] = s.send(ctx, request{"large", "Summarize this.", tokensOf(n)})
			}
		})
	}
	wg.Wait()
	return errors.Join(errs...)
}

func runJob(out io.Writer, prompts int) error {
	provider := newKeyedProvider()
	s, err := newSpreader(provider)
	if err != nil {
		return err
	}
	fmt.Fprintf(out, "\nA job of %d prompts goes over three keys, each prompt to the key that has room soonest.\n", prompts)
	start := time.Now()
	err = s.sendAll(context.Background(), prompts)
	if err != nil {
		return err
	}
	sent, throttled := map[string]int{}, 0
	for _, call := range provider.Calls() {
		sent[call.Header.Get("X-Api-Key")]++
		if call.Throttled {
			throttled++
		}
	}
	for _, key := range keys {
		fmt.Fprintf(out, "%s, %7d tokens a minute: %4d prompts\n", key, tokensAMinute[key], sent[key])
	}
	fmt.Fprintf(out, "Done in %v, with %d throttled.\n", time.Since(start).Round(100*time.Millisecond), throttled)
	return nil
}
