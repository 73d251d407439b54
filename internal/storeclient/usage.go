package storeclient

import (
	"context"
	"errors"
	"iter"
	"slices"
	"time"

	"github.com/sluice/sluice/internal/meter"
	"github.com/sluice/sluice/throttle"
)

// A Use is how much of one rule the whole fleet has used, and how long it is until none is.
type Use struct {
	Amount int64
	Rest   time.Duration
}

var errNoUsage = errors.New("the reply has no Usage")

// Keys names an allowance, and the other keys under which its caps may have been counted.
type Keys struct {
	Own    string
	Former []string
	// Released is the one of Former under which the first release keeps the allowance, if that is not Own.
	Released string
	// Sibling is where the same caps would be counted under another setting, to which they may move and come back.
	Sibling string
	Wider   string // may have counted its calls among others; may be empty
}

// others returns the keys other than Own.
func (k Keys) others() map[string]formerKind {
	keys := map[string]formerKind{k.Wider: wider, k.Sibling: sameCalls}
	for _, key := range k.Former {
		keys[key] = sameCalls
	}
	delete(keys, "")
	return keys
}

// A Reading is what a store holds for an allowance.
type Reading struct {
	Use    [][]Use       // of each rule of each scope
	Paused time.Duration // the longest pause of any scope
	Notes  []throttle.Note
}

// ReadUse reads the scopes, and spends nothing. A cap's use includes what the other keys
// have counted, as it will once a call has been made.
func (l *Link) ReadUse(ctx context.Context, keys Keys, scopes []throttle.Scope) (Reading, error) {
	reply, err := l.read(ctx, keys, scopes)
	if err != nil {
		return Reading{}, err
	}
	if len(reply.Usage) != len(scopes) {
		return Reading{}, errNoUsage
	}
	r := Reading{Use: make([][]Use, len(scopes)), Notes: reply.Notes}
	for i, scope := range scopes {
		r.Use[i] = useOf(meter.Unbox(scope.Limit), reply.Now, reply.Usage[i], reply.Tallies[i])
	}
	for _, paused := range reply.Paused {
		r.Paused = max(r.Paused, paused)
	}
	return r, nil
}

// read returns the store's reply for an allowance, with what its other keys have counted added to its tallies.
func (l *Link) read(ctx context.Context, keys Keys, scopes []throttle.Scope) (throttle.Reply, error) {
	if keys.Released != "" {
		reply, err := l.ask(ctx, capsRequest(keys.Released, scopes))
		if err != nil {
			return reply, err
		}
		if anyCount(reply.Tallies) {
			keys = keys.joined()
		}
	}
	reply, err := l.ask(ctx, throttle.Request{Key: keys.Own, Scopes: scopes})
	if err != nil || len(reply.Tallies) == 0 {
		return reply, err
	}
	for key, kind := range keys.others() {
		if key != keys.Sibling && allCharged(reply.Tallies) {
			continue // the calls that charged them have brought over that key's counts
		}
		former, err := l.ask(ctx, capsRequest(key, scopes))
		if err != nil {
			return reply, err
		}
		for i, tallies := range former.Tallies {
			for _, t := range tallies {
				if kind.passesOn(t, keys.Own) {
					addInherited(reply.Tallies[i], inherit(t, key, keys.Own))
				}
			}
		}
	}
	return reply, nil
}

func allCharged(tallies map[int][]throttle.Tally) bool {
	for _, scope := range tallies {
		if slices.ContainsFunc(scope, func(t throttle.Tally) bool { return t.Charged == 0 }) {
			return false
		}
	}
	return true
}

// addInherited adds to the tally of heir's cap the parts of heir that it has not counted yet.
func addInherited(tallies []throttle.Tally, heir throttle.Tally) {
	for i := range tallies {
		t := &tallies[i]
		if t.Rule != heir.Rule || !t.Start.Equal(heir.Start) {
			continue
		}
		if t.Inherited == nil {
			t.Inherited = map[string]int64{}
		}
		for key, n := range heir.Inherited {
			t.Used += max(0, n-t.Inherited[key])
			t.Inherited[key] = max(n, t.Inherited[key])
		}
	}
}

// useOf returns the use of each of a limit's rules, from a reply's part for its scope.
func useOf(limit meter.Limit, now time.Time, usage []throttle.Usage, tallies []throttle.Tally) []Use {
	all := make([]Use, len(limit.Rules()))
	for i, id := range limit.IDs() {
		if j := slices.IndexFunc(usage, func(u throttle.Usage) bool { return u.Rule == id }); j >= 0 {
			all[i] = Use{usage[j].Used, usage[j].Rest}
		}
		if j := slices.IndexFunc(tallies, func(t throttle.Tally) bool { return t.Rule == id }); j >= 0 {
			_, end := limit.Rules()[i].Period(now)
			all[i] = Use{tallies[j].Used, end.Sub(now)}
		}
	}
	return all
}

// SeemsSpent reports whether the last reply showed a cap with no room for a call. A refund or
// a new period may have made room since.
func (c *Client) SeemsSpent(call Call) bool {
	for _, s := range c.scopes(call) {
		for rule, used := range s.seenCaps() {
			if need := call.Charge.Of(rule.Unit); need > 0 && need > rule.N-used {
				return true
			}
		}
	}
	return false
}

// SpentCap returns the cap that the last reply showed to be furthest from having room for a
// charge, and false if it showed no cap. s may be nil.
func (s *Scope) SpentCap(c meter.Charge) (spent meter.Rule, found bool) {
	var most int64
	for rule, used := range s.seenCaps() {
		if short := used + c.Of(rule.Unit) - rule.N; !found || short > most {
			spent, most, found = rule, short, true
		}
	}
	return spent, found
}

// FullFor returns a scope with a cap that has nothing left of a unit for which a call has no estimate,
// by the last reply, and how long it is until that cap starts afresh. The scope is nil if there is none.
func (c *Client) FullFor(call Call) (full *Scope, reopens time.Duration) {
	for _, s := range c.scopes(call) {
		for rule, used := range s.seenCaps() {
			isEstimated := rule.Unit == "" || slices.ContainsFunc(call.Charge.Units, func(u meter.Unit) bool { return u.Name == rule.Unit })
			if isEstimated || used < rule.N {
				continue
			}
			_, end := rule.Period(s.caps.seenAt)
			if wait := end.Sub(s.caps.seenAt); wait > reopens {
				full, reopens = s, wait
			}
		}
	}
	return full, reopens
}

// seenCaps yields each of the scope's caps, with its use in the last reply. s may be nil.
func (s *Scope) seenCaps() iter.Seq2[meter.Rule, int64] {
	return func(yield func(meter.Rule, int64) bool) {
		if s == nil || s.caps == nil {
			return
		}
		ids := s.Limit.IDs()
		for _, t := range s.caps.seen {
			if i := slices.Index(ids, t.Rule); i >= 0 && !yield(s.Limit.Rules()[i], t.Used) {
				return
			}
		}
	}
}

// CapsSpent returns the largest part of any of the scope's caps that the last reply showed
// to be used. s may be nil.
func (s *Scope) CapsSpent() (most float64) {
	for rule, used := range s.seenCaps() {
		most = max(most, float64(used)/float64(rule.N))
	}
	return most
}
