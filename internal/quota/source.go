package quota

import (
	"cmp"
	"iter"
	"slices"

	"github.com/sluice/sluice/internal/meter"
)

// The bounds on what a Tracker remembers. Sources with calls in flight may exceed maxSources.
const (
	maxSources = 4096
	maxTargets = 128 // endpoints and resources for one credential
	maxBound   = 8   // quotas for one source
)

// An account is the sources of one credential.
type account struct {
	sources []*source
	calls   int // in flight
}

// A source is one credential calling one endpoint or, where those are counted apart, one resource.
type source struct {
	target   uint64 // the endpoint or resource
	account  *account
	binding  *Binding // nil until an answer reports a quota
	flight   flight   // it is part of the flight of each quota in binding
	lastUsed meter.Time
	answers  uint
	layout   uint64 // of the last answer that was skimmed; zero if a later one has differed

	score       int    // see share.go
	throttledBy *quota // the last of its quotas to throttle it, or nil

	latest *Binding // of an endpoint's last answer; see compareResources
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

// fly adds f to the calls in flight, or with a negative sign takes it away.
func (s *source) fly(f flight, sign int64) {
	s.flight.add(&f, sign)
	s.account.calls += int(sign * f.calls)
	for _, q := range s.binding.list() {
		q.flight.add(&f, sign)
	}
}

// land takes a call out of flight. The last call takes all that is there, so that a
// charge that has changed on the way leaves nothing behind.
func (s *source) land(c meter.Charge) {
	if s.flight.calls == 1 {
		s.fly(s.flight, -1)
	} else {
		s.fly(flightOf(c), -1)
	}
}

// bind moves s, with its calls in flight, to a set of quotas.
func (s *source) bind(quotas []*quota) {
	from, f := s.binding, s.flight
	s.fly(f, -1)
	s.binding, s.layout = bindingOf(quotas, s.doubt()), 0
	s.binding.addSources(1)
	from.addSources(-1)
	s.fly(f, 1)
}

func (s *source) doubt() doubt {
	if s.score >= sureScore {
		return doubt{}
	}
	return doubt{true, s.throttledBy}
}

// replace binds s to next in place of old. Either may be nil.
func (s *source) replace(old, next *quota) {
	if old == next {
		if s.binding.doubt != s.doubt() {
			s.bind(s.binding.quotas)
		}
		return
	}
	quotas := slices.DeleteFunc(slices.Clone(s.binding.list()), func(q *quota) bool { return q == old })
	if s.throttledBy == old {
		s.throttledBy = nil
	}
	if len(quotas) == maxBound {
		slices.SortFunc(quotas, func(x, y *quota) int { return cmp.Compare(x.heard, y.heard) })
		quotas = quotas[1:]
	}
	if next != nil {
		quotas = append(quotas, next)
	}
	s.bind(quotas)
}

// find returns the source for an endpoint or a resource, or nil. a may be nil.
func (a *account) find(target uint64) *source {
	if a == nil {
		return nil
	}
	for _, s := range a.sources {
		if s.target == target {
			return s
		}
	}
	return nil
}

// quotas yields the quotas of a's sources. It may yield one twice.
func (a *account) quotas() iter.Seq[*quota] {
	return func(yield func(*quota) bool) {
		var last *Binding
		for _, s := range a.sources {
			if s.binding == last {
				continue
			}
			last = s.binding
			for _, q := range last.list() {
				if !yield(q) {
					return
				}
			}
		}
	}
}

// source returns the record for s.
func (t *Tracker) source(now meter.Time, s Source) *source {
	src := t.record(now, s.Credential, s.Endpoint, s.target())
	if t.isByResource(s.Endpoint) {
		return t.record(now, s.Credential, s.Resource, s.Resource)
	}
	return src
}

// record returns the record of a credential's calls to a target, and makes room for it if it is new.
// A new one inherits the quotas of kin: its endpoint, or else the target itself.
func (t *Tracker) record(now meter.Time, credential, kin, target uint64) *source {
	a := t.accounts[credential]
	src := a.find(target)
	if src != nil {
		src.lastUsed = now
		return src
	}
	if a == nil {
		a = new(account)
		t.accounts[credential] = a
	}
	if len(a.sources) >= maxTargets {
		src = slices.MinFunc(a.sources, func(x, y *source) int {
			return cmp.Or(cmp.Compare(x.flight.calls, y.flight.calls), cmp.Compare(x.lastUsed, y.lastUsed))
		})
		if src.flight.calls > 0 {
			return src // all are busy, so two targets share one record for now
		}
		src.bind(nil)
	} else {
		// Two go at a time, so that the Tracker shrinks again after many calls in flight.
		for range min(t.sources-maxSources+1, 2) {
			t.evict(a)
		}
		src = new(source)
		a.sources = append(a.sources, src)
		t.sources++
	}
	*src = source{target: target, account: a, lastUsed: now}
	inherited := t.inherited(a, kin)
	if inherited != nil && !inherited.tentative {
		src.score = sureScore
	}
	src.bind(inherited.list())
	return src
}

// evict forgets an idle account other than keep. Among a few taken at random, it picks
// the one whose quotas are whole again soonest.
func (t *Tracker) evict(keep *account) {
	var victim *account
	var victimKey uint64
	soonest, tries := meter.Never, 8
	for credential, a := range t.accounts {
		var at meter.Time
		for q := range a.quotas() {
			at = max(at, q.restAt())
		}
		if a.calls == 0 && a != keep && at <= soonest {
			victim, victimKey, soonest = a, credential, at
		}
		tries--
		if tries == 0 {
			break
		}
	}
	if victim == nil {
		return
	}
	for _, s := range victim.sources {
		s.bind(nil)
	}
	t.sources -= len(victim.sources)
	delete(t.accounts, victimKey)
}
