package preset_test

import (
	"fmt"
	"net/http"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/sluice/sluice/throttle"
	"github.com/sluice/sluice/transport/preset"
)

const secondary = `{"message":"Slow down.","documentation_url":"https://docs.github.com/rest/overview/rate-limits-for-the-rest-api#about-secondary-rate-limits"}`

// quota returns GitHub's headers, as at the start of a bubble.
func quota(resource string, limit, remaining int, reset time.Duration) []string {
	start := time.Date(2000, 1, 1, 0, 0, 0, 0, time.UTC)
	return []string{
		"Date: " + start.Format(http.TimeFormat), "X-RateLimit-Resource: " + resource, fmt.Sprint("X-RateLimit-Limit: ", limit),
		fmt.Sprint("X-RateLimit-Remaining: ", remaining), fmt.Sprint("X-RateLimit-Reset: ", start.Add(reset).Unix()),
	}
}

func TestGitHubAnswers(t *testing.T) {
	ample, spent := quota("core", 5000, 4000, time.Hour), quota("core", 5000, 0, 30*sec)
	write, query := ask("POST /repos/o/r/issues", "{}"), ask("POST /graphql", "{}")
	limited := `{"errors":[{"type":"RATE_LIMITED"}]}`
	play(t, preset.GitHub, []exchange{
		{name: "secondary", call: write, replies: []reply{answer(403, secondary, ample...), ok}, attempts: at(0, 60*sec), slows: true},
		{name: "secondary by its old page", call: write, replies: []reply{answer(403, `{"documentation_url":"https://docs.github.com/v3/#abuse-rate-limits"}`), ok}, attempts: at(0, 60*sec), slows: true},
		{name: "secondary by its message", call: write, replies: []reply{answer(403, `{"message":"You have exceeded a secondary rate limit."}`), ok}, attempts: at(0, 60*sec), slows: true},
		{name: "secondary with a hint", call: write, replies: []reply{answer(403, secondary, "Retry-After: 9"), ok}, attempts: at(0, 9*sec), slows: true},
		{name: "a bare 429", call: write, replies: []reply{answer(429, "", ample...), ok}, attempts: at(0, 60*sec), slows: true},
		{name: "only a hint", call: write, replies: []reply{answer(403, "{}", "Retry-After: 9"), ok}, attempts: at(0, 9*sec), slows: true},
		{name: "primary as 403", call: write, replies: []reply{answer(403, "{}", spent...), ok}, attempts: at(0, 30*sec), slows: true},
		{name: "primary as 429", call: write, replies: []reply{answer(429, "{}", spent...), ok}, attempts: at(0, 30*sec), slows: true},
		{name: "primary, too long to wait for", call: write, replies: []reply{answer(403, "{}", quota("core", 5000, 0, time.Hour)...)}, attempts: at(0), slows: true, unsent: true},
		{name: "no permission", call: write, replies: []reply{answer(403, `{"message":"Resource not accessible"}`, ample...)}, attempts: at(0)},
		{name: "GraphQL primary", call: query, replies: []reply{answer(200, limited, spent...), ok}, attempts: at(0, 30*sec), slows: true},
		{name: "GraphQL secondary", call: query, replies: []reply{answer(200, `{"errors":[{"message":"You have exceeded a secondary rate limit."}]}`, ample...), ok}, attempts: at(0, 60*sec), slows: true},
		{name: "GraphQL that partly ran", call: query, replies: []reply{answer(200, `{"data":{"a":1},"errors":[{"type":"RATE_LIMITED"}]}`, spent...)}, attempts: at(0)},
		{name: "GraphQL with another error too", call: query, replies: []reply{answer(200, `{"errors":[{"type":"INTERNAL"},{"type":"RATE_LIMITED"}]}`, ample...)}, attempts: at(0)},
		{name: "a file that looks like an error", call: ask("GET /repos/o/r/contents/e.json", ""), replies: []reply{answer(200, limited)}, attempts: at(0)},
	})
}

func TestGitHubSecondaryLimitHoldsEveryCallAndDoubles(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		hit := answer(403, secondary, quota("core", 5000, 4000, time.Hour)...)
		r := newRig(t, preset.GitHub(), hit, hit, hit)
		r.once(ask("POST /repos/o/r/issues", "{}"))
		r.wait(ask("GET /search/issues", ""))
		assert.Equal(t, at(0, 60*sec, 120*sec, 240*sec), r.arrivals)
	})
}

func TestGitHubSpentResourceHoldsOnlyItsOwnCalls(t *testing.T) {
	for resource, target := range map[string]string{
		"search": "GET /search/issues", "code_search": "GET /search/code", "graphql": "POST /graphql",
		"dependency_sbom": "GET /repos/o/r/dependency-graph/sbom", "audit_log": "GET /orgs/o/audit-log",
	} {
		for _, status := range []int{200, 403} {
			bubble(t, fmt.Sprint(resource, status), func(t *testing.T) {
				r := newRig(t, preset.GitHub(), answer(200, "{}", quota("core", 5000, 4999, time.Hour)...), answer(status, "{}", quota(resource, 30, 0, 60*sec)...))
				r.wait(ask("GET /repos/o/r", ""))
				r.once(ask(target, ""))
				assert.Zero(t, r.wait(ask("GET /repos/o/r", "")))
				assert.Zero(t, r.wait(ask("GET /orgs/o", "")))
				assert.InDelta(t, 60*sec, r.wait(ask(target, "")), float64(sec))
			})
		}
	}
}

func TestGitHubSecondaryRates(t *testing.T) {
	for target, n := range map[string]int{"GET /repos/o/r": 900, "PATCH /repos/o/r": 180, "POST /repos/o/r/issues/1/comments": 80} {
		bubble(t, target, func(t *testing.T) {
			r := newRig(t, preset.GitHub())
			assert.Zero(t, r.burst(n, func(int) call { return ask(target, "") }))
			assert.Equal(t, time.Minute, r.wait(ask(target, "")))
		})
	}
}

func TestGitHubContentHasOneLimit(t *testing.T) {
	paths := []string{
		"/repos/o/r/issues", "/repos/o/r/issues/1/comments", "/repos/o/other/pulls", "/repos/o/r/pulls/1/reviews",
		"/repos/o/r/pulls/1/comments/2/replies", "/repos/o/r/commits/c/comments", "/repos/o/r/releases", "/repositories/7/issues",
	}
	create := func(i int) call { return ask("POST "+paths[i%len(paths)], "{}") }
	for name, limit := range map[string]throttle.Limit{"as it comes": {}, "with a Limit of the user's": throttle.Window(5000, time.Hour)} {
		bubble(t, name, func(t *testing.T) {
			h := preset.GitHub()
			h.Limit = limit
			r := newRig(t, h)
			assert.Zero(t, r.burst(80, create))
			assert.Zero(t, r.wait(ask("POST /repos/o/r/statuses/c", "{}")))

			rest := make(chan time.Duration)
			go func() { rest <- r.burst(420, create) }()
			synctest.Wait()
			for _, target := range []string{"GET /repos/o/r/issues", "PATCH /repos/o/r/issues/1", "POST /graphql"} {
				assert.Zero(t, r.wait(ask(target, "{}")), "%s, while content waits", target)
			}
			assert.Equal(t, 6*time.Minute, <-rest)
			assert.Equal(t, 54*time.Minute, r.wait(create(0)))
		})
	}
}

func TestGitHubMutationCostsFivePoints(t *testing.T) {
	graphQL := func(document string) call { return ask("POST /graphql", fmt.Sprintf(`{"query":%q}`, document)) }
	for document, n := range map[string]int{"query { a }": 2000, "mutation { a }": 400} {
		bubble(t, document, func(t *testing.T) {
			r := newRig(t, preset.GitHub())
			assert.Zero(t, r.burst(n, func(int) call { return graphQL(document) }))
			assert.Equal(t, time.Minute, r.wait(graphQL(document)))
		})
	}
	points := func(c call) int { return preset.GitHub().Estimate(c.request(t.Context()))["graphql-points"] }
	for document, want := range map[string]int{
		"{ a }":                           1,
		`{ search(query: "mutation") }`:   1,
		"# no mutation\nquery { a }":      1,
		"mutation($a: ID!) { a }":         5,
		"\n# Add.\r\n  mutation M { a }":  5,
		"fragment F on T { a } mutation{": 5,
		"# Add.\rmutation { a }":          5,
	} {
		assert.Equal(t, want, points(graphQL(document)), document)
	}
	assert.Equal(t, 5, points(ask("POST /graphql", "unreadable")))
	assert.Equal(t, 5, points(ask("POST /graphql", `{"query":"\u006dutation { a }"}`)))
	assert.Equal(t, 5, points(ask("POST /graphql", `{"query":"`+strings.Repeat(" ", 1<<20)+`mutation { a }"}`)))
}
