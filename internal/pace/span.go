package pace

import (
	"time"

	"github.com/sluice/sluice/internal/meter"
)

// paceSpan measures what the provider accepted from the end of one episode to
// the end of the next. Its allowance was spent at both ends, so that is its rate,
// less whatever it could not save up while calls came slower.
//
// Calls are counted in the order sent, and are accepted unless known to be
// refused: a 429 comes back fast, while a success can take minutes.
type paceSpan struct {
	from, to paceCount  // the cost accepted, on a clock that stops while idle
	reopens  meter.Time // when the next span begins: at to, or when a hint ends

	edge    int64         // the place of the latest refused call in Pace.sent
	refused int64         // the cost of all refused calls
	idle    time.Duration // for how long a call could have left, and none came
}

// open starts afresh, as if the previous episode had ended at since with none
// refused, and the present one took in every call up to sent.
func (m *paceSpan) open(since paceCount, o Outcome, sent int64) {
	m.from = paceCount{since.at - m.idleAt(o), since.cost - m.refused}
	m.to.at, m.edge = m.from.at, sent
}

// roll begins the next span where this one ended.
func (m *paceSpan) roll() { m.from = paceCount{m.reopens, m.to.cost} }

// since returns how long the next span would be, if it ended with this 429.
func (m *paceSpan) since(o Outcome) time.Duration { return o.SentAt - m.idleAt(o) + o.Hint - m.reopens }

// extend moves the end of the span to a 429.
func (m *paceSpan) extend(o Outcome) {
	m.refused += o.Cost
	m.edge = max(m.edge, o.Stamp.sent)
	// The provider's clock runs through the pause. But hints are rounded up to
	// whole seconds, and a small bucket is full long before one ends.
	end := o.SentAt - m.idleAt(o) + o.Hint
	m.to = paceCount{max(m.to.at, end-min(o.Hint, time.Second)/2), m.edge - m.refused}
	m.reopens = max(m.to.at, end)
}

// idleAt bounds the stamp, which may date from a search since forgotten.
func (m *paceSpan) idleAt(o Outcome) time.Duration { return min(o.Stamp.idle, m.idle) }

func (m *paceSpan) accepted() float64 { return float64(max(m.to.cost-m.from.cost, 0)) }

func (m *paceSpan) seconds() float64 { return max(m.to.at-m.from.at, time.Microsecond).Seconds() }
