package pace

// A provider with a limit may also send a stray throttle now and then. The first would end the search far below
// the limit, and each would cut the rate sooner than the climb wins that back. So a throttle that may be a stray
// cuts nothing, and begins a check: the next few calls go faster. A spent allowance throttles more of those, and
// that run is an episode. If they pass, it was a stray.
//
// A check costs a limit two more throttles. So it is made only for the throttle that would end the first search,
// and while there is a reason to expect strays.

// A check is those calls. The zero check is over.
type check struct {
	places [checkThrottles - 1]int64 // in Pace.sent, of the latest throttles that have cut nothing; newest first
	last   int64                     // the place of its last call, or 0 once that has passed
	unsent int
	speed  float64 // times the rate
	// isSlack means that too few calls came to go faster. The next throttle is then believed.
	isSlack bool
}

// strays is what a Pace knows of them.
type strays struct {
	check
	expected int // how many more checks may fail before strays are no longer expected
	// limitHints means that the limit's own throttles have hints. One with none is then so likely
	// to be a stray that its check need not hurry.
	limitHints bool
	hasFailed  bool // some check has, so the limit is real
}

const (
	// A check fails once checkThrottles of checkCalls + 1 calls in a row have been throttled.
	checkCalls, checkThrottles = 5, 3
	// A search is speeding up by itself, so its check adds less.
	checkSpeed, searchCheckSpeed = 1.8, 1.3
	failedChecks                 = 8
)

func (s *strays) expect() { s.expected = failedChecks }

// noteHint is told of a throttle with a hint.
func (s *strays) noteHint() {
	s.limitHints = true
	s.expect()
}

// mayBeStray takes a throttle that would begin an episode. It reports whether a check is to judge that first.
func (p *Pace) mayBeStray(o Outcome) bool {
	s := &p.strays
	if oldest := s.places[len(s.places)-1]; oldest > 0 && float64(o.Stamp.sent-oldest) <= (checkCalls+1)*p.unit {
		*s = strays{expected: max(s.expected-1, 0), limitHints: s.limitHints && s.expected > 1, hasFailed: true}
		return false
	}
	// A configured limit would keep the calls from going faster, and a fleet's are not all ours to hurry.
	canCheck := p.rate > 0 && p.ceiling == 0 && p.unheard == 0 && !s.isSlack
	isDue := p.failed == 0 || s.expected > 0 || s.last > 0
	if o.Hint > 0 || o.Busy || !canCheck || !isDue {
		s.check = check{}
		return false
	}
	copy(s.places[1:], s.places[:])
	s.places[0] = o.Stamp.sent
	if s.limitHints {
		return true
	}
	s.last, s.unsent, s.speed = p.sent+int64(checkCalls*p.unit), checkCalls, checkSpeed
	if p.spread() == 1 {
		s.speed = searchCheckSpeed
	}
	return true
}

// SendRate is Rate, or more while a check needs its calls to go faster.
func (p *Pace) SendRate() float64 {
	if p.strays.unsent > 0 {
		return p.Rate() * p.strays.speed
	}
	return p.Rate()
}

// depart takes a call that leaves, and returns how many times faster than the rate the next may follow.
func (c *check) depart(wasHeld bool) (speed float64) {
	if c.unsent == 0 {
		return 1
	}
	c.unsent--
	c.isSlack = c.isSlack || !wasHeld
	return c.speed
}

func (s *strays) pass(o Outcome) {
	if s.last > 0 && o.Stamp.sent >= s.last && !s.isSlack {
		s.last = 0
		s.expect()
	}
}
