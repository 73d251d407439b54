package queue

import (
	"iter"
	"sync/atomic"

	"github.com/sluice/sluice/internal/concurrency"
	"github.com/sluice/sluice/internal/meter"
	"github.com/sluice/sluice/internal/outage"
	"github.com/sluice/sluice/internal/pace"
	"github.com/sluice/sluice/internal/quota"
	"github.com/sluice/sluice/internal/ramp"
	"github.com/sluice/sluice/internal/retry"
	"github.com/sluice/sluice/internal/scope"
	"github.com/sluice/sluice/internal/storeclient"
)

// A hostQueue is the calls that share one allowance: a host's, or that of one key on
// a host. Unless a comment says otherwise, its methods need its group's lock.
type hostQueue struct {
	engine   *Engine
	to       Destination
	key      string
	store    *storeSide            // nil without a store
	group    atomic.Pointer[group] // own, or the engine's shared one
	learning atomic.Bool           // even a plain success has something to teach
	evicted  atomic.Bool           // set under the group's lock

	own group

	// The group's lock guards these.
	name    string
	policy  *Policy
	gate    gate
	total   *gate            // nil unless the group is the shared one
	overall *hostQueue       // nil unless the host has an Overall limit; it is set under Engine.mu too
	routes  map[*Route]*gate // each is made at its first use

	lastSent  meter.Time
	watchedTo meter.Time // see watchEvery

	ramp            ramp.Ramp
	traffic         pace.Traffic
	throttles       *throttles     // nil while none is remembered
	quotas          *quota.Tracker // nil until an answer has reported one
	tracked         int64          // calls in flight that quotas knows of
	quotaSpentUntil meter.Time     // when the last quota that was seen spent reopens
	guessGates      map[guessKey]*gate

	health      *outage.Set // nil while no failure is remembered
	hasAnswered bool        // the downstream has answered a call, if only with an error
	passedAt    meter.Time  // when the latest call that it dealt with left
	lone        loneCalls
	usual       latency // of the calls that pass; a timeout must not make the next one look usual
	baseline    concurrency.Baseline
	overload    *concurrency.Controller // nil while no loss is remembered
	latencies   scope.Table[*latency]   // of the endpoints whose calls have waited with a deadline

	// Most calls touch none of the rest, which comes last so that they load fewer cache lines.
	budget     retry.Budget
	counts     Stats // Sent is a correction to gate.sent
	upkeep     alarm
	reviewDue  bool
	nextReview meter.Time

	// Engine.mu guards these.
	idleAt    meter.Time // it is not worth trying to evict before then
	idleIndex int32
	allIndex  int32
	keys      int32 // for an Overall limit, how many queues are under it
	bounded   bool  // it counts against MaxQueues

	// Engine.updating guards these.
	hasNextLimit bool
	nextLimit    meter.Limit // under the settings that an Update is about to apply
}

// lock locks q's group, and reads the clock. The clock is read under the lock, so that
// time never runs backwards for a limit.
func (q *hostQueue) lock() (*group, meter.Time) {
	for {
		gr := q.group.Load()
		gr.mu.Lock()
		if q.group.Load() == gr {
			return gr, q.engine.now()
		}
		gr.mu.Unlock() // an Update has moved q
	}
}

// path returns the gates for a route of the current policy, but for a gate of guesses.
func (q *hostQueue) path(now meter.Time, r *Route) path {
	return path{routeLevel: q.routeGate(now, r), queueLevel: &q.gate, overallLevel: q.overallGate(), totalLevel: q.total}
}

func (q *hostQueue) routeGate(now meter.Time, r *Route) *gate {
	if r == nil {
		return nil
	}
	g := q.routes[r]
	if g == nil {
		g = &gate{level: routeLevel, queue: q}
		if q.store != nil {
			g.scope = new(storeclient.Scope)
		}
		g.setRoute(now, r)
		q.routes[r] = g
	}
	return g
}

// gates yields the gates of q's routes, and its own.
func (q *hostQueue) gates() iter.Seq[*gate] {
	return func(yield func(*gate) bool) {
		for _, g := range q.routes {
			if !yield(g) {
				return
			}
		}
		yield(&q.gate)
	}
}

// markAll marks every gate of q's as changed.
func (q *hostQueue) markAll() {
	q.overallGate().mark() // other keys' calls may wait there
	if q.gate.waits == nil {
		return
	}
	for _, g := range q.guessGates {
		g.mark()
	}
	for g := range q.gates() {
		g.mark()
	}
}

// scheduleUpkeep has runUpkeep run by the given time, if any call still waits then.
func (q *hostQueue) scheduleUpkeep(at meter.Time) {
	if at != meter.Never && q.gate.waiting() > 0 && (q.upkeep.index == 0 || at < q.upkeep.at) {
		q.group.Load().setAlarm(&q.upkeep, at)
	}
}

// runUpkeep does the work that no call's arrival or departure prompts.
func (q *hostQueue) runUpkeep(now meter.Time) {
	if q.store != nil {
		q.store.tidy(now)
		q.markAll()
	}
	if q.reviewDue {
		q.review(now)
	}
}

// emptied is told when the last waiter has left one of q's gates.
func (q *hostQueue) emptied(now meter.Time, g *gate) {
	switch g.level {
	case guessLevel:
		q.dropGuessGate(g)
	case queueLevel, overallLevel:
		q.reviewDue = false
		q.group.Load().alarms.Remove(&q.upkeep)
		if q.store != nil {
			q.store.tidy(now)
		}
	default:
	}
}
