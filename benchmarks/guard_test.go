package benchmarks

import (
	"math"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// A guard is the quick form of a scenario in virtual time.
type guard struct {
	scenario string
	stride   int      // one cell in this many is run
	unmet    []string // the rows whose targets the full scenario misses
}

const firstCell = math.MaxInt

// Calls at one virtual instant run in any order, and backoff is random, so figures vary a little.
// The strides pick cells whose figures stay well clear of their targets.
var guards = []guard{
	{"grpc-charge", 1, nil},
	{"grpc-job", 12, []string{"Nothing configured: allowance used"}},
	{"grpc-streams", 16, nil},
	{"job-bare", 33, nil},
	{"job-crowd-healthy", 3, nil},
	{"job-crowd-limited", 17, []string{"Bare: 429s in 100 calls"}},
	{"job-four-headers", 63, nil},
	{"job-headers", 34, nil},
	{"job-heroku", 5, nil},
	{"learn-bare-004", 5, []string{all429s}},
	{"learn-bare-040", 8, []string{all429s}},
	{"learn-bare-600", firstCell, nil},
	{"learn-bare-change", 13, []string{all429s, informed429s}},
	{"learn-bare-hints", 27, nil},
	{"learn-bare-range", firstCell, nil},
	{"learn-bare-shapes", 13, nil},
	{"learn-bare-urls", 4, nil},
	{"learn-quota-ample", 23, []string{overUnlimited}},
	{"learn-quota-published", 13, nil},
	{"learn-quota-shared", 19, nil},
	{"learn-quota-vague", 23, []string{late429s, backlog429s, overShortest}},
	{"outage-batch", 13, nil},
	{"outage-charges", 7, nil},
	{"outage-endpoint", 7, nil},
	{"outage-noise", 5, nil},
	{"overload-capacity", 20, nil},
	{"overload-checkout", 7, nil},
	{"overload-deadline", 5, nil},
	{"overload-hangup", 5, nil},
	{"overload-healthy", 15, nil},
	{"overload-pool", 7, nil},
	{"retry-ban", 5, nil},
	{"retry-charge", 1, nil},
	{"retry-outage", 5, nil},
	{"share-keys", 3, nil},
	{"share-priority", 2, nil},
	{"share-routes", 4, nil},
	{"share-tenants", firstCell, nil},
}

func TestMetTargetsStayMet(t *testing.T) {
	for _, g := range guards {
		t.Run(g.scenario, func(t *testing.T) {
			require.Contains(t, scenarios, g.scenario)
			tab := &table{sweep: sweep{alone: true, stride: g.stride}}
			scenarios[g.scenario].run(t, tab)
			require.NotEmpty(t, tab.rows)
			t.Log("\n" + tab.markdown())
			assert.Empty(t, tab.misses(g.unmet...))
		})
	}
}
