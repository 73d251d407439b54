package outage

import (
	"time"

	"github.com/sluice/sluice/internal/meter"
)

// A pool whose workers all have items that always fail looks like an outage, and goes on doing so
// until it has given up every item of that row. In a real outage each of those is lost for nothing.
// So the pool first waits as for an outage. Then, if the failures are of a kind that an item can
// cause, it moves on at the pace of a client that only retries.

const (
	// ItemTime is about what a client that only retries spends on a call that always fails.
	ItemTime = 15 * time.Second
	// rideOut is how long a pool waits before it moves on. It is the default wait.
	rideOut = 90 * time.Second
	// maxWorkers is the largest pool that is kept to that pace. It bounds the rate of tests.
	maxWorkers = 300
)

// A row is a run of failures, taken as items of a batch.
type row struct {
	items   int           // how many calls have failed
	longest int           // the least of their LongestRows
	spacing time.Duration // the longest between a new item's test and the next

	workers int  // the size of the batch, early in the run
	isOpen  bool // calls keep coming while others wait, so no pool sends them
}

// mayBeBadItems reports whether every failure may have been about its own call alone.
func (r *row) mayBeBadItems() bool { return r.items < r.longest }

// add counts a failure of a run that has the given age.
func (r *row) add(age time.Duration, f Failure) {
	r.longest = min(r.longest, f.LongestRow)
	if !f.NewItem {
		return
	}
	r.items++
	if age < ItemTime || r.workers == 0 {
		r.workers = max(r.workers, f.Batch)
	}
	r.isOpen = r.isOpen || f.Batch > 2*r.workers

	// From this age on, each item that waits has its turn before the default wait is over.
	isDue := age >= rideOut-ItemTime-MaxInterval || f.Late && f.Safe
	r.spacing = MaxInterval
	if f.Batch == 0 || r.isOpen {
		return
	}
	if isDue && (f.Safe || r.mayBeBadItems()) {
		// A call that is not repeated frees its worker at once, so only this spacing keeps the pace.
		r.spacing = ItemTime / time.Duration(min(f.Batch, maxWorkers))
	}
	if f.Safe && !f.Late && r.mayBeBadItems() {
		r.spacing = min(r.spacing, MinInterval) // a good item may wait behind the bad ones
	}
}

// GivesWayAt returns when a batch's call that has failed is to stop waiting at the door, so that
// its worker brings a new item. The call was first sent at the given time.
func (d Door) GivesWayAt(firstSent meter.Time) meter.Time {
	if !d.breaker.row.mayBeBadItems() {
		return meter.Never
	}
	return max(d.breaker.since+rideOut, firstSent+ItemTime)
}

// LateTests returns how many of a pool's safe calls can wait at the door to be sent as tests. It
// leaves room for a pool that has grown, and is zero if there is no sign of a pool.
func (d Door) LateTests() int {
	r := &d.breaker.row
	if r.isOpen {
		return 0
	}
	return 2 * min(r.workers, 2*maxWorkers)
}
