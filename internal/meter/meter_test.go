package meter

import (
	"flag"
	"math"
	"os"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"
)

func TestMain(m *testing.M) {
	if err := flag.Set("rapid.seed", "1"); err != nil { // the command line can still override it
		panic(err)
	}
	os.Exit(m.Run())
}

func meterOf(rules ...Rule) *Meter {
	m := new(Meter)
	m.SetLimit(0, NewLimit(rules...))
	return m
}

func calls(n int64) Charge  { return Charge{Cost: n} }
func tokens(n int64) Charge { return Charge{Units: []Unit{{"tokens", n}}} }

func drawRule(t *rapid.T, unit string) Rule {
	return Rule{
		Kind:  rapid.SampledFrom([]Kind{Leaky, Token, Window}).Draw(t, "kind"),
		N:     rapid.Int64Range(1, 3000).Draw(t, "n"),
		Per:   time.Duration(rapid.Int64Range(1, 5000).Draw(t, "per")) * time.Millisecond,
		Burst: rapid.Int64Range(1, 100).Draw(t, "burst"),
		Unit:  unit,
	}
}

type departure struct {
	at Time
	n  int64
}

// requireBound checks every span of a log against what the rule's kind promises.
func requireBound(t require.TestingT, r Rule, log []departure) {
	for i, first := range log {
		var sum float64
		for _, last := range log[i:] {
			sum += float64(last.n)
			span, most := last.at-first.at, math.Inf(1)
			switch {
			case r.Kind == Leaky:
				most = float64(last.n) + r.Rate()*(span+CatchUp).Seconds()
			case r.Kind == Token:
				most = float64(r.Burst) + r.Rate()*span.Seconds()
			case span < r.Per:
				most = float64(r.N)
			}
			if sum > most+r.Rate()*2e-9 { // instants are whole nanoseconds
				require.Failf(t, "limit overstepped", "%v passed from %v to %v; at most %v may", sum, first.at, last.at, most)
			}
		}
	}
}

func TestNoSpanPassesMoreThanItsBound(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		a, b := drawRule(t, ""), drawRule(t, "")
		m := meterOf(a, b)
		var now Time
		var log []departure
		for range 100 {
			if rapid.IntRange(0, 9).Draw(t, "idle") == 9 {
				now += time.Duration(rapid.Int64Range(0, int64(2*a.Per)).Draw(t, "gap"))
			}
			c := calls(rapid.Int64Range(1, min(a.Most(), b.Most(), 200)).Draw(t, "cost"))
			due := m.ReadyAt(now, Charge{}, c)
			if due > now {
				require.Greater(t, m.ReadyAt(due-2, Charge{}, c), due-2, "it could have gone sooner")
			}
			now = due + time.Duration(rapid.Int64Range(0, 5000).Draw(t, "lateness"))*time.Microsecond
			require.Equal(t, now, m.ReadyAt(now, Charge{}, c), "it is not ready when it said")
			m.Spend(now, max(due, now-CatchUp), c)
			log = append(log, departure{now, c.Cost})
		}
		requireBound(t, a, log)
		requireBound(t, b, log)
	})
}

func TestRefundsKeepTheBoundOnTrueAmounts(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		r := drawRule(t, "tokens")
		m := meterOf(r)
		var now Time
		var log []departure
		for range 60 {
			now += time.Duration(rapid.Int64Range(0, int64(r.Per/4)).Draw(t, "gap"))
			if len(log) > 0 && rapid.Bool().Draw(t, "settle") {
				d := &log[len(log)-1-rapid.IntRange(0, len(log)-1).Draw(t, "age")]
				refund := rapid.Int64Range(0, d.n).Draw(t, "refund")
				m.Settle(now, d.at, tokens(-refund))
				d.n -= refund
				continue
			}
			n := rapid.Int64Range(1, min(r.Most(), 3000)).Draw(t, "units")
			now = m.ReadyAt(now+1, Charge{}, tokens(n))
			m.Spend(now, now, tokens(n))
			log = append(log, departure{now, n})
		}
		requireBound(t, r, log)
	})
}

func TestForecastOfEqualCallsIsExact(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		r := drawRule(t, "")
		r.N = 1 + r.N%50
		m, now := meterOf(r), Time(0)
		leave := func() {
			now = m.ReadyAt(now, Charge{}, calls(1))
			m.Spend(now, now, calls(1))
		}
		for range rapid.IntRange(0, 60).Draw(t, "before") {
			now += time.Duration(rapid.Int64Range(0, int64(r.Per)/r.N).Draw(t, "gap"))
			leave()
		}
		ahead := rapid.Int64Range(0, 200).Draw(t, "ahead")
		forecast := m.ReadyAt(now, calls(ahead), calls(1))
		for range ahead + 1 {
			leave()
		}
		require.InDelta(t, now, forecast, float64(ahead+1))
	})
}

func TestLargeWindowStaysSmallAndNearlyFull(t *testing.T) {
	const n = 100_000
	m := meterOf(Rule{Kind: Window, N: n, Per: time.Second})
	var times []Time
	for now := Time(0); now < 5*time.Second; now += 7 * time.Microsecond {
		now = m.ReadyAt(now, Charge{}, calls(1))
		m.Spend(now, now, calls(1))
		times = append(times, now)
	}
	for i := n; i < len(times); i++ {
		if times[i]-times[i-n] < time.Second {
			require.Failf(t, "limit overstepped", "call %d", i)
		}
	}
	assert.Greater(t, len(times), 5*n*998/1000)
	assert.Less(t, cap(m.metered[0].counter.(*window).log), 6*exactEntries)
}

func TestLeakyMakesUpOnlyForALateTimer(t *testing.T) {
	m := meterOf(Rule{Kind: Leaky, N: 100, Per: time.Second})
	m.Spend(0, 0, calls(1))
	m.Spend(11*time.Millisecond, 10*time.Millisecond, calls(1))
	assert.Equal(t, 20*time.Millisecond, m.ReadyAt(11*time.Millisecond, Charge{}, calls(1)))
	m.Spend(21*time.Millisecond, 21*time.Millisecond, calls(1)) // it came late; no timer was
	assert.Equal(t, 31*time.Millisecond, m.ReadyAt(21*time.Millisecond, Charge{}, calls(1)))
}

func TestDebtIsWaitedOut(t *testing.T) {
	for kind, want := range map[Kind]Time{Leaky: 3 * time.Second, Token: 2 * time.Second, Window: time.Second} {
		m := meterOf(Rule{Kind: kind, N: 100, Per: time.Second, Burst: 100, Unit: "tokens"})
		m.Spend(0, 0, tokens(50))
		m.Settle(0, 0, tokens(250))
		assert.Equal(t, want, m.ReadyAt(0, Charge{}, calls(1)), "%v: even a call with no estimate waits", kind)
	}
}

func TestHoldSavesNothingButTheFirstCall(t *testing.T) {
	for spent, left := range map[int64]int64{10: 1, 6: 4} {
		m := meterOf(Rule{Kind: Token, N: 1, Per: time.Second, Burst: 10})
		m.Spend(0, 0, calls(spent))
		m.Hold(0, time.Minute)
		assert.Equal(t, time.Minute, m.ReadyAt(time.Minute, Charge{}, calls(left)))
		assert.Equal(t, 61*time.Second, m.ReadyAt(time.Minute, Charge{}, calls(left+1)))
	}
}

func TestNewLimitGrantsNoFreshBurst(t *testing.T) {
	kinds := []Kind{Leaky, Token, Window}
	for _, from := range kinds {
		for _, to := range kinds {
			m := meterOf(Rule{Kind: from, N: 10, Per: time.Second, Burst: 10})
			m.Spend(0, 0, calls(10))
			m.SetLimit(0, NewLimit(Rule{Kind: to, N: 10, Per: time.Second, Burst: 20}))
			assert.GreaterOrEqual(t, m.ReadyAt(0, Charge{}, calls(1)), 100*time.Millisecond, "%v to %v", from, to)
			assert.LessOrEqual(t, m.ReadyAt(0, Charge{}, calls(1)), time.Second, "%v to %v", from, to)
		}
	}
}

func TestExtremeLimitsDoNotOverflow(t *testing.T) {
	for _, kind := range []Kind{Leaky, Token, Window} {
		slow := meterOf(Rule{Kind: kind, N: 1, Per: Never, Burst: 1})
		slow.Spend(time.Hour, time.Hour, calls(1))
		slow.Settle(time.Hour, time.Hour, calls(MaxAmount))
		assert.Equal(t, Never, slow.ReadyAt(2*time.Hour, calls(MaxAmount), calls(1)), kind)

		huge := Rule{Kind: kind, N: math.MaxInt64, Per: time.Nanosecond, Burst: math.MaxInt64}
		fast := meterOf(huge)
		fast.Spend(0, 0, calls(MaxAmount))
		fast.SetLimit(0, NewLimit(huge))
		assert.Zero(t, fast.ReadyAt(0, Charge{}, calls(1)), kind)
	}
}
