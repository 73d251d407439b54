package benchmarks

import (
	"encoding/xml"
	"math"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sluice/sluice/transport/transporttest"
)

func TestTableShowsTheWorstCell(t *testing.T) {
	tab := &table{}
	used := tab.row("Used", percent, atLeast(0.99))
	used.add(sluice, "slow", 1)
	used.add(sluice, "fast", 0.98)
	used.add("peer", "slow", 0.1)
	cost := tab.row("Cost", seconds, atMost(0.5).timesBestPeer())
	cost.add("peer", "one", 400e-9)
	cost.add("other", "one", 2e-6)
	cost.add(sluice, "one", 100e-9)

	assert.Equal(t, `| Measure | peer | other | Sluice | Target | Result | Sluice's worst cell |
| --- | --- | --- | --- | --- | --- | --- |
| Used | 10.0% |  | 98.0% (100.0%) | at least 99.0% | **MISSED** | fast (of 2) |
| Cost | 400 ns | 2 µs | 100 ns, 0.25× | at most 0.5× the best peer | met |  |
`, tab.markdown())
}

func TestWhatWasNotShownIsMissed(t *testing.T) {
	for name, r := range map[string]row{
		"no figure":              {goal: atMost(1)},
		"not a number":           {goal: atMost(1), samples: []sample{{sluice, "a", 0}, {sluice, "b", math.NaN()}}},
		"on a strict bound":      {goal: under(1), samples: []sample{{sluice, "a", 1}}},
		"no peer in the cell":    {goal: atMost(1).timesBestPeer(), samples: []sample{{sluice, "a", 1}, {"peer", "b", 9}}},
		"behind one of two only": {goal: atLeast(1).timesBestPeer(), samples: []sample{{sluice, "a", 2}, {"peer", "a", 1}, {"other", "a", 3}}},
	} {
		assert.True(t, r.missed(), name)
	}
}

func TestChartScalesBarsToTheFigures(t *testing.T) {
	tab := &table{}
	r := tab.row("Calls", count, lowerIsBetter)
	r.add("a & b", "", 80)
	r.add(sluice, "", 20)
	svg := drawChart(t, []panel{{"s", "Calls", "x < y"}}, map[string]*table{"s": tab})

	var parsed struct {
		Bars []struct {
			Width float64 `xml:"width,attr"`
		} `xml:"g>g>rect"`
	}
	require.NoError(t, xml.Unmarshal([]byte(svg), &parsed))
	require.Len(t, parsed.Bars, 2)
	assert.InDelta(t, 4, parsed.Bars[0].Width/parsed.Bars[1].Width, 0.01)
}

// A peer that is wired wrongly would flatter Sluice.
func TestEveryContenderPacesAndRetries(t *testing.T) {
	inVirtualTime(t, everyone, func(t *testing.T, c contender) {
		provider := transporttest.New(transporttest.Config{RetryAfter: true})
		rt, start := c.build(t, setup{base: provider, rate: 10}), time.Now()
		assert.Zero(t, batch(t.Context(), rt, providerURL, 21, 21), c.name)
		assert.InDelta(t, 2, time.Since(start).Seconds(), 0.001, c.name)
		assert.Equal(t, 5, peak(provider.Arrivals(), 450*ms), c.name)

		provider.Ban(20 * time.Second)
		assert.True(t, get(t.Context(), rt, providerURL), c.name)
		assert.Len(t, provider.Arrivals(), 23, c.name)
	})
}

func TestLeadFindsTheWorstSpan(t *testing.T) {
	assert.Zero(t, lead([]time.Duration{0, 10 * ms, 50 * ms, 60 * ms}, 10*ms))
	assert.Equal(t, 17*ms, lead([]time.Duration{0, 90 * ms, 91 * ms, 93 * ms, 200 * ms}, 10*ms))
}
