package pace

import "math"

// rivals is the state of a Pace that shares its allowance with other clients.
//
// What such a Pace measures is only its share, which shrinks with each cut. That looks like
// noise, but undoing the cuts then meets a real limit. From there on each episode cuts the rate
// by the same part, and a slow client gains more with each call than a fast one. So the shares
// even out, and some of the allowance stays free for retries.
type rivals struct {
	found bool
	calls int // that the Pace has held since the last episode
	alike int // spans in a row that have measured the same rate
}

const (
	rivalCut = 0.7
	// leastShare, of the highest rate that has been accepted, is as low as such cuts go.
	leastShare = 1.0 / 16
	// rivalGain is the part that a call adds to a rate of one call a second.
	rivalGain = 0.012
	// quietCalls with no episode mean that the other clients have gone.
	quietCalls = 150
)

// episode takes the rates that were accepted in the last two spans. Only a client that is
// alone measures the same one time after time.
func (r *rivals) episode(mean, last float64) {
	const enoughAlike = 2
	r.calls, r.alike = 0, r.alike+1
	if math.Abs(mean-last) > trim/2*last {
		r.alike = 0
	}
	if r.alike >= enoughAlike {
		*r = rivals{}
	}
}

// climbAmongRivals raises the rate for a call that it held.
func (p *Pace) climbAmongRivals() {
	p.rate *= 1 + min(rivalGain/math.Sqrt(p.rate/p.unit), 0.1)
	p.at = p.leftAt
	p.rivals.calls++
	if p.rivals.calls > quietCalls {
		p.rivals = rivals{}
		p.restart(p.rate, 4*trim)
	}
}
