package meter_test

import (
	"testing"
	"time"
	_ "time/tzdata"

	"github.com/stretchr/testify/require"

	"github.com/sluice/sluice/internal/meter"
)

// These zones skip a midnight, repeat one, move by half an hour, or lose a whole day in 2011.
func TestPeriodsEndWhereTheDateChanges(t *testing.T) {
	for _, name := range []string{"UTC", "America/Sao_Paulo", "America/Havana", "Asia/Amman", "Australia/Lord_Howe", "Pacific/Apia"} {
		loc, err := time.LoadLocation(name)
		require.NoError(t, err)
		for kind, layout := range map[meter.Kind]string{meter.Daily: time.DateOnly, meter.Monthly: "2006-01"} {
			rule := meter.Rule{Kind: kind, Loc: loc}
			date := func(at time.Time) string { return at.In(loc).Format(layout) }
			at, _ := rule.Period(time.Date(2011, time.January, 1, 12, 0, 0, 0, loc))
			for at.Year() < 2013 {
				start, end := rule.Period(at)
				require.Equal(t, at, start, name)
				require.Equal(t, date(start), date(end.Add(-1)), name)
				require.Less(t, date(start), date(end), name)
				again, _ := rule.Period(end.Add(-1))
				require.Equal(t, start, again, name)
				at = end
			}
		}
	}
}
