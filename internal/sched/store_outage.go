package sched

import (
	"cmp"
	"slices"
	"time"

	"github.com/sluice/sluice/internal/meter"
)

const (
	// storeRetry is how long after a failure the store is left alone.
	storeRetry = 250 * time.Millisecond
	// shareAfter is how long a process keeps to its share once the store is back.
	// The others may not have noticed yet, and their shares would add to its limit.
	shareAfter = 3 * time.Second
	// maxNews bounds the events about the store that wait for a caller.
	maxNews = 16
)

// outage is the state of a queue whose store has failed.
type outage struct {
	down       error
	downAt     meter.Time
	retryAt    meter.Time
	seen       int // processes on this key, at the last reply
	shares     map[*gate]*portion
	shareUntil meter.Time
}

// A portion is one process's part of a gate's limit.
type portion struct {
	meter.Meter
	of meter.Limit
}

func (r *remote) processes() int {
	return cmp.Or(max(r.policy.Processes, 0), r.seen, int(r.members.Load()))
}

// indispensable reports whether calls on p are refused in an outage.
func (r *remote) indispensable(p *path) bool {
	return p.limited() && (r.policy.Strict || r.processes() == 0 || p.capped())
}

func (r *remote) failLocked(now meter.Time, a *ask, err error) {
	if r.down == nil {
		r.downAt = now
		r.announceLocked(EventStoreDown, err)
	}
	r.down, r.retryAt, r.shareUntil = err, now+storeRetry, meter.Never
	clear(r.turns)
	r.keepUnsure(a)
	if r.stored != nil {
		close(r.stored)
		r.stored = nil
	}
}

func (r *remote) recoverLocked(now meter.Time, members int) {
	if r.down != nil {
		r.announceLocked(EventStoreUp, nil)
		if r.down, r.shareUntil = nil, 0; len(r.shares) > 0 {
			r.shareUntil = now + shareAfter
		}
	}
	if now >= r.shareUntil {
		r.shares, r.seen = nil, members
		if members > 0 {
			r.members.Store(int64(members))
		}
	}
}

func (r *remote) announceLocked(kind string, err error) {
	for news := r.q.set.news; ; {
		select {
		case news <- Event{Kind: kind, Host: r.q.name, Pattern: r.q.policy.Pattern, Err: err}:
			return
		default:
		}
		select {
		case <-news: // the newest matters most
		default:
		}
	}
}

// shareOf returns the meter of this process's share of g, or nil if none applies.
// c is the call that wants it.
func (r *remote) shareOf(now meter.Time, g *gate, c meter.Charge) *meter.Meter {
	if now >= r.shareUntil || g == nil || g.level != routeLevel && g.level != queueLevel ||
		r.policy.Strict || r.processes() == 0 {
		return nil
	}
	if r.shares == nil {
		r.shares = map[*gate]*portion{}
	}
	s, limit := r.shares[g], g.meter.Limit()
	if s == nil {
		// It starts empty: the others may have just spent the interval.
		s = &portion{of: limit}
		s.SetLimit(now, limit.Share(r.processes()))
		s.Spend(now, now, meter.Charge{Cost: 1, Units: c.Units})
		r.shares[g] = s
	} else if !slices.Equal(s.of.Rules(), limit.Rules()) {
		s.of = limit
		s.SetLimit(now, limit.Share(r.processes()))
	}
	return &s.Meter
}

func (r *remote) shareReadyAt(now meter.Time, g *gate, ahead, own meter.Charge) meter.Time {
	if m := r.shareOf(now, g, own); m != nil {
		return m.ReadyAt(now, ahead, own)
	}
	return 0
}

func (r *remote) spendShares(now, due meter.Time, w *waiter, p *path) {
	for _, g := range p {
		if m := r.shareOf(now, g, w.charge()); m != nil {
			m.Spend(now, max(due, w.arrival), w.charge())
		}
	}
}
