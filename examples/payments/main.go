// Payments sends a burst of charges and searches to an embedded provider, once
// through an ordinary retrying client and once through Sluice, and compares
// what happened. It needs no network and takes under ten seconds.
//
//	go run ./examples/payments
package main

import (
	"fmt"
	"io"
	"log"
	"net/http"
	"os"
	"time"

	"github.com/hashicorp/go-retryablehttp"

	"github.com/sluice/sluice/throttle"
	"github.com/sluice/sluice/transport"
)

func main() {
	if _, _, err := compare(os.Stdout, onLoopback); err != nil {
		log.Fatal(err)
	}
}

// withSluice keeps to the provider's rates, and leaves it a little of its
// bursts as headroom, since a network can bunch calls.
func withSluice(base http.RoundTripper) (*http.Client, error) {
	t, err := transport.New(transport.Config{
		Base: base,
		Hosts: map[string]transport.Host{
			payHost:    {Limit: throttle.Leaky(25, time.Second), Capacity: 50, MaxWait: 3 * time.Second, Billed: true},
			searchHost: {Limit: throttle.Token(10, time.Second, 20)},
		},
	})
	if err != nil {
		return nil, err
	}
	return &http.Client{Transport: t}, nil
}

// withoutSluice is the usual alternative: send at once, and retry a 429 or a 5xx.
func withoutSluice(base http.RoundTripper) *http.Client {
	client := retryablehttp.NewClient()
	client.HTTPClient.Transport = base
	client.RetryWaitMin = 300 * time.Millisecond
	client.ErrorHandler = retryablehttp.PassthroughErrorHandler
	client.Logger = nil
	return client.StandardClient()
}

// compare runs the burst both ways, each against a fresh provider, and reports to out.
func compare(out io.Writer, connect network) (without, with result, err error) {
	fmt.Fprintf(out, "%d charges and %d searches start at once. The provider takes 25 charges and 10\n", charges, searches)
	fmt.Fprintf(out, "searches a second, and answers 502 to one charge in %d after taking the money.\n\n", failEvery)

	p := newProvider()
	base, disconnect := connect(p)
	defer disconnect()
	fmt.Fprintln(out, "Without Sluice: go-retryablehttp sends at once, and retries a 429 or a 5xx")
	without = burst(withoutSluice(base), p)
	draw(out, without)

	p = newProvider()
	base, disconnect = connect(p)
	defer disconnect()
	client, err := withSluice(base)
	if err != nil {
		return result{}, result{}, err
	}
	fmt.Fprintln(out, "With Sluice: calls wait their turn, and no charge is sent twice")
	with = burst(client, p)
	draw(out, with)

	return without, with, printCounts(out, without, with)
}
