package benchmarks

import (
	"fmt"
	"net/http"
	"testing"
	"time"

	harm "github.com/sluice/sluice/internal/scenario"
)

func init() {
	register("harm-neighbours", "Nothing configured; healthy calls beside a throttled user, endpoint or resource", healthyCalls(harm.Neighbours))
	register("harm-headers", "Nothing configured; healthy calls under misleading headers", healthyCalls(harm.Misleading))
	register("harm-noise", "Nothing configured, and no limit; some calls get a 429 at random", noisyCalls)
	register("harm-ban", "Nothing configured; the whole host bans for a minute", hostBan)
	register("harm-limits", "Nothing configured; real limits that are easy to take for narrow ones", wideLimits)
}

// harmContenders are a client that learns nothing, one that learns a rate, and Sluice.
var harmContenders = []contender{
	{"retryablehttp", func(_ testing.TB, s setup) http.RoundTripper { return retrying(s.base) }},
	awsAdaptive,
	sluiceAlone[0],
}

// playKind plays each scenario of a kind at each latency, and hands note the figures.
func playKind(t *testing.T, tab *table, kind harm.Kind, note func(who, cell string, f harm.Figures)) {
	for _, s := range kind.Scenarios {
		for i, latency := range []time.Duration{10 * ms, 50 * ms, 200 * ms} {
			conditions := harm.Conditions{Latency: latency, Seed: uint64(i + 1)}
			tab.cell(t, harmContenders, func(t *testing.T, c contender) {
				client := func(base http.RoundTripper) http.RoundTripper { return c.build(t, setup{base: base}) }
				note(c.name, fmt.Sprintf("%s, latency %v", s.Name, latency), s.Run(client, conditions))
			})
		}
	}
}

func healthyCalls(kinds []harm.Kind) func(*testing.T, *table) {
	return func(t *testing.T, tab *table) {
		for _, kind := range kinds {
			succeeded := tab.row("Succeeded, when "+kind.Name, percent, atLeast(0.995))
			prompt := tab.row("Waited under 300 ms, when "+kind.Name, percent, atLeast(0.99))
			playKind(t, tab, kind, func(who, cell string, f harm.Figures) {
				succeeded.add(who, cell, f.Succeeded)
				prompt.add(who, cell, f.Prompt)
			})
		}
	}
}

func noisyCalls(t *testing.T, tab *table) {
	playKind(t, tab, harm.Noise, func(who, cell string, f harm.Figures) {
		tab.row("Succeeded", percent, atLeast(0.995)).add(who, cell, f.Succeeded)
		tab.row("Waited only for their own retries", percent, atLeast(0.95)).add(who, cell, f.Unhindered)
	})
}

func hostBan(t *testing.T, tab *table) {
	alike := tab.row("Calls that are alike: sent into the ban, besides those in flight", count, atMost(2))
	mixed := tab.row("A mix of calls: sent into the ban, besides those in flight", count, atMost(10))
	failed := tab.row("Calls that failed", count, atMost(0))
	into := func(sent *row) func(string, string, harm.Figures) {
		return func(who, cell string, f harm.Figures) {
			sent.add(who, cell, float64(f.IntoBan))
			failed.add(who, cell, float64(f.Failed))
		}
	}
	playKind(t, tab, harm.BanOfAlikeCalls, into(alike))
	playKind(t, tab, harm.BanOfMixedCalls, into(mixed))
}

func wideLimits(t *testing.T, tab *table) {
	measure := func(kind harm.Kind, name string, u unit, g goal, figure func(harm.Figures) float64) {
		main, failed := tab.row(name, u, g), tab.row("Good calls that failed, when "+kind.Name, count, atMost(0))
		playKind(t, tab, kind, func(who, cell string, f harm.Figures) {
			main.add(who, cell, figure(f))
			failed.add(who, cell, float64(f.Failed))
		})
	}
	measure(harm.QuotaOverEndpoints, "429s in 20 windows, over endpoints", count, atMost(10),
		func(f harm.Figures) float64 { return float64(f.Throttled) })
	measure(harm.QuotaOverCredentials, "429s in 100 calls, over credentials", count, atMost(3),
		func(f harm.Figures) float64 { return 100 * float64(f.Throttled) / float64(f.Calls) })
	measure(harm.LimitWithBadURLs, "Allowance used, beside URLs that always get 429", percent, atLeast(0.85),
		func(f harm.Figures) float64 { return f.Used })
}
