// Package fair decides the order in which waiting calls go: by priority, then by
// tenant, then by arrival. It has no lock, timer or clock.
//
// The calls of one tenant and priority are a flow. Flows are served by start-time
// fair queueing: each counts the weight that it has been served, and the least served
// goes next. A flow that was idle starts level with the others, so it saves nothing up.
//
// A [Set] holds the calls that wait for one resource. A call may need several
// resources, and so be a member of several Sets, but it stands in the line of at most
// one. Only calls in a line are put in order. Every member counts towards the backlog,
// unless the caller says otherwise.
package fair

import (
	"github.com/sluice/sluice/internal/heap"
	"github.com/sluice/sluice/internal/meter"
)

const (
	// Priorities is how many priorities there are. They count up from 0, the lowest.
	Priorities = 3
	// Layers is how many Sets a call can be a member of: one in each layer. Layer 0
	// needs no allocation.
	Layers = 5
)

// A Class names a flow.
type Class struct {
	Priority int
	Tenant   string
}

// A Call is something that waits.
type Call interface{ Charge() meter.Charge }

// A Resource is what calls wait for.
type Resource interface {
	// Weigh returns how much of the resource a charge takes, on any one scale.
	Weigh(meter.Charge) float64
}

// An Entry is a call's record in its Sets. Set the exported fields before it joins one.
type Entry[C Call, R Resource] struct {
	Call C
	// Arrival, and then Seq, order the calls of a flow. A Retry keeps those of its
	// first attempt, so it may be older than calls that joined before it.
	Arrival meter.Time
	Seq     int64

	first link[C, R] // in layer 0
	more  *rare[C, R]

	lineIndex int32
	lineLayer uint8 // whose line it stands in, if lineIndex is set
	counted   uint8 // a bit for each layer in whose backlog it counts
	Retry     bool
}

// rare is the part of an Entry that most calls do without.
type rare[C Call, R Resource] struct {
	links [Layers - 1]link[C, R] // in the layers above 0
	shift meter.Time             // from its Arrival to its place in a line, after a Swap
}

func (e *Entry[C, R]) makeRare() *rare[C, R] {
	if e.more == nil {
		e.more = new(rare[C, R])
	}
	return e.more
}

// A link makes an entry a member of a flow.
type link[C Call, R Resource] struct {
	flow       *flow[C, R]
	prev, next *Entry[C, R]
}

// linkAt returns e's link in a layer. It is nil if e has only ever been in layer 0.
func (e *Entry[C, R]) linkAt(layer uint8) *link[C, R] {
	switch {
	case layer == 0:
		return &e.first
	case e.more == nil:
		return nil
	}
	return &e.more.links[layer-1]
}

// Resource returns the resource of the Set that e is a member of in a layer, or the zero R.
func (e *Entry[C, R]) Resource(layer uint8) (r R) {
	if l := e.linkAt(layer); l != nil && l.flow != nil {
		r = l.flow.set.resource
	}
	return r
}

func (e *Entry[C, R]) place() meter.Time {
	if e.more == nil {
		return e.Arrival
	}
	return e.Arrival + e.more.shift
}

// Before reports whether e has an earlier place in a line than f.
func (e *Entry[C, R]) Before(f *Entry[C, R]) bool {
	return e.place() < f.place() || e.place() == f.place() && e.Seq < f.Seq
}

// A Set is the calls that wait for one resource.
type Set[C Call, R Resource] struct {
	resource R
	layer    uint8
	size     int
	flows    map[Class]*flow[C, R]
	bands    [Priorities]band[C, R]
	line     heap.Heap[*flow[C, R], byService[C, R]]
}

// NewSet returns an empty Set in the given layer.
func NewSet[C Call, R Resource](resource R, layer uint8) Set[C, R] {
	return Set[C, R]{resource: resource, layer: layer, flows: map[Class]*flow[C, R]{}}
}

// A band is the part of a Set that has one priority.
type band[C Call, R Resource] struct {
	flows   heap.Heap[*flow[C, R], bySize[C, R]] // those with members
	virtual float64                              // the virtual time: what a new flow counts as served
	lead    float64                              // the most that any flow has been served

	backlog  meter.Charge
	unserved int64 // flows that have a backlog and have not been served yet
	// heaviest is at least the weight of any one flow's backlog. It is worked out
	// afresh once there have been as many changes as there are flows.
	heaviest float64
	changes  int
}

// A flow is the members of a Set that have one Class. Once empty it stays in the line
// until it comes to the front, so that leaving does not clear what it was served.
type flow[C Call, R Resource] struct {
	Class
	set            *Set[C, R]
	oldest, newest *Entry[C, R] // the ends of the list of members
	size           int
	inLine         heap.Run[Entry[C, R], byArrival[C, R]]
	served         float64
	backlog        meter.Charge
	isNew          bool // it has not been served yet
	isUnserved     bool // it counts in band.unserved

	lineIndex, sizeIndex int32
}

// Len returns the number of members.
func (s *Set[C, R]) Len() int { return s.size }

// Join makes e a member, not yet in the line or the backlog.
func (s *Set[C, R]) Join(e *Entry[C, R], class Class) {
	b, f := &s.bands[class.Priority], s.flows[class]
	if f == nil {
		f = &flow[C, R]{Class: class, set: s, served: b.virtual, isNew: true}
		s.flows[class] = f
	}
	if s.layer > 0 {
		e.makeRare()
	}
	l := e.linkAt(s.layer)
	l.flow = f
	switch {
	case f.size == 0:
		f.oldest, f.newest = e, e
	case f.overtakenBy(e):
		l.next = f.oldest
		f.oldest.linkAt(s.layer).prev = e
		f.oldest = e
	default:
		l.prev = f.newest
		f.newest.linkAt(s.layer).next = e
		f.newest = e
	}
	f.size++
	s.size++
	b.flows.Put(f)
}

// overtakenBy reports whether e goes near the front of f, which may be nil, and not to its back.
func (f *flow[C, R]) overtakenBy(e *Entry[C, R]) bool {
	return e.Retry && f != nil && f.size > 0 && e.Before(f.newest)
}

// Leave takes a member out of the Set, its backlog and its line.
func (s *Set[C, R]) Leave(e *Entry[C, R]) {
	s.Count(e, false)
	if e.lineLayer == s.layer {
		e.leaveLine()
	}
	l := e.linkAt(s.layer)
	f := l.flow
	if l.prev != nil {
		l.prev.linkAt(s.layer).next = l.next
	} else {
		f.oldest = l.next
	}
	if l.next != nil {
		l.next.linkAt(s.layer).prev = l.prev
	} else {
		f.newest = l.prev
	}
	*l = link[C, R]{}
	s.size--
	f.size--

	b := &s.bands[f.Priority]
	if f.size > 0 {
		b.flows.Put(f)
		return
	}
	b.flows.Remove(f)
	if f.served > b.virtual {
		s.line.Put(f)
	} else {
		s.line.Remove(f)
		delete(s.flows, f.Class)
	}
}

// Enqueue moves a member to the Set's line, from any that it stands in.
func (s *Set[C, R]) Enqueue(e *Entry[C, R]) {
	e.leaveLine()
	f := e.linkAt(s.layer).flow
	if f.inLine.Empty() {
		f.served = max(f.served, s.bands[f.Priority].virtual)
	}
	e.lineLayer = s.layer
	f.inLine.Put(e)
	s.line.Put(f)
}

// InLine reports whether a member stands in the Set's line.
func (s *Set[C, R]) InLine(e *Entry[C, R]) bool { return e.lineIndex != 0 && e.lineLayer == s.layer }

func (e *Entry[C, R]) leaveLine() {
	if e.lineIndex == 0 {
		return
	}
	f := e.linkAt(e.lineLayer).flow
	f.inLine.Remove(e)
	if f.inLine.Empty() {
		f.set.line.Remove(f)
	} else {
		f.set.line.Put(f)
	}
}

// Front returns the first call in the line, or the zero C.
func (s *Set[C, R]) Front() (none C) {
	for len(s.line) > 0 {
		f := s.line[0]
		if !f.inLine.Empty() {
			return f.inLine.First().Call
		}
		b := &s.bands[f.Priority]
		b.virtual = max(b.virtual, f.served)
		s.line.Remove(f)
		if f.size == 0 {
			delete(s.flows, f.Class)
		}
	}
	return none
}

// Serve counts a member's charge against its flow, as the call goes.
func (s *Set[C, R]) Serve(e *Entry[C, R]) {
	f, weight := e.linkAt(s.layer).flow, s.resource.Weigh(e.Call.Charge())
	b := &s.bands[f.Priority]
	b.virtual = max(b.virtual, f.served)
	if f.isNew {
		// Virtual time moves even if only new flows are served, or a stream of them
		// would starve all others.
		b.virtual += weight / float64(len(b.flows)+1)
		f.isNew = false
		b.updateUnserved(f)
	}
	s.setServed(f, f.served+weight)
}

// Correct replaces a charge that a flow was served, so that low estimates gain it nothing.
func (s *Set[C, R]) Correct(class Class, estimate, actual meter.Charge) {
	f := s.flows[class]
	if f == nil {
		return
	}
	least := min(f.served, s.bands[class.Priority].virtual)
	s.setServed(f, max(f.served+s.resource.Weigh(actual)-s.resource.Weigh(estimate), least))
}

func (s *Set[C, R]) setServed(f *flow[C, R], served float64) {
	b := &s.bands[f.Priority]
	f.served = served
	b.lead = max(b.lead, served)
	if f.lineIndex > 0 {
		s.line.Put(f)
	}
}

// Victim returns the call that a full Set would give up in favour of e, which need
// not be a member yet: the newest of the lowest priority and the largest flow. It
// returns the zero C if e has no better claim than any member.
func (s *Set[C, R]) Victim(e *Entry[C, R], class Class) (none C) {
	own, size := s.flows[class], 0
	if own != nil {
		size = own.size
	}
	if l := e.linkAt(s.layer); l == nil || l.flow == nil {
		size++
	}
	for priority := range class.Priority + 1 {
		largest := s.bands[priority].flows.First()
		if largest != nil && (priority < class.Priority || largest.size > size) {
			return largest.newest.Call
		}
	}
	if own.overtakenBy(e) {
		return own.newest.Call
	}
	return none
}

// Last returns the newest call of the lowest priority and the largest flow, or the zero C.
func (s *Set[C, R]) Last() (none C) {
	for priority := range Priorities {
		if largest := s.bands[priority].flows.First(); largest != nil {
			return largest.newest.Call
		}
	}
	return none
}

// HasBelow reports whether any member has a lower priority than the given one.
func (s *Set[C, R]) HasBelow(priority int) bool {
	for i := range priority {
		if len(s.bands[i].flows) > 0 {
			return true
		}
	}
	return false
}

type byArrival[C Call, R Resource] struct{}

func (byArrival[C, R]) Index(e *Entry[C, R]) *int32 { return &e.lineIndex }
func (byArrival[C, R]) Less(a, b *Entry[C, R]) bool { return a.Before(b) }

type bySize[C Call, R Resource] struct{}

func (bySize[C, R]) Index(f *flow[C, R]) *int32 { return &f.sizeIndex }
func (bySize[C, R]) Less(a, b *flow[C, R]) bool { return a.size > b.size }

type byService[C Call, R Resource] struct{}

func (byService[C, R]) Index(f *flow[C, R]) *int32 { return &f.lineIndex }
func (byService[C, R]) Less(a, b *flow[C, R]) bool {
	switch {
	case a.Priority != b.Priority:
		return a.Priority > b.Priority
	case a.served != b.served:
		return a.served < b.served
	case a.inLine.Empty() || b.inLine.Empty():
		return !b.inLine.Empty()
	}
	return a.inLine.First().Before(b.inLine.First())
}
