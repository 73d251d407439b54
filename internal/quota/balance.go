package quota

import (
	"cmp"
	"iter"
	"math"

	"github.com/sluice/sluice/internal/meter"
)

// A Balance is what is left of one quota, for people to read.
type Balance struct {
	Credential      uint64 // 0 if several share the quota
	Unit            string
	Size, Remaining int64
	Reset           meter.Time // 0 if it is not known, or has passed
}

// MostSpentFirst orders balances. Its order does not change while they do not.
func MostSpentFirst(a, b Balance) int {
	return cmp.Or(
		cmp.Compare(float64(a.Remaining)/float64(a.Size), float64(b.Remaining)/float64(b.Size)),
		cmp.Compare(a.Credential, b.Credential), cmp.Compare(a.Unit, b.Unit), cmp.Compare(a.Size, b.Size),
	)
}

// Balances yields the quotas in force, each once, in no order. It leaves out any that has
// not been heard of for MaxPause, unless its reset is still to come.
func (t *Tracker) Balances(now meter.Time) iter.Seq[Balance] {
	return func(yield func(Balance) bool) {
		seen := map[*quota]bool{}
		for credential, a := range t.accounts {
			for q := range a.quotas() {
				if seen[q] || !q.binds() || q.size < 1 {
					continue
				}
				seen[q] = true
				b := q.balance(now)
				if !q.manyCredentials {
					b.Credential = credential
				}
				if (b.Reset != 0 || now <= q.overdueAt()) && !yield(b) {
					return
				}
			}
		}
	}
}

func (q *quota) balance(now meter.Time) Balance {
	b, left := Balance{Unit: unitNames[q.unit], Size: int64(q.size)}, q.free(now)
	due, period := q.count.lowest().due, q.history.period
	switch {
	case due != meter.Never && now < due:
		b.Reset = due
	case due != meter.Never && q.isFixedWindow(), period > 0 && now-q.heard >= period:
		left = q.size - q.flying() // no answer has said so yet, but all of it is back
	}
	b.Remaining = int64(math.Floor(max(0, left) + epsilon))
	return b
}
