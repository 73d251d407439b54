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
	numbers [checkThrottles - 1]uint32 // of the latest throttled calls that have cut nothing; newest first
	last    uint32                     // the number of its last call, or 0 once that has passed
	unsent  int
	speed   float64 // times the rate
	// isSlack means that too few calls came to go faster. The next throttle is then believed.
	isSlack bool
}

// strays is what a Pace knows of them.
type strays struct {
	check
	expected int // how many more checks may fail before strays are no longer expected
	// hinted counts the episodes that had a hint, less the checks that have failed since. While any are
	// left, a throttle with no hint is so likely to be a stray that its check need not hurry.
	hinted    int
	hasFailed bool // some check has, so the limit is real
}

const (
	// A check fails once checkThrottles have come within checkCalls + 1 calls of the first.
	checkCalls, checkThrottles = 5, 3
	// A search is speeding up by itself, so its check adds less.
	checkSpeed, searchCheckSpeed = 1.8, 1.3
	failedChecks, mostHinted     = 8, 3
)

func (s *strays) expect() { s.expected = failedChecks }

// noteHint is told of an episode with a hint.
func (s *strays) noteHint() { s.hinted = min(s.hinted+1, mostHinted) }

// fail ends a check that has shown a limit.
func (s *strays) fail() {
	s.check, s.hasFailed, s.expected = check{}, true, max(s.expected-1, 0)
	if s.hinted > 0 {
		s.hinted--
		s.expected = max(s.expected, 1) // the run may have been strays too, and a hurried check will tell
	}
}

// mayBeStray takes a throttle that would begin an episode. It reports whether a check is to judge that first.
func (p *Pace) mayBeStray(o Outcome) bool {
	s := &p.strays
	if oldest := s.numbers[len(s.numbers)-1]; oldest > 0 && o.Stamp.number <= oldest+checkCalls+1 {
		s.fail()
		return false
	}
	// A configured limit would keep the calls from going faster, and a fleet's are not all ours to hurry.
	canCheck := p.rate > 0 && p.ceiling == 0 && p.unheard == 0 && o.Stamp.number > 0 && !s.isSlack
	endsSearch := p.failed == 0 && float64(p.episode.passed) >= checkCalls*p.unit // any sooner, it is not alone
	isDue := endsSearch || s.expected > 0 || s.hinted > 0 || s.last > 0
	if o.Hint > 0 || o.Busy || !canCheck || !isDue {
		s.check = check{}
		return false
	}
	copy(s.numbers[1:], s.numbers[:])
	s.numbers[0] = o.Stamp.number
	if s.hinted > 0 {
		return true
	}
	s.last, s.unsent, s.speed = p.calls+checkCalls, checkCalls, checkSpeed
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
	if s.last > 0 && o.Stamp.number >= s.last && !s.isSlack {
		s.last = 0
		s.expect()
	}
}
