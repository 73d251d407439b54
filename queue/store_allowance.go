package queue

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/sluice/sluice/internal/meter"
	"github.com/sluice/sluice/internal/storeclient"
	"github.com/sluice/sluice/throttle"
)

// allowanceReaders is how many listings are read from the store at once.
const allowanceReaders = 16

// sharedAllowances reads the listings' limits from the store. It stops at the first
// failure, and returns what it has read with the error.
func (e *Engine) sharedAllowances(ctx context.Context, listings []listing) ([]Allowance, error) {
	ctx, fail := context.WithCancelCause(ctx)
	defer fail(nil)
	found := make([][]Allowance, len(listings))
	pauses := make([]Stats, len(listings))
	var next atomic.Int64
	var readers sync.WaitGroup
	for range min(allowanceReaders, len(listings)) {
		readers.Go(func() {
			for i := next.Add(1) - 1; i < int64(len(listings)) && ctx.Err() == nil; i = next.Add(1) - 1 {
				var err error
				found[i], pauses[i], err = e.readListing(ctx, listings[i])
				if err != nil {
					fail(err)
				}
			}
		})
	}
	readers.Wait()
	e.keepReadPauses(listings, pauses)
	return slices.Concat(found...), unreadError(context.Cause(ctx))
}

// unreadError returns the error of Allowances for that of the store, which may be nil.
func unreadError(err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("sluice: some allowances are left out: %w: %w", ErrStore, err)
}

// readListing returns a listing's allowances, and the Stats of any pause that its downstream has asked for.
func (e *Engine) readListing(ctx context.Context, l listing) (all []Allowance, pause Stats, err error) {
	scopes := l.scopes()
	if len(scopes) == 1 && l.limit.IsZero() && (l.policy.Wildcard || l.suffix != "") {
		return nil, Stats{}, nil
	}
	asked := make([]throttle.Scope, len(scopes))
	for i, s := range scopes {
		asked[i] = throttle.Scope{Route: s.Route, Limit: meter.Box[throttle.Limit](s.limit)}
	}
	read, err := e.link.ReadUse(ctx, e.storeKeys(l), asked)
	if err != nil {
		return nil, Stats{}, err
	}
	for i, s := range scopes {
		s.Shared = true
		all = append(all, s.allowances(func(rule int) storeclient.Use { return read.Use[i][rule] })...)
	}
	return all, l.pauseIn(read), nil
}

// pauseIn returns the Stats of the longest pause or hold in a reading.
func (l listing) pauseIn(read storeclient.Reading) Stats {
	s := Stats{Pattern: l.policy.Pattern, Paused: read.Paused}
	for _, note := range read.Notes {
		kind, key, _, ok := parseNoteName(note.Name)
		if ok && kind == holdNote && note.Value == heldValue && !l.policy.NoLearning {
			s.add(Stats{Paused: note.Life, PausedScope: key.Width.String()})
		}
	}
	s.Paused = min(s.Paused, l.policy.maxPause())
	return s
}

// A pauseReading is the pauses that Allowances last found in the store. A queue hears of those
// only when it has a call, so Stats would otherwise miss them in a quiet process.
type pauseReading struct {
	at     meter.Time
	byHost map[string]Stats
}

func (e *Engine) keepReadPauses(listings []listing, pauses []Stats) {
	read := &pauseReading{at: e.now(), byHost: map[string]Stats{}}
	for i, l := range listings {
		if pauses[i].Paused > read.byHost[l.host].Paused {
			read.byHost[l.host] = pauses[i]
		}
	}
	e.lastRead.Store(read)
}

// addTo adds the pauses to each host's Stats. It adds none once they are old, since a hold can be lifted early. r may be nil.
func (r *pauseReading) addTo(now meter.Time, all map[string]Stats) {
	if r == nil || now >= r.at+pausesGoodFor {
		return
	}
	for host, pause := range r.byHost {
		left := pause.Paused - (now - r.at)
		if s := all[host]; left > s.Paused {
			s.Pattern, s.HeldBy = pause.Pattern, cmp.Or(s.HeldBy, HeldByPause)
			s.add(Stats{Paused: left, PausedScope: pause.PausedScope})
			all[host] = s
		}
	}
}

// storeKeys returns a listing's keys in the store.
func (e *Engine) storeKeys(l listing) (keys storeclient.Keys) {
	name, suffix, isOverall := l.host, l.suffix, l.suffix == overallSuffix
	var former []string
	var wider string
	if capNames := e.settings.Load().CapNames; capNames != nil && (l.policy.hasCap && !isOverall || l.limit.HasCap()) {
		name, former, wider = capNames(name)
	}
	if l.policy.ignoresKey && !isOverall {
		suffix = ""
	}
	keys.Own = name + suffix
	if name != l.host && !isOverall {
		keys.Released = l.host + suffix
	}
	for _, spelling := range former {
		keys.Former = append(keys.Former, spelling+suffix)
	}
	for _, port := range l.ports {
		keys.Former = append(keys.Former, port+suffix)
	}
	if wider != "" {
		keys.Wider = wider + suffix
	}

	// A cap on the whole host keeps its count when it moves between Limit and Overall. While
	// both may have a cap, each counts the same calls for itself.
	switch p := l.policy; {
	case !l.limit.HasCap() || !e.forHosts:
	case isOverall && p.KeyLimit == nil && !meter.Unbox(p.Limit).HasCap():
		keys.Sibling = name
		if name != l.host {
			keys.Former = append(keys.Former, l.host) // where Limit is counted beside the first release
		}
	case !isOverall && p.ignoresKey && !meter.Unbox(p.Overall).HasCap():
		keys.Sibling = name + overallSuffix
	}
	return keys
}
