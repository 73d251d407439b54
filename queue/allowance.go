package queue

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"math"
	"slices"
	"time"

	"github.com/sluice/sluice/internal/meter"
	"github.com/sluice/sluice/internal/quota"
	"github.com/sluice/sluice/internal/storeclient"
	"github.com/sluice/sluice/throttle"
)

// The kinds of [Allowance].
const (
	AllowanceRate     = "rate"      // a Leaky, Token or Window limit
	AllowanceCap      = "cap"       // a Daily or Monthly cap
	AllowanceInFlight = "in flight" // an InFlight limit, or MaxInFlight
	AllowanceQuota    = "quota"     // what the downstream's answers report
)

// An Allowance is what is left of one rule of a limit, or of one learned quota. It holds no
// URL, header value or key.
type Allowance struct {
	// Host, Pattern and Route are as in [Event]. All are empty for an allowance of Total.
	Host, Pattern, Route string
	// Key is the first eight hex digits of the SHA-256 of the key, if there is one. For a
	// learned quota on a host with no keys, it is a short hash of the credential.
	Key string
	// Kind is one of the Allowance constants.
	Kind string
	// Setting says where the allowance comes from, in the words of the HeldBy constants:
	// "Limit", "Route.Limit", "Overall", "Total.Limit", "MaxInFlight", "Total.MaxInFlight" or "learned quota".
	Setting string
	// Rule is the rule as text, such as "monthly 5000 UTC". It is empty for a learned quota.
	Rule string
	// Unit is what is counted, or empty for calls.
	Unit string
	// Size is what the allowance holds when it is whole: a Token limit's burst, and any other's
	// number. Remaining is from zero to that. A Leaky limit saves nothing up, so its Remaining is
	// how much more it could have let go in its last period, by a close estimate.
	Size, Remaining int
	// Reset is when a cap's period ends, when a rate is whole again if no more is spent, or the
	// reset that a quota's downstream gave. It is zero if there is no such time.
	Reset time.Time
	// Learned is set for a quota. Its figures are those of the last answer that this process got.
	Learned bool
	// Shared means that the figures come from the Store, and so are those of all processes.
	Shared bool
}

// Spent returns the part of the allowance that is used, from 0 to 1.
func (a Allowance) Spent() float64 { return float64(a.Size-a.Remaining) / float64(max(a.Size, 1)) }

const (
	// maxListedQueues bounds the queues of keys and wildcards that Allowances lists.
	maxListedQueues = 200
	// maxListedQuotas bounds the learned quotas that it lists for one queue.
	maxListedQuotas = 16
	// shortHash is the length of Allowance.Key.
	shortHash = 8
	// topRank is above what hostQueue.rank gives even a spent cap.
	topRank = 4
)

// Allowances is as for transport.Transport.Allowances.
func (e *Engine) Allowances(ctx context.Context) ([]Allowance, error) {
	// Whoever asks this is likely to ask Stats next, and should find other processes' pauses there.
	defer deliveries{e.checkPauses()}.wait(ctx)
	e.slots.watch()
	listings, err := e.listings(ctx)
	all := e.totalAllowances()
	for _, l := range listings {
		all = append(all, e.localAllowances(l)...)
	}
	if e.link != nil && err == nil {
		var shared []Allowance
		shared, err = e.sharedAllowances(ctx, listings)
		all = append(all, shared...)
	}
	slices.SortStableFunc(all, func(a, b Allowance) int {
		return cmp.Or(cmp.Compare(a.Host, b.Host), cmp.Compare(a.Key, b.Key), cmp.Compare(a.Route, b.Route), cmp.Compare(a.Setting, b.Setting))
	})
	return all, err
}

// A listing is a queue, or an Overall limit, whose allowances are to be listed.
type listing struct {
	listingID
	policy *Policy
	limit  meter.Limit
	queue  *hostQueue // nil if no call of this process has needed it
	ports  []string   // those of the host that once had caps of their own
}

// A listingID is a host's name, and what follows that in a store's key.
type listingID struct{ host, suffix string }

var overallSuffix = storeclient.OverallKey("")

func keySuffix(key string) string { return storeclient.Key("", key) }

// listing needs q's lock.
func (q *hostQueue) listing() listing {
	suffix := keySuffix(q.key)
	if q.gate.level == overallLevel {
		suffix = overallSuffix
	}
	return listing{listingID{q.name, suffix}, q.policy, q.gate.meter.Limit(), q, nil}
}

// hasKeys reports whether p expects its host's calls to have keys.
func (p *Policy) hasKeys() bool { return p.Key != nil || p.KeyLimit != nil }

// listings returns what to list, in order. If it fails it still returns what this process knows of.
func (e *Engine) listings(ctx context.Context) ([]listing, error) {
	byID := map[listingID]listing{}
	add := func(l listing) {
		if _, listed := byID[l.listingID]; !listed {
			byID[l.listingID] = l
		}
	}
	addNamed := func(p *Policy, key string) {
		limit, err := p.limitFor(key, e.link != nil)
		if err == nil { // otherwise the key's calls fail with that error, and it has no allowance
			add(listing{listingID: listingID{p.Pattern, keySuffix(key)}, policy: p, limit: limit})
		}
	}
	key := optionsOf(ctx).key
	for _, q := range e.queuesToList(key) {
		gr, now := q.lock()
		add(q.listing())
		gr.unlock(now)
	}
	named := e.settings.Load().Named
	for _, p := range named {
		if !p.hasKeys() {
			addNamed(p, "")
		}
		if key != "" && !p.ignoresKey {
			addNamed(p, key)
		}
	}
	others, err := e.readRosters(ctx)
	ports := map[string][]string{}
	for _, l := range others {
		add(l)
		ports[l.host] = append(ports[l.host], l.ports...)
	}

	for _, l := range slices.Collect(maps.Values(byID)) {
		add(e.overallListing(l.host, l.policy))
	}
	for _, p := range named {
		add(e.overallListing(p.Pattern, p))
	}
	for id, l := range byID {
		l.ports = ports[l.host]
		byID[id] = l
	}
	return slices.SortedFunc(maps.Values(byID), func(a, b listing) int {
		return cmp.Or(cmp.Compare(a.host, b.host), cmp.Compare(a.suffix, b.suffix))
	}), err
}

func (e *Engine) overallListing(host string, p *Policy) listing {
	e.mu.Lock()
	defer e.mu.Unlock()
	return listing{listingID{host, overallSuffix}, p, meter.Unbox(p.Overall), e.overalls[host], nil}
}

// queuesToList returns the queues of the hosts that the settings name, those of one key on such
// hosts, and the maxListedQueues others that matter most. Those of the key come first among them.
func (e *Engine) queuesToList(key string) (listed []*hostQueue) {
	type ranked struct {
		queue    *hostQueue
		rank     float64
		lastSent meter.Time
	}
	var best []ranked
	keepBest := func() {
		slices.SortFunc(best, func(a, b ranked) int { return cmp.Or(cmp.Compare(b.rank, a.rank), cmp.Compare(b.lastSent, a.lastSent)) })
		best = best[:min(len(best), maxListedQueues)]
	}
	e.eachQueue(func(q *hostQueue, _ *group, now meter.Time) {
		if !q.policy.Wildcard && (q.key == "" || q.key == key) {
			listed = append(listed, q)
		} else if rank, hasAny := q.rank(now); hasAny {
			if key != "" && q.key == key {
				rank += topRank
			}
			best = append(best, ranked{q, rank, q.lastSent})
		}
		if len(best) == 2*maxListedQueues {
			keepBest()
		}
	})
	keepBest()
	for _, r := range best {
		listed = append(listed, r.queue)
	}
	return listed
}

// rank says how much q's allowances matter, by what this process knows, and whether it has any.
// The most spent matters most. Any cap ranks above every rate, which is whole again soon.
func (q *hostQueue) rank(now meter.Time) (rank float64, hasAny bool) {
	for g := range q.gates() {
		limit := g.meter.Limit()
		hasAny = hasAny || !limit.IsZero() || g.hasSlots()
		for i, rule := range limit.Rules() {
			rank = max(rank, min(1, float64(g.use(now, i).Amount)/float64(rule.Size())))
		}
		if limit.HasCap() {
			rank = max(rank, 2+g.scope.CapsSpent())
		}
	}
	if q.quotas != nil {
		for b := range q.quotas.Balances(now) {
			rank, hasAny = max(rank, 1-float64(b.Remaining)/float64(b.Size)), true
		}
	}
	return rank, hasAny || q.overall != nil
}

// use returns this process's use of one rule of g's limit. g may be nil.
func (g *gate) use(now meter.Time, rule int) (use storeclient.Use) {
	switch {
	case g == nil || rule >= len(g.meter.Limit().Rules()): // an Update may have changed the limit
	case g.meter.Limit().Rules()[rule].Kind == meter.InFlight:
		use.Amount = g.inFlight()
	default:
		use.Amount, use.Rest = g.meter.Used(now, rule)
	}
	return use
}

// A listedScope is one of a listing's limits.
type listedScope struct {
	Allowance // has the fields that its rules have in common
	route     *Route
	limit     meter.Limit
}

// scopes returns the listing's own limit, which may be zero, and then those of its routes.
func (l listing) scopes() []listedScope {
	own := listedScope{Allowance: Allowance{Host: l.host, Pattern: l.policy.Pattern, Setting: HeldByLimit}, limit: l.limit}
	if l.suffix == overallSuffix {
		own.Setting = HeldByOverall
		return []listedScope{own}
	}
	if l.suffix != "" {
		own.Key = l.suffix[1 : 1+shortHash]
	}
	all := []listedScope{own}
	for _, r := range l.policy.Routes {
		s := own
		s.Setting, s.Route, s.route, s.limit = HeldByRouteLimit, r.Pattern, r, meter.Unbox(r.Limit)
		if !s.limit.IsZero() {
			all = append(all, s)
		}
	}
	return all
}

// allowances returns one for each of the scope's rules, whose use is given by its index.
func (s listedScope) allowances(use func(rule int) storeclient.Use) (all []Allowance) {
	now := time.Now()
	for i, rule := range s.limit.Rules() {
		a, used := s.Allowance, use(i)
		a.Kind, a.Unit, a.Rule = AllowanceRate, rule.Unit, meter.Box[throttle.Limit](meter.NewLimit(rule)).String()
		a.Size, a.Remaining = clampInt(rule.Size()), clampInt(rule.Size()-used.Amount)
		if used.Rest > 0 {
			a.Reset = now.Add(used.Rest)
		}
		switch {
		case rule.IsCap():
			// The period is found from a moment inside it, since this clock may differ a little from the store's.
			const inside = time.Hour
			_, a.Reset = rule.Period(a.Reset.Add(-inside))
			a.Kind = AllowanceCap
		case rule.Kind == meter.InFlight:
			a.Kind = AllowanceInFlight
		}
		all = append(all, a)
	}
	return all
}

func clampInt(n int64) int { return int(min(max(n, 0), math.MaxInt)) }

// slotAllowances returns the allowance of a MaxInFlight, or nothing if that is zero. g may be nil.
func slotAllowances(common Allowance, most int, g *gate) []Allowance {
	if most == 0 {
		return nil
	}
	var use storeclient.Use
	if g != nil {
		use.Amount = g.inFlight()
	}
	s := listedScope{Allowance: common, limit: meter.Unbox(throttle.InFlight(most))}
	return s.allowances(func(int) storeclient.Use { return use })
}

func (e *Engine) totalAllowances() []Allowance {
	gr := &e.shared
	gr.mu.Lock()
	now, g := e.now(), gr.root
	defer gr.unlock(now)
	s := listedScope{Allowance: Allowance{Setting: HeldByTotalLimit}, limit: g.meter.Limit()}
	all := s.allowances(func(rule int) storeclient.Use { return g.use(now, rule) })
	return append(all, slotAllowances(Allowance{Setting: HeldByTotalMaxInFlight}, e.settings.Load().Total.MaxInFlight, g)...)
}

// localAllowances returns those of a listing's allowances that no store keeps.
func (e *Engine) localAllowances(l listing) (all []Allowance) {
	var now meter.Time
	var own *gate
	var routes map[*Route]*gate
	q, scopes := l.queue, l.scopes()
	if q != nil {
		var gr *group
		gr, now = q.lock()
		defer gr.unlock(now)
		own, routes = &q.gate, q.routes
	}
	if e.link == nil {
		for _, s := range scopes {
			g := own
			if s.route != nil {
				g = routes[s.route]
			}
			all = append(all, s.allowances(func(rule int) storeclient.Use { return g.use(now, rule) })...)
		}
	}
	common := scopes[0].Allowance
	if l.suffix != overallSuffix {
		common.Setting = HeldByMaxInFlight
		all = append(all, slotAllowances(common, l.policy.MaxInFlight, own)...)
	}
	if q != nil && q.quotas != nil {
		all = append(all, q.quotaAllowances(now, common)...)
	}
	return all
}

// quotaAllowances returns the most spent of q's learned quotas.
func (q *hostQueue) quotaAllowances(now meter.Time, common Allowance) (all []Allowance) {
	common.Kind, common.Setting, common.Learned = AllowanceQuota, HeldByLearnedQuota, true
	balances := slices.SortedFunc(q.quotas.Balances(now), quota.MostSpentFirst)
	for _, b := range balances[:min(len(balances), maxListedQuotas)] {
		a := common
		a.Unit, a.Size, a.Remaining = b.Unit, clampInt(b.Size), clampInt(b.Remaining)
		if b.Reset != 0 {
			a.Reset = time.Now().Add(b.Reset - now)
		}
		if a.Key == "" && b.Credential != 0 {
			a.Key = fmt.Sprintf("%016x", b.Credential)[:shortHash]
		}
		all = append(all, a)
	}
	return all
}
