package sched

import "sync"

// A table finds queues by name and key. Readers take no lock; writers hold the
// set's mutex.
type table struct{ m sync.Map }

type queueID struct{ name, key string }

func (t *table) find(name, key string) *Queue {
	q, _ := t.m.Load(queueID{name, key})
	found, _ := q.(*Queue)
	return found
}

func (t *table) add(q *Queue)    { t.m.Store(queueID{q.name, q.key}, q) }
func (t *table) remove(q *Queue) { t.m.Delete(queueID{q.name, q.key}) }

func (t *table) all() (all []*Queue) {
	for _, q := range t.m.Range {
		all = append(all, q.(*Queue))
	}
	return all
}
