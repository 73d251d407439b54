package learn

import (
	"time"

	"github.com/sluice/sluice/internal/meter"
)

// A scout is one of a quota's last calls, held back for a moment. Where the
// headers do not say when quota returns, only an answer can, and with nothing
// left every question risks a 429. So the last calls ask it instead.
type scouts struct {
	sentAt meter.Time // of the last scout
	out    bool       // it has not been answered
	run    int        // how many in a row found a gain; if negative, found none
}

func (s *scouts) note(sent meter.Time, gained bool) {
	if !s.out || sent < s.sentAt {
		return
	}
	if s.out = false; gained {
		s.run = max(s.run, 0) + 1
	} else {
		s.run = min(s.run, 0) - 1
	}
}

const (
	firstLook = 250 * time.Millisecond // looks then come after 1, 4, 16 and 64 s
	// A quota that stays quiet for longer is a long window. One 429 in each costs
	// less than keeping callers waiting to avoid it.
	longQuiet = 70 * time.Second
	// A reset in whole seconds says too little of a period this short.
	shortPeriod = 3 * time.Second
)

// scoutsLeft returns how many of the quota's last calls are scouts.
func (q *quota) scoutsLeft() float64 {
	switch {
	case q.rate > 0 || q.size < 2 || q.unit != Calls:
		return 0
	case q.ledger.period == 0 && max(q.supply.quiet, q.supply.usual) > longQuiet:
		return 0
	case q.ledger.period == 0 && q.scouts.run < 3:
		return min(4, float64(int(q.size)/2))
	case q.ledger.period == 0:
		return 1
	}
	// The period already gives a safe way on. Scouts only test whether the quota is
	// a bucket and comes back sooner, which matters once calls have had to wait.
	vague := q.grain == 0 || q.grain >= time.Second && q.ledger.period <= shortPeriod
	if vague && q.waited && q.scouts.run > -2 && q.scoutGap() < shortPeriod {
		return 1
	}
	return 0
}

// scoutGap returns how long after the last call the next look is worth taking.
func (q *quota) scoutGap() time.Duration {
	s := &q.supply
	gap := firstLook
	switch {
	case s.rate > 0 && (q.ledger.period == 0 || q.scouts.run > 0):
		gap = meter.Seconds(1 / s.rate)
	case q.ledger.period > 0:
		gap = meter.Seconds(1.5 * q.ledger.period.Seconds() / q.size)
	}
	if q.ledger.period > 0 {
		return gap
	}
	// Close in on the time that the last gain took, then back away from it.
	return max(min(gap, longQuiet), (s.usual-s.quiet)/4*3, s.usual/16, 3*(s.quiet-s.usual))
}
