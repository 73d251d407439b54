package queue

import (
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
	var next atomic.Int64
	var readers sync.WaitGroup
	for range min(allowanceReaders, len(listings)) {
		readers.Go(func() {
			for i := next.Add(1) - 1; i < int64(len(listings)) && ctx.Err() == nil; i = next.Add(1) - 1 {
				var err error
				found[i], err = e.readListing(ctx, listings[i])
				if err != nil {
					fail(err)
				}
			}
		})
	}
	readers.Wait()
	return slices.Concat(found...), unreadError(context.Cause(ctx))
}

// unreadError returns the error of Allowances for that of the store, which may be nil.
func unreadError(err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("sluice: some allowances are left out: %w: %w", ErrStore, err)
}

func (e *Engine) readListing(ctx context.Context, l listing) (all []Allowance, err error) {
	scopes := l.scopes()
	if len(scopes) == 1 && l.limit.IsZero() {
		return nil, nil
	}
	asked := make([]throttle.Scope, len(scopes))
	for i, s := range scopes {
		asked[i] = throttle.Scope{Route: s.Route, Limit: meter.Box[throttle.Limit](s.limit)}
	}
	key, former, _ := e.storeKeys(l)
	use, err := e.link.ReadUse(ctx, key, former, asked)
	if err != nil {
		return nil, err
	}
	for i, s := range scopes {
		s.Shared = true
		all = append(all, s.allowances(func(rule int) storeclient.Use { return use[i][rule] })...)
	}
	return all, nil
}

// storeKeys returns a listing's key in the store, the keys under which its caps may once have
// been counted, and the key of its whole host if it is only a part of that.
func (e *Engine) storeKeys(l listing) (key string, former []string, wider string) {
	name, suffix, isOverall := l.host, l.suffix, l.suffix == overallSuffix
	if capNames := e.settings.Load().CapNames; capNames != nil && (l.policy.hasCap && !isOverall || l.limit.HasCap()) {
		name, former, wider = capNames(name)
	}
	if l.policy.ignoresKey && !isOverall {
		suffix = ""
	}
	for i := range former {
		former[i] += suffix
	}
	if wider != "" {
		wider += suffix
	}
	return name + suffix, former, wider
}
