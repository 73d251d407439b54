package sched

import (
	"iter"
	"slices"
	"sync/atomic"

	"github.com/sluice/sluice/internal/learn"
	"github.com/sluice/sluice/internal/meter"
)

// A Queue is one allowance: a host's, or that of one key on a host.
type Queue struct {
	set   *Set
	key   string
	place Place
	group atomic.Pointer[group] // own, or the set's while it has a total
	// attentive is set while even a plain success has something to teach.
	attentive atomic.Bool
	gone      atomic.Bool // evicted; set under the group's mutex

	own group
	// The group's mutex guards the rest.
	gate       gate
	total      *gate // nil unless the group is the set's
	lastSent   meter.Time
	watchDebt  meter.Time
	reviewDue  bool
	name       string
	policy     *Policy
	routes     map[*Route]*gate // each made at first use
	book       *learn.Book
	marked     int64              // calls in flight that the book knows of
	spentUntil meter.Time         // when the last quota that was seen spent reopens
	lanes      map[uint64][]*gate // by credential; only those with waiters
	remote     *remote            // nil without a store
	budget     budget
	counts     Stats // its Sent is a correction to gate.sent

	chores     alarm
	nextReview meter.Time

	// The set's mutex guards these.
	restAt    meter.Time // not worth trying to evict before then
	restPlace int32
	counted   bool // against MaxQueues
}

// Gone reports whether q has been evicted. A Call would find its successor.
func (q *Queue) Gone() bool { return q.gone.Load() }

// lock locks q's group and reads the clock.
func (q *Queue) lock() (*group, meter.Time) {
	for {
		gr := q.group.Load()
		gr.mu.Lock()
		if q.group.Load() == gr {
			return gr, q.set.now()
		}
		gr.mu.Unlock() // an Update has moved it
	}
}

// pathLocked returns the gates of a route of the current policy, but for any quota's.
func (q *Queue) pathLocked(now meter.Time, r *Route) path {
	return path{routeLevel: q.routeLocked(now, r), queueLevel: &q.gate, totalLevel: q.total}
}

func (q *Queue) routeLocked(now meter.Time, r *Route) *gate {
	if r == nil {
		return nil
	}
	g := q.routes[r]
	if g == nil {
		g = &gate{level: routeLevel, q: q, route: r}
		g.setBounds(now, Bounds{Limit: r.Limit})
		q.routes[r] = g
	}
	return g
}

// gates yields q's own gate and those of its routes.
func (q *Queue) gates() iter.Seq[*gate] {
	return func(yield func(*gate) bool) {
		for _, g := range q.routes {
			if !yield(g) {
				return
			}
		}
		yield(&q.gate)
	}
}

// findLane returns the gate at which calls of a route wait for a quota, if any do.
func (q *Queue) findLane(l lane) *gate {
	for _, g := range q.lanes[l.credential] {
		if *g.lane == l {
			return g
		}
	}
	return nil
}

// bindLocked sets p's quota gate for a call. One that gets no member must be
// passed to dropLaneLocked.
func (q *Queue) bindLocked(p *path, subject any) {
	if p[quotaLevel] = nil; q.book == nil {
		return
	}
	source := q.set.hooks.Source(subject, p[routeLevel].pattern())
	l := lane{source.Credential, p[routeLevel], q.book.Find(source)}
	if l.quota == nil {
		return
	}
	if p[quotaLevel] = q.findLane(l); p[quotaLevel] == nil {
		p[quotaLevel] = &gate{level: quotaLevel, q: q, lane: new(l)}
		if q.lanes == nil {
			q.lanes = map[uint64][]*gate{}
		}
		q.lanes[l.credential] = append(q.lanes[l.credential], p[quotaLevel])
	}
}

func (q *Queue) dropLaneLocked(g *gate) {
	if g == nil || g.crowd != nil {
		return
	}
	c := g.lane.credential
	if q.lanes[c] = slices.DeleteFunc(q.lanes[c], func(h *gate) bool { return h == g }); len(q.lanes[c]) == 0 {
		delete(q.lanes, c)
	}
}

// rebindLocked returns w's path, after moving w to the quotas that bind it now.
func (q *Queue) rebindLocked(now meter.Time, w *waiter) path {
	p := w.path()
	old := p[quotaLevel]
	if q.bindLocked(&p, w.subject); p[quotaLevel] == old {
		return p
	}
	if old != nil {
		old.unseat(w)
		q.group.Load().refreshLocked(now, old)
	}
	if g := p[quotaLevel]; g != nil {
		g.seat(w)
		g.book(w, true)
	}
	return p
}

// vacatedLocked is told when the last waiter has left one of q's gates.
func (q *Queue) vacatedLocked(now meter.Time, g *gate) {
	switch g.level {
	case quotaLevel:
		q.dropLaneLocked(g)
	case queueLevel:
		q.reviewDue = false
		q.group.Load().alarms.drop(&q.chores)
		if q.remote != nil {
			q.remote.lapseLocked(now)
		}
	default:
	}
}

// refreshLocked looks anew at every gate of q's.
func (q *Queue) refreshLocked(now meter.Time) {
	gr := q.group.Load()
	for credential := range q.lanes {
		q.refreshLanesLocked(now, credential)
	}
	for g := range q.gates() {
		gr.refreshLocked(now, g)
	}
	gr.refreshLocked(now, gr.root)
}

func (q *Queue) refreshLanesLocked(now meter.Time, credential uint64) {
	// Backwards, since a lane that is found empty leaves the list.
	for _, g := range slices.Backward(q.lanes[credential]) {
		q.group.Load().refreshLocked(now, g)
	}
}

// choresLaterLocked has choresLocked run by the given time, if anyone waits then.
func (q *Queue) choresLaterLocked(at meter.Time) {
	if q.gate.waiting() > 0 && (q.chores.place == 0 || at < q.chores.at) {
		q.group.Load().setAlarmLocked(&q.chores, at)
	}
}

func (q *Queue) choresLocked(now meter.Time) {
	if q.remote != nil {
		q.remote.lapseLocked(now)
		q.refreshLocked(now)
	}
	if q.reviewDue {
		q.reviewLocked(now)
	}
}

// refusedLocked counts a refusal, and returns it as the error that users see.
func (q *Queue) refusedLocked(why *Refusal) error {
	q.counts.refused(why.Reason)
	return q.set.hooks.Refusal(why)
}
