package benchmarks

import (
	"cmp"
	"context"
	"flag"
	"math"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/sluice/sluice/queue"
	"github.com/sluice/sluice/throttle"
	"github.com/sluice/sluice/transport"
)

// A race times some of Sluice's workloads against the same rivals.
type race struct {
	rivals, entries []entry
	time, allocs    goal
	allocsRow       string // if the race shares its table with others
}

type entry struct {
	name string
	workload
}

// versusBest sets no target, but shows the ratio.
var versusBest = lowerIsBetter.timesBestPeer()

var (
	leakyLimit  = throttle.Leaky(ample, time.Second)
	windowLimit = throttle.Window(ample, time.Second)

	someRoutes = map[string]transport.Route{
		"GET /v1/charges/{id}":   {Limit: ampleToken},
		"POST /v1/charges":       {Limit: ampleToken},
		"POST /v1/refunds":       {Cost: 2},
		"GET /v1/customers/{id}": {Limit: ampleToken},
		"/v1/files/":             {Cost: 5},
	}
)

var (
	limitsRace = roundTrips(atMost(1.0/3).timesBestPeer(), atMost(0),
		callCase{name: "Token", host: transport.Host{Limit: ampleToken}},
		callCase{name: "Leaky", host: transport.Host{Limit: leakyLimit}},
		callCase{name: "Window", host: transport.Host{Limit: windowLimit}},
		callCase{name: "All three", host: transport.Host{Limit: throttle.All(ampleToken, leakyLimit, windowLimit)}},
		callCase{name: "Units", host: transport.Host{Limit: ampleToken.Of("tokens")}, mark: func(ctx context.Context) context.Context {
			return queue.WithUnits(ctx, "tokens", 3)
		}},
		callCase{name: "No limit"},
	)
	routesRace = roundTrips(atMost(1/1.5).timesBestPeer(), atMost(2),
		callCase{name: "Routes", host: transport.Host{Limit: ampleToken, Routes: someRoutes}},
		callCase{name: "Keys", host: transport.Host{Limit: ampleToken, Key: transport.KeyByHeader("Authorization")}},
		callCase{name: "Routes and keys", host: transport.Host{Limit: ampleToken, Routes: someRoutes, Key: transport.KeyByHeader("Authorization")}},
	)
	featuresRace = roundTrips(versusBest, lowerIsBetter,
		callCase{name: "MaxInFlight", host: transport.Host{Limit: ampleToken, MaxInFlight: 1000}},
		callCase{name: "Total", host: transport.Host{Limit: ampleToken}, total: transport.Total{Limit: ampleToken}},
		callCase{name: "Priority and tenant", host: transport.Host{Limit: ampleToken}, mark: func(ctx context.Context) context.Context {
			return queue.WithTenant(queue.WithPriority(ctx, queue.High), "acme")
		}},
		callCase{name: "Track", host: transport.Host{Limit: ampleToken}, tracked: true},
	)
	hostsRace = roundTrips(versusBest, atMost(0),
		callCase{name: "10000 hosts", host: transport.Host{Limit: ampleToken}, hosts: 10_000},
	)
	queueRace = race{
		rivals:  []entry{{"rate.Limiter.Wait", limiterWait}},
		entries: []entry{{"Token", queueDo(ampleToken)}, {"Leaky", queueDo(leakyLimit)}, {"Window", queueDo(windowLimit)}},
		time:    atMost(1.5).timesBestPeer(), allocs: atMost(0),
	}
	installRace = race{
		rivals:  []entry{{peers[0].name, clientDo(overXTime)}},
		entries: []entry{{"Install", clientDo(installed)}},
		time:    versusBest, allocs: lowerIsBetter,
	}
	loopbackRace = race{
		rivals:  rivals(onLoopback),
		entries: []entry{{"Token", onLoopback(sluiceAlone[0])}},
		time:    versusBest, allocs: lowerIsBetter,
	}
)

func init() {
	register("speed-call", "RoundTrip inside each kind of limit, with a deadline and usual headers", limitsRace.report)
	register("speed-routes", "The same with routes and keys, beside the peers' plain stacks", routesRace.report)
	register("speed-features", "The same with other features, beside the peers' plain stacks", featuresRace.report)
	register("speed-hosts", "The same over 10,000 hosts in turn", hostsRace.report)
	register("speed-queue", "Queue.Do inside its limit", queueRace.report)
	register("speed-install", "A go-retryablehttp client's Do, after Install", installRace.report)
	register("speed-loopback", "http.Client on loopback, server included", loopbackRace.report)
}

func BenchmarkCall(b *testing.B)     { limitsRace.benchmark(b) }
func BenchmarkRoutes(b *testing.B)   { routesRace.benchmark(b) }
func BenchmarkFeatures(b *testing.B) { featuresRace.benchmark(b) }
func BenchmarkHosts(b *testing.B)    { hostsRace.benchmark(b) }
func BenchmarkQueueDo(b *testing.B)  { queueRace.benchmark(b) }
func BenchmarkInstall(b *testing.B)  { installRace.benchmark(b) }
func BenchmarkLoopback(b *testing.B) { loopbackRace.benchmark(b) }

// roundTrips races cases that have the same number of hosts against the peers.
func roundTrips(timeGoal, allocsGoal goal, cases ...callCase) race {
	r := race{rivals: rivals(cases[0].plain), time: timeGoal, allocs: allocsGoal}
	for _, c := range cases {
		r.entries = append(r.entries, entry{c.name, c.through})
	}
	return r
}

func rivals(of func(contender) workload) []entry {
	var entries []entry
	for _, peer := range peers {
		entries = append(entries, entry{peer.name, of(peer)})
	}
	return entries
}

func (r race) benchmark(b *testing.B) {
	for _, side := range []struct {
		name    string
		entries []entry
	}{{"sluice", r.entries}, {"peer", r.rivals}} {
		for _, e := range side.entries {
			for _, l := range loads {
				b.Run(side.name+"/"+e.name+"/"+l.name, func(b *testing.B) {
					b.ReportAllocs()
					l.run(b, e.workload)
				})
			}
		}
	}
}

func (r race) report(t *testing.T, tab *table) {
	add := func(e entry, l load, who string, c cost) {
		tab.row(e.name+", "+l.name, seconds, r.time).add(who, "", c.seconds)
	}
	var allocs []sample
	for _, l := range loads {
		costs := timeEach(t, l, slices.Concat(r.rivals, r.entries))
		for i, e := range r.entries {
			cell := e.name + ", " + l.name
			for j, rival := range r.rivals {
				add(e, l, rival.name, costs[j])
				allocs = append(allocs, sample{rival.name, cell, costs[j].allocs})
			}
			own := costs[len(r.rivals)+i]
			add(e, l, sluice, own)
			allocs = append(allocs, sample{sluice, cell, own.allocs})
		}
	}
	tab.row(cmp.Or(r.allocsRow, "Allocations"), count, r.allocs).samples = allocs
}

// cost is what one call takes.
type cost struct{ seconds, allocs float64 }

// timeEach runs the entries in turn, several times over, so that a slow spell
// of the machine falls on all alike. It returns the fastest run of each.
func timeEach(t *testing.T, l load, entries []entry) []cost {
	const rounds = 5
	require.NoError(t, flag.Set("test.benchtime", "100ms"))
	costs := make([]cost, len(entries))
	for round := range rounds {
		for i, e := range entries {
			failed := false
			result := testing.Benchmark(func(b *testing.B) {
				defer func() { failed = failed || b.Failed() }()
				l.run(b, e.workload)
			})
			require.False(t, failed, "%s, %s: run its benchmark to see why", e.name, l.name)
			// To two places, since AllocsPerOp would call 0.9 none.
			c := cost{result.T.Seconds() / float64(result.N), math.Round(100*float64(result.MemAllocs)/float64(result.N)) / 100}
			if round == 0 || c.seconds < costs[i].seconds {
				costs[i] = c
			}
		}
	}
	return costs
}
