package quota

import "time"

// A Summary describes a quota of calls, for other processes. It is a stored format.
//
// Each process sees the same count, but not the others' calls in flight, so together they
// overshoot a quota as it runs out. However a provider counts, it accepts Size calls in any
// Period, and a store can hold a whole fleet to that.
type Summary struct {
	Size     int64         `json:"size"`
	Period   time.Duration `json:"period"` // zero if it is not known
	Enforced bool          `json:"enforced,omitempty"`
}

// Spent returns the Summary of a quota that s's calls have used up, and false if there is
// none. It leaves out a quota for each resource, since those are countless.
//
// A quota of tokens has the zero Summary, which says only that there is one. A store knows
// no more than what calls declare, and that may be far from what the provider counts.
func (t *Tracker) Spent(s Source) (sum Summary, spent bool) {
	src := t.accounts[s.Credential].find(s.target())
	if src == nil || t.isByResource(s.Endpoint) {
		return Summary{}, false
	}
	for _, q := range src.binding.list() {
		switch {
		case !q.binds():
		case q.unit != Calls:
			spent = spent || q.lastLeft < q.size/10
		case q.lastLeft < 1:
			return Summary{q.limit, q.sharedPeriod(), q.limit > 0 && (q.proof.verdict == enforced || q.proof.throttles > 0)}, true
		}
	}
	return Summary{}, spent
}

// sharedPeriod returns the period to which a store should hold the fleet. A store cannot test
// it, so it errs short: the rest of the time is left to each process's own count.
func (q *quota) sharedPeriod() time.Duration {
	period, step := q.history.period, q.window.period
	switch {
	case !q.resets.blurred:
		return period
	case step > period-q.resets.late:
		return q.resets.shortest // the step from one reset to the next passed over a window
	}
	return max(q.resets.shortest, step)
}

// Matches reports whether b's calls spend a quota like the one that a Summary describes.
func (b *Binding) Matches(sum Summary) bool {
	for _, q := range b.quotas {
		if q.unit == Calls && q.limit == sum.Size && q.binds() {
			return true
		}
	}
	return false
}
