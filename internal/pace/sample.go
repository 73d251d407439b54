package pace

import "github.com/sluice/sluice/internal/scope"

// A row of items that are always throttled can fill the front of a Pace's line. Every cut then seems
// too small, and the calls that would pass never get a turn. So when retries fail, the other end of the line is sampled.

// A sample says when the newest call is to go next.
type sample struct {
	failedRetries int
	after         int64 // Pace.sent as it fell due, or zero
}

// noteRetry takes a throttle. Only every second failed retry brings a sample. If each did, a rate that is
// twice too high would fail every retry and pass every sample, and the retries would seem to be bad items.
func (p *Pace) noteRetry(o Outcome) {
	if !o.IsRetry || o.Busy || o.Stamp.pace != p {
		return
	}
	p.sample.failedRetries++
	if p.sample.failedRetries%2 == 0 {
		p.sample.after = p.sent
	}
}

// WantsNewest reports whether the next call should be the newest that waits. Calls for one resource keep their order.
func (p *Pace) WantsNewest() bool {
	return p.width != scope.OwnResource && !p.isStated && p.sample.after > 0 && p.sample.after == p.sent
}
