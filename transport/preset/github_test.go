package preset_test

import (
	"fmt"
	"net/http"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"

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
		{name: "primary as 403", call: write, replies: []reply{answer(403, "{}", spent...), ok}, attempts: at(0, 30*sec), slows: true},
		{name: "primary as 429", call: write, replies: []reply{answer(429, "{}", spent...), ok}, attempts: at(0, 30*sec), slows: true},
		{name: "primary, too long to wait for", call: write, replies: []reply{answer(403, "{}", quota("core", 5000, 0, time.Hour)...)}, attempts: at(0), slows: true, unsent: true},
		{name: "no permission", call: write, replies: []reply{answer(403, `{"message":"Resource not accessible"}`, ample...)}, attempts: at(0)},
		{name: "GraphQL primary", call: query, replies: []reply{answer(200, limited, spent...), ok}, attempts: at(0, 30*sec), slows: true},
		{name: "GraphQL secondary", call: query, replies: []reply{answer(200, `{"errors":[{"message":"You have exceeded a secondary rate limit."}]}`, ample...), ok}, attempts: at(0, 60*sec), slows: true},
		{name: "GraphQL that partly ran", call: query, replies: []reply{answer(200, `{"data":{"a":1},"errors":[{"type":"RATE_LIMITED"}]}`, spent...)}, attempts: at(0)},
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
