package heap

import (
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
)

type item struct {
	rank  int
	index int32
}

type byRank struct{}

func (byRank) Less(a, b *item) bool { return a.rank < b.rank }
func (byRank) Index(x *item) *int32 { return &x.index }

func TestRunKeepsTheLeastFirst(t *testing.T) {
	random := rand.New(rand.NewPCG(5, 6))
	var r Run[item, byRank]
	var all []*item
	for step := range 20_000 {
		switch n := random.IntN(10); {
		case len(all) == 0 || n < 5 && len(all) < 50:
			x := &item{rank: step - random.IntN(2)*random.IntN(40)}
			all = append(all, x)
			r.Put(x)
		case n == 5:
			x := all[random.IntN(len(all))]
			x.rank = step - random.IntN(40)
			r.Put(x)
		default:
			i := random.IntN(2) * random.IntN(len(all))
			r.Remove(all[i])
			all = slices.Delete(all, i, i+1)
		}
		require.Equal(t, len(all) == 0, r.Empty())
		if len(all) > 0 {
			least := slices.MinFunc(all, func(a, b *item) int { return a.rank - b.rank })
			require.Equal(t, least.rank, r.First().rank)
		}
	}
	require.Less(t, cap(r.sorted), 256)
}
