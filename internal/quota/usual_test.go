package quota

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sluice/sluice/internal/meter"
	"github.com/sluice/sluice/throttle"
)

// A presumer makes calls as a queue does, and presumes whenever it may.
type presumer struct {
	*Tracker
	presumed int
}

func (p *presumer) send(s Source) Answer {
	a := Answer{Source: s, Charge: oneCall, Layout: 7}
	if p.MayPresume(oneCall) {
		p.presumed++
		a.Mark = p.SentAsUsual(0, oneCall)
	} else {
		a.Mark = p.Sent(0, s, oneCall)
	}
	return a
}

func (p *presumer) answer(a Answer, size, left int64) {
	if !p.Counted(0, &a, []int64{left}) {
		p.Answered(0, a, []throttle.Quota{windowReading(size, left, time.Minute)})
	}
}

func (p *presumer) fits(s Source) bool {
	b := p.Find(s)
	return b == nil || b.ReadyAt(0, meter.Charge{}, oneCall) == 0
}

// warm returns a presumer whose next few calls will be presumed.
func warm(t *testing.T) *presumer {
	t.Helper()
	p := &presumer{Tracker: NewTracker(maxPause)}
	for used := range int64(3*studyEvery + 2) {
		p.answer(p.send(orders), 5000, 4999-used)
	}
	require.True(t, p.MayPresume(oneCall))
	return p
}

func TestAQuotaIsSpentExactlyAlthoughMostOfItsAmpleCallsWerePresumed(t *testing.T) {
	const size = 2000
	p, left := presumer{Tracker: NewTracker(maxPause)}, int64(size)
	for p.fits(orders) {
		require.Positive(t, left, "a 429")
		left--
		p.answer(p.send(orders), size, left)
	}
	assert.Zero(t, left)
	assert.Greater(t, p.presumed, size/2*3/4)
	assert.Less(t, p.presumed, size/2)
}

func TestPresumedCallsInFlightCountAgainstASmallQuotaThatTheyTurnOutToSpend(t *testing.T) {
	p, login := warm(t), Source{Endpoint: 99}
	var inFlight []Answer
	for range 5 {
		inFlight = append(inFlight, p.send(login))
	}
	p.answer(inFlight[0], 5, 4)

	assert.False(t, p.fits(login), "the four in flight take what is left")
	assert.False(t, p.MayPresume(oneCall), "a call may now be held, so it has to be identified")
	assert.True(t, p.fits(orders))
}

func TestNothingIsPresumedWhileCredentialsHaveQuotasOfTheirOwn(t *testing.T) {
	p, other := warm(t), Source{Credential: 99, Endpoint: orders.Endpoint}
	p.answer(p.send(other), 5000, 3)
	before := p.presumed
	for used := range int64(200) {
		p.answer(p.send(orders), 5000, 4900-used)
	}
	assert.Equal(t, before, p.presumed)
}
