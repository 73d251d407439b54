package scenario

import (
	"fmt"
	"time"
)

// Noise has no limit, but 1%, 5% or 10% of attempts get a bare 429 at random. Every call is healthy.
var Noise = Kind{"429s at random", noiseScenarios()}

func noiseScenarios() []Scenario {
	var all []Scenario
	for _, share := range []float64{0.01, 0.05, 0.1} {
		add := func(load string, offer func(*run)) {
			all = append(all, Scenario{fmt.Sprintf("%.0f in 100, %s", 100*share, load), func(r *run) {
				r.provide(r.noise(share))
				offer(r)
			}})
		}
		add("5 calls a second to one URL", func(r *run) { r.steady(5, 3*time.Minute, same(request{target: "POST /v1/messages"})) })
		add("50 mixed calls a second", func(r *run) { r.steady(50, 40*time.Second, mixed(healthy, 20, 12)) })
		add("10 workers on many ids", func(r *run) { r.pool(10, 20*time.Second, mixed(healthy, 1, 1)) })
	}
	return all
}

// mixed returns calls that each have an id of their own, by so many users to so many endpoints.
func mixed(owed role, users, endpoints int) func(int) request {
	return func(i int) request {
		// The user slips by one in each round, so that every user meets every endpoint.
		return request{role: owed, target: withID(nthEndpoint(i, endpoints), i), user: (i + i/endpoints/users) % users}
	}
}
