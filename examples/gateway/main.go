// Gateway sends prompts to a language model within each model's calls and tokens
// a minute. It reserves the most that a prompt could use, settles the true figure
// once the answer has streamed, and fails over to a smaller model when the wait
// would be long. Then it spreads a job over three unequal API keys, by asking which
// has room. Its providers are fakes, and it takes about five seconds.
//
//	go run ./examples/gateway
package main

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"os"
	"time"

	"github.com/sluice/sluice/queue"
	"github.com/sluice/sluice/throttle"
	"github.com/sluice/sluice/transport"
)

const (
	maxTokens = 1000
	patience  = 2 * time.Second // the longest that a prompt waits for one model
)

var (
	models = []string{"large", "small"} // in order of preference
	limits = map[string]throttle.Limit{"large": perMinute(60, 2000), "small": perMinute(2, 50_000)}
)

func perMinute(calls, tokens int) throttle.Limit {
	return throttle.All(throttle.Window(calls, time.Minute), throttle.Window(tokens, time.Minute).Of("tokens"))
}

func main() {
	if err := run(os.Stdout, 50*time.Millisecond); err != nil {
		log.Fatal(err)
	}
	if err := runJob(os.Stdout, 800); err != nil {
		log.Fatal(err)
	}
}

func run(out io.Writer, perWord time.Duration) error {
	server := httptest.NewServer(provider(perWord))
	defer server.Close()
	g, err := newGateway(server.URL)
	if err != nil {
		return err
	}
	fmt.Fprintf(out, "Each prompt reserves over %d tokens, and the large model allows 2000 a minute.\n", maxTokens)
	for i := range 7 {
		fmt.Fprintf(out, "%d: ", i+1)
		err := g.complete(context.Background(), out, "What does a sluice do?")
		if refusal, ok := errors.AsType[*queue.Error](err); ok {
			fmt.Fprintf(out, "every model is busy; try again in %v\n", refusal.RetryAfter.Round(time.Second))
		} else if err != nil {
			return err
		}
	}
	return nil
}

type gateway struct {
	client *http.Client
	url    string
}

func newGateway(url string) (*gateway, error) {
	t, err := transport.New(transport.Config{Hosts: map[string]transport.Host{"*": {
		KeyLimit: func(model string) throttle.Limit { return limits[model] },
		MaxWait:  patience, // unlike a deadline, it does not cut a long answer short
		Billed:   true,
	}}})
	return &gateway{&http.Client{Transport: t}, url}, err
}

// complete streams to out the answer of the first model that can take the prompt.
func (g *gateway) complete(ctx context.Context, out io.Writer, prompt string) (err error) {
	for _, model := range models {
		ctx := queue.WithUnits(transport.WithKey(ctx, model), "tokens", len(prompt)/4+maxTokens)
		ctx, receipt := queue.Track(ctx)
		var used int
		used, err = g.stream(ctx, out, request{model, prompt, maxTokens})
		if err == nil {
			receipt.Settle("tokens", used)
			fmt.Fprintf(out, "[%s, %d tokens]\n", model, used)
			return nil
		}
		if receipt.MaybeSent() {
			break // this model may have charged for it, so its estimate stands
		}
	}
	return err
}

// stream copies an answer to out as it comes, and returns the tokens that it used.
func (g *gateway) stream(ctx context.Context, out io.Writer, r request) (int, error) {
	body, err := json.Marshal(r)
	if err != nil {
		return 0, err
	}
	req, err := http.NewRequestWithContext(ctx, http.MethodPost, g.url, bytes.NewReader(body))
	if err != nil {
		return 0, err
	}
	resp, err := g.client.Do(req)
	if err != nil {
		return 0, err
	}
	defer resp.Body.Close()
	if resp.StatusCode != http.StatusOK {
		return 0, fmt.Errorf("%s: %s", r.Model, resp.Status)
	}
	for chunks := json.NewDecoder(resp.Body); ; {
		var c chunk
		if err := chunks.Decode(&c); err != nil {
			return 0, fmt.Errorf("%s: the answer broke off: %w", r.Model, err)
		}
		fmt.Fprint(out, c.Text)
		if c.Usage > 0 {
			return c.Usage, nil
		}
	}
}
