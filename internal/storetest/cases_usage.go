package storetest

import (
	"time"

	"github.com/sluice/sluice/throttle"
)

func usageTimelines() []timeline {
	return []timeline{
		{name: "a read shows a bucket refill, and spends nothing", host: throttle.Token(1, sec, 10), steps: []step{
			{reads: true, want: "0 used for 0s"},
			{calls: waiting(8), want: "8 go 0s"},
			{at: 2500 * ms, reads: true, want: "6 used for 5.5s"},
			{at: 3 * sec, calls: hurried(6), want: "5 go 0s; 1 refused 1s", members: 1},
		}},
		{name: "a read shows each rule of each scope", host: throttle.All(throttle.InFlight(9), throttle.Daily(7, zone("UTC")), throttle.Window(5, hour)), route: throttle.Window(3, sec), steps: []step{
			{calls: routed(2), want: "2 go 0s"},
			{at: 500 * ms, who: "b", calls: waiting(1), want: "1 go 0s"},
			{at: 600 * ms, reads: true, want: "3 used for 0s; 3 used for 59m59.9s; 2 used for 400ms on route"},
		}},
		{name: "a read shows what a leaky rule has let go in its last period", host: throttle.Leaky(10, 10*sec), steps: []step{
			{calls: hurried(1), want: "1 go 0s"},
			{at: 2 * sec, who: "b", calls: hurried(1), want: "1 go 0s"},
			{at: 4 * sec, calls: hurried(1), want: "1 go 0s"},
			{at: 6 * sec, calls: hurried(1), want: "1 go 0s"},
			{at: 6 * sec, refund: []time.Duration{6 * sec}},
			{at: 9 * sec, reads: true, want: "3 used for 7s"},
			{at: 12 * sec, calls: hurried(1), want: "1 go 0s"},
			{at: 14 * sec, reads: true, want: "2 used for 8s"},
			{at: 22 * sec, reads: true, want: "0 used for 0s"},
		}},
	}
}
