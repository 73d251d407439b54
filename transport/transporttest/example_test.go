package transporttest_test

import (
	"fmt"
	"log"
	"net/http"
	"time"

	"github.com/sluice/sluice/transport/transporttest"
)

// A client that does not pace itself runs into the provider's limit. To test
// one that does, make the provider the base of its transport.
func Example() {
	provider := transporttest.New(transporttest.Config{
		Limit:      transporttest.Bucket(1, time.Hour, 2),
		RetryAfter: true,
	})
	client := &http.Client{Transport: provider}

	for range 3 {
		resp, err := client.Get("https://pay.example.com/v1/charges")
		if err != nil {
			log.Fatal(err)
		}
		resp.Body.Close()
	}

	for _, a := range provider.Arrivals() {
		fmt.Println(a.Method, a.Path, "throttled:", a.Throttled)
	}
	// Output:
	// GET /v1/charges throttled: false
	// GET /v1/charges throttled: false
	// GET /v1/charges throttled: true
}
