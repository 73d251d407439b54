package meter

import (
	"sort"
	"time"
)

// Period returns the calendar day or month of the cap r that holds t: its
// first instant, and the first instant of the next.
func (r Rule) Period(t time.Time) (start, end time.Time) {
	y, m, d := t.In(r.Loc).Date()
	if r.Kind == Monthly {
		return startOfDay(y, m, 1, r.Loc), startOfDay(y, m+1, 1, r.Loc)
	}
	return startOfDay(y, m, d, r.Loc), startOfDay(y, m, d+1, r.Loc)
}

// startOfDay returns the first instant of a date. time.Date will not do: where clocks
// change at midnight, that time is skipped or comes twice.
func startOfDay(y int, m time.Month, d int, loc *time.Location) time.Time {
	const day = 24 * 60 * 60 // no zone is further than this from UTC
	midnight := time.Date(y, m, d, 0, 0, 0, 0, time.UTC).Unix()
	from := midnight - day
	seconds := sort.Search(2*day, func(i int) bool {
		_, offset := time.Unix(from+int64(i), 0).In(loc).Zone()
		return from+int64(i+offset) >= midnight
	})
	return time.Unix(from+int64(seconds), 0)
}
