package sdks

import (
	"net/http"
	"time"

	"github.com/stripe/stripe-go/v85"

	"github.com/sluice/sluice/transport"
)

// Stripe returns a client that calls through t. The zero cfg will do.
func Stripe(t *transport.Transport, key string, cfg stripe.BackendConfig) *stripe.Client {
	cfg.HTTPClient = &http.Client{Transport: t, Timeout: 80 * time.Second} // as the SDK's own has
	cfg.MaxNetworkRetries = stripe.Int64(0)
	return stripe.NewClient(key, stripe.WithBackends(stripe.NewBackendsWithConfig(&cfg)))
}
