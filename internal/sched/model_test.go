package sched

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"math/rand/v2"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/sluice/sluice/internal/learn"
	"github.com/sluice/sluice/internal/meter"
)

var modelSeeds = flag.Int("model.seeds", 60, "how many seeded runs TestModel makes")

// TestModel drives random arrivals, hang-ups, answers, pauses, settlements and
// updates, and checks the scheduler's promises after each.
func TestModel(t *testing.T) {
	for seed := range uint64(*modelSeeds) {
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				m := newModel(t, seed)
				defer m.end()
				for range 250 {
					m.step()
					synctest.Wait()
					m.check()
				}
			})
		})
	}
}

var (
	modelHosts  = []string{"a", "b"}
	modelRoutes = []string{"", "slow", "dear"}
)

// A model keeps its own account of each allowance, by name: "total", a host, or
// a host and a route.
type model struct {
	t        *testing.T
	rand     *rand.Rand
	set      *Set
	policy   *Policy
	accounts map[string]*account
	calls    []*modelCall
	running  sync.WaitGroup

	mu   sync.Mutex
	left []*modelCall // since the last check
}

type account struct {
	bounds   Bounds
	paused   meter.Time
	log      []*modelCall // since the limit last changed
	inFlight []*modelCall
}

type modelCall struct {
	host, route string
	opts        *Options
	cancel      context.CancelFunc
	answer      chan Answer
	arrival     meter.Time

	// Set by the call's goroutine.
	ends     int
	err      error
	ticket   ticket
	answered bool
	tokens   int64 // the least that it has been said to spend
}

func (c *modelCall) waiting() bool { return c.ends == 0 }
func (c *modelCall) flying() bool  { return c.ends > 0 && c.err == nil && !c.answered }

type refusalError struct{ *Refusal }

func (e refusalError) Error() string { return e.Reason.Error() }
func (e refusalError) Unwrap() error { return e.Reason }

func newModel(t *testing.T, seed uint64) *model {
	m := &model{t: t, rand: rand.New(rand.NewPCG(seed, 1)), accounts: map[string]*account{}}
	m.set = NewSet(Hooks{
		Refusal: func(r *Refusal) error { return refusalError{r} },
		Source:  func(any, string) learn.Source { return learn.Source{} },
	}, m.drawSettings())
	return m
}

func pick[T any](m *model, from ...T) T { return from[m.rand.IntN(len(from))] }

func (m *model) drawLimit() meter.Limit {
	var rules []meter.Rule
	for _, unit := range []string{"", "tokens"}[:pick(m, 0, 1, 1, 1, 2)] {
		rules = append(rules, meter.Rule{
			Kind: pick(m, meter.Leaky, meter.Token, meter.Window), N: pick[int64](m, 4, 10, 50),
			Per: time.Second, Burst: pick[int64](m, 3, 8), Unit: unit,
		})
	}
	return meter.NewLimit(rules...)
}

func (m *model) drawBounds() Bounds {
	return Bounds{Limit: m.drawLimit(), Capacity: pick(m, 0, 0, 12), MaxInFlight: pick(m, 0, 0, 0, 3)}
}

func (m *model) drawSettings() *Settings {
	p := &Policy{Bounds: m.drawBounds(), MaxWait: pick(m, 0, 0, 2*time.Second), NoLearning: pick(m, true, true, false)}
	p.Routes = map[string]*Route{}
	for i, pattern := range modelRoutes[1:pick(m, 1, 2, 3, 3)] {
		p.Routes[pattern] = &Route{Pattern: pattern, Canonical: pattern, Limit: m.drawLimit(), Cost: int64(i + 1)}
	}
	p.Match = func(subject any) *Route { return p.Routes[subject.(string)] }
	s := &Settings{Total: pick(m, Bounds{}, m.drawBounds()), Resolve: func(at Place) (string, *Policy) { return at.Name, p }}

	m.policy = p
	m.setBounds("total", s.Total)
	if !s.hasTotal() {
		m.accounts["total"].inFlight = nil
	}
	for _, host := range modelHosts {
		m.setBounds(host, p.Bounds)
		for _, pattern := range modelRoutes[1:] {
			if r := p.Routes[pattern]; r != nil {
				m.setBounds(host+pattern, Bounds{Limit: r.Limit})
			} else {
				delete(m.accounts, host+pattern)
			}
		}
	}
	return s
}

func (m *model) setBounds(name string, b Bounds) {
	if m.accounts[name] == nil {
		m.accounts[name] = new(account)
	}
	a := m.accounts[name]
	if !slices.Equal(a.bounds.Limit.Rules(), b.Limit.Rules()) {
		a.log = nil
	}
	a.bounds = b
}

func (m *model) any(in func(*modelCall) bool) *modelCall {
	some := slices.DeleteFunc(slices.Clone(m.calls), func(c *modelCall) bool { return !in(c) })
	if len(some) == 0 {
		return nil
	}
	return pick(m, some...)
}

func (m *model) step() {
	switch n := m.rand.IntN(100); {
	case n < 45:
		m.arrive()
	case n < 52:
		if c := m.any((*modelCall).waiting); c != nil {
			c.cancel()
		}
	case n < 75:
		if c := m.any((*modelCall).flying); c != nil {
			m.answer(c)
		}
	case n < 80:
		if c := m.any(func(c *modelCall) bool { return c.ends > 0 && c.err == nil }); c != nil {
			actual := m.rand.Int64N(6)
			c.tokens = min(c.tokens, actual)
			c.opts.Receipt.Settle("tokens", actual)
		}
	case n < 82:
		require.NoError(m.t, m.set.Update(m.drawSettings(), func() {}))
	default:
		time.Sleep(time.Duration(m.rand.IntN(300)) * time.Millisecond)
	}
}

func (m *model) arrive() {
	c := &modelCall{host: pick(m, modelHosts...), route: pick(m, modelRoutes...), arrival: m.set.now(), answer: make(chan Answer, 1)}
	c.opts = &Options{
		Priority: pick[int8](m, -1, 0, 0, 0, 1), Tenant: pick(m, "", "x", "y"), Receipt: new(Receipt),
		MaxWait: pick(m, 0, 0, 0, NoWait, 700*time.Millisecond),
		HasCost: pick(m, true, false), Charge: meter.Charge{Cost: pick[int64](m, 1, 1, 3)}.With("tokens", m.rand.Int64N(4)),
	}
	var ctx context.Context
	ctx, c.cancel = context.WithTimeout(m.t.Context(), pick(m, time.Hour, time.Hour, 1500*time.Millisecond))
	q, err := m.set.Open(ctx, Place{Name: c.host}, "")
	require.NoError(m.t, err)
	m.calls = append(m.calls, c)
	m.running.Go(func() {
		call := Call{Queue: q, Subject: c.route, Options: c.opts}
		defer call.Finish()
		err := call.Admit(ctx)
		m.mu.Lock()
		c.ends++
		if c.err, c.ticket, c.tokens = err, call.ticket, c.opts.Charge.Of("tokens"); err == nil {
			m.left = append(m.left, c)
		}
		m.mu.Unlock()
		if err == nil {
			a := <-c.answer
			call.Answered(ctx, &a)
		}
	})
}

func (m *model) answer(c *modelCall) {
	a := Answer{Acted: true, Heard: true}
	if m.rand.IntN(10) == 0 {
		a = Answer{Heard: true, Slow: pick(m, SlowRoute, SlowQueue), After: pick(m, 0, 300*time.Millisecond, time.Second)}
		c.tokens = 0
		name := c.host
		if a.Slow == SlowRoute {
			name += c.ticket.route.pattern()
		}
		// The route may have been removed since, and put back as another.
		if !slices.Contains(slices.Collect(c.ticket.q.gates()), c.ticket.route) {
			name = c.host
		}
		m.accounts[name].paused = max(m.accounts[name].paused, m.set.now()+a.After)
	}
	c.answered = true
	c.answer <- a
}

func (m *model) check() {
	m.mu.Lock()
	defer m.mu.Unlock()
	slices.SortStableFunc(m.left, func(a, b *modelCall) int { return int(a.ticket.at - b.ticket.at) })
	for _, c := range m.left {
		m.checkDeparture(c)
	}
	m.left = nil

	waiting := 0
	for _, c := range m.calls {
		require.LessOrEqual(m.t, c.ends, 1)
		if c.waiting() {
			waiting++
		}
		if _, refused := errors.AsType[refusalError](c.err); c.err != nil && !refused {
			require.ErrorIs(m.t, c.err, context.Canceled)
		}
	}
	seated := 0
	m.set.eachQueue(func(q *Queue, gr *group, now meter.Time) {
		seated += q.gate.waiting()
		require.LessOrEqual(m.t, q.gate.waiting(), q.gate.capacity)
		require.LessOrEqual(m.t, gr.root.waiting(), gr.root.capacity)
		require.Equal(m.t, gr.waiters.empty(), gr.timerAt == meter.Never, "a timer runs exactly while someone waits")
		for w := range q.gate.members() {
			require.Less(m.t, now-w.arrival, q.maxWait(w.opts), "it has outstayed MaxWait")
			require.True(m.t, heldOrBehind(now, w, gr), "a call waits although it could go")
		}
		for g := range q.gates() {
			checkBookings(m.t, g)
		}
		checkBookings(m.t, gr.root)
	})
	require.Equal(m.t, waiting, seated, "a call is lost")
}

func (m *model) checkDeparture(c *modelCall) {
	wait := c.ticket.q.maxWait(c.opts)
	require.Less(m.t, c.ticket.at-c.arrival, max(wait, 1), "it left after MaxWait")
	names := []string{c.host}
	if c.ticket.total != nil {
		names = append(names, "total")
	}
	if m.policy.Routes[c.route] != nil {
		names = append(names, c.host+c.route)
	}
	for _, name := range names {
		a := m.accounts[name]
		require.GreaterOrEqual(m.t, c.ticket.at, a.paused, "%s: it left in a pause", name)
		a.inFlight = append(slices.DeleteFunc(a.inFlight, func(c *modelCall) bool { return c.answered }), c)
		if a.bounds.MaxInFlight > 0 {
			require.LessOrEqual(m.t, len(a.inFlight), a.bounds.MaxInFlight, "%s: too many in flight", name)
		}
		a.log = append(a.log, c)
		for _, r := range a.bounds.Limit.Rules() {
			require.True(m.t, withinRule(r, a.log), "%s: %+v is overstepped", name, r)
		}
	}
}

// withinRule checks every span that ends at the log's last call.
func withinRule(r meter.Rule, log []*modelCall) bool {
	amount := func(c *modelCall) float64 {
		if r.Unit == "" {
			return float64(c.ticket.charge.Cost)
		}
		return float64(c.tokens)
	}
	last, sum := log[len(log)-1], 0.0
	for _, c := range slices.Backward(log) {
		sum += amount(c)
		span := last.ticket.at - c.ticket.at
		earned := float64(r.N)*span.Seconds()/r.Per.Seconds() + 1e-6
		// Calls of one instant are logged in any order, so any of them may be the last.
		if r.Kind == meter.Leaky && sum > 3+earned || r.Kind == meter.Leaky && r.Unit == "" && sum > amount(last)+earned ||
			r.Kind == meter.Token && sum > float64(r.Burst)+earned || r.Kind == meter.Window && span < r.Per && sum > float64(r.N) {
			return false
		}
	}
	return true
}

// heldOrBehind reports whether a gate of w's is shut to it, or to another call of
// no lower priority that it must not overtake.
func heldOrBehind(now meter.Time, w *waiter, gr *group) bool {
	for _, v := range slices.Collect(gr.root.members()) {
		theirs := v.path()
		for l, g := range w.path() {
			if g != nil && g == theirs[l] && v.opts.Priority >= w.opts.Priority {
				if at, _ := g.readyAt(now, v.charge()); at > now {
					return true
				}
			}
		}
	}
	return false
}

func checkBookings(t *testing.T, g *gate) {
	if g.crowd == nil {
		return
	}
	var want, got meter.Charge
	members := slices.Collect(g.members())
	for _, w := range members {
		if w.booked&(1<<g.level) != 0 {
			want.Add(w.charge(), 1)
		}
	}
	for _, r := range g.crowd.ranks {
		got.Add(r.booked, 1)
	}
	for _, s := range g.crowd.shares {
		require.True(t, s.size > 0 || s.linePlace > 0 && s.served > 0, "a tenant that was never served is remembered")
	}
	require.NotEmpty(t, members)
	require.Len(t, members, g.crowd.size)
	require.Equal(t, [2]int64{want.Cost, want.Of("tokens")}, [2]int64{got.Cost, got.Of("tokens")})
}

func (m *model) end() {
	for _, c := range m.calls {
		c.cancel()
		close(c.answer)
	}
	m.running.Wait()
	for _, s := range m.set.Stats() {
		require.Zero(m.t, s.Waiting+s.InFlight)
	}
}
