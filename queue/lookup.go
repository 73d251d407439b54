package queue

import (
	"cmp"
	"context"
	"errors"
	"strconv"
	"strings"
	"sync/atomic"

	"github.com/sluice/sluice/internal/meter"
)

// A queueID is a host's name, and a key.
type queueID struct{ name, key string }

// mapKey returns id as Engine.queues has it. A string hashes much faster than a struct.
func (id queueID) mapKey() any {
	if id.key == "" {
		return id.name
	}
	return id
}

// A shortcut leads from a destination to its policy, and to the queue of one key. Most
// programs call a few hosts, and are spared parsing and hashing their names.
type shortcut struct {
	to     Destination
	id     queueID
	policy *Policy
	queue  *hostQueue
}

func (s *settings) shortcutSlot(host string) *atomic.Pointer[shortcut] {
	n := len(host)
	if n > 0 {
		n += int(host[0]) + 3*int(host[n/2]) + 5*int(host[n-1])
	}
	return &s.shortcuts[n%len(s.shortcuts)]
}

// findQueue works out a call's policy, route, units and queue.
func (e *Engine) findQueue(ctx context.Context, c *Call) (err error) {
	s := e.settings.Load()
	slot := s.shortcutSlot(c.To.Host)
	known := slot.Load()
	if known != nil && known.queue.evicted.Load() {
		known = nil
	}
	var id queueID
	hit := known != nil && known.to == c.To
	if hit {
		id.name, c.policy = known.id.name, known.policy
	} else {
		id.name, c.policy = s.Resolve(c.To)
	}

	c.host, id.key = id.name, c.describe()
	if hit && id.key == known.id.key {
		c.queue = known.queue
		return nil
	}
	c.queue = e.find(id)
	if c.queue == nil {
		c.queue, err = e.openOrReport(ctx, c.To, id.key)
	}
	// The first host to come keeps a slot. Hosts that shared one would allocate on every call.
	if err == nil && known == nil {
		made := &shortcut{to: c.To.clone(), queue: c.queue}
		made.id.name, made.policy = s.Resolve(made.to)
		made.id.key = c.queue.key
		slot.Store(made)
	}
	return err
}

// isAstray reports whether an Update has split the call's host by port, and has left the
// call's queue to another port. It needs that queue's lock.
func (c *Call) isAstray() bool {
	q := c.queue
	return (c.policy != q.policy || c.host != q.name) && !q.serves(c.To)
}

// serves reports whether q is the queue of a destination, under the latest settings.
func (q *hostQueue) serves(to Destination) bool {
	name, _ := q.engine.settings.Load().Resolve(to)
	return name == q.name
}

// describe works out a call's route and units under its policy, and returns its key. It
// runs users' code.
func (c *Call) describe() (key string) {
	c.route = c.policy.match(c.Request)
	request := c.Request
	if c.policy.Share != nil {
		request = c.policy.Share(request)
	}
	if c.policy.Estimate != nil {
		c.opts = c.opts.withEstimate(c.policy.Estimate(request))
	}
	return c.policy.keyOf(request, c.opts)
}

// clone returns a copy to keep. The original may be a slice of a long URL.
func (d Destination) clone() Destination {
	return Destination{strings.Clone(d.Scheme), strings.Clone(d.Host)}
}

// find returns a queue, or nil. It takes no lock.
func (e *Engine) find(id queueID) *hostQueue {
	found, _ := e.queues.Load(id.mapKey())
	q, _ := found.(*hostQueue)
	return q
}

// openOrReport is open for a call. It reports a refusal as an event.
func (e *Engine) openOrReport(ctx context.Context, to Destination, key string) (*hostQueue, error) {
	q, err := e.open(to, key, false)
	if e.onEvent != nil && (errors.Is(err, ErrFull) || errors.Is(err, ErrClosed)) {
		name, p := e.settings.Load().Resolve(to)
		e.onEvent(ctx, Event{Kind: EventRefused, Host: name, Pattern: p.Pattern, Priority: Priority(optionsOf(ctx).priority), Err: err})
	}
	return q, err
}

// open returns the queue for a destination and key, and makes it if need be. With
// force it goes past MaxQueues.
func (e *Engine) open(to Destination, key string, force bool) (*hostQueue, error) {
	to = to.clone()
	for {
		s := e.settings.Load()
		name, p := s.Resolve(to)
		limit, err := p.limitFor(key, e.link != nil)
		err = cmp.Or(err, s.Total.checkPrepared(false))
		if err != nil {
			return nil, err
		}
		e.mu.Lock()
		if e.settings.Load() != s { // an Update came while users' code ran
			e.mu.Unlock()
			continue
		}
		defer e.mu.Unlock()
		if q := e.find(queueID{name, key}); q != nil {
			return q, nil
		}
		q := &hostQueue{engine: e, to: to, name: name, key: strings.Clone(key)}
		if err := e.add(q, p, limit, force); err != nil {
			return nil, err
		}
		return q, nil
	}
}

// add sets up a new queue, if there is room for it. It needs e.mu.
func (e *Engine) add(q *hostQueue, p *Policy, limit meter.Limit, force bool) error {
	now := e.now()
	why := e.roomFor(now, q, p, limit)
	if why != nil && !force {
		counts := e.evicted[p.Pattern]
		counts.countRefusal(why)
		e.evicted[p.Pattern] = counts
		return why
	}
	e.setOverall(now, q, p)
	q.setUp(now, p, limit)
	e.enrol(q, p, limit)
	e.all.Put(q)
	e.queues.Store(queueID{q.name, q.key}.mapKey(), q)
	return nil
}

// roomFor evicts idle queues, and returns the refusal if there is still no room for q. It needs e.mu.
func (e *Engine) roomFor(now meter.Time, q *hostQueue, p *Policy, limit meter.Limit) *Error {
	most := e.settings.Load().MaxQueues
	e.evictIdle(now, most)
	switch {
	case e.bounded < most || !q.countsAgainstMax(p, limit):
		return nil
	case e.closed.Load():
		return &Error{Reason: ErrClosed, Host: q.name, Setting: SettingShutdown}
	}
	return &Error{
		Reason: ErrFull, Host: q.name, Setting: SettingMaxQueues, Value: strconv.Itoa(most),
		RetryAfter: e.evictable.First().idleAt - now,
	}
}

// setUp readies a new queue, whose Overall limit is set. It needs e.mu, and tells nothing else of q.
func (q *hostQueue) setUp(now meter.Time, p *Policy, limit meter.Limit) {
	q.own = group{engine: q.engine, timerAt: meter.Never}
	q.gate.level, q.gate.queue, q.upkeep.queue, q.lastSent = queueLevel, q, q, now
	if q.engine.link != nil {
		q.store = newStoreSide(q)
	}
	q.joinGroup()
	q.setPolicy(now, p, limit)
}
