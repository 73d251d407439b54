package scope

import (
	"iter"
	"maps"

	"github.com/sluice/sluice/internal/meter"
)

// MaxEntries bounds a Table.
const MaxEntries = 4096

// An Entry is what a Table keeps for a scope.
type Entry interface {
	// Expires returns the time from which the entry says nothing, and may be forgotten.
	Expires() meter.Time
}

// A Table is a bounded map from scopes to entries. The zero Table is empty.
type Table[E Entry] struct {
	entries map[Key]E
}

// Get returns the entry for a scope, or the zero E if there is none or it has expired.
func (t *Table[E]) Get(now meter.Time, key Key) (none E) {
	e, ok := t.entries[key]
	if !ok || now >= e.Expires() {
		return none
	}
	return e
}

// Path returns what Get does for each of a call's scopes, by width.
func (t *Table[E]) Path(now meter.Time, c Call) (path [Widths]E) {
	for w := range Widths {
		path[w] = t.Get(now, c.Key(w))
	}
	return path
}

// Put sets the entry for a scope. Each Put looks at a few others, and drops those that
// have expired. In a full Table it drops the one of them that would expire first.
func (t *Table[E]) Put(now meter.Time, key Key, e E) {
	if t.entries == nil {
		t.entries = map[Key]E{}
	}
	var victim Key
	looks, soonest := 8, meter.Never
	for other, entry := range t.entries { // from a random place
		switch at := entry.Expires(); {
		case now >= at:
			delete(t.entries, other)
		case at <= soonest:
			victim, soonest = other, at
		}
		looks--
		if looks == 0 {
			break
		}
	}
	if len(t.entries) >= MaxEntries {
		delete(t.entries, victim)
	}
	t.entries[key] = e
}

// Delete forgets a scope.
func (t *Table[E]) Delete(key Key) { delete(t.entries, key) }

// All yields the entries that have not expired.
func (t *Table[E]) All(now meter.Time) iter.Seq[E] {
	return func(yield func(E) bool) {
		for e := range maps.Values(t.entries) {
			if now < e.Expires() && !yield(e) {
				return
			}
		}
	}
}
