// Package quota learns the quotas that a downstream reports in its answers, and says
// when a call fits them. It has no lock, timer or clock.
//
// The method is to keep a copy of each of the downstream's counters, and to ask four things of it.
//
// Whose is it? A source, which is one credential calling one endpoint, is bound to the quotas
// that its own answers report. Sources share a quota while their counts move together (share.go).
//
// Is it true? A quota is unproven at first, and is tested before it costs a call or much time
// (trial.go). It is enforced after a throttle that its count foretold, and unenforced once calls
// pass although it has no room (proof.go).
//
// When does a call fit? When the count covers it, or enough has surely come back since. When
// nothing is sure, one call goes as a probe at the first moment that should work, and its answer
// gives the new count (quota.go). While a quota is ample, most answers are only counted (ample.go).
//
// Who else spends it? A quota that runs out while other clients spend it is contested, and then
// the count sets the gap between calls, so that all get an even share (rivals.go).
package quota

import (
	"math"
	"slices"
	"time"

	"github.com/sluice/sluice/internal/meter"
	"github.com/sluice/sluice/throttle"
)

// A Tracker holds the quotas that one downstream has reported, and knows which
// calls spend which. Its size is bounded, whatever the answers say.
type Tracker struct {
	maxPause time.Duration
	timing   timing
	accounts map[uint64]*account // by credential
	sources  int                 // in all the accounts
	recent   [2]*Binding         // those of the latest answers that reported a quota, newest first

	// countsApart means that counts have told some sources from others. Counts that agree
	// may then do so by chance, and only a throttle shows that a source shares a quota.
	countsApart bool
	// apart is, for some endpoints, the evidence that their resources are counted apart. See compareResources.
	apart      map[uint64]int
	noisyUntil meter.Time // a while after the last throttle that no quota explained
	lookalikes lookalikes

	seq      uint64 // of the last departure
	unmarked int    // calls in flight that left before the Tracker existed, and may spend any quota
	calls    int    // all other calls in flight
}

// A Source says who makes a call and what it is for, as hashes. Parent is what the
// resource belongs to, such as an account, or zero.
type Source struct{ Credential, Endpoint, Parent, Resource uint64 }

// target returns the endpoint as one parent has it. Parents share a quota only if their counts move together.
func (s Source) target() uint64 { return s.Endpoint + s.Parent }

// A Mark ties an answer to its departure. The zero Mark stands for a call that
// left before the Tracker existed.
type Mark struct {
	seq    uint64
	source *source
	// Layout is set if the answer's counts may be enough. See [Tracker.Counted].
	Layout uint64
}

// A Result is what became of an attempt.
type Result uint8

// The results. A call spends quota unless it was Throttled or NotSent.
const (
	Accepted Result = iota
	Failed
	Throttled
	NotSent
)

// An Answer is the end of one attempt.
type Answer struct {
	Source   Source
	Mark     Mark
	SentAt   meter.Time
	Charge   meter.Charge // as given to Sent
	Result   Result
	Hint     time.Duration // how long the downstream or a classifier said to wait, if either did
	Unmarked int           // other calls still in flight that left before the Tracker existed
	Layout   uint64        // the protocol's own note of where the answer had its counts; may be zero
}

func (a *Answer) spent() bool { return a.Result == Accepted || a.Result == Failed }

// NewTracker returns an empty Tracker. However far off a reset is, it lets one call
// test the quota once maxPause has passed.
func NewTracker(maxPause time.Duration) *Tracker {
	return &Tracker{maxPause: maxPause, unmarked: math.MaxInt, accounts: map[uint64]*account{}}
}

// SetMaxPause changes the longest that a quota goes untested.
func (t *Tracker) SetMaxPause(d time.Duration) { t.maxPause = d }

// Find returns the quotas that bind calls from s, or nil. Sources that the same
// quotas bind get the same Binding, whatever their credentials.
func (t *Tracker) Find(s Source) *Binding {
	return t.lookUp(s).forResource(s.Resource)
}

func (t *Tracker) lookUp(s Source) *Binding {
	a := t.accounts[s.Credential]
	target := s.target()
	if t.isByResource(s.Endpoint) {
		target = s.Resource
	}
	switch src := a.find(target); {
	case src != nil:
		return src.binding
	case target == s.target():
		return t.inherited(a, s.Endpoint)
	}
	return nil
}

// Sent records a departure. Answered must follow, once.
func (t *Tracker) Sent(now meter.Time, s Source, c meter.Charge) Mark {
	src := t.source(now, s)
	b := src.binding.forResource(s.Resource)
	for _, q := range b.list() {
		q.send(now, q.amount(c), b.tests(q))
	}
	src.fly(flightOf(c), 1)
	t.seq++
	t.calls++
	if src.isDue() {
		return Mark{seq: t.seq, source: src}
	}
	return Mark{t.seq, src, src.layout}
}

// Answered records the end of an attempt, with what it said of quotas. It keeps
// no reference to reports. review means that calls which wait may now belong to
// another Binding, or have to wait much longer.
func (t *Tracker) Answered(now meter.Time, a Answer, reports []throttle.Quota) (review bool) {
	t.land(&a)
	if t.skim(now, &a, reports) {
		return false
	}
	return t.study(now, &a, reports)
}

// study learns all that it can from an answer. It returns what Answered does.
func (t *Tracker) study(now meter.Time, a *Answer, reports []throttle.Quota) (review bool) {
	src := t.source(now, a.Source)
	var room [maxBound]throttle.Quota
	live := room[:0]
	for i := range reports {
		if r := &reports[i]; len(live) < maxBound && !t.timing.stale(a.SentAt, now, r) {
			live = append(live, *r)
		}
	}
	if len(live) > 0 {
		t.timing.noteTrip(now-a.SentAt, a.Mark.seq != 0)
	}

	before := src.binding
	if len(live) > 0 {
		src = t.compareResources(now, src, a, &live[0])
	}
	for i := range live {
		t.assign(now, src, a, &live[i])
	}
	isCause := func(q *quota) bool { return q.mayHaveThrottled(now, src, a, live) }
	if a.Result == Throttled && !slices.ContainsFunc(src.binding.list(), isCause) {
		t.noisyUntil = now + t.maxPause
	}
	spentFor := SpentFor(live)
	for _, q := range src.binding.list() {
		r := q.among(live)
		review = q.failUnitProbe(a) || review
		review = q.judge(now, src, a, live) || review
		if r != nil {
			q.see(now, a, r, hintFor(r, a.Hint, spentFor))
			q.lastSource, q.lastLeft = a.Source, float64(r.Remaining)
		} else {
			q.miss(now, a, len(live) > 0)
		}
		if q.abandoned(now) {
			src.replace(q, nil)
		}
		review = q.slowed(now) || review
	}
	if len(live) > 0 {
		t.noteLatest(src, a.Source)
	}
	if !src.isDue() || a.Layout != src.layout {
		src.layout = 0 // the answer was out of the ordinary, and so may the next be
	}
	src.answers++
	return review || before != nil && src.binding != before
}

// land takes a call out of flight.
func (t *Tracker) land(a *Answer) {
	if src := a.Mark.source; src != nil {
		src.land(a.Charge)
		t.calls--
	} else {
		t.unmarked--
	}
	// The caller's figure may include calls that are answered but not yet done.
	t.unmarked = max(min(t.unmarked, a.Unmarked), 0)
}

// Rate returns the tightest rate among the quotas in force, in calls a second,
// or zero if none is known.
func (t *Tracker) Rate(now meter.Time) (tightest float64) {
	for _, a := range t.accounts {
		for q := range a.quotas() {
			if rate := q.perSecond(); rate > 0 && q.binds() && now <= q.restAt() && (tightest == 0 || rate < tightest) {
				tightest = rate
			}
		}
	}
	return tightest
}

// SpentFor returns the longest reset among the quotas that are used up, or zero.
func SpentFor(quotas []throttle.Quota) (wait time.Duration) {
	for i := range quotas {
		if q := &quotas[i]; q.Remaining == 0 {
			wait = max(wait, q.Wait())
		}
	}
	return wait
}
