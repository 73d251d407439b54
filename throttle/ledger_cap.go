package throttle

import (
	"maps"
	"strings"
	"time"

	"github.com/sluice/sluice/internal/meter"
)

// restoreHold is how long a scope is paused once its cap is found to have been lost. The
// process that saw the highest count may be idle, and checks the store more often than this.
const restoreHold = 3 * time.Second

// A capRecord is what a cap has counted in one period. It is a stored format.
type capRecord struct {
	Start meter.Time `json:"start"`
	End   meter.Time `json:"end"`
	Used  int64      `json:"used"`

	// Tally describes these three. They are empty in records from before they were added.
	Record    string           `json:"record,omitempty"`
	Charged   int64            `json:"charged,omitempty"`
	Inherited map[string]int64 `json:"inherited,omitempty"`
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
	parts := maps.Clone(seen.Inherited)
	direct := seen.Used - sum(seen.Inherited)
	if direct > 0 && seen.Record != c.Record {
		// This record replaces a lost one. Each process last saw the lost record at a
		// different count, so the highest count is the one to restore. The parts of
		// different lost records add up.
		put(&parts, meter.LostRecord+seen.Record, direct)
	}
	if seen.Record == c.Record && seen.Charged > c.Charged {
		restored = c.catchUp(direct)
		c.Charged = seen.Charged
	}
	for key, n := range parts {
		counted, known := c.Inherited[key]
		record, lost := strings.CutPrefix(key, meter.LostRecord)
		switch {
		case lost && record == c.Record:
			restored = c.catchUp(n) || restored
		case lost && c.Record == "": // an earlier release has rewritten the record, and may have kept the count
		case n > counted || !known && n == 0:
			c.add(n - counted)
			put(&c.Inherited, key, n)
			restored = restored || lost && n > counted
		}
	}
	if restored {
		c.RestoredAt = now
	}
	return restored
}

// catchUp raises the part of the count that was not inherited to direct, and reports
// whether it was lower. It is if the store has gone back to an older copy of the record.
func (c *capRecord) catchUp(direct int64) bool {
	missing := max(0, direct-(c.Used-sum(c.Inherited)))
	c.Used += missing
	return missing > 0
}

// levelTwins gives the highest of their records to caps that count the same unit over the
// same period. A cap is stored by its position among its like, so one that has been added
// or moved would otherwise start afresh.
func levelTwins(caps []openCap) {
	for i, first := range caps {
		for _, second := range caps[i+1:] {
			if first.Unit != second.Unit || first.Start != second.Start || first.End != second.End {
				continue
			}
			from, to := first.capRecord, second.capRecord
			if to.Used > from.Used {
				from, to = to, from
			}
			*to = *from
			to.Inherited = maps.Clone(from.Inherited)
		}
	}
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
