package preset

import (
	"net/http"
	"slices"
	"strings"
	"time"

	"github.com/sluice/sluice/throttle"
	"github.com/sluice/sluice/transport"
)

// GitHub is for api.github.com, REST and GraphQL. Each credential has its own
// allowance.
//
// Primary limits are learned from the X-RateLimit headers. A spent one holds only
// the calls that spend its resource, such as core, search or graphql, until its
// reset. GitHub reports that with a 403, a 429 or, for GraphQL, a 200.
//
// Secondary limits have no headers, so the published ones are set: 100 calls in
// flight; a minute's 900 reads, 180 writes of each method or 2,000 GraphQL calls;
// and 80 a minute and 500 an hour for each of new issues, issue comments and pull
// requests. GitHub counts the reads and writes by endpoint, without saying what
// one is; the preset counts them together, in routes such as "GET /". Meeting a
// secondary limit pauses the credential for as long as Retry-After says, or else
// for a minute, doubled at each further attempt.
//
// See https://docs.github.com/rest/using-the-rest-api/rate-limits-for-the-rest-api
// and https://docs.github.com/graphql/overview/rate-limits-and-query-limits-for-the-graphql-api.
func GitHub() transport.Host {
	const points, pointsPerWrite = 900, 5
	// A write's points are not its Cost, since the primary limit counts it once.
	reads, writes := throttle.Window(points, time.Minute), throttle.Window(points/pointsPerWrite, time.Minute)
	content := throttle.All(throttle.Window(80, time.Minute), throttle.Window(500, time.Hour))
	return transport.Host{
		MaxInFlight: 100,
		Key:         func(req *http.Request) string { return keyOf("token", token(req)) },
		Classify:    classifyGitHub,
		Routes: map[string]transport.Route{
			"GET /": {Limit: reads}, "POST /": {Limit: writes}, "PUT /": {Limit: writes},
			"PATCH /": {Limit: writes}, "DELETE /": {Limit: writes},

			"POST /repos/{owner}/{repo}/issues":                   {Limit: content},
			"POST /repos/{owner}/{repo}/issues/{number}/comments": {Limit: content},
			"POST /repos/{owner}/{repo}/pulls":                    {Limit: content},

			// A learned quota binds the routes that report it, so each resource needs its own.
			"POST /graphql":                                   {Limit: throttle.Window(2000, time.Minute)},
			"GET /search/{kind}":                              {},
			"GET /search/code":                                {},
			"GET /rate_limit":                                 {},
			"GET /orgs/{org}/audit-log":                       {},
			"GET /enterprises/{enterprise}/audit-log":         {},
			"GET /repos/{owner}/{repo}/dependency-graph/sbom": {},
			"GET /repos/{owner}/{repo}/dependency-graph/sbom/generate-report": {},
			"POST /repos/{owner}/{repo}/dependency-graph/snapshots":           {},
			"POST /repos/{owner}/{repo}/code-scanning/sarifs":                 {},
			"POST /app-manifests/{code}/conversions":                          {},
			"PUT /repos/{owner}/{repo}/import":                                {},
			"GET /scim/":                                                      {},
			"POST /scim/":                                                     {},
			"PUT /scim/":                                                      {},
			"PATCH /scim/":                                                    {},
			"DELETE /scim/":                                                   {},
		},
	}
}

func classifyGitHub(a *transport.Answer, v transport.Verdict) transport.Verdict {
	if !gitHubThrottled(a, v) {
		return v
	}
	switch {
	case v.After > 0:
		return turnedAway(transport.SlowQueue, v.After)
	case gitHubSpent(a):
		return turnedAway(transport.SlowRoute, 0) // until the quota's reset
	}
	const mostDoublings = 6 // about an hour
	return turnedAway(transport.SlowQueue, time.Minute<<min(a.Attempt-1, mostDoublings))
}

func gitHubSpent(a *transport.Answer) bool {
	return a.Response.Header.Get("X-Ratelimit-Remaining") == "0"
}

// gitHubThrottled tells a limit from a lack of permission, and from a GraphQL
// call that ran.
func gitHubThrottled(a *transport.Answer, v transport.Verdict) bool {
	switch status(a) {
	case http.StatusTooManyRequests:
		return true
	case http.StatusForbidden:
		body := peekJSON[struct {
			Message string
			Page    string `json:"documentation_url"`
		}](a)
		return v.Rejected || gitHubSpent(a) || strings.Contains(body.Message, "secondary rate limit") ||
			strings.HasSuffix(body.Page, "secondary-rate-limits") || strings.HasSuffix(body.Page, "#abuse-rate-limits")
	case http.StatusOK:
		if a.Request.URL.Path != "/graphql" {
			return false
		}
		type problem struct{ Type, Message string }
		body := peekJSON[struct {
			Data   any
			Errors []problem
		}](a)
		return body.Data == nil && slices.ContainsFunc(body.Errors, func(p problem) bool {
			return strings.HasPrefix(p.Type, "RATE_LIMIT") || p.Type == "" && strings.Contains(p.Message, "secondary rate limit")
		})
	}
	return false
}
