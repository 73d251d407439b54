package queue

import (
	"github.com/sluice/sluice/internal/meter"
)

// A host's Overall limit has a hostQueue of its own, which no call belongs to. Its gate
// is on the path of the calls of all the host's keys, whose queues are therefore in the
// shared group. It lasts for as long as any of those queues does.

// overallGate returns the gate of q's host's Overall limit, or nil.
func (q *hostQueue) overallGate() *gate {
	if q.overall == nil {
		return nil
	}
	return &q.overall.gate
}

// setOverall puts q, in which nobody waits, under the Overall limit of p, or under none.
// It needs e.mu. It also needs the shared group's lock, unless q is new: only an Update
// changes a limit that other queues use.
func (e *Engine) setOverall(now meter.Time, q *hostQueue, p *Policy) {
	former := q.overall
	q.overall = nil
	if limit := meter.Unbox(p.Overall); !limit.IsZero() {
		q.overall = e.overallOf(q.name)
		q.overall.keys++
		if q.overall.policy != p {
			q.overall.setOverallPolicy(now, p, limit)
		}
	}
	if former != nil && former != q.overall && former.store != nil {
		former.store.forgetWaiters()
	}
	e.leaveOverall(former)
}

func (e *Engine) overallOf(name string) *hostQueue {
	if e.overalls[name] == nil {
		e.overalls[name] = e.newOverall(name)
	}
	return e.overalls[name]
}

func (e *Engine) newOverall(name string) *hostQueue {
	o := &hostQueue{engine: e, name: name}
	o.gate.level, o.gate.queue, o.upkeep.queue = overallLevel, o, o
	o.group.Store(&e.shared)
	if e.link != nil {
		o.store = newStoreSide(o)
	}
	return o
}

func (q *hostQueue) setOverallPolicy(now meter.Time, p *Policy, limit meter.Limit) {
	q.policy = p
	q.gate.configure(now, limit, &Policy{})
	if q.store != nil {
		q.store.setKey()
	}
}

// leaveOverall notes that a queue no longer uses o, which may be nil. It needs e.mu.
func (e *Engine) leaveOverall(o *hostQueue) {
	if o == nil {
		return
	}
	o.keys--
	if o.keys == 0 {
		delete(e.overalls, o.name)
	}
}

// overallQueue returns the queue of the Overall limit whose gate an attempt was charged at. That
// is nil if there was none, or if an Update has since taken q from under it.
func (q *hostQueue) overallQueue(charged *gate) *hostQueue {
	if charged == nil || charged != q.overallGate() {
		return nil
	}
	return q.overall
}
