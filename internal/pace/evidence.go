package pace

import (
	"slices"
	"time"

	"github.com/sluice/sluice/internal/meter"
	"github.com/sluice/sluice/internal/scope"
)

// A pressure rises with each throttle and falls with each success. It builds only while
// more than a quarter of the answers are throttles, which noise does not keep up.
type pressure float64

const highPressure = 5

func (p *pressure) throttle()    { *p = min(*p+1, 2*highPressure) }
func (p *pressure) pass()        { *p = max(*p-1.0/3, 0) }
func (p *pressure) isHigh() bool { return *p >= highPressure }

// evidence is what the answers of one scope show of a limit.
type evidence struct {
	expires  meter.Time
	pressure pressure
	spread   scope.Spread
	refused  int64   // the cost of the throttles since the pressure was last zero
	before   Traffic // as it was then

	// A few callers never build up pressure, since each backs off at its first throttle.
	// But a limit then lets about as many calls through each time, and noise does not.
	gaps    [5]gap // newest first
	passed  int    // since the last throttle
	lastAt  meter.Time
	hasSeen bool
}

// A gap is the successes between two throttles.
type gap struct {
	passed int
	length time.Duration
}

// Expires is for scope.Table.
func (e *evidence) Expires() meter.Time { return e.expires }

func (e *evidence) pass() {
	e.pressure.pass()
	e.passed++
}

func (e *evidence) throttle(now meter.Time, o Outcome, w scope.Width) {
	if e.hasSeen && e.passed > 0 {
		copy(e.gaps[1:], e.gaps[:])
		e.gaps[0] = gap{e.passed, o.SentAt - e.lastAt}
		e.lastAt = o.SentAt
	}
	if e.pressure == 0 {
		e.refused, e.before = 0, o.Recent
		if !e.isRegular(2) {
			e.spread = scope.Spread{}
		}
	}
	if !e.hasSeen {
		e.hasSeen, e.lastAt = true, o.SentAt
	}
	e.passed, e.expires = 0, now+o.Hint+memory
	e.refused += o.Cost
	e.pressure.throttle()
	e.spread.Add(o.Call, w)
}

// isRegular reports whether the latest n gaps are much alike.
func (e *evidence) isRegular(n int) bool {
	byCalls := func(a, b gap) int { return a.passed - b.passed }
	least, most := slices.MinFunc(e.gaps[:n], byCalls).passed, slices.MaxFunc(e.gaps[:n], byCalls).passed
	return least > 0 && 2*most <= 3*least+4
}

// showsLimit reports whether the scope, of width w, has a limit of its own.
func (e *evidence) showsLimit(w scope.Width) bool {
	return (e.pressure.isHigh() || e.isRegular(len(e.gaps))) && e.spread.Spans(w, scope.MaxSpread)
}

// acceptedRate returns the successes a second over the gaps.
func (e *evidence) acceptedRate() float64 {
	var sum gap
	for _, g := range e.gaps {
		sum.passed += g.passed
		sum.length += g.length
	}
	return float64(sum.passed) / max(sum.length, time.Millisecond).Seconds()
}

// Traffic counts what a queue has sent of late, which is all that is known of its rate
// when the first throttle comes. The zero Traffic has sent nothing.
type Traffic struct {
	sent int64
	// Where sent stood at two instants, the older at most two seconds before the last departure.
	older, newer count
}

// A count is a running total of cost, as it stood at an instant.
type count struct {
	at   meter.Time
	cost int64
}

// Add records a departure.
func (t *Traffic) Add(now meter.Time, cost int64) {
	if age := now - t.newer.at; age >= time.Second {
		t.older, t.newer = t.newer, count{now, t.sent}
		if age >= 2*time.Second {
			t.older = t.newer
		}
	}
	t.sent += min(cost, maxCost)
}

// recent returns the cost sent of late, and over how many seconds. A shorter burst
// counts as one second's traffic, since that is the span of most limits.
func (t *Traffic) recent(now meter.Time) (cost, seconds float64) {
	return float64(t.sent - t.older.cost), max(now-t.older.at, time.Second).Seconds()
}
