// Package concurrency learns how many calls a downstream can serve at once, so that the
// rest wait in the client and not at the downstream. It has no lock, timer or clock.
//
// Only losses start a limit, since a slow downstream is often a healthy one. Outcomes are
// judged in rounds, for each endpoint and for the host. A lossy round that is also slow
// shows a backlog: calls then go one by one until that has drained, and after it at the
// concurrency that the [Baseline] shows. A lossy round at the usual speed shows a downstream
// that rejects what it has no room for, and the limit is a little under what succeeded.
// If the next round is about as lossy, the cut is undone and that share counts as usual. No limit
// is tried if calls were rejected while few were in flight, since that shows a limit on the rate.
//
// Timeouts are no losses while other calls are answered well within the same time: see [tail].
// A cut for a backlog is undone as soon as such a call passes, or once the first calls
// under the limit have proved no quicker. Successes that go round a backlog do not count: see [shortcuts].
//
// A limit grows while calls fill it and latency stays at its base. Latency lowers it only
// through a probe, which is a round at a lower limit that measures the base afresh. The
// limit lapses when no call has filled it for a while.
//
// A host has one limit, because endpoints that lose calls together mostly share their
// workers. It covers the endpoints that have been losing calls, and no others.
package concurrency

import (
	"cmp"
	"time"

	"github.com/sluice/sluice/internal/meter"
	"github.com/sluice/sluice/internal/scope"
)

// A Result is what an attempt says about the downstream's load.
type Result uint8

// The results. Failed and TimedOut are losses.
const (
	Succeeded Result = iota
	Failed
	TimedOut  // The caller hung up well past the usual latency.
	Abandoned // The caller hung up sooner than that.
	Ignored   // The attempt was throttled, or was not sent after all.
)

// HungUp returns the result of an attempt whose caller hung up after so long. hadDeadline
// says that a deadline ended it.
func (b *Baseline) HungUp(took time.Duration, hadDeadline bool) Result {
	if took > b.base*3/2 && (b.samples > 0 || hadDeadline) {
		return TimedOut
	}
	return Abandoned
}

// IsLoss reports whether r may be a sign of overload.
func (r Result) IsLoss() bool { return r == Failed || r == TimedOut }

// An Outcome is how one attempt ended.
type Outcome struct {
	Call   scope.Call
	SentAt meter.Time
	Result Result
	Slot   *Limit // what Controller.Sent returned
	// InFlight counts the calls that were in flight as it left, itself included.
	InFlight int
}

const (
	forgetAfter = time.Minute      // with no loss
	keptFor     = 10 * time.Minute // an endpoint with no calls
	usualMemory = 16               // rounds
	shareMemory = 8                // outcomes over which an endpoint's share of losses is taken
	// mostShare is the share of losses from which an endpoint comes under a limit that is in force.
	mostShare = 0.5
	blindSize = 4 // the first limit for a downstream that has never answered
)

// A Controller learns the limit for one host. The zero Controller has seen no loss.
type Controller struct {
	limit *Limit // nil while there is none
	// isWide means that the losses came from many endpoints, so the limit also covers those
	// of which nothing is known.
	isWide bool

	endpoints scope.Table[*endpoint]
	host      evidence
	spread    scope.Spread // of the losses in the host's round

	usual     float64 // the share of losses that load does not explain
	scattered float64 // the share in the last lossy round that was not put down to load
	hasUndone bool    // a cut has proved useless
	// failedAmong is the fewest calls in flight among which one has failed since the last verdict, or zero.
	failedAmong int
	expires     meter.Time
}

// evidence is what may start a limit, for one endpoint or for the whole host.
type evidence struct {
	round round // while there is no limit
	tail  tail
}

// An endpoint is what is known of the calls to one.
type endpoint struct {
	evidence
	shortcuts shortcuts
	share     float64
	outcomes  int
	seenAt    meter.Time
	// The endpoint is known to be under one limit, or free of it. It is neither for any other.
	under, freeOf *Limit
}

func (e *endpoint) Expires() meter.Time { return e.seenAt + keptFor }

// isKnown reports whether the endpoint, which may be nil, has had enough calls to speak for itself.
func (e *endpoint) isKnown() bool { return e != nil && e.outcomes == shareMemory }

// Expires returns the time from which c says nothing, and may be forgotten.
func (c *Controller) Expires() meter.Time {
	if c.limit != nil {
		return max(c.expires, c.limit.lapsesAt())
	}
	return c.expires
}

// Limit returns the limit that is in force, or nil.
func (c *Controller) Limit(now meter.Time) *Limit {
	if c.limit == nil || now >= c.limit.lapsesAt() {
		return nil
	}
	return c.limit
}

// Width returns how wide the limit is.
func (c *Controller) Width() scope.Width {
	if c.isWide {
		return scope.AnyEverything
	}
	return scope.AnyEndpoint
}

// Find returns the limit that covers a call, or nil.
func (c *Controller) Find(now meter.Time, call scope.Call) *Limit {
	l := c.Limit(now)
	if l == nil || !c.covers(c.endpoints.Get(now, call.Key(scope.AnyEndpoint))) {
		return nil
	}
	return l
}

func (c *Controller) covers(e *endpoint) bool {
	if e == nil {
		return c.isWide
	}
	return e.under == c.limit || c.isWide && e.freeOf != c.limit
}

// Explains reports whether a limit covers a call, and every cut so far has helped.
func (c *Controller) Explains(now meter.Time, call scope.Call) bool {
	return !c.hasUndone && c.Find(now, call) != nil
}

// AllowsRetry reports whether a retry of a call cannot add to an overload. That is so if a limit
// covers the call or is about to be tried, or if many calls pass and load does not explain the rest.
func (c *Controller) AllowsRetry(now meter.Time, call scope.Call) bool {
	if c.Limit(now) != nil {
		return c.Find(now, call) != nil
	}
	const several = 6
	e := c.endpoints.Get(now, call.Key(scope.AnyEndpoint))
	isLossy := func(r *round) bool { return r.losses() >= several && r.share() > lossyShare }
	if c.scattered > 0 {
		return c.scattered < collapsedShare
	}
	return isLossy(&c.host.round) || e != nil && isLossy(&e.round)
}

// ExpectsTimeout reports whether it is usual, and so no sign of trouble, for a call that left at
// the given time to time out.
func (c *Controller) ExpectsTimeout(now, sentAt meter.Time, call scope.Call) bool {
	e := c.endpoints.Get(now, call.Key(scope.AnyEndpoint))
	return e != nil && e.tail.expects(sentAt) || !e.isKnown() && c.host.tail.expects(sentAt)
}

// IsEmptyPoll reports whether a call that has failed after so long is likely to be a long poll that had nothing to tell.
func (c *Controller) IsEmptyPoll(now meter.Time, took time.Duration, call scope.Call) bool {
	e := c.endpoints.Get(now, call.Key(scope.AnyEndpoint))
	return e != nil && took >= shortestPoll && e.tail.isPolling()
}

// Sent records that a call leaves, and returns the limit in which it takes a slot, or nil.
func (c *Controller) Sent(now meter.Time, call scope.Call) *Limit {
	l := c.Find(now, call)
	if l != nil {
		l.take(now)
	}
	return l
}

// Answered takes an attempt's outcome. It reports whether losses have set or lowered the
// limit, or the limit has been lifted.
func (c *Controller) Answered(now meter.Time, o Outcome, b *Baseline) (changed bool) {
	if o.Slot != nil {
		o.Slot.free(now, &o)
	}
	if c.limit != nil && (c.Limit(now) == nil || c.limit.size == 0) {
		c.lift(now)
		changed = true
	}
	if o.Result != Succeeded && !o.Result.IsLoss() {
		return changed
	}
	if o.Result.IsLoss() {
		c.expires = max(c.expires, now+max(forgetAfter, 4*(now-o.SentAt)))
	}
	if c.isShortcut(now, &o, b) {
		return changed
	}
	e := c.record(now, &o)
	own, host := e.hear(now, &o, b), nothingNew
	// The successes of a healthy endpoint say nothing about the timeouts of the others.
	if o.Result != Succeeded || !e.isKnown() || e.share > hardlyAny {
		host = c.host.hear(now, &o, b)
	}
	if c.limit == nil {
		return c.watch(now, &o, e, b, own, host) || changed
	}
	if e.share > max(mostShare, c.usual) {
		e.under = c.limit
	}
	if !c.covers(e) {
		return false
	}
	isDisproved := (own == quickSuccess || host == quickSuccess && !e.isKnown()) && c.limit.hadNoBacklog(&o)
	if isDisproved || c.limit.isForTimeouts && e.tail.isPolling() {
		c.lift(now)
		return true
	}
	found := c.limit.answered(now, &o, c.usual)
	if found == useless {
		c.acceptLosses(now, b)
	}
	if c.limit.size == 0 {
		c.lift(now)
		return true
	}
	return found != nothing
}

// isShortcut reports whether an outcome is a success that says nothing of the backlog, because it has gone round that.
func (c *Controller) isShortcut(now meter.Time, o *Outcome, b *Baseline) bool {
	e := c.endpoints.Get(now, o.Call.Key(scope.AnyEndpoint))
	switch {
	case e == nil:
		return false
	case c.limit == nil || c.limit.IsDraining() && o.Slot == nil:
		return e.shortcuts.add(now, o, b, e.tail.timeout)
	}
	return o.Result == Succeeded && e.shortcuts.isLike(now-o.SentAt) && c.limit.skipTest(now, o)
}

// acceptLosses has the losses that the last cut failed to end count as usual.
func (c *Controller) acceptLosses(now meter.Time, b *Baseline) {
	c.hasUndone = true
	if !c.limit.isForTimeouts {
		c.usual, c.scattered = max(c.usual, c.limit.shareBefore), c.limit.shareBefore
		b.accept(c.limit.waitBefore)
		return
	}
	c.host.tail.accept()
	for e := range c.endpoints.All(now) {
		if c.covers(e) {
			e.tail.accept()
		}
	}
}

// news is what an outcome means to a tail.
type news uint8

const (
	nothingNew news = iota
	usualTimeout
	quickSuccess
)

// hear gives an outcome to the tail. A quick success clears the timeouts that came before it.
func (e *evidence) hear(now meter.Time, o *Outcome, b *Baseline) news {
	// A failure that took long is a timeout too, such as a gateway's.
	isLate := o.Result == TimedOut || o.Result == Failed && b.samples > 0 && now-o.SentAt > min(slowFactor*b.base, shortestPoll)
	if isLate && e.tail.timedOut(now, o.SentAt) {
		return usualTimeout
	}
	if o.Result != Succeeded || !e.tail.passed(now, o) {
		return nothingNew
	}
	if e.round.isMostlyLate(b.base) {
		e.round = round{}
	}
	return quickSuccess
}

// record adds an outcome to its endpoint's share of losses.
func (c *Controller) record(now meter.Time, o *Outcome) *endpoint {
	key := o.Call.Key(scope.AnyEndpoint)
	e := c.endpoints.Get(now, key)
	if e == nil {
		e = &endpoint{seenAt: now}
		c.endpoints.Put(now, key, e)
	}
	lost := 0.0
	if o.Result.IsLoss() {
		lost = 1
	}
	e.seenAt, e.outcomes = now, min(e.outcomes+1, shareMemory)
	e.share += (lost - e.share) / float64(e.outcomes)
	return e
}

func (c *Controller) lift(now meter.Time) {
	c.limit.size = 0 // for the calls that wait for it
	c.limit, c.host.round, c.spread = nil, round{}, scope.Spread{}
	for e := range c.endpoints.All(now) {
		e.round = round{}
	}
}

// watch takes an outcome while there is no limit, and reports whether it has set one.
// own and host are what the outcome meant to the endpoint's tail and to the host's.
func (c *Controller) watch(now meter.Time, o *Outcome, e *endpoint, b *Baseline, own, host news) bool {
	if own == usualTimeout {
		return false
	}
	if o.Result == Failed {
		c.failedAmong = min(cmp.Or(c.failedAmong, o.InFlight), o.InFlight)
	}
	if b.samples == 0 && o.Result == Failed {
		return false // A host that has never answered is more likely dead than busy.
	}
	r, v := round{}, undecided
	if host != usualTimeout {
		if o.Result.IsLoss() {
			c.spread.Add(o.Call, scope.OwnEverything)
		}
		r, v = c.advance(now, &c.host.round, o, b)
	}
	spread := c.spread
	if c.host.round.size() == 0 {
		c.spread = scope.Spread{}
	}
	ownRound, ownVerdict := c.advance(now, &e.round, o, b)
	if v <= clean || !spread.Spans(scope.OwnEverything, 2) {
		r, v, spread = ownRound, ownVerdict, scope.Spread{}
	}

	failedAmong := c.failedAmong
	if v != undecided {
		c.failedAmong = 0
	}
	if v == clean && c.usual > 0 {
		c.usual += (r.share() - c.usual) / usualMemory
	}
	if v <= clean {
		return false
	}
	if v == rejecting && r.share() < leastRejectedShare {
		c.usual, c.scattered = r.share(), r.share()
		return false
	}
	if v == rejecting && r.isAboutRate(failedAmong) {
		c.scattered = r.share()
		return false
	}
	if r.successes.n == 0 && b.rulesOutBacklog(now, r.slowest(), o.InFlight) {
		return false // This is an outage, and a limit would only hold up the calls that wait for its end.
	}
	l := &Limit{base: b.base, untilProbe: 2}
	switch {
	case v == rejecting:
		l.base = r.latency()
		l.trim(now, r)
	case b.samples == 0:
		l.drain(now, r, blindSize)
	default:
		l.drain(now, r, ceil(headroom*b.concurrency(now)))
	}
	c.limit, c.isWide, e.under = l, spread.Spans(scope.OwnEverything, scope.MaxSpread), l
	if o.Result == Succeeded && spread != (scope.Spread{}) {
		e.under = nil // Its own share decides, like any other's.
	}
	for other := range c.endpoints.All(now) {
		switch {
		case other.seenAt < r.began:
		case other.share > r.share()/2:
			other.under = l
		default:
			other.freeOf = l
		}
	}
	return true
}

// advance adds an outcome to a round, which begins with a loss. Once there is a verdict it
// returns the round, and starts another.
func (c *Controller) advance(now meter.Time, r *round, o *Outcome, b *Baseline) (round, verdict) {
	if r.size() == 0 {
		if o.Result == Succeeded {
			return round{}, undecided
		}
		r.began = now
	}
	r.add(now, o)
	judged, v := *r, r.judge(now, b.base, c.usual)
	if v != undecided {
		*r = round{}
	}
	return judged, v
}
