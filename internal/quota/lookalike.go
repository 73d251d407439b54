package quota

import "github.com/sluice/sluice/internal/meter"

// Counts that stand at zero cannot show whether sources share a quota. But a downstream that
// misreports one quota is likely to misreport all of that name and size.

// lookalikes is the evidence against quotas by their name and size.
type lookalikes struct {
	dropped      quotaID // the last that proved unenforced, by letting calls pass with nothing left
	droppedUntil meter.Time

	stuck       quotaID // the last that let a call pass before it had shown room
	stuckPasses int     // such calls, of any source, since one like it showed room or proved enforced
}

// suspectPasses is the stuckPasses at which quotas are tested. One source's first
// call may take the last of its quota, but hardly those of several in a row.
const suspectPasses = 3

// suspects reports whether q is to be tested before it holds any call.
func (l *lookalikes) suspects(now meter.Time, q *quota) bool {
	isStuck := q.mayBeStuck() && q.quotaID == l.stuck && l.stuckPasses >= suspectPasses
	return q.proof.verdict == unproven && (isStuck || l.wasDropped(now, q))
}

func (l *lookalikes) wasDropped(now meter.Time, q *quota) bool {
	return q.quotaID == l.dropped && now < l.droppedUntil
}

func (l *lookalikes) drop(q *quota, until meter.Time) { l.dropped, l.droppedUntil = q.quotaID, until }

// restore undoes drop.
func (l *lookalikes) restore(q *quota) {
	if q.quotaID == l.dropped {
		l.droppedUntil = 0
	}
}

// noteEmptyPass takes a call that passed and showed no room in q. It reports whether quotas have just become suspect.
func (l *lookalikes) noteEmptyPass(q *quota) bool {
	if !q.mayBeStuck() {
		return false
	}
	if l.stuck != q.quotaID {
		l.stuck, l.stuckPasses = q.quotaID, 0
	}
	l.stuckPasses++
	return l.stuckPasses == suspectPasses
}

// acquit takes a sign that q's count is true.
func (l *lookalikes) acquit(q *quota) {
	if l.stuck == q.quotaID {
		l.stuckPasses = 0
	}
}
