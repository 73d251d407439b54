package fair

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sluice/sluice/internal/meter"
)

type byCost struct{}

func (*byCost) Weigh(c meter.Charge) float64 { return float64(c.Cost) }

type call struct {
	Entry[*call, *byCost]
	Class
	cost int64
}

func (c *call) Charge() meter.Charge { return meter.Charge{Cost: c.cost} }

// A bench is a Set with a counter for the calls that join it.
type bench struct {
	Set[*call, *byCost]
	seq int64
}

func newBench() *bench { return &bench{Set: NewSet[*call](new(byCost), 1)} }

func (b *bench) call(priority int, tenant string, cost int64) *call {
	b.seq++
	c := &call{Class: Class{priority, tenant}, cost: cost}
	c.Call, c.Seq = c, b.seq
	return c
}

func (b *bench) add(c *call) {
	b.Join(&c.Entry, c.Class)
	b.Count(&c.Entry, true)
	b.Enqueue(&c.Entry)
}

func (b *bench) addMany(n, priority int, tenant string, cost int64) {
	for range n {
		b.add(b.call(priority, tenant, cost))
	}
}

func (b *bench) next() *call {
	c := b.Front()
	if c != nil {
		b.Serve(&c.Entry)
		b.Leave(&c.Entry)
	}
	return c
}

func (b *bench) drain() string {
	var order strings.Builder
	for c := b.next(); c != nil; c = b.next() {
		order.WriteString(c.Tenant)
	}
	return order.String()
}

func TestPriorityThenTenantsByWeightThenArrival(t *testing.T) {
	b := newBench()
	b.addMany(2, 0, "z", 1)
	b.addMany(3, 1, "a", 2)
	b.addMany(6, 1, "b", 1)
	b.addMany(1, 2, "H", 9)
	var walked string
	for c := range b.All() {
		walked += c.Tenant
	}
	assert.Equal(t, "Habbabbabbzz", walked)
	assert.Equal(t, walked, b.drain())
}

func TestRetryKeepsItsPlace(t *testing.T) {
	b := newBench()
	retry := b.call(0, "a", 1)
	retry.Retry = true
	b.addMany(3, 0, "a", 1)
	var ahead meter.Charge
	b.Ahead(&retry.Entry, retry.Class, &ahead)
	assert.Zero(t, ahead.Cost)
	b.add(retry)
	assert.Same(t, retry, b.Front())
}

func TestVictimIsTheNewestOfTheLowestPriorityAndLargestFlow(t *testing.T) {
	b := newBench()
	b.addMany(3, 1, "big", 1)
	b.addMany(1, 1, "small", 1)
	victim := func(priority int, tenant string) *call {
		c := b.call(priority, tenant, 1)
		return b.Victim(&c.Entry, c.Class)
	}
	assert.EqualValues(t, 3, victim(1, "small").Seq)
	assert.Nil(t, victim(1, "big"))
	assert.Nil(t, victim(0, "new"))
	b.addMany(1, 0, "low", 1)
	assert.Equal(t, "low", victim(1, "big").Tenant)
}

func TestLeadingStartsAsAllDoes(t *testing.T) {
	b := newBench()
	for i := range 200 {
		b.addMany(2, i%2, fmt.Sprint(i), 1)
	}
	assert.Equal(t, slices.Collect(b.All())[:10], slices.Collect(b.Leading(10, nil))[:10])
}

func TestSumsAndMemoryFollowTheMembers(t *testing.T) {
	random, b := rand.New(rand.NewPCG(1, 2)), newBench()
	counts := map[*call]bool{}
	for range 5000 {
		members := slices.Collect(b.All())
		switch n := random.IntN(10); {
		case len(members) == 0 || n < 4:
			c := b.call(random.IntN(Priorities), fmt.Sprint(random.IntN(5)), 1+random.Int64N(3))
			b.add(c)
			counts[c] = true
		case n < 6:
			c := members[random.IntN(len(members))]
			counts[c] = !counts[c]
			b.Count(&c.Entry, counts[c])
		case n < 7:
			c := members[random.IntN(len(members))]
			b.Leave(&c.Entry)
			delete(counts, c)
		default:
			delete(counts, b.next())
		}
		var want int64
		for c, counted := range counts {
			if counted {
				want += c.cost
			}
		}
		require.Equal(t, want, b.Backlog().Cost)
		require.Equal(t, len(counts), b.Len())
		for _, f := range b.flows {
			require.True(t, f.size > 0 || f.lineIndex > 0 && f.served > 0, "a tenant that was never served is remembered")
		}
	}
}
