package storeclient

import (
	"time"

	"github.com/sluice/sluice/internal/meter"
)

// A queue that is busy, and far inside a high limit, asks for some grants in advance of the
// calls that will use them. Those calls then leave with no round trip.
const (
	// minAdvance is how many grants a queue must just have used, and maxAdvance bounds what it then asks for.
	minAdvance, maxAdvance = 16, 512
	// An advance takes no more of a rate than comes back in advanceSpan, and no more than
	// 1/advancePart of a burst or a window. So other processes hardly miss what goes unused.
	advanceSpan, advancePart = 2 * time.Millisecond, 64
)

// A usage is how fast a queue has lately used its grants.
type usage struct {
	granted int // by the last reply, or 0 if that held any call back
	at      meter.Time
}

// advanceFor returns how many more calls like the given one to ask for.
func (c *Client) advanceFor(now meter.Time, call Call) int {
	isPlain := call.Learned == nil && call.Charge.Cost == 1 && len(call.Charge.Units) == 0
	if !isPlain || c.used.granted < minAdvance || c.Expired(now, c.used.at) || len(c.grants) > 0 || now < c.outage.shareUntil {
		return 0
	}
	most := min(2*c.used.granted, maxAdvance)
	for _, s := range c.scopes(call) {
		if s == nil {
			continue
		}
		for _, rule := range s.Limit.Rules() {
			if rule.Kind != meter.Token && rule.Kind != meter.Window {
				return 0
			}
			most = int(min(float64(most), rule.Rate()*advanceSpan.Seconds(), float64(rule.Most()/advancePart)))
		}
	}
	return most
}

// AddAdvance appends to calls, of which there is at least one, those to ask for in advance.
func (c *Client) AddAdvance(now meter.Time, calls []Call) []Call {
	call := calls[len(calls)-1]
	call.Within, call.inAdvance = 0, true
	for range c.advanceFor(now, call) {
		calls = append(calls, call)
	}
	return calls
}

// HasAdvance reports whether the next grant was given in advance, and is good for a call now.
func (c *Client) HasAdvance(now meter.Time, call Call) bool {
	if len(c.grants) == 0 || c.outage.err != nil {
		return false
	}
	g := &c.grants[0]
	return g.call.inAdvance && g.call.Route == call.Route && g.call.Charge.Equal(call.Charge) && g.at <= now && !c.Expired(now, g.at)
}
