package quota

import (
	"cmp"
	"slices"
	"time"

	"github.com/sluice/sluice/internal/meter"
	"github.com/sluice/sluice/throttle"
)

// A Binding is the set of quotas that some calls spend.
type Binding struct {
	quotas  []*quota
	sources int
	doubt

	// A Binding that has sources stands for the resources that its quotas reach. It has a
	// variant for each set of them that does not reach some resource, so that those calls wait apart.
	variants  []*Binding
	unreached uint8 // of a variant, with a bit for each of quotas
}

// A doubt says which quotas a source is only guessed to share with others.
type doubt struct {
	tentative bool   // all of them
	except    *quota // but this one, which has throttled the source
}

func (d doubt) guesses(q *quota) bool { return d.tentative && q != d.except }

// bindingOf returns the one Binding for a set of quotas, or nil if the set is empty.
func bindingOf(quotas []*quota, d doubt) *Binding {
	if len(quotas) == 0 {
		return nil
	}
	for _, b := range quotas[0].bindings {
		lacks := func(q *quota) bool { return !slices.Contains(b.quotas, q) }
		if b.doubt == d && len(b.quotas) == len(quotas) && !slices.ContainsFunc(quotas, lacks) {
			return b
		}
	}
	b := &Binding{quotas: quotas, doubt: d}
	for _, q := range quotas {
		q.bindings = append(q.bindings, b)
	}
	return b
}

// addSources counts sources that come to b, or leave it. b may be nil, here and in list and find.
func (b *Binding) addSources(n int) {
	if b == nil {
		return
	}
	b.sources += n
	for _, q := range b.quotas {
		q.sources += n
		if b.sources == 0 {
			q.bindings = slices.DeleteFunc(q.bindings, func(other *Binding) bool { return other == b })
		}
	}
}

func (b *Binding) list() []*quota {
	if b == nil {
		return nil
	}
	return b.quotas
}

// find returns the quota of b's that r reports, or nil.
func (b *Binding) find(r *throttle.Quota) *quota {
	for _, q := range b.list() {
		if q.reportedBy(r) {
			return q
		}
	}
	return nil
}

// ReadyAt returns the earliest time at which own may go, once ahead has gone. It
// changes nothing. With ahead zero, a time up to now means go, and a later one
// means ask again then, or at the next answer. It errs early, so that no call
// is refused that could have gone.
func (b *Binding) ReadyAt(now meter.Time, ahead, own meter.Charge) meter.Time {
	at := now
	for _, q := range b.quotas {
		at = max(at, b.readyAt(q, now, ahead, own))
	}
	return at
}

// ProvenAt is ReadyAt without the quotas that are only guessed to throttle b's calls.
func (b *Binding) ProvenAt(now meter.Time, ahead, own meter.Charge) meter.Time {
	at := now
	for _, q := range b.quotas {
		if !b.doubts(q) {
			at = max(at, b.readyAt(q, now, ahead, own))
		}
	}
	return at
}

// StatedUntil returns the reset of the quotas that have too little left for own after ahead,
// or 0. Unlike ReadyAt, it takes no account of the probes that may go sooner. b may be nil.
func (b *Binding) StatedUntil(now meter.Time, ahead, own meter.Charge, provenOnly bool) (until meter.Time) {
	for _, q := range b.list() {
		low, amount := q.count.lowest(), q.amount(own)
		isSpent := amount > 0 && low.left < q.amount(ahead)+amount && low.due != meter.Never
		isBucket := q.rate > 0 || q.slope.holds() // its reset is when it is full, and calls fit long before
		if isSpent && !isBucket && q.binds() && (!provenOnly || !b.doubts(q)) {
			until = max(until, min(low.due, q.coveredAt(now, q.needs(amount))))
		}
	}
	return until
}

// readyAt is ReadyAt for one of b's quotas.
func (b *Binding) readyAt(q *quota, now meter.Time, ahead, own meter.Charge) meter.Time {
	amount := q.amount(own)
	if amount <= 0 || !q.binds() || ahead.Cost == 0 && q.isAmple(q.stock, amount) {
		return now
	}
	return q.earliest(now, q.amount(ahead), amount, b.tests(q))
}

// A sleeper is the call that a quota has told to wait longest.
type sleeper struct {
	until  meter.Time
	amount float64
}

func (b *Binding) noteSleeper(now meter.Time, own meter.Charge) {
	for _, q := range b.quotas {
		at := b.readyAt(q, now, meter.Charge{}, own)
		if at > q.sleeper.until {
			q.sleeper = sleeper{at, q.amount(own)}
		}
	}
}

// Freed is for after an answer. It reports, once, that a call which was given to Hold may go
// sooner than it was told. That call may be of any Binding that has a quota in common with b.
func (b *Binding) Freed(now meter.Time) (freed bool) {
	for _, q := range b.quotas {
		s := q.sleeper
		if s.until > now && q.readyAt(now, s.amount, false)+q.tracker.timing.soon() < s.until {
			q.sleeper, freed = sleeper{}, true
		}
	}
	return freed
}

// Reach reports whether b's quotas have been seen to span credentials, and endpoints.
func (b *Binding) Reach() (credentials, endpoints bool) {
	for _, q := range b.quotas {
		if q.sources > 1 {
			credentials, endpoints = credentials || q.manyCredentials, endpoints || len(q.endpoints) > 1
		}
	}
	return credentials, endpoints
}

// IsSpentInName reports whether some of b's quotas show no room for c, and none of those is enforced.
func (b *Binding) IsSpentInName(c meter.Charge) bool {
	isSpent := func(q *quota) bool { return q.lastLeft < q.amount(c) }
	holds := func(q *quota) bool { return isSpent(q) && q.binds() }
	return slices.ContainsFunc(b.quotas, isSpent) && !slices.ContainsFunc(b.quotas, holds)
}

// LastSent returns a time since which each of b's quotas has let a call go.
func (b *Binding) LastSent() meter.Time {
	at := meter.Never
	for _, q := range b.quotas {
		at = min(at, q.lastSent)
	}
	return at
}

// Weight returns the largest fraction of any of the quotas that c takes.
func (b *Binding) Weight(c meter.Charge) (w float64) {
	for _, q := range b.quotas {
		w = max(w, q.amount(c)/q.size)
	}
	return w
}

// perSecond returns how many calls a second the quota allows, or zero if that is unknown.
func (q *quota) perSecond() float64 {
	rate := q.supply.rate
	switch {
	case q.rate > 0:
		rate = q.rate
	case q.history.period > 0 && q.search.run <= 0:
		rate = q.size / q.history.period.Seconds()
	}
	if q.unit != Calls {
		rate /= max(q.price.each, q.typical, 1)
	}
	return rate
}

// memory returns how long after its last use the quota is whole again, or untested for too long.
func (q *quota) memory() time.Duration {
	return min(cmp.Or(q.history.period, time.Minute), q.tracker.maxPause)
}

func (q *quota) restAt() meter.Time { return meter.Add(max(q.heard, q.lastSent), q.memory()) }
