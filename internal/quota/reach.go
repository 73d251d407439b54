package quota

import (
	"slices"

	"github.com/sluice/sluice/internal/meter"
	"github.com/sluice/sluice/throttle"
)

// An endpoint's resources may be counted apart although their counts have not shown it. So a
// throttle proves a quota only for its own resource, until resources are known to share the quota.
// Calls for other resources wait in a line of their own. Its tests are then never spent on calls
// that are known to fail.

// A reach is the resources for which a quota has been proved.
type reach struct {
	throttled []throttledResource
	carries   int // times in a row that the count has carried on from one resource to another
	passes    int // calls that the quota has accepted

	run          countRange
	crowdedUntil meter.Time // counts that carry on before then do so by chance
}

type throttledResource struct {
	id uint64
	// isStale means that another resource has shown room since. The count may now be that one's.
	isStale bool
}

// A countRange is the counts that a run of accepted calls showed. In whatever order they are answered,
// one quota gives each a count of its own, except as far as it refills.
type countRange struct {
	least, most float64
	calls       float64 // after the first
	since       meter.Time
}

const (
	// enoughCarries shows that resources share a quota.
	enoughCarries = 4
	// mostResourcesTested bounds the tests of a quota whose count is too steady to show that.
	mostResourcesTested = 12
)

func (r *reach) isShared() bool { return r.carries == enoughCarries }

func (r *reach) covers(resource uint64) bool {
	return r.isShared() || slices.Contains(r.throttled, throttledResource{id: resource})
}

// noteThrottle takes a throttle that the quota caused, and reports whether the reach has grown.
func (r *reach) noteThrottle(resource uint64) (grew bool) {
	grew = !r.covers(resource)
	i := slices.IndexFunc(r.throttled, func(t throttledResource) bool { return t.id == resource })
	switch {
	case i >= 0:
		r.throttled[i].isStale = false
	case len(r.throttled) < mostResourcesTested:
		r.throttled = append(r.throttled, throttledResource{id: resource})
	}
	if len(r.throttled) >= min(r.passes-r.carries+enoughCarries, mostResourcesTested) {
		r.carries = enoughCarries // our calls cannot have spent them all apart, or tests have cost enough
	}
	return grew
}

// noteReach weighs an accepted call for whether resources share q. Counts that are kept apart
// fall now and then by chance, from one resource to the next, but they rise as often.
func (q *quota) noteReach(now meter.Time, a *Answer, report *throttle.Quota) {
	r, low, s := &q.proof.reach, q.count.lowest(), q.read(now, a, report)
	r.passes++
	for i, t := range r.throttled {
		r.throttled[i].isStale = t.isStale || t.id != a.Source.Resource && s.left >= q.amount(a.Charge)
	}
	if q.repeats(a, s.left) {
		return
	}
	if q.isCrowded(now, a, &s) {
		r.crowdedUntil = now + q.memory()
	}
	switch {
	case now < r.crowdedUntil:
		r.carries = 0
	case q.count.n == 0 || a.Source.Resource == q.lastSource.Resource:
	case s.left < low.left && q.continuedBy(a, &s):
		r.carries = min(r.carries+1, enoughCarries)
	case q.excludes(a, &s), !q.resets.timed && !r.isShared() && low.seq < a.Mark.seq: // with no time, nothing is excluded
		r.carries = 0
	}
}

// isCrowded notes an accepted call. It reports whether a run of them has now shown too few
// different counts to be of one quota.
func (q *quota) isCrowded(now meter.Time, a *Answer, s *reading) bool {
	if q.unit != Calls {
		return false
	}
	run, mayHaveReset := &q.proof.reach.run, q.count.lowest().mayHaveResetBy(s.counted)
	*run = countRange{min(run.least, s.left), max(run.most, s.left), run.calls + 1, min(run.since, a.SentAt)}
	isCrowded := run.calls > run.most-run.least+s.slack+q.mayReturn(run.since, now)+1
	if isCrowded || mayHaveReset || q.count.n == 0 {
		*run = countRange{least: s.left, most: s.left, since: a.SentAt}
	}
	return isCrowded && !mayHaveReset
}

// forResource returns the Binding for those of b's calls that are for a resource. b may be nil.
func (b *Binding) forResource(resource uint64) *Binding {
	var unreached uint8
	for i, q := range b.list() {
		if q.proof.verdict == enforced && !q.proof.reach.covers(resource) {
			unreached |= 1 << i
		}
	}
	if unreached == 0 {
		return b
	}
	for _, variant := range b.variants {
		if variant.unreached == unreached {
			return variant
		}
	}
	variant := &Binding{quotas: b.quotas, doubt: b.doubt, unreached: unreached}
	b.variants = append(b.variants, variant)
	return variant
}
