package preset_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"net/http"
	"strings"
	"time"

	"github.com/sluice/sluice/queue"
	"github.com/sluice/sluice/throttle"
	"github.com/sluice/sluice/transport"
	"github.com/sluice/sluice/transport/preset"
	"github.com/sluice/sluice/transport/transporttest"
)

// A preset is one line of a Config. This one knows that a spent balance is no
// rate limit, and so returns the 429 at once.
func Example() {
	openAI := transporttest.New(transporttest.Config{Handler: http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		http.Error(w, `{"error":{"type":"insufficient_quota"}}`, http.StatusTooManyRequests)
	})})
	t, err := transport.New(transport.Config{
		Hosts: map[string]transport.Host{"api.openai.com": preset.OpenAI()},
		Base:  openAI, // leave this out to use the network
	})
	if err != nil {
		log.Fatal(err)
	}
	client := &http.Client{Transport: t}

	resp, err := client.Post("https://api.openai.com/v1/responses", "application/json", strings.NewReader(`{"model":"small"}`))
	if err != nil {
		log.Fatal(err)
	}
	defer resp.Body.Close()
	fmt.Println("status", resp.StatusCode, "after", len(openAI.Arrivals()), "attempt")
	// Output: status 429 after 1 attempt
}

// Amend a preset before use: here, to hold refunds to one a minute.
func ExampleStripe() {
	stripe := preset.Stripe()
	stripe.MaxWait = 2 * time.Second
	stripe.Routes["POST /v1/refunds"] = transport.Route{Limit: throttle.Leaky(1, time.Minute)}

	t, err := transport.New(transport.Config{
		Hosts: map[string]transport.Host{"api.stripe.com": stripe},
		Base:  transporttest.New(transporttest.Config{}), // leave this out to use the network
	})
	if err != nil {
		log.Fatal(err)
	}
	for _, path := range []string{"/v1/refunds", "/v1/refunds", "/v1/payment_intents"} {
		fmt.Println(path, try(t, "https://api.stripe.com"+path, "amount=500"))
	}
	// Output:
	// /v1/refunds sent
	// /v1/refunds refused, held by Route.Limit
	// /v1/payment_intents sent
}

// Give a model a budget of tokens. The preset estimates each call's.
func ExampleKeyLimits() {
	openAI := preset.OpenAI()
	openAI.MaxWait = queue.NoWait
	openAI.KeyLimit = preset.KeyLimits(map[string]throttle.Limit{
		"large": throttle.Window(10_000, time.Minute).Of("tokens"),
	})

	t, err := transport.New(transport.Config{
		Hosts: map[string]transport.Host{"api.openai.com": openAI},
		Base:  transporttest.New(transporttest.Config{}), // leave this out to use the network
	})
	if err != nil {
		log.Fatal(err)
	}
	for _, model := range []string{"large", "large", "small"} {
		body := fmt.Sprintf(`{"input":"Hello","max_output_tokens":6000,"model":%q}`, model)
		fmt.Println(model, try(t, "https://api.openai.com/v1/responses", body))
	}
	// Output:
	// large sent
	// large refused, held by Limit
	// small sent
}

// try posts a body, and says what became of it.
func try(t *transport.Transport, url, body string) string {
	req, err := http.NewRequestWithContext(context.Background(), http.MethodPost, url, strings.NewReader(body))
	if err != nil {
		log.Fatal(err)
	}
	resp, err := t.RoundTrip(req)
	if refusal, ok := errors.AsType[*queue.Error](err); ok {
		return "refused, held by " + refusal.HeldBy
	} else if err != nil {
		log.Fatal(err)
	}
	defer resp.Body.Close()
	return "sent"
}
