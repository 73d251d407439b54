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

const (
	// ItemTime is what a client that only retries spends in backoff on a call that always fails.
	ItemTime = 15 * time.Second
	// itemAttempts is how many attempts it makes.
	itemAttempts = 5
	// rideOut is how long a pool waits before it moves on. It is the default wait.
	rideOut = 90 * time.Second
	// maxWorkers is the largest pool that is kept to that pace. It bounds the rate of tests.
	maxWorkers = 300
)

// A row is a run of failures, taken as items of a batch.
type row struct {
	mayBeBadItems bool          // going by the latest failure
	latency       time.Duration // of the recent failures
	spacing       time.Duration // the longest between a new item's test and the next; zero until one has failed

	workers int  // the size of the batch, early in the run
	isOpen  bool // calls keep coming while others wait, so no pool sends them
}

// itemTime returns how long a worker spends on each item. The bound leaves most of the first wait free of losses.
func (r *row) itemTime() time.Duration { return min(ItemTime+itemAttempts*r.latency, 2*ItemTime) }

// add counts a failure that took so long, in a run that has the given age.
func (r *row) add(age, took time.Duration, f Failure) {
	const memory = 8 // failures
	r.mayBeBadItems = !f.Unreached && (f.Particular || f.Late)
	r.latency += (took - r.latency) / memory
	if !f.NewItem {
		return
	}
	if age < ItemTime || r.workers == 0 {
		r.workers = max(r.workers, f.Batch)
	}
	r.isOpen = r.isOpen || f.Batch > 2*r.workers

	r.spacing = MaxInterval
	if f.Batch == 0 || r.isOpen || f.Unreached {
		return
	}
	// From this age on, each item that waits has its turn before the default wait is over.
	isDue := age >= rideOut-r.itemTime()-MaxInterval || f.Late
	if isDue && (r.mayBeBadItems || f.Repeats) {
		// A call that is not repeated frees its worker at once, so only this spacing keeps the pace.
		r.spacing = r.itemTime() / time.Duration(min(f.Batch, maxWorkers))
	}
	if f.Repeats && !f.Late && (isDue || r.mayBeBadItems) {
		r.spacing = min(r.spacing, MinInterval) // a good item may wait behind the bad ones
	}
}

// GivesWayAt returns when a batch's call that has failed is to stop waiting at the door, so that
// its worker brings a new item. The call was first sent at the given time.
func (d Door) GivesWayAt(firstSent meter.Time) meter.Time {
	if !d.breaker.row.mayBeBadItems {
		return meter.Never
	}
	return max(d.breaker.since+rideOut, firstSent+d.breaker.row.itemTime())
}

// LateTests returns how many of a pool's calls can wait at the door to be sent as tests. It
// leaves room for a pool that has grown, and is zero if there is no sign of a pool.
func (d Door) LateTests() int {
	r := &d.breaker.row
	if r.isOpen {
		return 0
	}
	return 2 * min(r.workers, 2*maxWorkers)
}
