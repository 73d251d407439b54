package preset

import (
	_ "embed"
	"net/http"
	"strings"
	"time"

	"github.com/sluice/sluice/throttle"
	"github.com/sluice/sluice/transport"
)

// Stripe is for api.stripe.com in live mode, and for files.stripe.com.
//
// Each API key, and each connected account that Stripe-Account or Stripe-Context
// names, gets 100 calls a second, evenly spaced, with 50 in flight. Each endpoint
// is a route, such as "POST /v1/refunds" or "GET /v1/customers/{id}/sources/{id2}",
// with 25 a second; but creating accounts has 30, files and each search 20, and
// creating payouts 15. Meter events have 1,000 a second, apart from the rest.
// Stripe counts all searches together and also limits changes to one object:
// those limits are met through its 429s.
//
// A 429 slows the account or the endpoint, as Stripe-Rate-Limited-Reason says. One
// for a lock_timeout is sent again and slows nobody. An error that Stripe has saved
// under the idempotency key and replays is final, and Stripe-Should-Retry is obeyed.
//
// See https://docs.stripe.com/rate-limits and https://docs.stripe.com/error-low-level.
func Stripe() transport.Host {
	h := stripe(100, 30)
	h.MaxInFlight = 50
	meterEvents := perSecond(1000)
	h.KeyLimit = KeyLimits(map[string]throttle.Limit{"meter-events": meterEvents})
	h.Routes["POST /v1/billing/meter_events"] = transport.Route{Limit: meterEvents}
	h.Routes["POST /v2/billing/meter_events"] = transport.Route{Limit: meterEvents}
	h.Key = func(req *http.Request) string {
		if strings.HasSuffix(req.URL.Path, "/billing/meter_events") {
			return stripeKey("meter-events", req)
		}
		return stripeKey("account", req)
	}
	return h
}

// StripeSandbox is [Stripe] for a sandbox or test mode: 25 calls a second in all,
// meter events included, and 5 new accounts a second.
//
// See https://docs.stripe.com/rate-limits.
func StripeSandbox() transport.Host { return stripe(25, 5) }

// stripeEndpoints has a line for each path: the path, then its methods. A test in
// examples/sdks holds it to the calls that stripe-go can make.
//
//go:embed stripe_endpoints.txt
var stripeEndpoints string

func stripe(calls, newAccounts int) transport.Host {
	// An endpoint that is newer than the list learns its limit here, and so does
	// not slow those that are listed.
	routes := map[string]transport.Route{"/": {}}
	for line := range strings.Lines(stripeEndpoints) {
		words := strings.Fields(line)
		for _, method := range words[1:] {
			path, rate := words[0], 25
			switch pattern := method + " " + path; {
			case pattern == "POST /v1/accounts", pattern == "POST /v2/core/accounts":
				rate = newAccounts
			case pattern == "POST /v1/payouts":
				rate = 15
			case strings.HasPrefix(path, "/v1/files"), strings.HasSuffix(path, "/search"):
				rate = 20
			}
			routes[method+" "+path] = transport.Route{Limit: perSecond(rate)}
		}
	}
	return transport.Host{
		Limit:             perSecond(calls),
		Routes:            routes,
		Key:               func(req *http.Request) string { return stripeKey("account", req) },
		IdempotencyHeader: "Idempotency-Key",
		Classify:          classifyStripe,
	}
}

// perSecond spaces calls evenly, since Stripe publishes no burst.
func perSecond(n int) throttle.Limit { return throttle.Leaky(n, time.Second) }

func stripeKey(name string, req *http.Request) string {
	scheme, secret := authorization(req)
	if len(scheme) == len("Basic ") && strings.EqualFold(scheme, "Basic ") {
		user, _, ok := req.BasicAuth()
		if ok {
			secret = user
		}
	}
	return keyOf(name, secret, headerOf(req, "Stripe-Account")+headerOf(req, "Stripe-Context"))
}

func classifyStripe(a *transport.Answer, v transport.Verdict) transport.Verdict {
	if status(a) < http.StatusBadRequest {
		return v
	}
	header := a.Response.Header
	if header.Get("Idempotent-Replayed") == "true" && header.Get("Stripe-Should-Retry") == "" {
		v.Retry = false
	}
	if status(a) != http.StatusTooManyRequests {
		return v
	}
	switch reason := header.Get("Stripe-Rate-Limited-Reason"); {
	case strings.HasPrefix(reason, "endpoint-"), reason == "resource-specific":
		v.Slow = transport.SlowRoute
	case reason == "" && v.Slow == transport.SlowNobody: // a lock timeout
	default:
		v.Slow = transport.SlowQueue
	}
	return v
}
