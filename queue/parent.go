package queue

import (
	"cmp"
	"slices"
	"time"

	"github.com/sluice/sluice/internal/meter"
	"github.com/sluice/sluice/internal/scope"
)

// Some providers count by what a resource belongs to, such as the account in /accounts/17/items/4.
// No scope lies between a resource and its endpoint, so one busy account would hold all the rest.
// So parents are taken apart, each with endpoints of its own, while only one has been throttled.
// After that they stay apart for as long as throttles spare the parents that have had none.

// parents is the evidence that a downstream counts each parent's calls apart.
type parents struct {
	throttled [8]uint64 // the parents that have been throttled of late, newest first
	first     uint64    // the first to be throttled
	endpoint  uint64    // of the latest throttle
	heardAt   meter.Time
	hintEnds  meter.Time // that throttle's hint surely runs until then
	hasSpared bool       // a parent that is not among throttled has passed since
	score     int        // rises with each throttle that spares other parents, and falls with each of theirs
}

const (
	// sureScore is the score at which parents are taken apart.
	sureScore = 3
	// maxScore lets so many new parents be throttled, with none spared, before they are taken together again.
	maxScore = sureScore + 32
)

func (p *parents) areApart() bool {
	return p.throttled[0] != 0 && p.throttled[1] == 0 || p.score >= sureScore
}

// setsApart reports whether a parent has endpoints of its own. The first to be throttled keeps the plain ones.
// So what it has taught applies to all if they prove to be counted together, and is found in a store after a restart.
func (p *parents) setsApart(parent uint64) bool { return p.areApart() && parent != p.first }

func (p *parents) wasThrottled(parent uint64) bool {
	return parent != 0 && slices.Contains(p.throttled[:], parent)
}

// throttle takes a throttle, which may have a hint.
func (p *parents) throttle(now meter.Time, a *attempt, hint time.Duration) {
	p.first = cmp.Or(p.first, a.id.Parent)
	i := slices.Index(p.throttled[:], a.id.Parent)
	switch {
	case i < 0:
		p.score, i = max(p.score-1, 0), len(p.throttled)-1
	case p.hasSpared:
		p.score = min(p.score+1, maxScore)
	}
	copy(p.throttled[1:], p.throttled[:i])
	p.throttled[0], p.endpoint, p.hasSpared = a.id.Parent, a.id.Endpoint, false
	p.heardAt, p.hintEnds = now, a.sentAt+hint-time.Second // hints are rounded up
}

// pass takes a success. If it left while another parent was told to wait, there is no doubt.
func (p *parents) pass(a *attempt) {
	if a.id.Endpoint != p.endpoint || a.sentAt < p.heardAt {
		return
	}
	p.hasSpared = p.hasSpared || !p.wasThrottled(a.id.Parent)
	if a.id.Parent != p.throttled[0] && a.sentAt < p.hintEnds {
		p.score = maxScore
	}
}

// learnParents takes any outcome, and reports whether it has changed the scopes of calls.
func (q *hostQueue) learnParents(now meter.Time, a *attempt, o *Outcome) bool {
	if a.id.Parent == 0 || q.policy.NoLearning || q.throttles == nil && !o.Slow {
		return false
	}
	p := &q.makeThrottles().parents
	wereApart := p.areApart()
	switch {
	case o.Slow:
		p.throttle(now, a, o.After)
	case o.Result == ResultDone:
		p.pass(a)
	}
	return p.areApart() != wereApart
}

// scopes returns a call's scopes, for throttles. Each fingerprint is a resource of its own, so that
// a throttle of one tenant, item or operation is only a guess about the others on its path.
func (q *hostQueue) scopes(id Identity) scope.Call {
	c := id.whole()
	c.Resource += id.fingerprint
	if id.Parent != 0 && q.throttles != nil && q.throttles.parents.setsApart(id.Parent) {
		c.Endpoint, c.Family = id.Endpoint+id.Parent, id.Endpoint
	}
	return c
}
