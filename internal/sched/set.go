package sched

import (
	"cmp"
	"context"
	"errors"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/sluice/sluice/internal/learn"
	"github.com/sluice/sluice/internal/meter"
	"github.com/sluice/sluice/throttle"
)

// A Set is all the queues of one Transport, or the one of a queue.Queue.
type Set struct {
	epoch    time.Time
	hooks    Hooks
	settings atomic.Pointer[Settings]
	closed   atomic.Bool
	link     *link // nil without a store
	queues   table

	shared group
	seq    atomic.Int64 // numbers the waiters
	busy   atomic.Int64 // waiters, and round trips to the store
	news   chan Event   // about the store, for the next caller to pass on
	slots  unwatched

	updating sync.Mutex // held through an Update

	mu      sync.Mutex // taken before any group's
	rests   ranking[*Queue, byRest]
	counted int
	retired map[string]Stats // the counts of evicted queues, by Policy.Pattern
	drained atomic.Pointer[chan struct{}]
}

// Hooks are fixed for the life of a Set.
type Hooks struct {
	Refusal func(*Refusal) error
	Source  func(subject any, route string) learn.Source
	OnEvent func(context.Context, Event) // may be nil
	Store   throttle.Store               // may be nil
}

// Settings are what Update can change.
type Settings struct {
	Total     Bounds
	MaxQueues int
	// Resolve returns the name of the queues that serve a place, and their policy.
	Resolve func(Place) (string, *Policy)
	// CapNames returns the name in the store of queues that have a cap, and the other
	// names under which that may have been counted. It may be nil.
	CapNames func(name string) (stored string, former []string)
}

// A Place is where calls go. Only Settings.Resolve looks inside.
type Place struct{ Name, Address, Port string }

func (s *Settings) hasTotal() bool {
	return !s.Total.Limit.IsZero() || s.Total.Capacity > 0 || s.Total.MaxInFlight > 0
}

// NewSet returns a Set with no queues yet.
func NewSet(hooks Hooks, settings *Settings) *Set {
	s := &Set{epoch: time.Now(), hooks: hooks, retired: map[string]Stats{}}
	s.shared = group{set: s, root: &gate{level: totalLevel}, timerAt: meter.Never}
	s.shared.root.setBounds(0, settings.Total)
	s.queues.resize(1)
	s.settings.Store(settings)
	if hooks.Store != nil {
		s.link, s.news = newLink(hooks.Store), make(chan Event, maxNews)
	}
	return s
}

// now reads only the monotonic clock, which takes half the time of time.Now.
func (s *Set) now() meter.Time { return time.Since(s.epoch) }

// Find returns the queue with this name and key, or nil. It takes no lock.
func (s *Set) Find(name, key string) *Queue { return s.queues.find(name, key) }

// Open returns the queue for a place and key, and makes it if need be.
func (s *Set) Open(ctx context.Context, place Place, key string) (*Queue, error) {
	q, err := s.open(place, key, false)
	if hook := s.hooks.OnEvent; hook != nil && (errors.Is(err, ErrFull) || errors.Is(err, ErrClosed)) {
		name, p := s.settings.Load().Resolve(place)
		hook(ctx, Event{Kind: EventRefused, Host: name, Pattern: p.Pattern, Err: err})
	}
	return q, err
}

// open is Open. With force it goes past MaxQueues.
func (s *Set) open(place Place, key string, force bool) (*Queue, error) {
	// These outlive the request, and may be slices of a long URL.
	place = Place{strings.Clone(place.Name), strings.Clone(place.Address), strings.Clone(place.Port)}
	for {
		settings := s.settings.Load()
		name, p := settings.Resolve(place)
		limit, err := p.limitFor(key, s.link != nil)
		if err != nil {
			return nil, err
		}
		s.mu.Lock()
		if s.settings.Load() != settings {
			s.mu.Unlock()
			continue
		}
		defer s.mu.Unlock()
		if q := s.Find(name, key); q != nil {
			return q, nil
		}
		q := &Queue{set: s, place: place, name: name, key: strings.Clone(key)}
		if err := s.addLocked(q, p, limit, force); err != nil {
			return nil, err
		}
		return q, nil
	}
}

func (s *Set) addLocked(q *Queue, p *Policy, limit meter.Limit, force bool) error {
	now, most := s.now(), cmp.Or(s.settings.Load().MaxQueues, defaultMaxQueues)
	s.evictLocked(now, most)
	if !force && s.counted >= most && q.countable(p, limit) {
		why := &Refusal{
			Reason: ErrFull, Host: q.name, Setting: "MaxQueues", Value: strconv.Itoa(most),
			RetryAfter: s.rests.first().restAt - now,
		}
		if s.closed.Load() {
			why = &Refusal{Reason: ErrClosed, Host: q.name, Setting: "Shutdown"}
		}
		counts := s.retired[p.Pattern]
		counts.refused(why.Reason)
		s.retired[p.Pattern] = counts
		return s.hooks.Refusal(why)
	}
	q.own = group{set: s, timerAt: meter.Never}
	q.gate.level, q.gate.q, q.chores.queue, q.lastSent = queueLevel, q, q, now
	if s.link != nil {
		q.remote = newRemote(q)
	}
	q.joinLocked(s.groupFor(q))
	q.setPolicyLocked(now, p, limit)
	s.enrolLocked(q, p, limit)
	s.queues.add(q)
	return nil
}

func (s *Set) groupFor(q *Queue) *group {
	if s.settings.Load().hasTotal() {
		return &s.shared
	}
	return &q.own
}

// joinLocked puts q, in which nobody waits, under another group.
func (q *Queue) joinLocked(gr *group) {
	if q.own.root, q.total = nil, gr.root; gr == &q.own {
		q.own.root, q.total = &q.gate, nil
	}
	q.group.Store(gr)
}

// Shutdown refuses arrivals, and lets waiters leave until ctx ends. Then it
// refuses the rest and returns ctx's error.
func (s *Set) Shutdown(ctx context.Context) error {
	s.closed.Store(true)
	// An arrival that has not seen that holds its queue's lock until it is counted.
	s.eachQueue(func(*Queue, *group, meter.Time) {})
	s.drained.CompareAndSwap(nil, new(make(chan struct{}, 1)))
	drained := *s.drained.Load()
	for s.busy.Load() > 0 && ctx.Err() == nil {
		select {
		case <-drained:
			defer s.signalDrained() // for any other caller
		case <-ctx.Done():
		}
	}
	if s.busy.Load() == 0 {
		return nil
	}
	s.eachQueue(func(q *Queue, gr *group, now meter.Time) {
		for _, w := range gr.standUpLocked(&q.gate) {
			p := q.pathLocked(now, w.route)
			w.finish(&result{err: q.refusedLocked(p.refusal(ErrClosed, "Shutdown", ""))})
		}
		q.refreshLocked(now)
		gr.dispatchLocked(now)
	})
	return ctx.Err()
}

// idle ends something that busy counts.
func (s *Set) idle() {
	if s.busy.Add(-1) == 0 {
		s.signalDrained()
	}
}

func (s *Set) signalDrained() {
	if drained := s.drained.Load(); drained != nil {
		select {
		case *drained <- struct{}{}:
		default:
		}
	}
}

// eachQueue calls f for every queue, with its group locked.
func (s *Set) eachQueue(f func(*Queue, *group, meter.Time)) {
	visit := func(q *Queue) {
		gr, now := q.lock()
		defer gr.mu.Unlock()
		f(q, gr, now)
	}
	for _, q := range s.allQueues() {
		visit(q)
	}
}

func (s *Set) allQueues() []*Queue {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.queues.all()
}
