package quota

import (
	"github.com/sluice/sluice/internal/meter"
	"github.com/sluice/sluice/throttle"
)

// Most quotas are never close to spent, and to study an answer costs more than the rest of a
// call. So while a quota is ample, most answers are only counted. Enough calls remain to learn
// how the quota works, and who shares it, before that matters. A protocol that gives a Layout
// with its answers is spared reading most of them, but for their counts.

const (
	ampleCalls = 128 // the fewest that an ample quota has left, besides half of its size
	studyEvery = 16  // answers
)

// isAmple reports whether so much of q is left, besides the calls in flight, that no rule
// holds a call of that amount.
func (q *quota) isAmple(left, amount float64) bool {
	isContested := q.isContested(q.heard)
	return left-q.flying() >= max(q.size/2, ampleCalls*amount) && !isContested && !q.count.lowest().hinted
}

// isAmple reports whether counts, which are in the order of s's quotas, show each to be ample.
// The first counts of a new window come with a new reset, which has to be read.
func (s *source) isAmple(now meter.Time, c meter.Charge, counts []int64) bool {
	quotas := s.binding.list()
	if len(quotas) == 0 || len(quotas) != len(counts) {
		return false
	}
	for i, q := range quotas {
		if !q.isAmple(min(q.stock, float64(counts[i])), q.amount(c)) || now >= q.count.lowest().due && q.isFixedWindow() {
			return false
		}
	}
	return true
}

// isDue reports whether the next answer is to be studied, however much is left.
func (s *source) isDue() bool { return s.answers < studyEvery || s.answers%studyEvery == 0 }

// skim counts an answer that shows every quota of its source to be ample, and reports false
// if the answer has to be studied instead.
func (t *Tracker) skim(now meter.Time, a *Answer, reports []throttle.Quota) bool {
	src := a.Mark.source
	if src == nil || a.Result != Accepted || src.isDue() || len(reports) != len(src.binding.list()) {
		return false
	}
	counts := make([]int64, 0, maxBound)
	for i, q := range src.binding.list() {
		if !q.reportedBy(&reports[i]) {
			return false
		}
		counts = append(counts, reports[i].Remaining)
	}
	if !src.isAmple(now, a.Charge, counts) {
		return false
	}
	t.count(now, a, counts)
	src.layout = a.Layout
	return true
}

// Counted is Answered for an accepted call of which only the remaining counts have been read,
// by the Layout of its Mark. It does nothing, and reports false, unless they show each quota to be ample.
func (t *Tracker) Counted(now meter.Time, a *Answer, counts []int64) bool {
	src := a.Mark.source
	if a.Mark.Layout == 0 || a.Mark.Layout != src.layout || !src.isAmple(now, a.Charge, counts) {
		return false
	}
	t.land(a)
	t.count(now, a, counts)
	return true
}

// count takes an answer's counts, and learns nothing else from it.
func (t *Tracker) count(now meter.Time, a *Answer, counts []int64) {
	src := a.Mark.source
	for i, q := range src.binding.list() {
		amount, _ := q.land(now, a, true)
		low, left := q.count.lowest(), float64(counts[i])
		q.price.note(low.left-left, q.inFlight())
		if left < low.left {
			low.left, low.seq, low.counted = left, t.seq, max(now-t.timing.lead, a.SentAt)
		}
		q.stock, q.stockAt = min(q.stock+q.rate*(now-q.stockAt).Seconds(), left), now
		q.window.current += amount
		q.heard, q.lastSource, q.lastLeft = now, a.Source, left
	}
	if !src.isDue() { // a call that left before a study fell due does not take its place
		src.answers++
	}
}
