package throttle_test

import (
	"cmp"
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/sluice/sluice/internal/storetest"
	"github.com/sluice/sluice/throttle"
)

// A fleet is processes that always have calls waiting, and return for their turns a little late.
type fleet struct {
	host, route throttle.Limit // with a route, every other process calls only that
	processes   int
	backlog     int           // calls in each request
	late        time.Duration // at most
	rate        float64       // what the fleet should reach
	burst       int           // what it may pass beyond that
	runs        float64       // requests a call, at most
}

type process struct {
	name  string
	scope int
	next  time.Duration
	calls int
}

// run returns when the calls left, and how many requests they took.
func (f fleet) run(span time.Duration) (procs []*process, left []time.Duration, requests int) {
	r := rand.New(rand.NewPCG(1, 2))
	for i := range f.processes {
		procs = append(procs, &process{name: fmt.Sprint(i), scope: i % 2})
	}
	var ledger throttle.Ledger
	for {
		p := slices.MinFunc(procs, func(a, b *process) int { return cmp.Compare(a.next, b.next) })
		now := p.next
		if now >= span {
			slices.Sort(left)
			return procs, left, requests
		}
		reply := ledger.Apply(storetest.Sample.Add(now), throttle.Request{
			Member: p.name,
			Scopes: []throttle.Scope{{Limit: f.host}, {Route: "/r", Limit: f.route}},
			Calls:  slices.Repeat([]throttle.Call{{Scope: p.scope, Cost: 1, Within: time.Hour}}, f.backlog),
		})
		requests++
		wait := reply.Turn
		for _, d := range reply.Decisions {
			left = append(left, now+d.Wait)
			p.calls++
			if len(reply.Decisions) == f.backlog {
				wait = d.Wait // its next call comes once these have left
			}
		}
		p.next = (now + wait + 100*time.Microsecond + time.Duration(r.Int64N(int64(f.late)))).Truncate(time.Microsecond)
	}
}

func TestFleetUsesItsAllowanceFairlyWithoutPolling(t *testing.T) {
	const ms, sec = time.Millisecond, time.Second
	for name, f := range map[string]fleet{
		"200 a second, alone":       {host: throttle.Leaky(200, sec), processes: 1, backlog: 9, late: 5 * ms, rate: 200, burst: 1, runs: 1.01},
		"200 a second, 4":           {host: throttle.Leaky(200, sec), processes: 4, backlog: 9, late: 5 * ms, rate: 200, burst: 1, runs: 1.01},
		"200 a second, 40":          {host: throttle.Leaky(200, sec), processes: 40, backlog: 9, late: 5 * ms, rate: 200, burst: 1, runs: 1.06},
		"2 a second, 4":             {host: throttle.Leaky(2, sec), processes: 4, backlog: 9, late: 5 * ms, rate: 2, burst: 1, runs: 1.01},
		"2 a second, 40":            {host: throttle.Leaky(2, sec), processes: 40, backlog: 9, late: 5 * ms, rate: 2, burst: 1, runs: 1.06},
		"5,000 a second":            {host: throttle.Leaky(5000, sec), processes: 4, backlog: 32, late: 2 * ms, rate: 5000, burst: 1, runs: 0.3},
		"one caller in each of 40":  {host: throttle.Leaky(200, sec), processes: 40, backlog: 1, late: 2 * ms, rate: 200, burst: 1, runs: 2.1},
		"a bucket":                  {host: throttle.Token(50, sec, 5), processes: 10, backlog: 9, late: 5 * ms, rate: 50, burst: 5, runs: 1.05},
		"a window":                  {host: throttle.Window(40, sec), processes: 4, backlog: 32, late: 2 * ms, rate: 40, burst: 40, runs: 1.1},
		"a route beside other work": {host: throttle.Leaky(20, sec), route: throttle.Leaky(12, sec), processes: 6, backlog: 9, late: ms, rate: 20, burst: 1, runs: 1.5},
	} {
		t.Run(name, func(t *testing.T) {
			const calls = 800
			span := time.Duration(calls / f.rate * float64(sec))
			procs, left, requests := f.run(span)
			inSpan, _ := slices.BinarySearch(left, span)
			assert.GreaterOrEqual(t, inSpan, calls*99/100, "calls")
			assert.LessOrEqual(t, float64(requests)/float64(len(left)), f.runs, "requests a call")
			for _, p := range procs {
				assert.GreaterOrEqual(t, p.calls, calls/f.processes*8/10, "calls of process %s", p.name)
			}
			// Any span passes at most burst + rate × span: this is how far ahead of that a call is.
			var ahead float64
			for i := 1; i < len(left); i++ {
				ahead = max(0, ahead+1-(left[i]-left[i-1]).Seconds()*f.rate)
				if !assert.LessOrEqual(t, ahead+1, float64(f.burst)+0.01, "call %d, at %v", i, left[i]) {
					break
				}
			}
		})
	}
}
