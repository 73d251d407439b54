package sched

import (
	"iter"
	"maps"
	"slices"
	"sort"

	"github.com/sluice/sluice/internal/meter"
)

// A request has twice as many calls as the last one decided, within these bounds.
const minBatch, maxBatch = 16, 256

// pickLocked fills picked with at most so many waiters to ask for: head, if it
// still waits, then those whom only limits hold, and whom no credit covers.
func (r *remote) pickLocked(picked []*waiter, now meter.Time, head *waiter, most int) []*waiter {
	lines := path{queueLevel: &r.q.gate}
	var ahead meter.Charge
	if head != nil && head.result == nil {
		picked, lines = append(picked, head), head.path()
		ahead.Add(head.charge(), 1)
	}
	var shut []*gate // nobody overtakes a call that one of these holds
	covered, look := len(r.credits), len(r.credits)+4*max(most, minBatch)
	for w := range r.nextUp(&lines, look) {
		if look--; len(picked) == most || look < 0 {
			break
		}
		p := w.path()
		if w == head || w.asleep || slices.ContainsFunc(shut, func(g *gate) bool { return p[g.level] == g }) {
			continue
		}
		if covered > 0 && r.creditFor(w, &p) >= 0 {
			ahead.Add(w.charge(), 1)
			covered--
			continue
		}
		switch g := r.holder(now, w, &p, ahead, len(picked)+len(r.credits)-covered); {
		case g == nil:
			ahead.Add(w.charge(), 1)
			picked = append(picked, w)
		case g.level >= queueLevel:
			return picked
		default:
			shut = append(shut, g)
		}
	}
	return picked
}

// nextUp yields the queue's waiters in order. Of very many tenants it takes only
// the first n in each of the lines, so that a request costs the same among any number.
func (r *remote) nextUp(lines *path, n int) iter.Seq[*waiter] {
	g := &r.q.gate
	if g.crowd == nil || len(g.crowd.shares) <= n {
		return g.members()
	}
	shares := map[*share]bool{}
	for _, line := range lines {
		if line == nil {
			continue
		}
		for _, s := range line.crowd.firstShares(n) {
			if s = g.crowd.shares[s.shareKey]; s != nil && s.size > 0 {
				shares[s] = true
			}
		}
	}
	return g.membersOf(maps.Keys(shares))
}

// firstShares returns the first n of c's line, from the top of its heap.
func (c *crowd) firstShares(n int) []*share {
	found := append(make([]*share, 0, 2*n+1), c.line[:min(1, len(c.line))]...)
	for i := 0; i < n && i < len(found); i++ {
		child := min(2*int(found[i].linePlace)-1, len(c.line))
		for _, s := range c.line[child:min(child+2, len(c.line))] {
			rest := found[i+1:]
			at := sort.Search(len(rest), func(j int) bool { return byTurn{}.less(s, rest[j]) })
			found = slices.Insert(found, i+1+at, s)
		}
	}
	return found[:min(n, len(found))]
}

// holder returns the narrowest gate that keeps w from using a grant soon, after n
// calls that spend ahead, or nil.
func (r *remote) holder(now meter.Time, w *waiter, p *path, ahead meter.Charge, n int) *gate {
	soon := now + storeLead
	for _, g := range p {
		if g == nil {
			continue
		}
		if slots := g.slots.Load(); slots > 0 && g.inFlight()+int64(n) >= slots {
			return g
		}
		if g.paused > soon || g.probing > soon || g.untested && n > 0 || r.bookedAt(g) > now ||
			r.shareReadyAt(now, g, ahead, w.charge()) > soon {
			return g
		}
		// The store keeps the same limits, and says when to come back for them.
		if at, by := g.estimate(now, ahead, w.charge()); at > soon && by != byLimit && by != byRouteLimit {
			return g
		}
	}
	return nil
}
