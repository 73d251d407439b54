package transport_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"log"
	"net/http"
	"strings"
	"sync"
	"time"

	"github.com/hashicorp/go-retryablehttp"

	"github.com/sluice/sluice/queue"
	"github.com/sluice/sluice/throttle"
	"github.com/sluice/sluice/transport"
	"github.com/sluice/sluice/transport/transporttest"
)

// Pace a burst of calls to a host. The fake provider stands in for the network:
// leave Base out to use the real one.
func Example() {
	provider := transporttest.New(transporttest.Config{Limit: transporttest.Bucket(100, time.Second, 10)})
	t, err := transport.New(transport.Config{
		Base:  provider,
		Hosts: map[string]transport.Host{"pay.example.com": {Limit: throttle.Leaky(100, time.Second), MaxInFlight: 4}},
	})
	if err != nil {
		log.Fatal(err)
	}
	client := &http.Client{Transport: t}

	var wg sync.WaitGroup
	for range 20 {
		wg.Go(func() {
			if resp, err := client.Get("https://pay.example.com/v1/balance"); err == nil {
				resp.Body.Close()
			}
		})
	}
	wg.Wait()
	stats := t.Stats()["pay.example.com"]
	fmt.Println(stats.Sent, "sent,", stats.Throttled, "throttled")
	// Output: 20 sent, 0 throttled
}

// Handle a refusal. The client's own error quotes the URL, which may hold a
// secret, so log the *queue.Error inside it.
func Example_refusal() {
	t, err := transport.New(transport.Config{
		Base:  transporttest.New(transporttest.Config{}),
		Hosts: map[string]transport.Host{"hooks.example.com": {Limit: throttle.Leaky(1, time.Hour), MaxWait: time.Second}},
	})
	if err != nil {
		log.Fatal(err)
	}
	client := &http.Client{Transport: t}

	for range 2 {
		resp, err := client.Get("https://hooks.example.com/SECRET")
		if refusal, ok := errors.AsType[*queue.Error](err); ok {
			fmt.Printf("%s: %v (%s); try again in %v\n", refusal.Host, refusal.Reason, refusal.Setting, refusal.RetryAfter.Round(time.Hour))
			continue
		} else if err != nil {
			log.Fatal(err)
		}
		resp.Body.Close()
		fmt.Println(resp.Status)
	}
	// Output:
	// 200 OK
	// hooks.example.com: cannot leave in time (MaxWait); try again in 1h0m0s
}

// Learn whether a charge that failed may have been made all the same.
func Example_maybeSent() {
	hangsUp := http.HandlerFunc(func(http.ResponseWriter, *http.Request) { panic(http.ErrAbortHandler) })
	t, err := transport.New(transport.Config{
		Base:  transporttest.New(transporttest.Config{Handler: hangsUp}),
		Hosts: map[string]transport.Host{"pay.example.com": {Limit: throttle.Leaky(1, time.Hour), Billed: true}},
	})
	if err != nil {
		log.Fatal(err)
	}
	client := &http.Client{Transport: t}

	for range 2 {
		ctx, receipt := queue.Track(context.Background())
		req, _ := http.NewRequestWithContext(ctx, http.MethodPost, "https://pay.example.com/v1/charges", strings.NewReader("amount=500"))
		switch resp, err := client.Do(req); {
		case err == nil:
			resp.Body.Close()
		case receipt.MaybeSent():
			fmt.Println("look the charge up before making it again")
		default:
			fmt.Println("the card was not charged")
		}
	}
	// Output:
	// look the charge up before making it again
	// the card was not charged
}

// Give one endpoint a tighter limit than its host's.
func ExampleRoute() {
	t, err := transport.New(transport.Config{
		Base: transporttest.New(transporttest.Config{}),
		Hosts: map[string]transport.Host{"api.example.com": {
			Limit:  throttle.Token(100, time.Second, 100),
			Routes: map[string]transport.Route{"GET /reports/{id}": {Limit: throttle.Window(1, time.Hour)}},
		}},
	})
	if err != nil {
		log.Fatal(err)
	}
	client := &http.Client{Transport: t}

	for _, path := range []string{"/reports/1", "/reports/2", "/orders/1"} {
		resp, err := client.Get("https://api.example.com" + path)
		if err == nil {
			resp.Body.Close()
		}
		fmt.Println(path, "refused:", errors.Is(err, queue.ErrTooLate))
	}
	// Output:
	// /reports/1 refused: false
	// /reports/2 refused: true
	// /orders/1 refused: false
}

// Give each account an allowance of its own.
func ExampleKeyByHeader() {
	t, err := transport.New(transport.Config{
		Base: transporttest.New(transporttest.Config{}),
		Hosts: map[string]transport.Host{
			"api.example.com": {Limit: throttle.Window(1, time.Hour), Key: transport.KeyByHeader("X-Account")},
		},
	})
	if err != nil {
		log.Fatal(err)
	}
	client := &http.Client{Transport: t}

	for _, account := range []string{"acct_1", "acct_1", "acct_2"} {
		req, _ := http.NewRequest(http.MethodGet, "https://api.example.com/orders", nil)
		req.Header.Set("X-Account", account)
		resp, err := client.Do(req)
		if err == nil {
			resp.Body.Close()
		}
		fmt.Println(account, "refused:", errors.Is(err, queue.ErrTooLate))
	}
	// Output:
	// acct_1 refused: false
	// acct_1 refused: true
	// acct_2 refused: false
}

// Treat a 200 whose body says "slow down" as a 429.
func ExampleAnswer_Peek() {
	answers := []string{`{"errors":[{"code":"THROTTLED"}]}`, `{"data":{}}`}
	provider := transporttest.New(transporttest.Config{Handler: http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		fmt.Fprint(w, answers[0])
		answers = answers[1:]
	})})
	t, err := transport.New(transport.Config{Base: provider, Hosts: map[string]transport.Host{"shop.example.com": {
		Classify: func(a *transport.Answer, v transport.Verdict) transport.Verdict {
			if bytes.Contains(a.Peek(), []byte(`"code":"THROTTLED"`)) {
				return transport.Verdict{Retry: true, Rejected: true, Slow: transport.SlowQueue}
			}
			return v
		},
	}}})
	if err != nil {
		log.Fatal(err)
	}

	resp, err := (&http.Client{Transport: t}).Post("https://shop.example.com/graphql", "application/json", strings.NewReader("{}"))
	if err != nil {
		log.Fatal(err)
	}
	resp.Body.Close()
	fmt.Println(len(provider.Arrivals()), "attempts")
	// Output: 2 attempts
}

// Lift a limit without a restart.
func ExampleTransport_Update() {
	t, err := transport.New(transport.Config{
		Base:  transporttest.New(transporttest.Config{}),
		Hosts: map[string]transport.Host{"api.example.com": {Limit: throttle.Window(1, time.Hour)}},
	})
	if err != nil {
		log.Fatal(err)
	}
	call := func() {
		resp, err := (&http.Client{Transport: t}).Get("https://api.example.com/")
		if err == nil {
			resp.Body.Close()
		}
		fmt.Println("refused:", errors.Is(err, queue.ErrTooLate))
	}

	call()
	call()
	err = t.Update(transport.Config{Hosts: map[string]transport.Host{"api.example.com": {Limit: throttle.Window(2, time.Hour)}}})
	if err != nil {
		log.Fatal(err)
	}
	call()
	call() // the first call still counts
	// Output:
	// refused: false
	// refused: true
	// refused: false
	// refused: true
}

// Fit Sluice into a go-retryablehttp client. It goes on retrying a GET, and
// stops repeating a POST that may have been acted on.
func ExampleTransport_Install() {
	failing := http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusBadGateway) })
	provider := transporttest.New(transporttest.Config{Handler: failing})
	client := retryablehttp.NewClient()
	client.HTTPClient.Transport = provider
	client.RetryMax, client.RetryWaitMin, client.Logger = 2, time.Millisecond, nil

	t, err := transport.New(transport.Config{})
	if err != nil {
		log.Fatal(err)
	}
	t.Install(client)

	for _, method := range []string{http.MethodGet, http.MethodPost} {
		req, _ := retryablehttp.NewRequest(method, "https://api.example.com/orders", nil)
		if resp, err := client.Do(req); err == nil {
			resp.Body.Close()
		}
	}
	for _, arrival := range provider.Arrivals() {
		fmt.Println(arrival.Method)
	}
	// Output:
	// GET
	// GET
	// GET
	// POST
}
