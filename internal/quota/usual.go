package quota

import "github.com/sluice/sluice/internal/meter"

// To work out a call's Source costs more than all else that an ample quota needs. On most hosts every
// call spends the same quotas. While those are ample, a call is presumed to come from the last source. If
// that is wrong it does no harm: an answer with other headers, or with little left, is studied as its true Source's.

// usual is the source of the last call that was not presumed.
type usual struct {
	source *source
	// run is how many such calls in a row have come from sources that were well known.
	run uint
}

func (u *usual) note(src *source) {
	u.source = src
	u.run++
	if src.answers < studyEvery {
		u.run = 0
	}
}

// HasUsualSource reports whether new sources have stopped coming, and the last spends every quota that there is.
func (t *Tracker) HasUsualSource() bool {
	return t.usual.run >= studyEvery && len(t.usual.source.binding.list()) == t.inForce
}

// MayPresume reports whether a call fits whatever its Source, and may be given to SentAsUsual.
func (t *Tracker) MayPresume(c meter.Charge) bool {
	src := t.usual.source
	if !t.HasUsualSource() || src.isDue() || src.layout == 0 {
		return false
	}
	for _, q := range src.binding.list() {
		if !q.isAmple(q.stock, q.amount(c)) {
			return false
		}
	}
	return true
}

// SentAsUsual is Sent for a call whose Source has not been worked out. Counted may be given its
// answer with the zero Source. Answered needs the true one.
func (t *Tracker) SentAsUsual(now meter.Time, c meter.Charge) Mark {
	src := t.usual.source
	src.lastUsed = now
	for _, q := range src.binding.list() {
		q.send(now, q.amount(c), false)
	}
	t.seq++
	t.presumed++
	return Mark{seq: t.seq, source: src, isPresumed: true, Layout: src.layout}
}
