package storetest

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/sluice/sluice/internal/meter"
	"github.com/sluice/sluice/throttle"
)

// compare sends the same random requests to a store and to a Ledger. It stops early, and
// returns true, if they round a grant to different ticks, since they then charge different times.
func compare(t *testing.T, seed uint64, spend Spend) (parted bool) {
	t.Helper()
	tr := newTraffic(seed)
	var ledger throttle.Ledger
	for step := range 150 {
		req := tr.request()
		want := ledger.Apply(tr.now, req)
		got, err := spend(tr.now, req)
		require.NoError(t, err, "step %d", step)
		if partsByATick(got.Decisions, want.Decisions) {
			return true
		}
		require.Equal(t, want, forgive(got, want), "step %d: %v", step, req)
		tr.note(req, want)
		if step%5 == 0 {
			compareUsage(t, tr.now, req, ledger, spend)
		}
	}
	return false
}

// partsByATick reports whether the first grants that differ do so only by a tick of their wait.
func partsByATick(got, want []throttle.Decision) bool {
	for i := range min(len(got), len(want)) {
		g, w := got[i], want[i]
		if g != w && w.Granted {
			apart := (g.Wait - w.Wait).Abs()
			g.Wait = w.Wait
			return g == w && apart == meter.Tick
		}
	}
	return false
}

// compareUsage reads the scopes of a request that has just been applied. It reads a copy of
// the ledger, so that later steps show whether reading changed the store.
func compareUsage(t *testing.T, now time.Time, applied throttle.Request, ledger throttle.Ledger, spend Spend) {
	t.Helper()
	read := throttle.Request{Key: applied.Key}
	for _, s := range applied.Scopes {
		read.Scopes = append(read.Scopes, throttle.Scope{Route: s.Route, Limit: s.Limit})
	}
	saved, err := ledger.MarshalJSON()
	require.NoError(t, err)
	var twin throttle.Ledger
	require.NoError(t, twin.UnmarshalJSON(saved))
	want := twin.Apply(now, read)
	got, err := spend(now, read)
	require.NoError(t, err)
	require.Equal(t, want.Usage, forgive(got, want).Usage, "reading %v", read)
}

// forgive returns got with rounding differences from want removed. A wait may differ by
// a microsecond, if nothing is charged for that time.
func forgive(got, want throttle.Reply) throttle.Reply {
	near := func(got *time.Duration, want time.Duration) {
		if (*got - want).Abs() <= time.Microsecond {
			*got = want
		}
	}
	near(&got.Turn, want.Turn)
	near(&got.NextMove, want.NextMove)
	for i := range min(len(got.Decisions), len(want.Decisions)) {
		if !got.Decisions[i].Granted {
			near(&got.Decisions[i].Wait, want.Decisions[i].Wait)
		}
	}
	for i := range min(len(got.Usage), len(want.Usage)) {
		for j := range min(len(got.Usage[i]), len(want.Usage[i])) {
			near(&got.Usage[i][j].Rest, want.Usage[i][j].Rest)
		}
	}
	return got
}

// traffic makes the requests of a few processes on a host with two routes.
type traffic struct {
	*rand.Rand
	now     time.Time
	pace    time.Duration // the scale of the periods, and of the time between requests
	limits  [3]throttle.Limit
	shapes  [3]uint64 // seeds of the limits' kinds, units and periods
	route   string    // the first route's spelling
	grants  []granted
	last    throttle.Request
	turn    time.Duration
	tallies map[int][]throttle.Tally // of the last reply
	read    map[string]int64         // each process's NotesVersion
}

type granted struct {
	at time.Time
	throttle.Call
}

func pick[T any](r *rand.Rand, from ...T) T { return from[r.IntN(len(from))] }

func newTraffic(seed uint64) *traffic {
	tr := &traffic{Rand: rand.New(rand.NewPCG(seed, 0)), route: "GET /a/{id}", read: map[string]int64{}}
	tr.pace = pick(tr.Rand, 10*time.Millisecond, 100*time.Millisecond, time.Second, time.Minute, 6*time.Hour)
	// A month is about to end in New York, and its clocks go back the next night.
	tr.now = time.Date(2026, time.November, 1, 0, 0, 0, 0, zone("America/New_York")).Add(-tr.span(20 * tr.pace))
	for i := range tr.limits {
		tr.shapes[i] = tr.Uint64()
		tr.limits[i] = tr.limit(tr.shapes[i])
	}
	return tr
}

func (tr *traffic) span(most time.Duration) time.Duration {
	return time.Duration(tr.Int64N(int64(most))).Truncate(time.Microsecond)
}

func (tr *traffic) limit(shape uint64) throttle.Limit {
	r := rand.New(rand.NewPCG(shape, 0))
	var rules []throttle.Limit
	for range pick(r, 0, 1, 1, 1, 2, 2, 3) {
		unit := pick(r, "", "", "tokens", "¢ #1}")
		n, burst := 1+tr.IntN(30), 1+tr.IntN(30)
		if unit != "" {
			n, burst = 100+tr.IntN(3000), 100+tr.IntN(3000)
		}
		per := tr.pace * time.Duration(pick(r, 1, 3, 10))
		rules = append(rules, pick(r,
			throttle.Leaky(n, per), throttle.Token(n, per, burst), throttle.Window(n, per),
			throttle.Leaky(n, per), throttle.Token(n, per, burst), throttle.Window(n, per),
			throttle.Daily(3*n, zone("America/New_York")), throttle.Monthly(5*n, zone("America/New_York")),
		).Of(unit))
	}
	if r.IntN(4) == 0 {
		rules = slices.Insert(rules, r.IntN(len(rules)+1), throttle.InFlight(1+tr.IntN(12)))
	}
	return throttle.All(rules...)
}

func (tr *traffic) request() throttle.Request {
	step := tr.span(tr.pace)
	tr.now = tr.now.Add(pick(tr.Rand, 0, tr.span(5*time.Millisecond), step/10, step, step, min(tr.turn, 20*tr.pace)))
	i := tr.IntN(len(tr.limits))
	switch tr.IntN(50) {
	case 0:
		tr.now = tr.now.Add(30 * step)
	case 1:
		tr.now = tr.now.Add(-step)
	case 2:
		tr.shapes[i] = tr.Uint64()
		fallthrough
	case 3, 4:
		tr.route = pick(tr.Rand, "GET /a/{id}", "GET /a/{item}")
		tr.limits[i] = tr.limit(tr.shapes[i])
	case 5, 6:
		if tr.last.Seq > 0 {
			return tr.last
		}
	}
	tr.now = tr.now.Truncate(time.Microsecond)

	req := throttle.Request{Key: "a}b{c", Member: fmt.Sprint("process ", tr.IntN(4)), Seq: tr.last.Seq + uint64(pick(tr.Rand, 1, 1, 7))}
	for i, route := range []string{"", tr.route, "POST /\xff"} {
		scope := throttle.Scope{Route: route, Limit: tr.limits[i], Leave: tr.IntN(20) == 0, Seen: tr.seen(i), Counted: i == 2, Slots: tr.Int64N(3)}
		if tr.IntN(40) == 0 {
			scope.Pause = tr.span(3 * tr.pace)
		}
		if tr.IntN(30) == 0 {
			scope.Sent = []throttle.Sent{{Ago: tr.span(4 * tr.pace), Unit: pick(tr.Rand, "", "tokens"), Amount: tr.Int64N(20)}}
		}
		req.Scopes = append(req.Scopes, scope)
	}
	req.RoundTrip = pick(tr.Rand, 0, 0, tr.span(60*time.Millisecond))
	req.NotesVersion = tr.read[req.Member]
	for range pick(tr.Rand, 0, 0, 0, 0, 1, 2) {
		req.Notes = append(req.Notes, throttle.Note{Name: pick(tr.Rand, "a", "b", "c"), Value: pick(tr.Rand, "", "1", "2"), Life: tr.span(5 * tr.pace)})
	}
	for range pick(tr.Rand, 0, 0, 1, 3) {
		tr.settle(req.Scopes)
	}
	for range pick(tr.Rand, 0, 1, 1, 2, 4) {
		call := throttle.Call{
			Scope:    pick(tr.Rand, 0, 0, 1, 2),
			Cost:     pick[int64](tr.Rand, 0, 1, 1, 1, 1, 2, 7),
			Units:    pick(tr.Rand, nil, map[string]int64{"tokens": tr.Int64N(400), "¢ #1}": tr.Int64N(100)}),
			Priority: pick(tr.Rand, -1, 0, 0, 0, 1),
			Within:   pick(tr.Rand, 0, tr.span(3*tr.pace), 1000*tr.pace, 1000*tr.pace),
			Stall:    pick(tr.Rand, 0, 0, tr.span(3*tr.pace)),
		}
		if call.Scope != 2 && tr.IntN(4) == 0 {
			call.Learned = 2
		}
		req.Calls = append(req.Calls, slices.Repeat([]throttle.Call{call}, pick(tr.Rand, 1, 1, 2, 12))...)
	}
	return req
}

// seen returns a scope's last tallies, and sometimes raises them as if the store had lost data.
func (tr *traffic) seen(scope int) []throttle.Tally {
	tallies := slices.Clone(tr.tallies[scope])
	for i := range tallies {
		t, more := &tallies[i], tr.Int64N(4)
		switch tr.IntN(20) {
		case 0:
			t.Record, t.Used = pick(tr.Rand, "lost", "lost too"), more
		case 1:
			t.Used, t.Charged = t.Used+more, t.Charged+more
		case 2:
			t.Record, t.Used, t.Inherited = "", more, map[string]int64{pick(tr.Rand, "a:443", "a#0", meter.LostRecord+"lost", meter.LostRecord+t.Record): more}
		}
	}
	return tallies
}

// settle corrects one of the latest grants.
func (tr *traffic) settle(scopes []throttle.Scope) {
	if len(tr.grants) == 0 {
		return
	}
	i := len(tr.grants) - 1 - tr.IntN(min(len(tr.grants), 10))
	g := tr.grants[i]
	tr.grants = slices.Delete(tr.grants, i, i+1)
	s := pick(tr.Rand,
		throttle.Settlement{At: g.at, Delta: -g.Cost, CapsOnly: tr.IntN(2) == 0},
		throttle.Settlement{At: g.at, Unit: "tokens", Delta: tr.Int64N(500) - g.Units["tokens"]},
		throttle.Settlement{At: g.at, Unit: "tokens", Delta: -g.Units["tokens"]},
		throttle.Settlement{At: g.at, Late: time.Duration(tr.IntN(200)) * time.Millisecond, Cost: g.Cost},
	)
	for _, i := range slices.Compact([]int{0, g.Scope}) {
		scopes[i].Settlements = append(scopes[i].Settlements, s)
	}
}

func (tr *traffic) note(req throttle.Request, reply throttle.Reply) {
	tr.last, tr.turn, tr.tallies = req, reply.Turn, reply.Tallies
	tr.read[req.Member] = reply.NotesVersion
	for i, d := range reply.Decisions {
		if d.Granted {
			tr.grants = append(tr.grants, granted{reply.Now.Add(d.Wait), req.Calls[i]})
		}
	}
}
