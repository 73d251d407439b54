package pace

import (
	"time"

	"github.com/sluice/sluice/internal/meter"
)

// A span measures what the provider accepted from the end of one episode to
// the end of the next. Its allowance was spent at both ends, so that is its rate,
// less whatever it could not save up while calls came slower.
//
// Calls are counted in the order sent, and are accepted unless known to be
// refused: a 429 comes back fast, while a success can take minutes.
type span struct {
	from, to count      // the cost accepted, on a clock that stops while idle
	shut     meter.Time // when the latest refused call left
	reopens  meter.Time // when the next span begins: at to, or when a hint ends
	isOpen   bool       // a call has passed since

	edge    int64         // the place of the latest refused call in Pace.sent
	refused int64         // the cost of all refused calls
	idle    time.Duration // for how long a call could have left, and none came
}

// begin marks the first episode, which has no span before it.
func (m *span) begin(at meter.Time) { m.from.at, m.to.at, m.shut, m.reopens = at, at, at, at }

// roll begins the next span where this one ended.
func (m *span) roll() { m.from = count{m.reopens, m.to.cost} }

// reopen takes a call that has passed. The first to leave after the refused ones shows
// that the provider was open by then. If it counts over a window, of at least the given
// length, the span runs on to about when it opened, and reopen reports that it has grown.
func (m *span) reopen(o Outcome, window time.Duration) (longer bool) {
	if o.Stamp.sent <= m.edge {
		return false
	}
	at := max(m.shut, o.SentAt-o.Stamp.idle)
	switch {
	case at < m.reopens:
		m.reopens, m.to.at = at, min(m.to.at, at)
	case window >= leastWindow && !m.isOpen:
		m.reopens += min((at-m.reopens)*2/3, window) // tests fall where windows tend to end
		m.to.at, longer = m.reopens, true
	}
	m.isOpen = true
	return longer
}

// since returns how long the next span would be, if it ended with this 429.
func (m *span) since(o Outcome) time.Duration { return o.SentAt - o.Stamp.idle + o.Hint - m.reopens }

// extend moves the end of the span to a 429.
func (m *span) extend(o Outcome) {
	if o.Stamp.pace != nil {
		m.refused += o.Cost
	}
	m.edge = max(m.edge, o.Stamp.sent)
	// The provider's clock runs through the pause. But hints are rounded up to
	// whole seconds, so one of a second says nothing of its length.
	m.shut, m.isOpen = max(m.shut, o.SentAt-o.Stamp.idle), false
	m.to = count{max(m.to.at, m.shut+max(0, o.Hint-time.Second)), m.edge - m.refused}
	m.reopens = m.to.at
	if o.Hint > time.Second {
		m.reopens = max(m.reopens, m.shut+o.Hint)
	}
}

func (m *span) accepted() float64 { return float64(max(m.to.cost-m.from.cost, 0)) }

func (m *span) seconds() float64 { return max(m.to.at-m.from.at, time.Microsecond).Seconds() }
