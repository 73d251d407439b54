package storetest

import (
	"slices"
	"time"

	"github.com/sluice/sluice/throttle"
)

type settled = map[time.Duration]int64

func rateTimelines() []timeline {
	return []timeline{
		{name: "a bucket starts full and refills to its burst", host: throttle.Token(2, sec, 6), steps: []step{
			{calls: hurried(7), want: "6 go 0s; 1 refused 500ms"},
			{at: sec, calls: hurried(3), want: "2 go 0s; 1 refused 500ms"},
			{at: hour, calls: hurried(7), want: "6 go 0s; 1 refused 500ms"},
		}},
		{name: "a window passes no more than n in its period", host: throttle.Window(100, sec), steps: []step{
			{calls: waiting(101), want: "100 go 0s; turn 990ms"},
			{at: 990 * ms, calls: waiting(1), want: "1 go 10ms"},
		}},
		{name: "a fast pace is granted a slice at a time", host: throttle.Leaky(500, sec), steps: []step{
			{calls: waiting(9), want: "1 go 0s; 1 go 2ms; 1 go 4ms; turn 0s"},
			{calls: waiting(6), want: "1 go 6ms; 1 go 8ms; 1 go 10ms; turn 2ms"},
		}},
		{name: "a refused call is charged to nothing", host: throttle.All(throttle.Window(2, sec), throttle.Window(100, sec).Of("tokens")), steps: []step{
			{calls: slices.Concat(tokens(80, 0), tokens(30, 0), tokens(101, patient), tokens(20, 0)), want: "1 go 0s; 1 refused 1s; 1 refused 876000h0m0s; 1 go 0s"},
		}},
		{name: "a new burst or rate keeps debts and grants nothing", host: throttle.Token(1, sec, 10), steps: []step{
			{calls: hurried(10), want: "10 go 0s"},
			{host: new(throttle.Token(1, sec, 20)), calls: hurried(10), want: "10 refused 1s"},
			{host: new(throttle.Token(4, sec, 20)), calls: hurried(1), want: "1 refused 250ms"},
		}},
		{name: "two rules of one shape count apart", host: throttle.All(throttle.Token(1, sec, 3), throttle.Token(10, sec, 2)), steps: []step{
			{calls: hurried(3), want: "2 go 0s; 1 refused 100ms"},
			{at: 200 * ms, calls: hurried(2), want: "1 go 0s; 1 refused 800ms"},
		}},
		{name: "a refund belongs to the moment of its charge", host: throttle.Window(1000, time.Minute).Of("tokens"), steps: []step{
			{calls: tokens(800, 0), want: "1 go 0s"},
			{at: 61 * sec, calls: tokens(1000, 0), want: "1 go 0s"},
			{at: 62 * sec, settle: settled{0: -700}},
			{at: 63 * sec, calls: tokens(700, 0), want: "1 refused 58s"},
			{at: 64 * sec, settle: settled{61 * sec: -700}, calls: tokens(700, 0), want: "1 go 0s"},
		}},
		{name: "later calls wait out a debt", host: throttle.Token(100, sec, 100).Of("tokens"), steps: []step{
			{calls: tokens(100, 0), want: "1 go 0s"},
			{settle: settled{0: 300}, calls: hurried(1), want: "1 refused 3s"},
		}},
		{name: "a repeated request settles once", host: throttle.Window(100, hour).Of("tokens"), steps: []step{
			{calls: tokens(100, 0), want: "1 go 0s"},
			{seq: 9, settle: settled{0: -30}},
			{seq: 9, settle: settled{0: -30}},
			{seq: 10, settle: settled{0: 10}},
			{seq: 10, settle: settled{0: 10}},
			{seq: 11, settle: settled{0: 0}},
			{seq: 10, settle: settled{0: 10}},
			{seq: 9, settle: settled{0: -30}},
			{seq: 12, calls: slices.Concat(tokens(21, 0), tokens(20, 0)), want: "1 refused 1h0m0s; 1 go 0s"},
		}},
		{name: "a grant that is handed back goes to the next", host: throttle.Leaky(1, sec), steps: []step{
			{calls: hurried(1), want: "1 go 0s"},
			{at: 20 * ms, refund: []time.Duration{0}},
			{at: 30 * ms, who: "b", calls: hurried(2), want: "1 go 0s; 1 refused 1s"},
		}},
		{name: "a pause is shared, only extended, and saves nothing up", host: throttle.Token(10, sec, 10), steps: []step{
			{calls: hurried(10), want: "10 go 0s"},
			{pause: 5 * sec, want: "paused 5s"},
			{at: sec, who: "b", pause: sec, calls: hurried(1), want: "1 refused 4s; paused 4s"},
			{at: 5 * sec, who: "b", calls: hurried(3), want: "1 go 0s; 2 refused 100ms"},
		}},
		{name: "a host with no limit shares its pauses", steps: []step{
			{pause: sec, want: "paused 1s"},
			{who: "b", calls: waiting(2), want: "turn 990ms; paused 1s"},
			{at: sec, who: "b", calls: hurried(2), want: "2 go 0s"},
		}},
		{name: "a clock that is set back neither frees nor stalls a rate", host: throttle.Leaky(1, sec), steps: []step{
			{calls: hurried(1), want: "1 go 0s"},
			{at: -hour, calls: hurried(1), want: "1 refused 1s"},
			{at: -hour + sec, calls: hurried(2), want: "1 go 0s; 1 refused 1s"},
		}},
	}
}

func turnTimelines() []timeline {
	return []timeline{
		{name: "each process has a turn of its own", host: throttle.Leaky(2, sec), steps: []step{
			{calls: waiting(9), want: "1 go 0s; turn 490ms"},
			{who: "b", calls: waiting(9), want: "turn 990ms"},
			{who: "c", calls: waiting(9), want: "turn 1.49s"},
			{at: 100 * ms, who: "b", calls: waiting(9), want: "turn 890ms"},
			{at: 485 * ms, who: "d", calls: waiting(1), want: "turn 1.505s"},
			{at: 491 * ms, calls: waiting(8), want: "1 go 9ms; turn 1.999s", members: 4},
		}},
		{name: "an abandoned turn costs one call at most", host: throttle.Leaky(2, sec), steps: []step{
			{calls: waiting(2), want: "1 go 0s; turn 490ms"},
			{who: "b", calls: waiting(9), want: "turn 990ms"},
			{at: 990 * ms, who: "b", calls: waiting(9), want: "1 go 0s; turn 490ms"},
		}},
		{name: "a process that is late keeps its place", host: throttle.Leaky(2, sec), steps: []step{
			{calls: waiting(2), want: "1 go 0s; turn 490ms"},
			{who: "b", calls: waiting(1), want: "turn 990ms"},
			{at: 600 * ms, calls: waiting(1), want: "1 go 0s"},
		}},
		{name: "a heavy call holds the line until its process leaves", host: throttle.Token(100, sec, 1000).Of("tokens"), steps: []step{
			{calls: slices.Concat(tokens(1000, 0), tokens(900, patient)), want: "1 go 0s; turn 8.99s"},
			{at: sec, who: "b", calls: tokens(100, 0), want: "1 refused 9s"},
			{at: sec, leave: true},
			{at: sec, who: "b", calls: tokens(100, 0), want: "1 go 0s"},
		}},
		{name: "a window that opens is divided among those in line", host: throttle.Window(100, sec), steps: []step{
			{calls: waiting(200), want: "100 go 0s; turn 990ms"},
			{who: "b", calls: waiting(200), want: "turn 990ms"},
			{at: sec, calls: waiting(100), want: "50 go 0s; turn 0s"},
		}},
		{name: "a slow route wastes none of its host's intervals", host: throttle.Leaky(200, sec), route: throttle.Leaky(50, sec), steps: []step{
			{calls: routed(2), want: "1 go 0s; turn 18ms on route"},
			{at: 5 * ms, who: "b", calls: routed(1), want: "turn 33ms on route"},
			{at: 5 * ms, who: "b", calls: hurried(1), want: "1 go 0s"},
			{at: 10 * ms, calls: routed(1), want: "turn 8ms on route"},
			{at: 18 * ms, calls: routed(1), want: "1 go 2ms"},
		}},
		{name: "members expire one by one, after their turns", host: throttle.Leaky(1, time.Minute), steps: []step{
			{calls: hurried(1), want: "1 go 0s", members: 1},
			{who: "sleeper", calls: waiting(1), want: "turn 59.99s", members: 2, noShare: true},
			{at: 5 * sec, who: "b", members: 3, noShare: true},
			{at: 11 * sec, who: "c", members: 3},
			{at: 16 * sec, who: "c", members: 2},
			{at: 70 * sec, who: "c", members: 1},
		}},
	}
}

func priorityTimelines() []timeline {
	return []timeline{
		{name: "a higher priority goes to the front of the line", host: throttle.Leaky(2, sec), steps: []step{
			{calls: ranked(-1, waiting(2)), want: "1 go 0s; turn 490ms"},
			{who: "b", calls: waiting(1), want: "turn 490ms"},
			{who: "c", calls: ranked(1, waiting(1)), want: "turn 490ms"},
			{at: 490 * ms, calls: ranked(-1, waiting(1)), want: "turn 1s"},
			{at: 490 * ms, who: "b", calls: waiting(1), want: "turn 500ms"},
			{at: 490 * ms, who: "c", calls: ranked(1, waiting(1)), want: "1 go 10ms"},
			{at: 990 * ms, who: "b", calls: waiting(1), want: "1 go 10ms"},
		}},
		{name: "a window that opens goes to the higher priority, and the rest to the lower", host: throttle.Window(100, sec), steps: []step{
			{calls: waiting(200), want: "100 go 0s; turn 990ms"},
			{who: "b", calls: ranked(1, waiting(70)), want: "turn 990ms"},
			{at: 990 * ms, calls: waiting(100), want: "turn 14ms"},
			{at: 990 * ms, who: "b", calls: ranked(1, waiting(70)), want: "70 go 10ms"},
			{at: 1004 * ms, calls: waiting(100), want: "30 go 0s; turn 986ms"},
		}},
		{name: "a higher priority that misses its turn holds nobody", host: throttle.Window(1, sec), steps: []step{
			{calls: ranked(1, waiting(2)), want: "1 go 0s; turn 990ms"},
			{at: 1025 * ms, who: "b", calls: waiting(1), want: "1 go 0s"},
		}},
		{name: "an urgent call does not cost its process's other calls their place", host: throttle.Leaky(2, sec), steps: []step{
			{calls: waiting(2), want: "1 go 0s; turn 490ms"},
			{who: "b", calls: waiting(1), want: "turn 990ms"},
			{at: 490 * ms, calls: slices.Concat(ranked(1, waiting(1)), waiting(1)), want: "1 go 10ms; turn 500ms"},
		}},
		{name: "a far process is granted enough to last a round trip", host: throttle.Leaky(50, sec), steps: []step{
			{roundTrip: 40 * ms, calls: waiting(9), want: "1 go 0s; 1 go 20ms; 1 go 40ms; turn 30ms"},
		}},
	}
}

func outageTimelines() []timeline {
	sent := func(ago time.Duration, n int64) []throttle.Sent { return []throttle.Sent{{Ago: ago, Amount: n}} }
	return []timeline{
		{name: "a newcomer gets a share once the others know of it", host: throttle.Leaky(1, sec), steps: []step{
			{members: 1},
			{who: "b", members: 2, noShare: true},
			{who: "c", members: 3, noShare: true},
			{members: 3},
			{who: "b", members: 3},
			{who: "c", members: 3},
			{who: "d", members: 4, noShare: true},
			{at: 11 * sec, who: "d", members: 1},
		}},
		{name: "what was sent in an outage fills a window once, from when it left", host: throttle.Window(10, time.Minute), steps: []step{
			{seq: 1, sent: slices.Concat(sent(time.Minute, 5), sent(20*sec, 7))},
			{seq: 1, sent: sent(20*sec, 7), calls: hurried(4), want: "3 go 0s; 1 refused 40s"},
		}},
		{name: "what was sent in an outage empties a bucket, and leaves no debt", host: throttle.All(throttle.Token(1, sec, 10), throttle.Leaky(1, ms)), steps: []step{
			{sent: sent(0, 500), calls: hurried(1), want: "1 refused 1s"},
		}},
	}
}

func learnedTimelines() []timeline {
	learned := func(n int) []throttle.Call { return repeat(n, throttle.Call{Learned: 1, Cost: 1, Within: patient}) }
	return []timeline{
		{name: "a learned limit holds only its own calls, and counts those of every process", route: throttle.Window(3, sec), counted: true, steps: []step{
			{calls: learned(2), want: "2 go 0s; count 2"},
			{who: "b", calls: slices.Concat(waiting(5), learned(2)), want: "6 go 0s; turn 990ms on route; count 3"},
			{at: 59 * sec, calls: learned(1), want: "1 go 0s; count 4"},
			{at: 59 * sec, handBack: []time.Duration{59 * sec}, want: "count 3"},
			{at: 119 * sec, want: "count 0"},
		}},
	}
}

func slotTimelines() []timeline {
	return []timeline{
		{name: "a call takes one slot whatever it costs, until its process states fewer", host: throttle.InFlight(2), steps: []step{
			{calls: repeat(3, throttle.Call{Cost: 7}), want: "2 go 0s; 1 no slot 5ms"},
			{who: "b", calls: hurried(1), want: "1 no slot 5ms"},
			{slots: 1},
			{who: "b", calls: hurried(2), want: "1 go 0s; 1 no slot 5ms"},
		}},
		{name: "a lease lapses unless it is renewed", host: throttle.InFlight(1), steps: []step{
			{calls: hurried(1), want: "1 go 0s"},
			{at: 15 * sec, slots: 1},
			{at: 35*sec - ms, who: "b", calls: waiting(1), want: "poll 500ms"},
			{at: 35 * sec, who: "b", calls: waiting(1), want: "1 go 0s"},
		}},
		{name: "a request that arrives late frees no slot", host: throttle.InFlight(1), steps: []step{
			{seq: 9, calls: hurried(1), want: "1 go 0s"},
			{seq: 8},
			{who: "b", calls: hurried(1), want: "1 no slot 5ms"},
		}},
		{name: "a clock that is set back lengthens no lease", host: throttle.InFlight(1), steps: []step{
			{calls: hurried(1), want: "1 go 0s"},
			{at: -hour, who: "b", calls: hurried(1), want: "1 no slot 5ms"},
			{at: -hour + 20*sec, who: "b", calls: hurried(1), want: "1 go 0s"},
		}},
		{name: "a freed slot is kept for the process that holds fewest", host: throttle.InFlight(4), steps: []step{
			{calls: waiting(9), want: "4 go 0s; poll 5ms"},
			{who: "b", calls: waiting(9), want: "poll 5ms"},
			{slots: 2, calls: waiting(9), want: "1 go 0s; poll 10ms"},
			{who: "b", calls: waiting(9), want: "1 go 0s; poll 5ms"},
		}},
		{name: "a freed slot is kept for a higher priority", host: throttle.InFlight(2), steps: []step{
			{calls: waiting(1), want: "1 go 0s"},
			{who: "b", calls: ranked(1, waiting(2)), want: "1 go 0s; poll 5ms"},
			{calls: waiting(1), want: "turn 9ms"},
			{at: 5 * ms, who: "b", slots: 1, calls: ranked(1, waiting(1)), want: "1 go 0s"},
		}},
		{name: "a full route takes no turn at its host, and keeps a freed slot for one call", host: throttle.Leaky(10, sec), route: throttle.InFlight(1), steps: []step{
			{calls: routed(1), want: "1 go 0s"},
			{who: "b", calls: ranked(1, routed(1)), want: "poll 5ms on route"},
			{who: "c", calls: waiting(1), want: "turn 90ms"},
			{at: 90 * ms, who: "c", calls: waiting(1), want: "1 go 10ms"},
			{at: 100 * ms}, // which frees the slot
			{at: 100 * ms, who: "b", calls: ranked(1, routed(1)), want: "turn 90ms"},
			{at: 100 * ms, calls: ranked(1, routed(1)), want: "poll 10ms on route"},
		}},
		{name: "a call that gets no slot spends no rate", host: throttle.Window(2, hour), route: throttle.InFlight(1), steps: []step{
			{calls: routed(2), want: "1 go 0s; poll 5ms on route"},
			{who: "b", calls: hurried(2), want: "1 go 0s; 1 refused 1h0m0s"},
		}},
	}
}

func capTimelines() []timeline {
	york := zone("America/New_York")
	day := func(name string, start time.Time, length time.Duration) timeline {
		return timeline{name: name, start: start, host: throttle.Daily(2, start.Location()), steps: []step{
			{calls: waiting(3), want: "2 go 0s; 1 capped " + length.String()},
			{at: length - ms, calls: waiting(1), want: "1 capped 1ms"},
			{at: length, calls: waiting(2), want: "2 go 0s"},
		}}
	}
	eve := time.Date(2027, time.January, 31, 23, 0, 0, 0, york)
	return []timeline{
		day("a day of 23 hours", time.Date(2027, time.March, 14, 0, 0, 0, 0, york), 23*hour),
		day("a day of 25 hours", time.Date(2026, time.November, 1, 0, 0, 0, 0, york), 25*hour),
		day("a day that ends in a skipped midnight", time.Date(2026, time.March, 7, 0, 0, 0, 0, zone("America/Havana")), 24*hour),
		day("a day that ends in a doubled midnight", time.Date(2026, time.October, 31, 0, 0, 0, 0, zone("America/Havana")), 24*hour),
		{name: "a refund belongs to the month of its charge", start: eve, host: throttle.Monthly(100, york).Of("tokens"), steps: []step{
			{calls: tokens(90, 0), want: "1 go 0s"},
			{settle: settled{0: -10}, calls: slices.Concat(tokens(21, 0), tokens(20, 0)), want: "1 capped 1h0m0s; 1 go 0s"},
			{at: hour, calls: tokens(100, 0), want: "1 go 0s"},
			{at: 2 * hour, settle: settled{0: -50}, calls: tokens(1, patient), want: "1 capped 671h0m0s"},
		}},
		{name: "a call counts in the day that it leaves in", start: eve, host: throttle.All(throttle.Daily(2, york), throttle.Leaky(100, sec)), steps: []step{
			{at: hour - 5*ms, calls: waiting(1), want: "1 go 0s"},
			{at: hour - 5*ms, calls: waiting(1), want: "turn 5ms"},
			{at: hour, calls: waiting(1), want: "1 go 5ms"},
			{at: hour, calls: waiting(2), want: "1 go 15ms; 1 capped 24h0m0s"},
		}},
		{name: "a clock that is set back reopens no cap", start: eve, host: throttle.Daily(1, york), steps: []step{
			{at: hour, calls: waiting(1), want: "1 go 0s"},
			{calls: waiting(1), want: "1 capped 25h0m0s"},
			{at: 24*hour + sec, calls: waiting(1), want: "1 capped 59m59s"},
		}},
		{name: "the pause after a restored cap saves up no burst", host: throttle.All(throttle.Daily(99, time.UTC), throttle.Token(1, sec, 5)), steps: []step{
			{calls: waiting(5), want: "5 go 0s"},
			{seen: []throttle.Tally{{Rule: "daily/0s/0/", Start: time.Date(2027, time.January, 15, 0, 0, 0, 0, time.UTC), Used: 9, Record: "lost", Charged: 9}}, want: "paused 3s"},
			{at: 3 * sec, calls: hurried(2), want: "1 go 0s; 1 refused 1s"},
		}},
		{name: "a raised cap keeps what was spent", host: throttle.Daily(2, time.UTC), route: throttle.Daily(1, time.UTC), steps: []step{
			{calls: slices.Concat(routed(2), waiting(1)), want: "1 go 0s; 1 capped 12h0m0s on route; 1 go 0s"},
			{host: new(throttle.Daily(3, time.UTC)), calls: waiting(2), want: "1 go 0s; 1 capped 12h0m0s"},
		}},
	}
}
