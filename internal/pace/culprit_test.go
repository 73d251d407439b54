package pace

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sluice/sluice/internal/meter"
	"github.com/sluice/sluice/internal/scope"
)

var (
	busyUser  = scope.Call{Credential: 1, Endpoint: 1, Resource: 1}
	quietUser = scope.Call{Credential: 2, Endpoint: 1, Resource: 1}
)

// sharedByTwo returns a Set with one Pace over both users, whose rate has come from peak to one call a second.
func sharedByTwo(peak float64) (*Set, *Pace) {
	s, p := new(Set), &Pace{width: scope.AnyResource, unit: 1, expires: meter.Never}
	p.restart(1, trim)
	p.noise.peak = peak
	p.members.Add(busyUser, p.width)
	p.members.Add(quietUser, p.width)
	p.sorts.Add(busyUser)
	s.paces.Put(0, busyUser.Key(p.width), p)
	return s, p
}

// throttlesUntilChange returns how many throttles of c it takes to change some call's Pace, or 0 if a hundred do not.
func throttlesUntilChange(s *Set, p *Pace, c scope.Call) int {
	for n := range 100 {
		if s.weighParts(0, p, c) {
			return n + 1
		}
	}
	return 0
}

func TestAPartThatDrawsEveryThrottleTakesTheRateWithIt(t *testing.T) {
	s, wide := sharedByTwo(8)
	require.Equal(t, sureCulprit, throttlesUntilChange(s, wide, busyUser))

	own := s.Find(0, busyUser)
	assert.Equal(t, scope.OwnResource, own.Width())
	assert.InDelta(t, 1, own.Rate(), 0)
	assert.Same(t, wide, s.Find(0, quietUser))
	assert.InDelta(t, 8, wide.Rate(), 0)
	assert.Same(t, wide, s.Find(memory, busyUser), "it is apart only for a while")
}

func TestNoPartIsBlamedWhileTheRateHolds(t *testing.T) {
	s, wide := sharedByTwo(1.5)
	assert.Zero(t, throttlesUntilChange(s, wide, busyUser))
}

func TestAPartComesBackUnlessTheRestOutrunItsRate(t *testing.T) {
	s, wide := sharedByTwo(8)
	throttlesUntilChange(s, wide, busyUser)
	wide.split.pass(Outcome{SentAt: time.Second, Cost: 1}, 1)

	require.Equal(t, trialThrottles, throttlesUntilChange(s, wide, quietUser))
	assert.Same(t, wide, s.Find(0, busyUser))
	assert.InDelta(t, 1, wide.Rate(), 0)
	require.Equal(t, 2*sureCulprit, throttlesUntilChange(s, wide, busyUser), "the next trial needs more")

	for range 1 + trialPasses {
		wide.split.pass(Outcome{SentAt: time.Second, Cost: 1}, 1)
	}
	assert.Zero(t, throttlesUntilChange(s, wide, quietUser))
	assert.NotSame(t, wide, s.Find(0, busyUser))
}
