package queue

import (
	"context"
	"crypto/rand"
	"fmt"
	"maps"
	"net"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/sluice/sluice/internal/meter"
)

// This file has the pauses that a program orders. They are facts, so MaxPause does not
// shorten them and no call tests them. store_pause.go shares them.

// A manualPause is the last order for one host. To resume is to pause for no time.
type manualPause struct {
	id    string // tells it from every other order, in any process
	until meter.Time
	// keepUntil is when it stops mattering. With a store that is after until, since a
	// process may still have to hear that some earlier pause is off.
	keepUntil meter.Time

	// The rest matters only with a store.
	stamp     int64      // when it was given, in microseconds by the store's clock; the latest order stands
	givenAt   meter.Time // the same by this process's clock, while it is unstamped
	unstamped bool       // the store has not answered since, so stamp is only a lower bound
	awaited   bool       // its Pause or Resume has yet to return, so no other order counts as later
	unsent    bool       // the store has yet to get it
}

// manualPauses holds an engine's orders, by host. Each queue has a copy of when its own ends.
type manualPauses struct {
	mu     sync.Mutex // taken after any group's
	byHost map[string]manualPause
	watch  pauseWatch
}

// wholeHost returns a host's name without its port, if it has one.
func wholeHost(name string) string {
	if !strings.Contains(name, ":") {
		return name
	}
	host, _, err := net.SplitHostPort(name)
	if err != nil {
		return name
	}
	return host
}

// covers reports whether an order for host applies to the queues called name.
func covers(host, name string) bool { return host == name || host == wholeHost(name) }

// destinationOf returns a destination that leads to the queues called name.
func destinationOf(scheme, name string) Destination {
	if name == wholeHost(name) && strings.Contains(name, ":") {
		name = "[" + name + "]" // an IPv6 address
	}
	return Destination{Scheme: scheme, Host: name}
}

// until returns when the pause of the queues called name ends. It may be in the past.
func (p *manualPauses) until(name string) meter.Time {
	p.mu.Lock()
	defer p.mu.Unlock()
	if len(p.byHost) == 0 {
		return 0
	}
	return max(p.byHost[name].until, p.byHost[wholeHost(name)].until)
}

// inForce returns the hosts that are paused.
func (p *manualPauses) inForce(now meter.Time) (hosts []string) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for host, order := range p.byHost {
		if order.until > now {
			hosts = append(hosts, host)
		}
	}
	return hosts
}

// forget drops the orders that no longer matter. It needs p.mu.
func (p *manualPauses) forget(now meter.Time) {
	maps.DeleteFunc(p.byHost, func(_ string, order manualPause) bool { return order.keepUntil <= now && !order.unsent })
}

// Pause is as for transport.Transport.Pause. It applies to the queues of the destination's
// name, and to those that have that name and a port.
func (e *Engine) Pause(ctx context.Context, to Destination, d time.Duration) error {
	host, policy := e.hostOf(to)
	if d <= 0 {
		return fmt.Errorf("sluice: the pause of %s is %v; make it positive, or call Resume to end one", host, d)
	}
	if err := e.checkKnown(host, policy); err != nil {
		return err
	}
	return e.order(ctx, []string{host}, min(d, meter.Far))
}

// Resume is as for transport.Transport.Resume.
func (e *Engine) Resume(ctx context.Context, to Destination) error {
	host, policy := e.hostOf(to)
	_ = e.sharePauses(ctx) // to learn what there is to resume; if the store is down, order says so
	hosts := e.pauses.inForce(e.now())
	if whole := wholeHost(host); whole != host && slices.Contains(hosts, whole) {
		return fmt.Errorf("sluice: all ports of %s are paused together; resume it without a port", whole)
	}
	hosts = slices.DeleteFunc(hosts, func(name string) bool { return !covers(host, name) })
	if len(hosts) > 0 {
		return e.order(ctx, hosts, 0)
	}
	if err := e.checkKnown(host, policy); err != nil {
		return err
	}
	return e.order(ctx, []string{host}, 0) // it may have a pause that this process has not heard of
}

// hostOf returns the name under which to pause a destination. With no port that is the whole
// host, even if the default port has settings of its own.
func (e *Engine) hostOf(to Destination) (string, *Policy) {
	name, policy := e.settings.Load().Resolve(to)
	if wholeHost(to.Host) == to.Host {
		name = wholeHost(name)
	}
	return name, policy
}

// checkKnown returns an error for a host that may be a slip of the finger. To pause that
// would stop nothing, while its caller believed otherwise.
func (e *Engine) checkKnown(host string, policy *Policy) error {
	isCovered := func(name string) bool { return covers(host, name) }
	known := !policy.Fallback || slices.ContainsFunc(e.pauses.inForce(e.now()), isCovered) ||
		slices.ContainsFunc(e.settings.Load().Named, func(p *Policy) bool { return isCovered(p.Pattern) })
	if !known {
		e.eachQueue(func(q *hostQueue, _ *group, _ meter.Time) { known = known || isCovered(q.name) })
	}
	if !known {
		return fmt.Errorf("sluice: no key of Hosts matches %s, and no call has gone there; check the spelling, or add it to Hosts", host)
	}
	return nil
}

// order pauses hosts for d, here at once and then in the store.
func (e *Engine) order(ctx context.Context, hosts []string, d time.Duration) error {
	p, id := &e.pauses, rand.Text()
	p.mu.Lock()
	now := e.now()
	p.forget(now)
	for _, host := range hosts {
		order := manualPause{id: id, until: now + d, keepUntil: now + d}
		if e.link != nil {
			order.replace(now, p.byHost[host])
		}
		p.byHost[host] = order
	}
	p.mu.Unlock()
	e.applyPauses()

	err := e.sharePauses(ctx)
	unsent := p.stopAwaiting(id, hosts)
	if e.onEvent != nil {
		for _, host := range hosts {
			e.onEvent(ctx, e.pauseEvent(host, d))
		}
	}
	if err != nil && unsent {
		return fmt.Errorf("sluice: only this process has obeyed so far, and it will keep trying to tell the others: %w: %w", ErrStore, err)
	}
	return nil
}

func (e *Engine) patternOf(host string) string {
	_, policy := e.settings.Load().Resolve(destinationOf("", host))
	return policy.Pattern
}

func (e *Engine) pauseEvent(host string, left time.Duration) Event {
	event := Event{Kind: EventResumed, Host: host, Pattern: e.patternOf(host)}
	if left > 0 {
		event.Kind, event.Wait = EventPaused, left
	}
	return event
}

// applyPauses brings every queue up to date with the orders.
func (e *Engine) applyPauses() {
	e.eachQueue(func(q *hostQueue, _ *group, now meter.Time) {
		before := q.gate.stoppedUntil
		q.gate.stoppedUntil = e.pauses.until(q.name)
		if q.gate.stoppedUntil == before || q.gate.waiting() == 0 {
			return
		}
		q.markAll()
		if q.gate.stoppedUntil > before {
			q.review(now)
		}
	})
}
