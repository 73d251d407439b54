package preset

import (
	"bytes"
	"encoding/json"
	"io"
	"net/http"
	"regexp"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/sluice/sluice/throttle"
	"github.com/sluice/sluice/transport"
)

const (
	contentUnit    = "content"
	graphQLUnit    = "graphql-points"
	pointsPerWrite = 5
)

// mutationStart matches the keyword where an operation can start: at the top of a
// GraphQL document or after another definition, past any comments.
var mutationStart = regexp.MustCompile(`(^|\})([\s,\x{FEFF}]|#.*[\r\n])*mutation\b`)

// GitHub is for api.github.com, REST and GraphQL. Each credential has its own
// allowance.
//
// Primary limits are learned from the X-RateLimit headers. A spent one holds only
// the calls that spend its resource, such as core, search or graphql, until its
// reset. GitHub reports that with a 403, a 429 or, for GraphQL, a 200.
//
// Secondary limits have no headers, so the published ones are set: 100 calls in
// flight; a minute's 900 reads, or 180 writes of each method; and a minute's 2,000
// "graphql-points", of which a query takes one and a mutation five. GitHub counts
// the reads and writes by endpoint, without saying what one is; the preset counts
// them together, in routes such as "GET /". New issues, pull requests, comments,
// reviews and releases share 80 a minute and 500 an hour, as the unit "content" of
// the route "POST /". Estimate supplies both units, so an Estimate of your own
// should call the preset's. Meeting a secondary limit pauses the credential for as
// long as Retry-After says, or else for a minute, doubled at each further attempt.
//
// See https://docs.github.com/rest/using-the-rest-api/rate-limits-for-the-rest-api
// and https://docs.github.com/graphql/overview/rate-limits-and-query-limits-for-the-graphql-api.
func GitHub() transport.Host {
	const points = 900
	// A write's points are not its Cost, since the primary limit counts it once.
	reads, writes := throttle.Window(points, time.Minute), throttle.Window(points/pointsPerWrite, time.Minute)
	// On the host's Limit this would be lost when a user sets that, and reads would
	// wait behind the calls that it holds.
	content := throttle.All(throttle.Window(80, time.Minute), throttle.Window(500, time.Hour)).Of(contentUnit)
	graphQL := throttle.Window(2000, time.Minute)
	return transport.Host{
		MaxInFlight: 100,
		Key:         func(req *http.Request) string { return keyOf("token", token(req)) },
		Estimate:    estimateGitHub,
		Classify:    classifyGitHub,
		Routes: map[string]transport.Route{
			"GET /": {Limit: reads}, "POST /": {Limit: throttle.All(writes, content)}, "PUT /": {Limit: writes},
			"PATCH /": {Limit: writes}, "DELETE /": {Limit: writes},

			// A learned quota binds the routes that report it, so each resource needs its own.
			"POST /graphql":                                   {Limit: throttle.All(graphQL, graphQL.Of(graphQLUnit))},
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

func estimateGitHub(req *http.Request) map[string]int {
	switch {
	case req.Method != http.MethodPost:
		return nil
	case createsContent(req.URL.Path):
		return map[string]int{contentUnit: 1}
	case !isGitHubGraphQL(req):
		return nil
	case isGraphQLQuery(req):
		return map[string]int{graphQLUnit: 1}
	}
	return map[string]int{graphQLUnit: pointsPerWrite}
}

func isGitHubGraphQL(req *http.Request) bool { return req.URL.Path == "/graphql" }

// createsContent reports whether a POST to a path creates content.
func createsContent(path string) bool {
	s := make([]string, 0, 8)
	for segment := range strings.SplitSeq(strings.TrimPrefix(path, "/"), "/") {
		if segment == "" || len(s) == cap(s) {
			return false
		}
		s = append(s, segment)
	}
	switch {
	case len(s) > 3 && s[0] == "repos":
		s = s[3:]
	case len(s) > 2 && s[0] == "repositories": // GitHub redirects a renamed repository's calls to its number
		s = s[2:]
	default:
		return false
	}
	switch len(s) {
	case 1:
		return s[0] == "issues" || s[0] == "pulls" || s[0] == "releases"
	case 3:
		return s[2] == "comments" && (s[0] == "issues" || s[0] == "pulls" || s[0] == "commits") || s[0] == "pulls" && s[2] == "reviews"
	case 5:
		return s[0] == "pulls" && s[2] == "comments" && s[4] == "replies"
	}
	return false
}

var graphQLBodies = sync.Pool{New: func() any { return new(bytes.Buffer) }}

// isGraphQLQuery reports whether a request is known to hold no mutation.
func isGraphQLQuery(req *http.Request) bool {
	const longest = 1 << 20 // all that is read is held
	buffer := graphQLBodies.Get().(*bytes.Buffer)
	defer graphQLBodies.Put(buffer)
	buffer.Reset()
	var err error
	readBody(req, func(body io.Reader) { _, err = buffer.ReadFrom(io.LimitReader(body, longest)) })
	text := buffer.Bytes()
	if err != nil || len(text) == longest {
		return false
	}
	// Most queries are spared the decoding. JSON can hide a letter only as a \u escape.
	if !bytes.Contains(text, []byte("mutation")) && !bytes.Contains(text, []byte(`\u`)) {
		return bytes.Contains(text, []byte(`"query"`))
	}
	var call struct{ Query string }
	_ = json.Unmarshal(text, &call) // a failure leaves Query empty
	return call.Query != "" && !hasMutation(call.Query)
}

// hasMutation spares most queries the regular expression, which is slow.
func hasMutation(document string) bool {
	return strings.Contains(document, "mutation") && mutationStart.MatchString(document)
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
		// GitHub documents that a 403 with a hint is a limit, so here it is proof as well.
		type body struct{ Message string }
		return v.Slow != transport.SlowNobody || gitHubSpent(a) || strings.Contains(peekJSON[body](a).Message, "secondary rate limit")
	case http.StatusOK:
		if !isGitHubGraphQL(a.Request) {
			return false
		}
		type problem struct{ Type, Message string }
		body := peekErrors[struct{ Errors []problem }](a)
		// With another error, some of a mutation may have run.
		return len(body.Errors) > 0 && !slices.ContainsFunc(body.Errors, func(p problem) bool {
			limited := strings.HasPrefix(p.Type, "RATE_LIMIT") || p.Type == "" && strings.Contains(p.Message, "secondary rate limit")
			return !limited
		})
	}
	return false
}
