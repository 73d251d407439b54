package queue

import (
	"context"
	"time"

	"github.com/sluice/sluice/internal/concurrency"
	"github.com/sluice/sluice/internal/hold"
	"github.com/sluice/sluice/internal/meter"
	"github.com/sluice/sluice/internal/outage"
	"github.com/sluice/sluice/internal/pace"
	"github.com/sluice/sluice/internal/quota"
	"github.com/sluice/sluice/internal/scope"
	"github.com/sluice/sluice/internal/storeclient"
)

// A guess is something learned from answers, and it holds only the calls of its scope.
// The calls that the same guesses hold wait at a gate of their own, out of the others'
// way. That gate exists while any call waits there.

// longestUntested is the longest that a guess may hold a call before it is tested.
const longestUntested = 90 * time.Second

// A guessKey names the guesses that hold a call, and so its gate. The zero guessKey
// means that none does.
type guessKey struct {
	// door is set while a breaker holds the call. The rest is then zero.
	door *hold.Door
	// outage is set while a circuit breaker holds the call. The rest is then zero.
	outage outage.Door
	// ramp is set if the ramp holds the call, and nothing else does.
	ramp bool

	pace        *pace.Pace
	quota       *quota.Binding
	concurrency *concurrency.Limit
	shared      *storeclient.Scope // set if a store holds the whole fleet to the pace or the quota
	route       *gate              // so that a call that waits for a slow route does not hold up the rest
}

// identify returns a call's identity. On a host with keys, the key is the credential.
// A billed call is never repeated, and so makes a poor test. identify needs no lock.
func (q *hostQueue) identify(request any, route *Route) Identity {
	id := q.engine.identify(request, route.name(), q.key != "")
	if q.key != "" {
		id.Credential = 0
	}
	id.Safe = id.Safe && (route == nil || !route.Billed)
	return id
}

// identify sets the identity of the call's attempt, unless that is known. It needs no lock.
func (c *Call) identify() {
	if a := &c.attempt; !a.identified {
		a.id, a.identified = c.queue.identify(c.Request, c.route), true
	}
}

// identifyInFull is identify with what matters only once a downstream has objected. It needs no lock.
func (c *Call) identifyInFull(ctx context.Context) {
	c.identify()
	id := &c.attempt.id
	c.queue.addFingerprint(id, c.Request)
	id.isBrief = c.policy.isBrief(c.opts, c.patience(ctx), c.queue.engine.deadline(ctx)-c.arrival)
}

// hasObjections reports whether q remembers any throttle or failure.
func (q *hostQueue) hasObjections() bool { return q.throttles != nil || q.health != nil }

// addFingerprint completes a request's identity, unless that has been done. It needs no lock.
func (q *hostQueue) addFingerprint(id *Identity, request any) {
	if !id.fingerprinted && q.engine.fingerprint != nil {
		id.fingerprint, id.fingerprinted = q.engine.fingerprint(request), true
	}
}

// An identifiedRequest is a waiter's request once its identity has been needed. Dispatch
// asks for that each time that it looks at the waiter.
type identifiedRequest struct {
	request any
	route   *Route // under which it has this identity
	id      Identity
}

// identity returns the identity of w, whose path is p.
func (w *waiter) identity(p *path) Identity {
	known, ok := w.request.(*identifiedRequest)
	if !ok || known.route != p.route() {
		request := w.protocolRequest()
		known = &identifiedRequest{request, p.route(), p.queue().identify(request, p.route())}
		w.request = known
	}
	if q := p.queue(); q.hasObjections() {
		q.addFingerprint(&known.id, known.request)
		known.id.isBrief = w.isBrief(q)
	}
	return known.id
}

// protocolRequest returns the Request of w's call.
func (w *waiter) protocolRequest() any {
	if known, ok := w.request.(*identifiedRequest); ok {
		return known.request
	}
	return w.request
}

// whole returns a call's scopes, whatever its fingerprint or parent. Outages and overload go by it: an item that
// always fails, among others that pass, is no outage, and to hold its calls would only block their workers.
func (id Identity) whole() scope.Call {
	return scope.Call{Credential: id.Credential, Endpoint: id.Endpoint, Resource: id.Resource, Family: id.Family, Brief: id.isBrief}
}

// hasGuesses reports whether q has learned anything that could hold a call.
func (q *hostQueue) hasGuesses() bool {
	return q.quotas != nil || q.throttles != nil || q.health != nil || q.overload != nil
}

// guessesOn returns the guesses that hold a call that has to leave by the given time.
func (q *hostQueue) guessesOn(now, leaveBy meter.Time, id Identity, h outage.History, route *gate) (key guessKey) {
	if q.health != nil {
		key.outage = q.health.Find(now, outage.Call{Call: id.whole(), Fingerprint: id.fingerprint, Safe: id.Safe, History: h, TimeLeft: leaveBy - now})
		if key.outage.IsSet() {
			return key
		}
	}
	if q.throttles != nil {
		key.door = q.findDoor(now, leaveBy, id)
		if key.door != nil {
			return key
		}
	}
	return q.limitsOn(now, leaveBy, id, route)
}

// limitsOn is guessesOn for a call that no breaker holds.
func (q *hostQueue) limitsOn(now, leaveBy meter.Time, id Identity, route *gate) (key guessKey) {
	if t := q.throttles; t != nil && !q.setsPaceAside(now, id) {
		key.pace = t.paces.Find(now, q.scopes(id))
	}
	if key.pace.IsUntested() && q.store.mightRefuse(now, leaveBy, q.scopes(id), key.pace) {
		key.pace = nil
	}
	if q.quotas != nil {
		key.quota = q.quotas.Find(sourceOf(id))
	}
	key.concurrency = q.concurrencyLimit(now, leaveBy, id)
	if key != (guessKey{}) {
		key.shared, key.route = q.sharedScope(q.scopes(id), key), route
	}
	return key
}

// guessReadyAt is gate.readyAt for a gate of guesses.
func (q *hostQueue) guessReadyAt(now meter.Time, k *guessKey, ask *query) (meter.Time, cause) {
	if k.ramp {
		return q.rampReadyAt(now, ask)
	}
	if k.outage.IsSet() {
		return outageReadyAt(now, k.outage, ask)
	}
	if k.door != nil {
		return k.door.ReadyAt(now, ask.forecast), byPause
	}
	// An open gate names one of its own guesses too, for the calls that still wait in its line.
	at, by := now, byConcurrency
	if k.pace != nil {
		at, by = k.pace.ReadyAt(now, ask.ahead.Cost), byPace
	}
	if k.quota != nil {
		if fits := quotaReadyAt(now, k.quota, ask); fits >= at {
			at, by = fits, byQuota
		}
	}
	if k.concurrency != nil && !ask.forecast {
		if free := k.concurrency.ReadyAt(now, int(ask.callsAhead)); free > at {
			at, by = free, byConcurrency
		}
	}
	return at, by
}

// servedAt returns when a call last got through under one of the guesses.
func (k *guessKey) servedAt() (at meter.Time) {
	if k.door != nil {
		at = k.door.MovedAt()
	}
	if k.pace != nil {
		at = k.pace.PassedAt()
	}
	if k.quota != nil {
		at = max(at, k.quota.LastSent())
	}
	return at
}

// weigh returns how much of what the guesses allow c takes, or 0 if they count only calls.
func (k *guessKey) weigh(c meter.Charge) float64 {
	if k.quota == nil {
		return 0
	}
	return k.quota.Weight(c)
}

// A width is a scope.Width plus one, or zero if a call is not held by a guess.
type width uint8

func (w width) String() string {
	if w == 0 {
		return ""
	}
	return scope.Width(w - 1).String()
}

// widthOf says how wide the guess is that holds a call at g, which may be nil, for the given cause.
func (g *gate) widthOf(by cause) width {
	switch {
	case g == nil || g.guesses == nil:
	case g.guesses.outage.IsSet():
		return width(g.guesses.outage.Width() + 1)
	case g.guesses.door != nil:
		return width(g.guesses.door.Width() + 1)
	case by == byPace && g.guesses.pace != nil:
		return width(g.guesses.pace.Width() + 1)
	case by == byConcurrency && g.queue.overload != nil:
		return width(g.queue.overload.Width() + 1)
	case by == byQuota:
		return width(quotaWidth(g.guesses.quota) + 1)
	}
	return 0
}

// addGuessGate sets p's gate of guesses for w. A gate that then gets no waiter must be
// passed to dropGuessGate.
func (q *hostQueue) addGuessGate(now meter.Time, w *waiter, p *path) {
	p[guessLevel] = nil
	var key guessKey
	if q.hasGuesses() {
		key = q.guessesOn(now, w.aimsFor(now, p), w.identity(p), w.historyAt(now), p[routeLevel])
	}
	key.ramp = key == guessKey{} && q.takesRamp(now, w, p)
	if key == (guessKey{}) {
		return
	}
	if q.guessGates[key] == nil {
		if q.guessGates == nil {
			q.guessGates = map[guessKey]*gate{}
		}
		q.guessGates[key] = q.newGuessGate(key)
	}
	p[guessLevel] = q.guessGates[key]
}

func (q *hostQueue) newGuessGate(key guessKey) *gate {
	return &gate{level: guessLevel, queue: q, guesses: &key, scope: key.shared}
}

// dropGuessGate forgets g, which may be nil, unless calls wait there.
func (q *hostQueue) dropGuessGate(g *gate) {
	if g == nil || g.waits != nil {
		return
	}
	delete(q.guessGates, *g.guesses)
	if len(q.guessGates) == 0 {
		q.guessGates = nil
	}
}

// currentPath returns w's path, after moving w to the guesses that hold it now.
func (q *hostQueue) currentPath(now meter.Time, w *waiter) path {
	p := w.path()
	old := p[guessLevel]
	q.addGuessGate(now, w, &p)
	if p[guessLevel] == old {
		return p
	}
	if old != nil {
		old.leave(w)
	}
	if g := p[guessLevel]; g != nil {
		g.join(q.group.Load(), w, true)
	}
	if p[guessLevel].downSince() != meter.Never {
		q.group.Load().setExpiry(now, w, &p) // an outage can shorten a wait
	}
	return p
}

// blameGuesses tells the guesses of g, which may be nil, that a call there was refused.
func (g *gate) blameGuesses() {
	if g == nil {
		return
	}
	g.guesses.outage.Refused(g.queue.markOutageDoor)
	if g.guesses.pace != nil {
		g.guesses.pace.Refused()
	}
}

func (q *hostQueue) markDoor(d *hold.Door) { q.guessGates[guessKey{door: d}].mark() }

// markGuessGates marks the gates that an answer to a may have opened sooner. Among many
// gates it marks only a's own, and the others find out at their alarms.
func (q *hostQueue) markGuessGates(now meter.Time, a *attempt) {
	const few = 16
	if len(q.guessGates) > few {
		q.guessGates[q.guessesOn(now, meter.Never, a.id, a.history, a.route)].mark()
		return
	}
	for _, g := range q.guessGates {
		g.mark()
	}
}

// tellGuesses records a departure with the guesses.
func (q *hostQueue) tellGuesses(now, since meter.Time, a *attempt) {
	a.watched, a.identified = true, true
	if q.quotas != nil {
		q.tellQuotas(now, a)
	}
	if q.health != nil {
		q.tellHealth(now, a)
	}
	if q.overload != nil {
		a.slot = q.overload.Sent(now, a.id.whole())
	}
	if t := q.throttles; t != nil {
		a.isTest = t.holds.Sent(now, q.scopes(a.id), q.markDoor) || a.isTest
		if !q.setsPaceAside(now, a.id) {
			a.paceStamp = q.paceSent(now, since, q.scopes(a.id), a.charge.Cost)
		}
	}
}
