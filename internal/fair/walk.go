package fair

import (
	"iter"
	"maps"
	"slices"
	"sort"

	"github.com/sluice/sluice/internal/heap"
)

// All yields the members in the order in which they would go if all stood in this
// Set's line. The Set must not change meanwhile.
func (s *Set[C, R]) All() iter.Seq[C] {
	return s.walk(func(yield func(*flow[C, R]) bool) {
		for i := range s.bands {
			for _, f := range s.bands[i].flows {
				if !yield(f) {
					return
				}
			}
		}
	})
}

// Leading is All for a caller who stops after about n calls. Among very many flows it
// takes only those that are among the first n in the line of s, or of one of the
// others, so that it costs the same whatever their number.
func (s *Set[C, R]) Leading(n int, others []*Set[C, R]) iter.Seq[C] {
	if len(s.flows) <= n {
		return s.All()
	}
	flows := map[*flow[C, R]]bool{}
	for _, set := range append(others, s) {
		for _, first := range set.firstFlows(n) {
			if f := s.flows[first.Class]; f != nil && f.size > 0 {
				flows[f] = true
			}
		}
	}
	return s.walk(maps.Keys(flows))
}

// Standing yields at most n of the calls that stand in the line, from its first flows. It is
// quicker than All if few members stand there, but keeps only roughly to their order.
func (s *Set[C, R]) Standing(n int) iter.Seq[C] {
	return func(yield func(C) bool) {
		left := n
		for _, f := range s.firstFlows(n) {
			for e := range f.inLine.All() {
				if left == 0 || !yield(e.Call) {
					return
				}
				left--
			}
		}
	}
}

// firstFlows returns the first n flows of the line, by a best-first search of its heap.
func (s *Set[C, R]) firstFlows(n int) []*flow[C, R] {
	found := append(make([]*flow[C, R], 0, 2*n+1), s.line[:min(1, len(s.line))]...)
	for i := 0; i < n && i < len(found); i++ {
		firstChild := min(2*int(found[i].lineIndex)-1, len(s.line))
		for _, child := range s.line[firstChild:min(firstChild+2, len(s.line))] {
			rest := found[i+1:]
			at := sort.Search(len(rest), func(j int) bool { return byService[C, R]{}.Less(child, rest[j]) })
			found = slices.Insert(found, i+1+at, child)
		}
	}
	return found[:min(n, len(found))]
}

// walk merges flows, none of them empty, in fair order.
func (s *Set[C, R]) walk(flows iter.Seq[*flow[C, R]]) iter.Seq[C] {
	return func(yield func(C) bool) {
		var cursors heap.Heap[*cursor[C, R], byCursor[C, R]]
		for f := range flows {
			cursors.Put(&cursor[C, R]{entry: f.oldest, priority: f.Priority, served: f.served})
		}
		for c := cursors.First(); c != nil && yield(c.entry.Call); c = cursors.First() {
			switch next := c.entry.linkAt(s.layer).next; {
			case next == nil:
				cursors.Remove(c)
			case len(cursors) == 1:
				c.entry = next
			default:
				c.served += s.resource.Weigh(c.entry.Call.Charge())
				c.entry = next
				cursors.Put(c)
			}
		}
	}
}

// A cursor is how far a walk has got in one flow.
type cursor[C Call, R Resource] struct {
	entry    *Entry[C, R]
	priority int
	served   float64
	index    int32
}

type byCursor[C Call, R Resource] struct{}

func (byCursor[C, R]) Index(c *cursor[C, R]) *int32 { return &c.index }
func (byCursor[C, R]) Less(a, b *cursor[C, R]) bool {
	if a.priority != b.priority {
		return a.priority > b.priority
	}
	return a.served < b.served || a.served == b.served && a.entry.Before(b.entry)
}
