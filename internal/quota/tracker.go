// Package quota learns the quotas that a downstream reports in its answers, and says
// when a call fits them. It has no lock, timer or clock.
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
	link     link
	accounts map[uint64]*account // by credential
	seq      uint64              // of the last departure
	unmarked int                 // calls in flight that may spend any quota
	restAt   meter.Time

	first quotaID
	shown int // how many quotas the host has shown: none, one, or more
}

// maxAccounts bounds the credentials that have no call in flight.
const maxAccounts = 1024

// A Source says who makes a call and what kind of call it is, as hashes.
type Source struct{ Credential, Kind uint64 }

// A Mark ties an answer to its departure. The zero Mark stands for a call that
// left before the Tracker existed.
type Mark struct {
	seq  uint64
	kind *kind
}

// An Answer is the end of one attempt.
type Answer struct {
	Source   Source
	Mark     Mark
	SentAt   meter.Time
	Charge   meter.Charge // as given to Sent
	Rejected bool         // it got a 429, or was never sent
	Unmarked int          // other calls still in flight that left before the Tracker existed
}

// NewTracker returns an empty Tracker. However far off a reset is, it lets one call
// test the quota once maxPause has passed.
func NewTracker(maxPause time.Duration) *Tracker {
	return &Tracker{maxPause: maxPause, unmarked: math.MaxInt, accounts: map[uint64]*account{}}
}

// SetMaxPause changes the longest that a quota goes untested.
func (b *Tracker) SetMaxPause(d time.Duration) { b.maxPause = d }

// Find returns the quotas that bind calls from s, or nil. Sources that the same
// quotas bind get the same Binding.
func (b *Tracker) Find(s Source) *Binding {
	a := b.accounts[s.Credential]
	if a == nil {
		return nil
	}
	if k := a.find(s.Kind); k != nil {
		return k.binding
	}
	return a.shared
}

// Sent records a departure. Answered must follow, once.
func (b *Tracker) Sent(now meter.Time, s Source, c meter.Charge) Mark {
	k := b.account(s.Credential).kind(s.Kind)
	for _, q := range k.binding.list() {
		q.send(now, q.amount(c))
	}
	k.lastSent = now
	k.fly(flightOf(c), 1)
	b.seq++
	return Mark{b.seq, k}
}

// Answered records the end of an attempt, with what it said of quotas. It keeps
// no reference to readings. review means that calls which wait may now belong to
// another Binding, or have to wait much longer.
func (b *Tracker) Answered(now meter.Time, a Answer, readings []throttle.Quota) (review bool) {
	k := a.Mark.kind
	if k != nil {
		k.land(a.Charge)
	} else {
		k = b.account(a.Source.Credential).kind(a.Source.Kind)
		b.unmarked--
	}
	// The caller's figure may include calls that are answered but not yet done.
	b.unmarked = max(min(b.unmarked, a.Unmarked), 0)
	var room [maxBound]throttle.Quota
	live := room[:0]
	for i := range readings {
		if r := &readings[i]; len(live) < maxBound && !b.link.stale(a.SentAt, now, r) {
			live = append(live, *r)
		}
	}
	if len(live) > 0 {
		b.link.noteTrip(now-a.SentAt, a.Mark.seq != 0)
	}
	review = b.rebind(now, k, &a, live)
	for _, q := range k.binding.list() {
		if i := q.among(live); i >= 0 {
			q.see(now, &a, &live[i])
		} else if q.miss(now, &a, len(live) > 0) {
			k.account.retire(q)
			continue
		}
		b.restAt = max(b.restAt, q.restAt())
		review = q.slowed(now) || review
	}
	return review
}

// rebind binds k to the quotas that its answer reports. It reports whether any
// calls were set free of a quota that still holds others.
func (b *Tracker) rebind(now meter.Time, k *kind, answer *Answer, readings []throttle.Quota) (freed bool) {
	a := k.account
	if len(readings) == 0 && !k.reported && !answer.Rejected {
		// Once could be an outage. Twice, and this kind of call is not metered.
		if k.silent++; k.silent == 2 && k.binding != nil {
			k.bind(nil)
			return true
		}
	}
	for i := range readings {
		r := &readings[i]
		if k.reported && slices.ContainsFunc(k.binding.list(), func(q *quota) bool { return q.reportedBy(r) }) {
			continue
		}
		freed = b.noteShown(idOf(r)) || freed
		q := a.quota(b, now, r)
		if k.reported = true; !slices.Contains(k.binding.list(), q) {
			k.bind(a.with(k.binding, q))
		}
		if b.shown == 1 && a.shared == nil {
			a.shared = k.binding
			for _, other := range a.kinds {
				if other.silent < 2 {
					other.bind(a.shared)
				}
			}
		}
	}
	return freed
}

// noteShown counts the host's quotas. From the second on, each binds only the
// kinds of call that report it. It reports whether that frees any.
func (b *Tracker) noteShown(id quotaID) bool {
	if b.shown == 0 {
		b.first, b.shown = id, 1
	}
	if b.shown > 1 || id == b.first {
		return false
	}
	b.shown++
	for _, a := range b.accounts {
		a.shared = nil
		for _, k := range a.kinds {
			if !k.reported {
				k.bind(nil)
			}
		}
	}
	return true
}

// account returns a credential's account, in place of an idle one if need be.
func (b *Tracker) account(credential uint64) *account {
	a := b.accounts[credential]
	if a == nil {
		// Two at a time, so that the Tracker shrinks again after a crowd in flight.
		for range min(len(b.accounts)-maxAccounts+1, 2) {
			b.evict()
		}
		a = new(account)
		b.accounts[credential] = a
	}
	return a
}

// evict forgets the account that matters least among a few taken at random.
func (b *Tracker) evict() {
	var victim uint64
	var found bool
	soonest, tries := meter.Never, 8
	for credential, a := range b.accounts {
		if at := a.restAt(); a.calls == 0 && at <= soonest {
			victim, soonest, found = credential, at, true
		}
		if tries--; tries == 0 {
			break
		}
	}
	if found {
		delete(b.accounts, victim)
	}
}

// Rate returns the tightest rate among the quotas in force, in calls a second,
// or zero if none is known.
func (b *Tracker) Rate(now meter.Time) (tightest float64) {
	for _, a := range b.accounts {
		for _, q := range a.quotas {
			if rate := q.perSecond(); rate > 0 && q.binds() && now <= q.restAt() && (tightest == 0 || rate < tightest) {
				tightest = rate
			}
		}
	}
	return tightest
}

// RestAt returns the time from which forgetting the Tracker loses nothing that matters.
func (b *Tracker) RestAt() meter.Time { return b.restAt }

// SpentFor returns the longest reset among the quotas that are used up, or zero.
func SpentFor(quotas []throttle.Quota) (wait time.Duration) {
	for i := range quotas {
		if q := &quotas[i]; q.Remaining == 0 {
			wait = max(wait, q.Wait())
		}
	}
	return wait
}
