package queue

import (
	"cmp"
	"context"
	"iter"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/sluice/sluice/internal/heap"
	"github.com/sluice/sluice/internal/meter"
	"github.com/sluice/sluice/internal/storeclient"
	"github.com/sluice/sluice/throttle"
)

// An Engine is the queues behind a [Queue] or a transport.Transport: one for each host
// and key. Programs need it only to add a protocol. To do that, describe each host in
// a [Policy], make a [Call] for each request, and give [Engine.Run] a func that sends
// one attempt and turns its answer into an [Outcome].
//
// An Engine is safe for concurrent use.
type Engine struct {
	epoch       time.Time // times count from here
	onEvent     func(context.Context, Event)
	identify    func(request any, route string, keyed bool) Identity
	fingerprint func(request any) uint64 // may be nil
	patience    func(ctx context.Context, request any) (isAwaited, goesStale bool)
	ramps       bool
	forHosts    bool              // it is not a Queue's, so it has manual pauses and rosters
	link        *storeclient.Link // nil without a store
	news        chan Event        // about the store, for the next caller to pass to onEvent

	settings atomic.Pointer[settings]
	queues   sync.Map // from queueID.mapKey to *hostQueue; written under mu
	shared   group    // of all queues, while there is a total, and of those under an Overall limit
	claims   claim    // on the total; shared.mu guards it
	slots    lazySlots
	seq      atomic.Int64 // numbers the waiters
	caps     capWatch
	strays   reportedUnits
	pauses   manualPauses
	lastRead atomic.Pointer[pauseReading]
	rosters  [len(rosterKeys)]roster

	lastHosts atomic.Int64 // how many the last Stats listed, which sizes the next

	closed  atomic.Bool
	busy    atomic.Int64 // waiters, and round trips to the store
	drained chan struct{}

	updating sync.Mutex // held through an Update

	mu        sync.Mutex                        // taken before any group's
	all       heap.Heap[*hostQueue, inAnyOrder] // what queues holds, which takes too long to walk under mu
	evictable heap.Heap[*hostQueue, byIdle]
	bounded   int                   // queues that count against MaxQueues
	overalls  map[string]*hostQueue // by host
	evicted   map[string]Stats      // the counts of evicted queues, by Policy.Pattern
}

// EngineConfig describes an [Engine]. Its policies must have been through [Policy.Prepare].
// A call or an Update that meets any other fails with an error.
type EngineConfig struct {
	// Resolve returns the policy for a destination, and the name of the host that it
	// counts as. Destinations with one name share their queues.
	Resolve func(Destination) (name string, policy *Policy)
	// Named lists the policies that each serve one host, whose name is their Pattern.
	// Allowances lists their limits even before any call.
	Named []*Policy
	// CapNames, if set, returns the name under which a Store counts a capped host, and
	// the other names under which it may once have. If name is a part of a host, such as
	// one port, whole is the name of that host.
	CapNames func(name string) (stored string, former []string, whole string)
	// PartName, if set, returns the name of the part of its host that a request goes to, or ""
	// if it counts under that name already. It is called under a queue's lock. With CapNames,
	// it lets a cap keep its count when it moves between a host and a part.
	PartName func(request any) string
	// Total, if set, bounds all queues together by its Limit, Capacity and MaxInFlight.
	Total     *Policy
	MaxQueues int

	// Update does not change the rest. Identify, Fingerprint and Patience may be called under
	// a queue's lock, and may be nil.

	// Identify tells calls apart. A keyed call's key is its credential, so Identify need not find one.
	Identify func(request any, route string, keyed bool) Identity
	// Fingerprint returns a hash of what else a request carries, such as its message, or zero if
	// nothing. Calls of one resource that differ in it are not taken for the same call. It is used
	// only once a downstream has objected.
	Fingerprint func(request any) uint64
	// Patience reports whether someone is waiting for a call, and whether it goes stale, as one that
	// is signed with a time does. The default wait of either counts from its arrival, and not from when
	// its queue last moved. The attempts of a call that is awaited are not spread out.
	Patience func(ctx context.Context, request any) (isAwaited, goesStale bool)
	// Ramps lets a crowd of calls to a cold host go by stages.
	Ramps   bool
	Store   throttle.Store
	OnEvent func(context.Context, Event)
}

// A Destination is where a call goes, as the caller wrote it.
type Destination struct{ Scheme, Host string }

// An Identity tells calls apart for what is learned from their answers. It holds
// hashes, so that no URL or secret is kept.
type Identity struct {
	Credential uint64 // who calls
	Endpoint   uint64 // the kind of call
	Family     uint64 // the same for endpoints that may be one kind, such as reads that differ in a name
	Parent     uint64 // what the resource belongs to, such as an account; zero if nothing shows that
	Resource   uint64 // exactly what is called
	Safe       bool   // it seems safe to repeat, and so makes the better test of a pause

	isBrief       bool // as for scope.Call
	fingerprinted bool
	fingerprint   uint64
}

// settings is what Update replaces.
type settings struct {
	EngineConfig
	shortcuts [64]atomic.Pointer[shortcut]
}

func newSettings(cfg EngineConfig) *settings {
	cfg.Total, cfg.MaxQueues = cmp.Or(cfg.Total, &Policy{prepared: true}), cmp.Or(cfg.MaxQueues, defaultMaxQueues)
	return &settings{EngineConfig: cfg}
}

func (s *settings) hasTotal() bool {
	return !meter.Unbox(s.Total.Limit).IsZero() || s.Total.Capacity > 0 || s.Total.MaxInFlight > 0
}

// maxNews bounds the events about the store that wait for a caller.
const maxNews = 16

// NewEngine returns an Engine that has no queues yet.
func NewEngine(cfg EngineConfig) *Engine {
	e := &Engine{
		epoch: time.Now(), onEvent: cfg.OnEvent, identify: cfg.Identify, fingerprint: cfg.Fingerprint, patience: cfg.Patience, ramps: cfg.Ramps,
		drained: make(chan struct{}, 1), evicted: map[string]Stats{}, overalls: map[string]*hostQueue{},
	}
	e.forHosts, e.pauses.byHost, e.pauses.watch.turn = true, map[string]manualPause{}, make(chan struct{}, 1)
	if e.identify == nil {
		e.identify = func(any, string, bool) Identity { return Identity{} }
	}
	if cfg.Store != nil {
		e.link, e.news = storeclient.NewLink(cfg.Store), make(chan Event, maxNews)
	}
	s := newSettings(cfg)
	e.settings.Store(s)
	e.shared = group{engine: e, root: &gate{level: totalLevel}, timerAt: meter.Never}
	e.shared.root.configure(0, meter.Unbox(s.Total.Limit), s.Total)
	return e
}

// now reads only the monotonic clock, which takes half the time of time.Now.
func (e *Engine) now() meter.Time { return time.Since(e.epoch) }

// announce leaves an event for a caller's goroutine to pass to the hook, since a panic
// can be recovered there. If too many wait, the oldest is dropped.
func (e *Engine) announce(event Event) {
	for {
		select {
		case e.news <- event:
			return
		default:
			e.nextNews()
		}
	}
}

func (e *Engine) nextNews() (Event, bool) {
	select {
	case event := <-e.news:
		return event, true
	default:
		return Event{}, false
	}
}

// Shutdown is as for [Queue.Shutdown].
func (e *Engine) Shutdown(ctx context.Context) error {
	e.closed.Store(true)
	e.endCapWatch()
	// A call that has not seen closed holds its queue's lock until it counts as busy.
	e.eachQueue(func(q *hostQueue, _ *group, _ meter.Time) {
		if q.store != nil {
			q.store.lastFlush()
			q.store.overall().lastFlush()
		}
	})
	for e.busy.Load() > 0 && ctx.Err() == nil {
		select {
		case <-e.drained:
			defer e.signalDrained() // for any other caller of Shutdown
		case <-ctx.Done():
		}
	}
	if e.busy.Load() == 0 {
		return nil
	}
	e.eachQueue(func(q *hostQueue, gr *group, now meter.Time) {
		for _, d := range gr.detachAll(&q.gate) {
			p := q.path(now, d.route)
			q.turnDown(d.waiter, p.refusal(ErrClosed, SettingShutdown, ""))
		}
	})
	return ctx.Err()
}

// done ends something that busy counts.
func (e *Engine) done() {
	if e.busy.Add(-1) == 0 && e.closed.Load() {
		e.signalDrained()
	}
}

func (e *Engine) signalDrained() {
	select {
	case e.drained <- struct{}{}:
	default:
	}
}

// eachQueue calls f for every queue, with its group locked.
func (e *Engine) eachQueue(f func(*hostQueue, *group, meter.Time)) {
	e.mu.Lock()
	queues := e.allQueues()
	e.mu.Unlock()
	visit := func(q *hostQueue) {
		gr, now := q.lock()
		defer gr.unlock(now)
		f(q, gr, now)
	}
	for q := range e.walk(queues) {
		visit(q)
	}
}

// walk yields the queues, and now and then lets other goroutines run. Under a total every queue
// has the same lock. A call that waited for that is woken on the walker's processor, and might
// not run until the walker was preempted.
func (e *Engine) walk(queues []*hostQueue) iter.Seq[*hostQueue] {
	const restEvery = time.Millisecond
	return func(yield func(*hostQueue) bool) {
		restAt := e.now() + restEvery
		for _, q := range queues {
			if !yield(q) {
				return
			}
			if e.now() >= restAt {
				runtime.Gosched()
				restAt = e.now() + restEvery
			}
		}
	}
}

// allQueues needs e.mu.
func (e *Engine) allQueues() []*hostQueue { return slices.Clone(e.all) }

type inAnyOrder struct{}

func (inAnyOrder) Less(_, _ *hostQueue) bool { return false }
func (inAnyOrder) Index(q *hostQueue) *int32 { return &q.allIndex }
