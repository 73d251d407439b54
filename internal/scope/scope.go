// Package scope says which calls a guess is about.
//
// A scope is who calls (one credential, or anyone) by what is called (one resource, one
// endpoint, or everything). So each call is in six scopes. Calls are known only by
// hashes, and no URL or secret is kept.
package scope

import (
	"slices"
	"time"
)

// A Call identifies a call, by hashes. Its Family is the same for endpoints that may be
// one, as when their paths differ in what could be a name.
type Call struct {
	Credential, Endpoint, Resource, Family uint64
	// Brief is set if the call can wait for less than BriefWait, as when a user is waiting for it. Brief calls are
	// likely to come from other callers than the rest. So a guess has no evidence on one sort from the other's trouble.
	Brief bool
}

// BriefWait is long enough for a few tests of any guess.
const BriefWait = 16 * time.Second

// Sorts is the sorts of call, brief or not, that have met some trouble. The zero Sorts has neither.
type Sorts struct{ brief, patient bool }

// BothSorts stands for trouble whose calls are not known.
var BothSorts = Sorts{true, true}

// Add takes a call that has met the trouble.
func (s *Sorts) Add(c Call) { s.brief, s.patient = s.brief || c.Brief, s.patient || !c.Brief }

// Has reports whether a call of c's sort has.
func (s Sorts) Has(c Call) bool { return c.Brief && s.brief || !c.Brief && s.patient }

// A Width is one of the six kinds of scope. A Width never covers a greater one.
type Width uint8

// The widths. The lowest bit is set for those of any credential.
const (
	OwnResource Width = iota
	AnyResource
	OwnEndpoint
	AnyEndpoint
	OwnEverything
	AnyEverything
	Widths
)

// Anyone reports whether the scope takes in every credential.
func (w Width) Anyone() bool { return w&1 == 1 }

// Covers reports whether a call's scope of width w includes its scope of width v.
func (w Width) Covers(v Width) bool { return w/2 >= v/2 && (w.Anyone() || !v.Anyone()) }

// String names the width for errors, events and stats.
func (w Width) String() string {
	return [Widths]string{"credential and resource", "resource", "credential and endpoint", "endpoint", "credential", "host"}[w]
}

// A Key names one scope. It is the same in every process.
type Key struct {
	Width     Width
	Who, What uint64 // zero for anyone, and for everything
}

// Key returns the call's scope of a width.
func (c Call) Key(w Width) Key {
	key := Key{Width: w, What: [...]uint64{c.Resource, c.Endpoint, 0}[w/2]}
	if !w.Anyone() {
		key.Who = c.Credential
	}
	return key
}

// Parts returns what tells the call from others in its scope of a width: its credential,
// and its resource or endpoint. Either is zero if the scope leaves no choice in it.
func (c Call) Parts(w Width) (who, what uint64) {
	if w.Anyone() {
		who = c.Credential
	}
	return who, [...]uint64{0, c.Resource, c.Endpoint}[w/2]
}

// A Spread counts the different parts of one scope that some calls came from. It is the
// evidence that their trouble is the scope's, and not that of one part. The zero Spread
// has seen no call.
type Spread struct{ who, what distinct }

// MaxSpread is the highest that a Spread counts.
const MaxSpread = 4

type distinct struct {
	seen [MaxSpread]uint64
	n    uint8
}

func (d *distinct) add(hash uint64) {
	if d.n < MaxSpread && !slices.Contains(d.seen[:d.n], hash) {
		d.seen[d.n] = hash
		d.n++
	}
}

// Add counts a call in its scope of width w.
func (s *Spread) Add(c Call, w Width) {
	who, what := c.Parts(w)
	s.who.add(who)
	s.what.add(what)
}

// Spans reports whether the calls came from n parts or more, in each way that a scope
// of width w leaves a choice. Any call spans the narrowest scope.
func (s *Spread) Spans(w Width, n int) bool {
	return s.who.n > 0 && (!w.Anyone() || int(s.who.n) >= n) && (w < OwnEndpoint || int(s.what.n) >= n)
}
