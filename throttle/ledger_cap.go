package throttle

import (
	"maps"
	"time"

	"github.com/sluice/sluice/internal/meter"
)

// A capRecord is what a cap has counted in one period. It is a stored format.
type capRecord struct {
	Start meter.Time `json:"start"`
	End   meter.Time `json:"end"`
	Used  int64      `json:"used"`

	// Tally describes these three. They are empty in records from before they were added.
	Record    string           `json:"record,omitempty"`
	Charged   int64            `json:"charged,omitempty"`
	Inherited map[string]int64 `json:"inherited,omitempty"`
	// Restored is the part of Used that comes from lost records.
	Restored int64 `json:"restored,omitempty"`
	// RestoredAt is when lost data was last restored.
	RestoredAt meter.Time `json:"restoredAt,omitempty"`
}

// add corrects the count by n, which is negative for a refund.
func (c *capRecord) add(n int64) {
	c.Used = max(0, c.Used+n)
	c.Charged += max(0, n)
}

// refunds reports whether a charge that was made at the given time can be refunded. It
// cannot if the count has been restored since: the restored count may already include
// the refund, and the store has lost the settledRequest that would reveal a repeat.
func (c *capRecord) refunds(at meter.Time) bool {
	return max(c.Start, c.RestoredAt) <= at && at < c.End
}

// merge adds what a process has seen and the record lacks, and reports whether the
// store had lost any of that. Merging a tally again changes nothing.
func (c *capRecord) merge(now meter.Time, seen Tally) (restored bool) {
	var missing int64
	direct := seen.Used - sum(seen.Inherited)
	switch {
	case seen.Record == c.Record && seen.Charged > c.Charged:
		// The store has gone back to an older copy of this record.
		missing = max(0, direct-(c.Used-sum(c.Inherited)))
		c.Used += missing
		c.Charged = seen.Charged
	case seen.Record != c.Record && c.Record != "":
		// This record replaces a lost one. Each process last saw the lost record at a
		// different count, so the highest count is the one to restore.
		missing = max(0, direct-c.Restored)
		c.Restored += missing
		c.add(missing)
	}
	if missing > 0 {
		c.RestoredAt = now
	}
	for key, n := range seen.Inherited {
		if n > c.Inherited[key] {
			c.add(n - c.Inherited[key])
			put(&c.Inherited, key, n)
		}
	}
	return missing > 0
}

func (c *capRecord) tally(rule string) Tally {
	return Tally{
		Rule: rule, Start: time.Unix(0, int64(c.Start)), Used: c.Used,
		Record: c.Record, Charged: c.Charged, Inherited: maps.Clone(c.Inherited),
	}
}

func sum(amounts map[string]int64) (total int64) {
	for _, n := range amounts {
		total += n
	}
	return total
}
