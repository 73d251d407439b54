package statuspage

import (
	"cmp"
	"context"
	"slices"
	"strings"
	"time"

	"github.com/sluice/sluice/queue"
	"github.com/sluice/sluice/transport"
)

// maxHosts bounds the hosts in a report.
const maxHosts = 100

// A report is all that the page shows. Its JSON is documented in docs/operations.md.
type report struct {
	Time   time.Time `json:"time"`
	Filter string    `json:"-"`
	// StoreFailed stands in for the store's error, whose text may hold an address or a password.
	StoreFailed bool        `json:"store_failed"`
	Total       []allowance `json:"total"`
	Hosts       []host      `json:"hosts"`
	MoreHosts   int         `json:"more_hosts"`
}

// A host's state, from best to worst.
const (
	stateOK      = "ok"
	stateLow     = "low"     // a cap or a quota is nearly spent
	stateWaiting = "waiting" // calls wait, and leave in turn
	stateStopped = "stopped" // some or all calls cannot leave
)

var states = []string{stateOK, stateLow, stateWaiting, stateStopped}

// nearlySpent is the part of a cap or a quota from which it is low.
const nearlySpent = 0.8

type host struct {
	Host    string `json:"host"`
	Pattern string `json:"pattern"`
	State   string `json:"state"`
	HeldBy  string `json:"held_by,omitempty"`
	Scope   string `json:"scope,omitempty"`
	Advice  string `json:"advice,omitempty"`

	Queues       int     `json:"queues"`
	Waiting      int     `json:"waiting"`
	InFlight     int     `json:"in_flight"`
	ExpectedWait seconds `json:"expected_wait_seconds"`
	Paused       seconds `json:"paused_seconds"`
	Down         seconds `json:"down_seconds"`
	Latency      seconds `json:"latency_seconds"`
	StoreDown    bool    `json:"store_down"`

	LearnedRate        float64 `json:"learned_rate"`
	LearnedConcurrency int     `json:"learned_concurrency"`

	Sent      int64 `json:"sent"`
	Throttled int64 `json:"throttled"`
	Failed    int64 `json:"failed"`
	Refused   int64 `json:"refused"`

	Allowances []allowance `json:"allowances"`
}

type seconds float64

func secondsOf(d time.Duration) seconds { return seconds(d.Seconds()) }

type allowance struct {
	Key       string    `json:"key,omitempty"`
	Route     string    `json:"route,omitempty"`
	Kind      string    `json:"kind"`
	Setting   string    `json:"setting"`
	Rule      string    `json:"rule,omitempty"`
	Unit      string    `json:"unit,omitempty"`
	Size      int       `json:"size"`
	Remaining int       `json:"remaining"`
	Spent     float64   `json:"spent"`
	Reset     time.Time `json:"reset,omitzero"`
	Learned   bool      `json:"learned"`
	Shared    bool      `json:"shared"`
}

// State says how worrying the allowance is. A rate that is all in use is only doing its job.
func (a allowance) State() string {
	isBudget := a.Kind == queue.AllowanceCap || a.Kind == queue.AllowanceQuota
	switch {
	case isBudget && a.Remaining == 0:
		return stateStopped
	case a.Spent >= nearlySpent && isBudget:
		return stateLow
	case a.Spent >= nearlySpent:
		return stateWaiting
	}
	return stateOK
}

func newReport(ctx context.Context, t *transport.Transport, filter string) *report {
	all, err := t.Allowances(ctx) // first, since it also brings news of other processes' pauses
	stats := t.Stats()
	r := &report{Time: time.Now().UTC(), Filter: strings.ToLower(strings.TrimSpace(filter)), StoreFailed: err != nil, Hosts: []host{}}

	byHost := map[string][]allowance{}
	for _, a := range all {
		byHost[a.Host] = append(byHost[a.Host], allowance{
			Key: a.Key, Route: a.Route, Kind: a.Kind, Setting: a.Setting, Rule: a.Rule, Unit: a.Unit,
			Size: a.Size, Remaining: a.Remaining, Spent: a.Spent(), Reset: a.Reset.UTC(), Learned: a.Learned, Shared: a.Shared,
		})
		if _, called := stats[a.Host]; !called && a.Host != "" {
			stats[a.Host] = queue.Stats{Pattern: a.Pattern}
		}
	}
	r.Total = append([]allowance{}, byHost[""]...)

	// There may be very many hosts, so the list is cut back whenever it has doubled.
	keepWorst := func() {
		slices.SortFunc(r.Hosts, worstFirst)
		r.MoreHosts += max(0, len(r.Hosts)-maxHosts)
		r.Hosts = r.Hosts[:min(len(r.Hosts), maxHosts)]
	}
	for name, s := range stats {
		if !strings.Contains(name, r.Filter) {
			continue
		}
		h := newHost(name, &s, byHost[name])
		if r.MoreHosts > 0 && worstFirst(h, r.Hosts[maxHosts-1]) > 0 {
			r.MoreHosts++
			continue
		}
		r.Hosts = append(r.Hosts, h)
		if len(r.Hosts) == 2*maxHosts {
			keepWorst()
		}
	}
	keepWorst()
	return r
}

// worstFirst puts trouble first, then the hosts that have settings of their own, and then the busiest.
func worstFirst(a, b host) int {
	named := func(h *host) int {
		if h.Host == h.Pattern {
			return 1
		}
		return 0
	}
	return cmp.Or(
		cmp.Compare(slices.Index(states, b.State), slices.Index(states, a.State)),
		cmp.Compare(b.Waiting, a.Waiting), cmp.Compare(named(&b), named(&a)), cmp.Compare(b.Sent, a.Sent), cmp.Compare(a.Host, b.Host),
	)
}

func newHost(name string, s *queue.Stats, allowances []allowance) host {
	h := host{
		Host: name, Pattern: s.Pattern, State: stateOK, HeldBy: s.HeldBy, Allowances: append([]allowance{}, allowances...),
		Queues: s.Queues, Waiting: s.Waiting, InFlight: s.InFlight, StoreDown: s.StoreDown,
		ExpectedWait: secondsOf(s.ExpectedWait), Paused: secondsOf(s.Paused), Down: secondsOf(s.Down), Latency: secondsOf(s.Latency),
		LearnedRate: s.LearnedRate, LearnedConcurrency: s.LearnedConcurrency,
		Sent: s.Sent, Throttled: s.Throttled, Failed: s.Failed,
		Refused: s.RefusedClosed + s.RefusedCost + s.RefusedFull + s.RefusedTooLate + s.RefusedStore,
	}
	// A spent cap or quota refuses calls at once, so no waiting call names it. Its bar shows it
	// anyway, so it does not take the place of a pause or an outage, which nothing else would show.
	isHalted := h.HeldBy == queue.HeldByManualPause || h.HeldBy == queue.HeldByPause || h.HeldBy == queue.HeldByOutage
	for _, a := range allowances {
		switch state := a.State(); {
		case state == stateLow && h.State == stateOK:
			h.State = stateLow
		case state != stateStopped:
		case a.Kind == queue.AllowanceCap && !isHalted:
			h.State, h.HeldBy = stateStopped, queue.HeldByCap
		default:
			h.State, h.HeldBy = stateStopped, cmp.Or(h.HeldBy, queue.HeldByLearnedQuota)
		}
	}
	switch {
	case h.HeldBy == queue.HeldByOutage:
		h.State, h.Scope = stateStopped, s.DownScope
	case h.HeldBy == queue.HeldByPause:
		h.State, h.Scope = stateStopped, s.PausedScope
	case h.HeldBy == queue.HeldByManualPause || h.StoreDown:
		h.State = stateStopped
	case h.Waiting > 0 && h.State != stateStopped:
		h.State = stateWaiting
	}
	h.Advice = advice[h.HeldBy]
	switch {
	case h.Advice != "":
	case h.StoreDown:
		h.Advice = storeDownAdvice
	case h.State == stateLow:
		h.Advice = lowAdvice
	}
	return h
}
