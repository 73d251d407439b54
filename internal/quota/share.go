package quota

import (
	"maps"
	"math"
	"slices"

	"github.com/sluice/sluice/internal/meter"
	"github.com/sluice/sluice/throttle"
)

// This file decides which sources share a quota. Two quotas may have the same name and size,
// so only the counts can tell. Each source keeps a score, which rises when its count carries
// on from another source's, and falls when it does not. A source whose score is positive joins
// the quota whose count it carries on. It leaves when its count is too high to be that quota's.

// A source that shares a quota is tentative while its score is under sureScore. The quota is then
// tested before it refuses that source's calls, unless it has throttled one of them.
const (
	sureScore = 3
	maxScore  = 4 // up or down
)

// wideEndpoints is how many endpoints make a quota wide.
const wideEndpoints = 16

// enoughApart is the evidence at which an endpoint's resources get a quota each.
const enoughApart = 6

// assign binds src to the quota that r reports.
func (t *Tracker) assign(now meter.Time, src *source, a *Answer, r *throttle.Quota) {
	own := src.binding.find(r)
	best, explained := own, false
	if own != nil {
		s := own.read(now, a, r)
		explained = own.explains(a, &s)
		switch {
		case own.sources == 1:
		case own.excludes(a, &s) || src.binding.guesses(own) && own.isTest(a) && a.Result == Accepted:
			t.addScore(src, -2)
			if src.score <= 0 {
				best, explained = nil, false
				own.proof.throttles = 0 // or those that noise deals its tests would seem to come in a row
			}
		case !own.resets.timed && src.score >= sureScore-1:
			// With no time to go by, any count may be the shared one. So no agreement makes that sure.
		case own.lastSource != a.Source && s.left < own.count.lowest().left && own.continuedBy(a, &s):
			t.addScore(src, 1)
		}
	}
	if !explained {
		best = t.regroup(now, src, a, r, best)
	}
	if best == nil {
		best = &quota{quotaID: idOf(r), tracker: t, size: max(float64(r.Limit), 1), heard: now, lastSource: a.Source}
	}
	if best != own {
		best.noteSource(a.Source)
		src.score = min(src.score, 1) // agreeing with another quota says nothing of this one
	}
	src.replace(own, best)
}

// regroup returns the quota that src should join, or else own, which may be nil. It looks at the quotas
// of src's credential, and only then at those that were reported last: the counts of users who are equally busy agree by chance.
func (t *Tracker) regroup(now meter.Time, src *source, a *Answer, r *throttle.Quota, own *quota) *quota {
	var best *quota
	excluded, current := false, src.binding.find(r)
	consider := func(q *quota) {
		if q == current || q.sources == 0 || !q.reportedBy(r) {
			return
		}
		s := q.read(now, a, r)
		excluded = excluded || q.excludes(a, &s)
		if q.continuedBy(a, &s) && (best == nil || q.sources > best.sources) {
			best = q
		}
	}
	for q := range src.account.quotas() {
		consider(q)
	}
	if best == nil {
		for _, b := range t.recent {
			for _, q := range b.list() {
				consider(q)
			}
		}
		if best != nil && t.countsApart && !best.manyCredentials && t.mayBeOwnUse(src.account, a, r) {
			best = nil
		}
	}
	switch {
	case own != nil && own.sources > 1:
	case best != nil:
		t.addScore(src, 1)
	case excluded:
		t.addScore(src, -2)
	}
	// The smaller group joins the larger, so that groups merge and do not swap members.
	if best == nil || src.score <= 0 || own != nil && best.sources < own.sources {
		return own
	}
	return best
}

// mayBeOwnUse reports whether the calls of one credential may be all the use that r shows.
// The count is then no sign that credentials share a quota, if some sources are counted apart.
func (t *Tracker) mayBeOwnUse(of *account, a *Answer, r *throttle.Quota) bool {
	if r.Limit == 0 || unitNamed(r.Unit) != Calls {
		return false
	}
	itsUnmarked := float64(t.unmarked) / float64(len(t.accounts))
	calls := float64(a.Charge.Cost) + float64(of.calls) + itsUnmarked
	var counted []*quota
	for q := range of.quotas() {
		if q.reportedBy(r) && !q.manyCredentials && !slices.Contains(counted, q) {
			calls += q.history.out(a.SentAt)
			counted = append(counted, q)
		}
	}
	return float64(r.Limit-r.Remaining) <= calls
}

func (t *Tracker) addScore(s *source, n int) {
	s.score = min(max(s.score+n, -maxScore), maxScore)
	t.countsApart = t.countsApart || n < 0
	if t.countsApart {
		s.score = min(s.score, sureScore-1)
	}
}

// noteSource records whose answers have reported q.
func (q *quota) noteSource(s Source) {
	const most = 32
	q.manyCredentials = q.manyCredentials || q.lastSource.Credential != s.Credential
	q.manyParents = q.manyParents || q.lastSource.Endpoint == s.Endpoint && q.lastSource.Parent != s.Parent
	if len(q.endpoints) < most && !slices.Contains(q.endpoints, s.Endpoint) {
		q.endpoints = append(q.endpoints, s.Endpoint)
	}
}

// isWide reports whether so many endpoints have reported q that the next is likely to. That is
// so where names in a path make each call a new endpoint, as in /repos/{owner}/{repo}.
func (q *quota) isWide() bool { return len(q.endpoints) >= wideEndpoints }

// inherited returns the quotas that an endpoint is likely to report for a's credential, which has
// not called it for this parent: those that it has reported for others, and those that are wide. a may be nil.
func (t *Tracker) inherited(a *account, endpoint uint64) *Binding {
	if a == nil {
		return nil
	}
	unseen := func(q *quota) bool {
		spansParents := q.manyParents && !t.countsApart // or a few may have agreed by chance
		return !q.manyCredentials && !spansParents || !slices.Contains(q.endpoints, endpoint)
	}
	narrow := func(q *quota) bool { return !q.isWide() }
	doubted := func(q *quota) bool { return !q.proof.holdsNewcomers }
	var wide []*quota
	for _, s := range a.sources {
		switch quotas := s.binding.list(); {
		case quotas == nil:
		case !slices.ContainsFunc(quotas, unseen):
			return bindingOf(quotas, doubt{tentative: s.binding.tentative || t.countsApart})
		case !slices.ContainsFunc(quotas, narrow) && (wide == nil || quotas[0].heard > wide[0].heard):
			wide = quotas
		}
	}
	return bindingOf(wide, doubt{tentative: slices.ContainsFunc(wide, doubted)})
}

// isByResource reports whether an endpoint's resources are counted apart, as a chat service's
// channels are. A provider counts in the same way for every credential.
func (t *Tracker) isByResource(endpoint uint64) bool { return t.apart[endpoint] >= enoughApart }

// compareResources weighs whether an endpoint's resources are counted apart. An answer is evidence
// if the last was for another resource: for, if its count cannot follow that one's, and against,
// if it carries that count on. It returns the source that the answer belongs to.
func (t *Tracker) compareResources(now meter.Time, src *source, a *Answer, r *throttle.Quota) *source {
	endpoint := src.account.find(a.Source.target())
	if endpoint == nil || endpoint.latest.find(r) == nil {
		return src
	}
	q, before := endpoint.latest.find(r), t.apart[a.Source.Endpoint]
	last, s, apart := q.lastSource, q.read(now, a, r), before
	switch {
	case a.Result == Throttled && (q.isTest(a) || a.Hint > 0) && apart > 0:
		apart = max(apart, enoughApart) // the quota is about to refuse calls, so any doubt is enough
	case a.Result == Throttled && src.binding == nil && s.left == 0:
		apart -= 2 // a resource that we have not called was spent
	case last.Credential != a.Source.Credential || last.target() != a.Source.target() || last.Resource == a.Source.Resource:
	case s.left < q.lastLeft && q.lastLeft == q.count.lowest().left && q.continuedBy(a, &s):
		apart--
	case q.probed && s.left <= q.lastLeft+1, s.left != q.lastLeft && q.count.lowest().seq >= a.Mark.seq:
		// One quota shows such counts too: as it returns, or when other clients race for it.
	case !q.excludes(a, &s):
	case q.proof.throttles > 0 && q.isTest(a):
		apart = max(apart, enoughApart) // a test found room that the throttled resource cannot have
	default:
		apart += 2
	}
	t.setApart(a.Source.Endpoint, min(max(apart, -enoughApart), 2*enoughApart))
	if t.isByResource(a.Source.Endpoint) == (before >= enoughApart) {
		return src
	}
	for _, account := range t.accounts {
		if old := account.find(a.Source.target()); old != nil {
			old.bind(nil)
		}
	}
	return t.source(now, a.Source)
}

// setApart records the evidence for an endpoint. With no room for that, it forgets an endpoint
// whose resources are counted together.
func (t *Tracker) setApart(endpoint uint64, apart int) {
	if apart == t.apart[endpoint] {
		return
	}
	if t.apart == nil {
		t.apart = map[uint64]int{}
	}
	if _, known := t.apart[endpoint]; !known && len(t.apart) >= maxTargets {
		maps.DeleteFunc(t.apart, func(_ uint64, n int) bool { return n < enoughApart })
		if len(t.apart) >= maxTargets {
			clear(t.apart)
		}
	}
	t.apart[endpoint] = apart
}

// taken returns how much of q the answered call spent.
func (q *quota) taken(a *Answer) float64 {
	if !a.spent() {
		return 0
	}
	return q.amount(a.Charge)
}

// explains reports whether the calls of q's own sources account for a reading.
func (q *quota) explains(a *Answer, s *reading) bool {
	taken := q.taken(a)
	return s.left == q.count.lowest().left-taken || q.size-s.left <= q.history.out(s.sent)+q.declared()+taken
}

// overlap returns how far calls that were in flight together may set two counts of q apart.
// Calls from other sources may be spending q too, but most of a busy host's are not.
func (q *quota) overlap(a *Answer) float64 {
	each := max(q.amount(a.Charge), q.price.each)
	others := float64(int64(q.tracker.calls)-q.flight.calls) + 2
	return each*max(q.inFlight(), q.price.mostInFlight) + min(each*others, q.size/8)
}

// excludes reports whether a reading cannot be of q.
func (q *quota) excludes(a *Answer, s *reading) bool {
	low := q.count.lowest()
	if q.resetMovedUp(a, s) {
		return true
	}
	if low.mayHaveResetBy(s.counted) {
		return false // all of q may have come back
	}
	if q.repeats(a, s.left) {
		return false
	}
	most := low.left + s.slack + q.mayReturn(min(low.sent, s.sent), s.counted)
	if q.rate > 0 || !q.isFixedWindow() {
		most = math.Ceil(most) // the count hides a fraction that had come back already
	}
	// Calls that overlapped may be counted in either order, but otherwise never to the same figure.
	if low.seq >= a.Mark.seq && s.left != low.left || q.unit != Calls {
		return s.left > most+q.overlap(a)
	}
	return s.left > max(most-q.taken(a), 0) || s.left > most-q.taken(a) && low.spent
}

// continuedBy reports whether a reading carries on q's count.
func (q *quota) continuedBy(a *Answer, s *reading) bool {
	low, taken := q.count.lowest(), q.taken(a)
	if q.undeclared() && s.left < low.left {
		taken = min(taken, low.left-s.left) // the price is far too high at first if the quota was already in use
	}
	switch {
	case s.left+taken >= q.size:
		return false // every quota that is unused looks like this
	case s.left == low.left:
		// A count that stood still is no evidence, unless q is known to be shared and is spent.
		isShared := func(b *Binding) bool { return !b.tentative && b.sources > 1 }
		return !s.spent && s.left < q.amount(a.Charge) && slices.ContainsFunc(q.bindings, isShared)
	}
	gap := s.left + taken - low.left
	return gap >= -q.overlap(a) && gap <= q.overlap(a)+q.rate*(s.counted-low.sent).Seconds() && !q.excludes(a, s)
}

// noteLatest remembers the quotas that an answer reported, to compare the next answers with.
func (t *Tracker) noteLatest(src *source, s Source) {
	if src.binding != t.recent[0] {
		t.recent = [...]*Binding{src.binding, t.recent[0]}
	}
	if endpoint := src.account.find(s.target()); endpoint != nil {
		endpoint.latest = src.binding
	}
}
