package preset

import (
	"net/http"
	"slices"
	"strings"
	"time"

	"github.com/sluice/sluice/throttle"
	"github.com/sluice/sluice/transport"
)

// Shopify is for the Admin API at "*.myshopify.com". Each store and access token
// has its own allowance.
//
// Limit is the standard plan's for REST: a bucket of 40 calls that drains by 2 a
// second. Raise it for stores on a higher plan. What other processes spend is
// learned from X-Shopify-Shop-Api-Call-Limit.
//
// GraphQL has an allowance apart, of points that only its answers tell. It is
// held to 100 calls a second, the standard plan's points. A 200 that says
// THROTTLED is sent again once enough points are back.
//
// See https://shopify.dev/docs/api/admin-rest/usage/rate-limits and
// https://shopify.dev/docs/api/usage/limits.
func Shopify() transport.Host {
	return transport.Host{
		Limit:    throttle.Token(2, time.Second, 40),
		KeyLimit: KeyLimits(map[string]throttle.Limit{"graphql": throttle.Token(100, time.Second, 100)}),
		Key: func(req *http.Request) string {
			api := "rest"
			if isShopifyGraphQL(req) {
				api = "graphql"
			}
			return keyOf(api, headerOf(req, "X-Shopify-Access-Token"), token(req))
		},
		Classify: classifyShopify,
	}
}

func isShopifyGraphQL(req *http.Request) bool {
	return strings.HasSuffix(req.URL.Path, "/graphql.json")
}

func classifyShopify(a *transport.Answer, v transport.Verdict) transport.Verdict {
	if status(a) != http.StatusOK || !isShopifyGraphQL(a.Request) {
		return v
	}
	type problem struct{ Extensions struct{ Code string } }
	body := peekErrors[struct {
		Errors     []problem
		Extensions struct {
			Cost struct {
				RequestedQueryCost float64
				ThrottleStatus     struct{ CurrentlyAvailable, RestoreRate float64 }
			}
		}
	}](a)
	// With another error, some of a mutation may have run.
	if len(body.Errors) == 0 || slices.ContainsFunc(body.Errors, func(p problem) bool { return p.Extensions.Code != "THROTTLED" }) {
		return v
	}
	cost := body.Extensions.Cost
	seconds := (cost.RequestedQueryCost - cost.ThrottleStatus.CurrentlyAvailable) / cost.ThrottleStatus.RestoreRate
	if seconds > 0 && seconds < time.Hour.Seconds() {
		return turnedAway(transport.SlowQueue, time.Duration(seconds*float64(time.Second)))
	}
	return turnedAway(transport.SlowQueue, time.Second) // the wait that Shopify recommends
}
