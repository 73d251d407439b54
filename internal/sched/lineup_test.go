package sched

import (
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/sluice/sluice/internal/meter"
)

func TestLineupKeepsTheLeastFirst(t *testing.T) {
	random := rand.New(rand.NewPCG(5, 6))
	var l lineup[byAlarm]
	var all []*waiter
	for step := range 20_000 {
		switch n := random.IntN(10); {
		case len(all) == 0 || n < 5 && len(all) < 50:
			w := &waiter{alarm: meter.Time(step - random.IntN(2)*random.IntN(40))}
			all = append(all, w)
			l.put(w)
		case n == 5:
			w := all[random.IntN(len(all))]
			w.alarm = meter.Time(step - random.IntN(40))
			l.put(w)
		default:
			i := random.IntN(2) * random.IntN(len(all))
			l.drop(all[i])
			all = slices.Delete(all, i, i+1)
		}
		if require.Equal(t, len(all) == 0, l.empty()); len(all) > 0 {
			least := slices.MinFunc(all, func(a, b *waiter) int { return int(a.alarm - b.alarm) })
			require.Equal(t, least.alarm, l.first().alarm)
		}
	}
	require.Less(t, cap(l.run), 256)
}
