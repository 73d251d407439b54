package storetest

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"
	_ "time/tzdata" // a bare machine may have no zones

	"github.com/stretchr/testify/require"

	"github.com/sluice/sluice/throttle"
)

// A timeline is a run of requests with the answers that they must get.
type timeline struct {
	name        string
	start       time.Time // zero is noon on some day
	host, route throttle.Limit
	counted     bool // the route is
	steps       []step
}

type step struct {
	at        time.Duration
	who       string // "a" if empty
	reads     bool   // the request has no Member
	seq       uint64 // the step's number if zero
	host      *throttle.Limit
	pause     time.Duration
	leave     bool
	settle    map[time.Duration]int64 // tokens, by the time of their charge
	refund    []time.Duration         // a call, by the time of its charge
	handBack  []time.Duration         // the same, on the route
	roundTrip time.Duration
	sent      []throttle.Sent
	seen      []throttle.Tally
	noShare   bool // checked with members
	slots     int64
	notes     []throttle.Note
	calls     []throttle.Call
	want      string // as Describe puts it
	members   int    // unchecked if zero
}

func (tl timeline) play(t *testing.T, spend Spend) {
	t.Helper()
	start := cmp.Or(tl.start, time.Date(2027, time.January, 15, 12, 0, 0, 0, time.UTC))
	notesVersions := map[string]int64{}
	for i, s := range tl.steps {
		tl.host = *cmp.Or(s.host, &tl.host)
		host := throttle.Scope{Limit: tl.host, Pause: s.pause, Leave: s.leave, Sent: s.sent, Seen: s.seen, Slots: s.slots}
		for at, delta := range s.settle {
			host.Settlements = append(host.Settlements, throttle.Settlement{At: start.Add(at), Unit: "tokens", Delta: delta})
		}
		for _, at := range s.refund {
			host.Settlements = append(host.Settlements, throttle.Settlement{At: start.Add(at), Delta: -1})
		}
		route := throttle.Scope{Route: "GET /slow", Limit: tl.route, Counted: tl.counted}
		for _, at := range s.handBack {
			route.Settlements = append(route.Settlements, throttle.Settlement{At: start.Add(at), Delta: -1})
		}
		member := cmp.Or(s.who, "a")
		if s.reads {
			member = ""
		}
		reply, err := spend(start.Add(s.at), throttle.Request{
			Key: "api.example.com", Member: member, Seq: cmp.Or(s.seq, uint64(i+1)),
			Scopes: []throttle.Scope{host, route}, Calls: s.calls,
			RoundTrip: s.roundTrip, Notes: s.notes, NotesVersion: notesVersions[s.who],
		})
		notesVersions[s.who] = reply.NotesVersion
		require.NoError(t, err, "step %d", i)
		require.Equal(t, s.want, Describe(reply, len(s.calls)), "step %d, at %v", i, s.at)
		if s.members > 0 {
			require.Equal(t, s.members, reply.Members, "step %d, at %v", i, s.at)
			require.Equal(t, s.noShare, reply.NoShare, "step %d, at %v", i, s.at)
		}
	}
}

// Describe puts a reply in words, such as "3 go 0s; turn 1s".
func Describe(reply throttle.Reply, calls int) string {
	var parts []string
	where := func(scope int) string { return strings.Repeat(" on route", min(scope, 1)) }
	for ds := reply.Decisions; len(ds) > 0; {
		d, n := ds[0], 1
		for n < len(ds) && ds[n] == d {
			n++
		}
		verb := "refused"
		switch {
		case d.Granted:
			verb = "go"
		case d.Capped:
			verb = "capped"
		case d.NoSlot:
			verb = "no slot"
		}
		parts, ds = append(parts, fmt.Sprintf("%d %s %v%s", n, verb, d.Wait, where(d.Scope))), ds[n:]
	}
	if len(reply.Decisions) < calls {
		verb := "turn"
		if reply.NoSlot {
			verb = "poll"
		}
		parts = append(parts, fmt.Sprintf("%s %v%s", verb, reply.Turn, where(reply.TurnScope)))
	}
	for i, pause := range reply.Paused {
		if pause > 0 {
			parts = append(parts, fmt.Sprintf("paused %v%s", pause, where(i)))
		}
	}
	for _, count := range reply.Counts {
		parts = append(parts, fmt.Sprint("count ", count))
	}
	for i, scope := range reply.Usage {
		for _, u := range scope {
			parts = append(parts, fmt.Sprintf("%d used for %v%s", u.Used, u.Rest, where(i)))
		}
	}
	for _, n := range reply.Notes {
		parts = append(parts, fmt.Sprintf("%s is %s for %v, since %v", n.Name, n.Value, n.Life, n.Age))
	}
	return strings.Join(parts, "; ")
}

func zone(name string) *time.Location {
	loc, err := time.LoadLocation(name)
	if err != nil {
		panic(err)
	}
	return loc
}

const (
	ms, sec, hour = time.Millisecond, time.Second, time.Hour
	patient       = 1000 * hour
)

func repeat(n int, c throttle.Call) []throttle.Call { return slices.Repeat([]throttle.Call{c}, n) }
func waiting(n int) []throttle.Call                 { return repeat(n, throttle.Call{Cost: 1, Within: patient}) }
func hurried(n int) []throttle.Call                 { return repeat(n, throttle.Call{Cost: 1}) }
func routed(n int) []throttle.Call {
	return repeat(n, throttle.Call{Scope: 1, Cost: 1, Within: patient})
}

func ranked(priority int, calls []throttle.Call) []throttle.Call {
	for i := range calls {
		calls[i].Priority = priority
	}
	return calls
}

func tokens(n int64, within time.Duration) []throttle.Call {
	return repeat(1, throttle.Call{Cost: 1, Units: map[string]int64{"tokens": n}, Within: within})
}

func timelines() []timeline {
	return slices.Concat(rateTimelines(), turnTimelines(), priorityTimelines(), outageTimelines(), slotTimelines(), learnedTimelines(), capTimelines(), noteTimelines(), usageTimelines())
}
