package queue

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"math/rand/v2"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sluice/sluice/internal/meter"
	"github.com/sluice/sluice/internal/storeclient"
	"github.com/sluice/sluice/throttle"
	"github.com/sluice/sluice/throttle/memstore"
)

var modelSeeds = flag.Int("model.seeds", 60, "how many seeded runs TestModel makes")

// TestModel drives random arrivals, hang-ups, answers, pauses, settlements, updates
// and outages of a store, and checks the scheduler's promises after each.
func TestModel(t *testing.T) {
	// In 789 a full queue's only victim takes no room. In 1238 a key with no waiters refunds an Overall limit.
	// In 1221 two calls are each lighter than the other in one unit. In 957 another queue finds the store slow.
	// In 2331 another key frees a slot of the process's share.
	seeds := []uint64{789, 957, 1221, 1238, 2331}
	for seed := range uint64(*modelSeeds) {
		seeds = append(seeds, seed)
	}
	for _, seed := range seeds {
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

// A model keeps its own account of each allowance, by name: "total", "overall", a host, or
// a host and a route.
type model struct {
	t        *testing.T
	rand     *rand.Rand
	engine   *Engine
	store    *modelStore // nil for half of the seeds
	keyed    bool        // the hosts are keys of one host, which may have an Overall limit
	policy   *Policy
	accounts map[string]*account
	calls    []*modelCall
	running  sync.WaitGroup

	mu   sync.Mutex
	left []*modelCall // since the last check
}

type account struct {
	bounds   *Policy
	paused   meter.Time
	log      []*modelCall // since the limit last changed
	inFlight []*modelCall
}

type modelCall struct {
	host, route string
	opts        *options
	cancel      context.CancelFunc
	outcome     chan Outcome
	arrival     meter.Time

	// Set by the call's goroutine.
	ends      int
	err       error
	attempt   attempt
	throttled bool
	answered  bool
	tokens    int64 // the least that it has been said to spend
}

func (c *modelCall) waiting() bool { return c.ends == 0 }
func (c *modelCall) flying() bool  { return c.ends > 0 && c.err == nil && !c.answered }

func newModel(t *testing.T, seed uint64) *model {
	m := &model{t: t, rand: rand.New(rand.NewPCG(seed, 1)), accounts: map[string]*account{}, keyed: seed%4 >= 2}
	if seed%2 == 1 {
		m.store = &modelStore{Store: memstore.New(), policy: throttle.Policy{Processes: pick(m, 0, 2)}}
		m.store.latency.Store(int64(pick(m, 0, time.Millisecond, 8*time.Millisecond)))
	}
	m.engine = NewEngine(m.drawConfig())
	return m
}

// A modelStore is a store that is some way off, and fails when it is told to.
type modelStore struct {
	throttle.Store
	policy  throttle.Policy
	latency atomic.Int64 // each way
	fault   atomic.Int32
}

const (
	healthy = iota
	refusing
	losingReplies
	stalling // past the timeout
)

func (s *modelStore) Policy() throttle.Policy { return s.policy }

func (s *modelStore) Spend(ctx context.Context, req throttle.Request) (throttle.Reply, error) {
	fault := s.fault.Load()
	if fault == refusing {
		return throttle.Reply{}, errors.New("refused")
	}
	time.Sleep(time.Duration(s.latency.Load()))
	reply, err := s.Store.Spend(ctx, req)
	time.Sleep(time.Duration(s.latency.Load()))
	switch fault {
	case losingReplies:
		return throttle.Reply{}, errors.New("lost")
	case stalling:
		time.Sleep(time.Second)
	}
	return reply, err
}

func pick[T any](m *model, from ...T) T { return from[m.rand.IntN(len(from))] }

func (m *model) drawLimit() throttle.Limit {
	var rules []throttle.Limit
	for _, unit := range []string{"", "tokens"}[:pick(m, 0, 1, 1, 1, 2)] {
		n := pick(m, 4, 10, 50)
		rule := pick(m, throttle.Leaky(n, time.Second), throttle.Token(n, time.Second, pick(m, 3, 8)), throttle.Window(n, time.Second))
		rules = append(rules, rule.Of(unit))
	}
	return throttle.All(append(rules, pick(m, throttle.Limit{}, throttle.Limit{}, throttle.InFlight(pick(m, 2, 5))))...)
}

func (m *model) drawPolicy() *Policy {
	return &Policy{Limit: m.drawLimit(), Capacity: pick(m, 0, 0, 12), MaxInFlight: pick(m, 0, 0, 0, 3)}
}

// modelCap is the daily cap on the route "dear", when there is a store.
const modelCap = 16

func (m *model) drawConfig() EngineConfig {
	p := m.drawPolicy()
	p.MaxWait, p.NoLearning = pick(m, 0, 0, 2*time.Second), pick(m, true, true, false)
	for i, pattern := range modelRoutes[1:pick(m, 1, 2, 3, 3)] {
		p.Routes = append(p.Routes, &Route{Pattern: pattern, Limit: m.drawLimit(), Cost: i + 1})
		if m.store != nil && pattern == "dear" {
			p.Routes[i].Limit = throttle.All(p.Routes[i].Limit, throttle.Daily(modelCap, time.UTC))
		}
	}
	p.Match = func(request any) *Route { return p.routes[request.(string)] }
	if m.keyed {
		p.Overall, p.Key = m.drawLimit(), func(any) string { return "" }
	}
	require.NoError(m.t, p.Prepare(m.store != nil))
	cfg := EngineConfig{Total: pick(m, &Policy{}, m.drawPolicy()), Resolve: func(to Destination) (string, *Policy) { return to.Host, p }}
	require.NoError(m.t, cfg.Total.Prepare(false))
	if m.keyed {
		cfg.Resolve = func(Destination) (string, *Policy) { return "host", p }
	}
	if m.store != nil {
		cfg.Store = m.store
	}

	m.policy = p
	m.setBounds("total", cfg.Total)
	m.setBounds("overall", &Policy{Limit: p.Overall})
	if meter.Unbox(p.Overall).IsZero() {
		m.accounts["overall"].inFlight = nil
		if !newSettings(cfg).hasTotal() {
			m.accounts["total"].inFlight = nil
		}
	}
	for _, host := range modelHosts {
		m.setBounds(host, p)
		for _, pattern := range modelRoutes[1:] {
			if r := p.routes[pattern]; r != nil {
				m.setBounds(host+pattern, &Policy{Limit: r.Limit})
			} else {
				delete(m.accounts, host+pattern)
			}
		}
	}
	return cfg
}

func (m *model) setBounds(name string, b *Policy) {
	if m.accounts[name] == nil {
		m.accounts[name] = &account{bounds: b}
	}
	a := m.accounts[name]
	if a.bounds.Limit.String() != b.Limit.String() {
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
			m.running.Go(func() { c.opts.receipt.Settle("tokens", int(actual)) }) // it waits for the store
		}
	case n < 82:
		time.Sleep(time.Nanosecond) // a meter tells by the time whether a call that is settled left under its limit
		synctest.Wait()
		m.check() // any call that has just left did so under the old bounds
		require.NoError(m.t, m.engine.Update(m.drawConfig()))
	case n < 86 && m.store != nil:
		m.disturbStore()
	default:
		time.Sleep(time.Duration(m.rand.IntN(300)) * time.Millisecond)
	}
}

// disturbStore breaks or mends the store, or has another process spend from it.
func (m *model) disturbStore() {
	m.store.fault.Store(pick[int32](m, healthy, healthy, healthy, healthy, refusing, losingReplies, stalling))
	key, limit := pick(m, modelHosts...), m.policy.Limit
	if m.keyed {
		key = storeclient.Key("host", key)
		if pick(m, true, false) {
			key, limit = storeclient.OverallKey("host"), m.policy.Overall
		}
	}
	_, err := m.store.Store.Spend(m.t.Context(), throttle.Request{
		Key: key, Member: "other", Scopes: []throttle.Scope{{Limit: limit}},
		Calls: slices.Repeat([]throttle.Call{{Cost: 1, Within: time.Second}}, 5),
	})
	require.NoError(m.t, err)
}

func (m *model) arrive() {
	c := &modelCall{host: pick(m, modelHosts...), route: pick(m, modelRoutes...), arrival: m.engine.now(), outcome: make(chan Outcome, 1)}
	c.opts = &options{
		priority: pick[int8](m, -1, 0, 0, 0, 1), tenant: pick(m, "", "x", "y"), receipt: new(Receipt),
		maxWait: pick(m, 0, 0, 0, NoWait, 700*time.Millisecond),
		hasCost: pick(m, true, false), charge: meter.Charge{Cost: pick[int64](m, 1, 1, 3)}.With("tokens", m.rand.Int64N(4)),
	}
	if m.keyed {
		c.opts.key, c.opts.hasKey = c.host, true
	}
	var ctx context.Context
	ctx, c.cancel = context.WithTimeout(m.t.Context(), pick(m, time.Hour, time.Hour, 1500*time.Millisecond))
	admit := pick(m, (*Call).admit, m.admitSlowly)
	m.calls = append(m.calls, c)
	m.running.Go(func() {
		call := Call{To: Destination{Host: c.host}, Request: c.route, opts: c.opts}
		defer call.Finish()
		assert.NoError(m.t, m.engine.findQueue(ctx, &call))
		err := admit(&call, ctx)
		m.mu.Lock()
		c.ends++
		c.err, c.attempt, c.tokens = err, call.attempt, c.opts.charge.Of("tokens")
		if err == nil {
			m.left = append(m.left, c)
		}
		m.mu.Unlock()
		if err == nil {
			call.Report(ctx, <-c.outcome, nil)
		}
	})
}

// admitSlowly makes a call a waiter whatever the fast path says, and checks that the two agree.
func (m *model) admitSlowly(c *Call, ctx context.Context) error { //nolint:revive // it stands in for a method
	gr, now := c.queue.lock()
	gr.dispatch(now)
	p := c.queue.path(now, c.route)
	c.arrival, c.attempt.charge = now, meter.Charge{Cost: c.opts.costOn(c.route), Units: c.opts.charge.Units}
	fast, alone := c.mayLeaveAtOnce(now, &p), gr.waiters.Empty() && m.store == nil
	m.engine.busy.Add(1)
	err := c.wait(ctx, gr, now, &p)
	switch slow := err == nil && c.attempt.sentAt == now; {
	case fast && err == nil, fast && alone: // among other waiters, it may be refused for want of room or by a forecast
		assert.True(m.t, slow, "the fast path would let go a call that has to wait")
	case slow && alone:
		assert.NotEqual(m.t, notHeld, c.attempt.heldBy, "the fast path would hold a call that need not wait")
	}
	return err
}

func (m *model) answer(c *modelCall) {
	var o Outcome
	if m.rand.IntN(10) == 0 {
		o = Outcome{Result: ResultThrottled, Slow: true, OnQueue: true, OnRoute: pick(m, true, false), After: pick(m, 0, 300*time.Millisecond, time.Second)}
		c.tokens, c.throttled = 0, true
		name := c.host
		if o.OnRoute {
			name += c.attempt.route.routeName()
		}
		// The route may have been removed since, and put back as another.
		if !slices.Contains(slices.Collect(c.attempt.queue.gates()), c.attempt.route) {
			name = c.host
		}
		m.accounts[name].paused = max(m.accounts[name].paused, m.engine.now()+o.After)
	}
	c.answered = true
	c.outcome <- o
}

func (m *model) check() {
	m.mu.Lock()
	defer m.mu.Unlock()
	slices.SortStableFunc(m.left, func(a, b *modelCall) int { return int(a.attempt.sentAt - b.attempt.sentAt) })
	for _, c := range m.left {
		m.checkDeparture(c)
	}
	m.left = nil

	waiting, billed := 0, map[string]int64{}
	for _, c := range m.calls {
		require.LessOrEqual(m.t, c.ends, 1)
		if c.waiting() {
			waiting++
		}
		if _, refused := errors.AsType[*Error](c.err); c.err != nil && !refused {
			require.ErrorIs(m.t, c.err, context.Canceled)
		}
		if c.err == nil && c.attempt.grants.capped && !c.throttled {
			billed[c.host] += c.attempt.charge.Cost
			require.LessOrEqual(m.t, billed[c.host], int64(modelCap), "a cap is overspent")
		}
	}
	joined := 0
	for _, q := range m.engine.allQueues() {
		gr, now := q.lock()
		joined += q.gate.waiting()
		m.checkQueue(now, q, gr)
		gr.mu.Unlock() // to dispatch would hide a lost wake-up
	}
	require.Equal(m.t, waiting, joined, "a call is lost")
}

func (m *model) checkQueue(now meter.Time, q *hostQueue, gr *group) {
	assert.Empty(m.t, gr.marked)
	assert.Equal(m.t, gr.waiters.Empty(), gr.timerAt == meter.Never, "a timer runs exactly while a call waits")
	for _, g := range []*gate{&q.gate, gr.root} {
		waits := slices.DeleteFunc(waitersAt(g), func(w *waiter) bool { return w.noWait })
		assert.LessOrEqual(m.t, len(waits), g.capacity)
	}
	for _, w := range waitersAt(&q.gate) {
		assert.Less(m.t, now-w.Arrival, m.longestWait(w.opts), "it has outstayed MaxWait")
		assert.True(m.t, heldOrBehind(now, w, gr) || asksSoon(now, w, gr), "a call waits although it could go")
	}
	for g := range q.gates() {
		assert.Equal(m.t, g.waits != nil, g.waiting() > 0)
	}
}

// longestWait allows a call that cannot wait two round trips to a store.
func (m *model) longestWait(o *options) time.Duration {
	wait := max(m.policy.maxWait(o), 1)
	if m.store != nil {
		return max(wait, 2*m.engine.link.Timeout()+storeLead)
	}
	return wait
}

func (m *model) checkDeparture(c *modelCall) {
	require.Less(m.t, c.attempt.sentAt-c.arrival, m.longestWait(c.opts), "it left after MaxWait")
	names := []string{c.host}
	if c.attempt.total != nil {
		names = append(names, "total")
	}
	if c.attempt.overall != nil {
		names = append(names, "overall")
	}
	if m.policy.routes[c.route] != nil {
		names = append(names, c.host+c.route)
	}
	for _, name := range names {
		a := m.accounts[name]
		require.GreaterOrEqual(m.t, c.attempt.sentAt, a.paused, "%s: it left in a pause", name)
		a.inFlight = append(slices.DeleteFunc(a.inFlight, func(c *modelCall) bool { return c.answered }), c)
		for _, most := range []int{a.bounds.MaxInFlight, int(meter.Unbox(a.bounds.Limit).Slots())} {
			require.True(m.t, most == 0 || len(a.inFlight) <= most, "%s: too many in flight", name)
		}
		a.log = append(a.log, c)
		for _, r := range meter.Unbox(a.bounds.Limit).Rules() {
			require.True(m.t, withinRule(r, a.log), "%s: %+v is overstepped", name, r)
		}
	}
}

// withinRule checks every span that ends at the log's last call.
func withinRule(r meter.Rule, log []*modelCall) bool {
	amount := func(c *modelCall) float64 {
		if r.Unit == "" {
			return float64(c.attempt.charge.Cost)
		}
		return float64(c.tokens)
	}
	last, sum := log[len(log)-1], 0.0
	for _, c := range slices.Backward(log) {
		sum += amount(c)
		span := last.attempt.sentAt - c.attempt.sentAt
		earned := float64(r.N)*span.Seconds()/r.Per.Seconds() + 1e-6
		// Calls of one instant are logged in any order, so any of them may be the last.
		if r.Kind == meter.Leaky && sum > 3+earned || r.Kind == meter.Leaky && r.Unit == "" && sum > amount(last)+earned ||
			r.Kind == meter.Token && sum > float64(r.Burst)+earned || r.Kind == meter.Window && span < r.Per && sum > float64(r.N) {
			return false
		}
	}
	return true
}

func waitersAt(g *gate) []*waiter {
	if g.waits == nil {
		return nil
	}
	return slices.Collect(g.waits.All())
}

// heldOrBehind reports whether a gate of w's is shut to it, or to another call of
// no lower priority that it must not overtake.
func heldOrBehind(now meter.Time, w *waiter, gr *group) bool {
	for _, v := range waitersAt(gr.root) {
		theirs := v.path()
		for l, g := range w.path() {
			if g == nil || g != theirs[l] || v.opts.priority < w.opts.priority {
				continue
			}
			if isHeld(now, g, v) {
				return true
			}
		}
	}
	return false
}

// asksSoon reports whether w has yet to ask the store, and is about to be looked at again.
// A call that has stepped aside for another queue's grant is not woken sooner, and nor is
// one whose store has turned out to be farther away.
func asksSoon(now meter.Time, w *waiter, gr *group) bool {
	s := w.queue().store
	return s != nil && !s.hasGrant(w, new(w.path())) && gr.timerAt <= now+s.lead()
}

// isHeld leaves out the early look that a call takes at a cap, which is only a courtesy.
func isHeld(now meter.Time, g *gate, w *waiter) bool {
	if s := w.queue().store; s != nil {
		defer func(seq int64) { s.lastLeader = seq }(s.lastLeader)
		s.lastLeader = w.Seq
	}
	at, _ := g.readyFor(now, w)
	return at > now
}

// end answers every call, with the store mended. No call may then be left waiting.
func (m *model) end() {
	if m.store != nil {
		m.store.fault.Store(healthy)
	}
	for _, c := range m.calls {
		defer c.cancel()
		close(c.outcome)
	}
	start := time.Now()
	m.running.Wait()
	assert.Less(m.t, time.Since(start), defaultMaxWait/2, "a call waited until its time was up")
	assert.NoError(m.t, m.engine.Shutdown(m.t.Context()))
	time.Sleep(time.Minute) // for round trips that were given up on
	for _, s := range m.engine.Stats() {
		assert.Zero(m.t, s.Waiting+s.InFlight)
	}
}
