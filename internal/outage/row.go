package outage

import (
	"time"

	"github.com/sluice/sluice/internal/meter"
)

// A pool whose workers all have items that always fail looks like an outage, and goes on doing so
// until it has given up every item of that row. In a real outage each of those is lost for nothing.
// So the pool first waits as for an outage: once, if the failures are what a bad item gets, and
// otherwise until the outage is so old that calls would be refused. Then, unless the host cannot
// be reached, it moves on at the pace of a client that only retries. So it never loses more
// calls than that client.
//
// Only calls that repeat are sent at that pace. Each of the others that fails has an unknown
// outcome, so they keep to one test at a time, and the rest are refused unsent.

// maxWorkers is the largest pool that is kept to that pace. It bounds the rate of tests.
const maxWorkers = 300

// A Pool says how a worker pool gets past a row of bad items.
type Pool struct {
	// Wait is how long its calls can wait, and so how long it waits before it moves on.
	Wait time.Duration
	// A client that only retries makes so many Attempts at a bad item, with Backoff between them in all.
	Attempts int
	Backoff  time.Duration
}

// A row is a run of failures, taken as items of a batch.
type row struct {
	mayBeBadItems bool          // going by the latest failure
	latency       time.Duration // of the recent failures
	spacing       time.Duration // the longest between a new safe item's test and the next; zero until one that repeats has failed

	workers int  // the size of the batch, early in the run
	isOpen  bool // calls keep coming while others wait, so no pool sends them
}

// itemTime returns how long a worker spends on each item. The bound leaves most of the first wait free of losses.
func (r *row) itemTime(p *Pool) time.Duration {
	return min(p.Backoff+time.Duration(p.Attempts)*r.latency, 2*p.Backoff)
}

// itemGap returns the time from one item to the next, over all the workers of a pool.
func (r *row) itemGap(p *Pool, workers int) time.Duration {
	return r.itemTime(p) / time.Duration(min(workers, maxWorkers))
}

// add counts a failure that took so long, in a run that has the given age.
func (r *row) add(p *Pool, age, took time.Duration, f Failure) {
	const memory = 8 // failures
	r.mayBeBadItems = !f.Unreached && (f.Particular || f.Late)
	r.latency += (took - r.latency) / memory
	if !f.NewItem {
		return
	}
	if age < p.Backoff || r.workers == 0 {
		r.workers = max(r.workers, f.Batch)
	}
	r.isOpen = r.isOpen || f.Batch > 2*r.workers

	// From this age on, each item that waits has its turn before its wait is over.
	isDue := age >= p.Wait-r.itemTime(p)-MaxInterval
	switch {
	case !f.Repeats:
	case f.Batch == 0 || r.isOpen || f.Unreached:
		r.spacing = MaxInterval
	case f.Late:
		// The call frees its worker at once, so only this spacing keeps the pace.
		r.spacing = r.itemGap(p, f.Batch)
	case isDue:
		r.spacing = min(r.itemGap(p, f.Batch), MinInterval)
	case r.mayBeBadItems:
		r.spacing = MinInterval // a good item may wait behind the bad ones
	default:
		r.spacing = MaxInterval
	}
}

// GivesWayAt returns when a batch's call is to stop waiting at the door, so that its worker
// brings a new item. Its wait began at the given time.
func (d Door) GivesWayAt(began meter.Time) meter.Time {
	b := d.breaker
	if !b.row.mayBeBadItems {
		return meter.Never
	}
	return max(b.since+b.pool.Wait, began+b.row.itemTime(b.pool))
}

// IsPaced reports whether the door's calls are new items that are all sent in their turn.
func (d Door) IsPaced() bool { return d.isNew && d.safe && d.breaker.row.spacing > 0 }

// WantsNewest reports whether the next test should be the newest call at the door. If most will
// be refused unsent, every second test is. That call is the furthest down a pool's list, and so the first
// to be past a row. The other tests go to the oldest, so that a small pool has no call refused.
func (d Door) WantsNewest() bool { return d.isNew && !d.IsPaced() && d.breaker.tests%2 == 1 }

// LateTests returns how many of a pool's calls can wait at the door to be sent as tests. It
// leaves room for a pool that has grown, and is zero if there is no sign of a pool.
func (d Door) LateTests() int {
	r := &d.breaker.row
	if r.isOpen {
		return 0
	}
	return 2 * min(r.workers, 2*maxWorkers)
}
