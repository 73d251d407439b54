package quota

import (
	"github.com/sluice/sluice/internal/meter"
	"github.com/sluice/sluice/throttle"
)

// Most quotas are never close to spent, and to study an answer costs more than the rest of a
// call. So while a quota is ample, most answers are only counted. Enough calls remain to learn
// how the quota works, and who shares it, before that matters.

const (
	ampleCalls = 128 // the fewest that an ample quota has left, besides half of its size
	studyEvery = 16  // answers
)

// isAmple reports whether so much of q is left, besides the calls in flight, that no rule
// holds a call of that amount.
func (q *quota) isAmple(left, amount float64) bool {
	isContested := q.probed && q.rivals.signs >= enoughSigns
	return left-q.flying() >= max(q.size/2, ampleCalls*amount) && !isContested && !q.count.lowest().hinted
}

// skim counts an answer that shows every quota of its source to be ample, and reports false
// if the answer has to be studied instead.
func (t *Tracker) skim(now meter.Time, a *Answer, reports []throttle.Quota) bool {
	src := a.Mark.source
	if src == nil || a.Result != Accepted || src.answers < studyEvery || src.answers%studyEvery == 0 {
		return false
	}
	quotas := src.binding.list()
	if len(quotas) == 0 || len(quotas) != len(reports) {
		return false
	}
	for i, q := range quotas {
		r := &reports[i]
		if !q.reportedBy(r) || !q.isAmple(min(q.stock, float64(r.Remaining)), q.amount(a.Charge)) {
			return false
		}
	}
	for i, q := range quotas {
		amount, _ := q.land(now, a, true)
		low, left := q.count.lowest(), float64(reports[i].Remaining)
		q.price.note(low.left-left, q.inFlight())
		if left < low.left {
			low.left, low.seq, low.counted = left, t.seq, max(now-t.timing.lead, a.SentAt)
		}
		q.stock = min(q.stock, left)
		q.window.current += amount
		q.heard, q.lastSource, q.lastLeft = now, a.Source, left
	}
	src.answers++
	return true
}
