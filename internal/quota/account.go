package quota

import (
	"cmp"
	"slices"

	"github.com/sluice/sluice/internal/meter"
	"github.com/sluice/sluice/throttle"
)

// The bounds on what one credential can make a Tracker remember.
const (
	maxKinds    = 128
	maxQuotas   = 32
	maxBindings = 64
	maxBound    = 8 // quotas for one kind of call
)

// An account is the quotas of one credential, and the kinds of call that spend them.
type account struct {
	quotas   []*quota
	kinds    []*kind
	bindings []*Binding // one for each set of quotas in use
	shared   *Binding   // binds every kind, while the host has shown one quota only
	calls    int        // in flight
}

// A kind is one kind of call under one credential.
type kind struct {
	hash     uint64
	account  *account
	binding  *Binding // its flight is part of the flight of each of these quotas
	flight   flight
	reported bool // one of its answers has reported a quota
	silent   int  // answers before that
	lastSent meter.Time
}

// A flight is some calls that have left and not been answered.
type flight struct {
	calls   int64
	amounts [len(unitNames)]int64
}

func flightOf(c meter.Charge) flight {
	f := flight{calls: 1}
	for u, name := range &unitNames {
		f.amounts[u] = c.Of(name)
	}
	return f
}

func (f *flight) add(g *flight, sign int64) {
	f.calls += sign * g.calls
	for u := range f.amounts {
		f.amounts[u] += sign * g.amounts[u]
	}
}

func (b *Binding) list() []*quota {
	if b == nil {
		return nil
	}
	return b.quotas
}

// fly adds f to the calls in flight, or with a negative sign takes it away.
func (k *kind) fly(f flight, sign int64) {
	k.flight.add(&f, sign)
	k.account.calls += int(sign * f.calls)
	for _, q := range k.binding.list() {
		q.flight.add(&f, sign)
	}
}

// land takes a call out of flight. The last takes all that is there, so that a
// charge that has changed on the way leaves nothing behind.
func (k *kind) land(c meter.Charge) {
	if k.flight.calls == 1 {
		k.fly(k.flight, -1)
	} else {
		k.fly(flightOf(c), -1)
	}
}

// bind moves k, with its calls in flight, to other quotas.
func (k *kind) bind(to *Binding) {
	f := k.flight
	k.fly(f, -1)
	k.binding = to
	k.fly(f, 1)
}

func (a *account) find(hash uint64) *kind {
	for _, k := range a.kinds {
		if k.hash == hash {
			return k
		}
	}
	return nil
}

// kind returns the record of a kind of call, in place of the least used if need be.
func (a *account) kind(hash uint64) *kind {
	k := a.find(hash)
	if k != nil {
		return k
	}
	if len(a.kinds) >= maxKinds {
		k = slices.MinFunc(a.kinds, func(x, y *kind) int {
			return cmp.Or(cmp.Compare(x.flight.calls, y.flight.calls), cmp.Compare(x.lastSent, y.lastSent))
		})
		if k.flight.calls > 0 {
			return k // all are busy, so two kinds share one record for now
		}
	} else {
		k = new(kind)
		a.kinds = append(a.kinds, k)
	}
	*k = kind{hash: hash, account: a, binding: a.shared}
	return k
}

// quota returns the quota that r reports, in place of the least heard of if need be.
func (a *account) quota(b *Tracker, now meter.Time, r *throttle.Quota) *quota {
	for _, q := range a.quotas {
		if q.reportedBy(r) {
			return q
		}
	}
	if len(a.quotas) == maxQuotas {
		a.retire(leastHeard(a.quotas))
	}
	q := &quota{quotaID: idOf(r), tracker: b, size: max(float64(r.Limit), 1), heard: now}
	a.quotas = append(a.quotas, q)
	return q
}

func leastHeard(quotas []*quota) *quota {
	return slices.MinFunc(quotas, func(x, y *quota) int { return cmp.Compare(x.heard, y.heard) })
}

// retire forgets q. Calls that still wait on a Binding with q in it are not held by it.
func (a *account) retire(q *quota) {
	q.retired = true
	a.quotas = slices.DeleteFunc(a.quotas, func(p *quota) bool { return p == q })
	for _, k := range a.kinds {
		k.bind(a.without(k.binding, q))
	}
	a.shared = a.without(a.shared, q)
}

func (a *account) without(b *Binding, q *quota) *Binding {
	if i := slices.Index(b.list(), q); i >= 0 {
		return a.binding(slices.Delete(slices.Clone(b.quotas), i, i+1))
	}
	return b
}

func (a *account) with(b *Binding, q *quota) *Binding {
	if len(b.list()) == maxBound {
		b = a.without(b, leastHeard(b.quotas))
	}
	return a.binding(append(slices.Clone(b.list()), q))
}

// binding returns the one Binding for a set of quotas.
func (a *account) binding(quotas []*quota) *Binding {
	if len(quotas) == 0 {
		return nil
	}
	for _, b := range a.bindings {
		if len(b.quotas) == len(quotas) && !slices.ContainsFunc(quotas, func(q *quota) bool { return !slices.Contains(b.quotas, q) }) {
			return b
		}
	}
	if len(a.bindings) >= maxBindings {
		a.bindings = slices.DeleteFunc(a.bindings, func(b *Binding) bool {
			return b != a.shared && !slices.ContainsFunc(a.kinds, func(k *kind) bool { return k.binding == b })
		})
	}
	b := &Binding{quotas}
	a.bindings = append(a.bindings, b)
	return b
}

func (a *account) restAt() (at meter.Time) {
	for _, q := range a.quotas {
		at = max(at, q.restAt())
	}
	return at
}
