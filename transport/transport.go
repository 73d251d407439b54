// Package transport is an [http.RoundTripper] that spends each host's allowance
// fully, stays inside it, and never repeats a call that is not safe to repeat.
//
// Set a [Transport] as an [http.Client]'s. Each request waits in its host's queue,
// is sent by the base transport, and is judged by its answer: a 429 slows the
// host and is sent again, and a failure is sent again only if that is safe.
// Package queue has the per-call settings and the errors.
//
// When Sluice gives up, the caller gets the last attempt that may have been acted
// on; failing that, the last 429; failing that, a [*queue.Error]. A response comes
// with a nil error and a readable body. A caller who cancels gets the context's error.
package transport

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"sync/atomic"

	"github.com/sluice/sluice/internal/meter"
	"github.com/sluice/sluice/queue"
)

// A Transport paces and retries requests. It is safe for concurrent use, and has
// no goroutine or timer while nobody waits, except to keep up with a Store: to renew
// leases, resend settlements, restore lost caps and hear of a Resume.
// Share one among all the clients that spend the same allowances.
type Transport struct {
	own      sender
	engine   *queue.Engine
	hasStore bool
	copied   atomic.Int64 // the bytes of request bodies that calls now keep
}

// New returns a Transport, or an error that says which host's setting is invalid and how to fix it.
func New(cfg Config) (*Transport, error) {
	t := &Transport{hasStore: cfg.Store != nil}
	engineConfig, err := t.engineConfig(cfg)
	if err != nil {
		return nil, err
	}
	t.engine = queue.NewEngine(engineConfig)
	if cfg.Base == nil {
		cfg.Base = http.DefaultTransport
	}
	t.own = *t.newSender(cfg.Base)
	return t, nil
}

// engineConfig checks cfg, and returns it as the engine needs it.
func (t *Transport) engineConfig(cfg Config) (queue.EngineConfig, error) {
	total := &queue.Policy{Limit: cfg.Total.Limit, Capacity: cfg.Total.Capacity, MaxInFlight: cfg.Total.MaxInFlight}
	if meter.Unbox(total.Limit).HasCap() {
		return queue.EngineConfig{}, errors.New("sluice: Total.Limit: a Daily or Monthly cap needs the Store, but Total is per process; put the cap on a host")
	}
	err := total.Prepare(false)
	if err != nil {
		return queue.EngineConfig{}, fmt.Errorf("sluice: Total.%w", err)
	}
	if cfg.MaxQueues < 0 {
		return queue.EngineConfig{}, fmt.Errorf("sluice: MaxQueues is %d; make it positive, or 0 for the default", cfg.MaxQueues)
	}
	hosts, err := newDirectory(cfg.Hosts, t.hasStore)
	if err != nil {
		return queue.EngineConfig{}, err
	}
	return queue.EngineConfig{
		Resolve: hosts.resolve, Named: hosts.named(), CapNames: hosts.capNames, PartName: hosts.partName, Total: total, MaxQueues: cfg.MaxQueues,
		Identify: identify, Fingerprint: fingerprint, Patience: patience, Ramps: true, Store: cfg.Store, OnEvent: cfg.OnEvent,
	}, nil
}

// RoundTrip implements [http.RoundTripper].
func (t *Transport) RoundTrip(req *http.Request) (*http.Response, error) { return t.own.RoundTrip(req) }

// CloseIdleConnections passes the call on to the base transport.
func (t *Transport) CloseIdleConnections() { t.own.CloseIdleConnections() }

// Wrap returns a RoundTripper that shares t's queues but sends through another
// base. Nil means t's own.
func (t *Transport) Wrap(base http.RoundTripper) http.RoundTripper { return t.over(base) }

func (t *Transport) over(base http.RoundTripper) *sender {
	if client, ok := base.(*installed); ok && client.t == t {
		base = client.sender
	}
	// A base that is t already would make each call queue and pay twice.
	if s, ok := base.(*sender); ok && s.t == t {
		base = s.base
	} else if other, _ := base.(*Transport); other == t || base == nil {
		base = t.own.base
	}
	return t.newSender(base)
}

// Update replaces Hosts, Total and MaxQueues, for calls that already wait too:
// any that no longer fit are refused. It keeps debts, pauses and what has been
// learned, and grants no fresh burst. Base, Store and OnEvent stay as New set
// them. On an error nothing changes.
func (t *Transport) Update(cfg Config) error {
	if cfg.Store != nil && !t.hasStore {
		return errors.New("sluice: Store cannot be added by Update; give it to New")
	}
	engineConfig, err := t.engineConfig(cfg)
	if err != nil {
		return err
	}
	return t.engine.Update(engineConfig)
}

// Shutdown refuses new calls and retries with [queue.ErrClosed], and returns nil
// once all that were waiting have left. If ctx ends first, it refuses the rest and
// returns ctx's error. It neither cancels nor waits for what has been sent.
func (t *Transport) Shutdown(ctx context.Context) error { return t.engine.Shutdown(ctx) }

// Allowances returns what is left of each limit, cap and learned quota, sorted by host, key
// and route. It spends nothing. It visits every queue, so it is for a scrape or a
// status page, and not for each request.
//
// It lists every host that Config.Hosts names. Of the keys, and the hosts under wildcards, it
// lists the 200 that are most spent, those with caps first. A key that ctx has from [WithKey]
// is listed on every named host that it would split, and comes first under wildcards.
//
// With a Store, the figures for limits and caps are those of all processes, even if this one
// has made no call. The list then also has the 200 keys and wildcard hosts that any process
// has most lately begun to use. If the store fails, what it keeps is left out, and the
// rest comes with an error that matches [queue.ErrStore].
func (t *Transport) Allowances(ctx context.Context) ([]queue.Allowance, error) {
	return t.engine.Allowances(ctx)
}

// Stats returns a snapshot for each host that has a queue or is paused. When a queue is
// evicted its counts move to the entry for its Pattern, so none is lost.
func (t *Transport) Stats() map[string]queue.Stats {
	return t.engine.Stats()
}
