package queue

import (
	"context"

	"github.com/sluice/sluice/internal/meter"
	"github.com/sluice/sluice/internal/storeclient"
)

// A queue learns of caps and of other processes only by asking its store for a grant. A
// forecast must not take one, so it reads the store instead.

// A reading is what a store said of one gate.
type reading struct {
	storeclient.State
	err error
}

// readings is nil without a store.
type readings map[*gate]reading

// readStore reads the gates of the call's path. Its error is the context's. No lock may be held.
func (c *Call) readStore(ctx context.Context) (readings, error) {
	q := c.queue
	if q.store == nil {
		return nil, nil
	}
	type read struct {
		*storeclient.Read
		gates []*gate
	}
	var reads []read
	gr, now := q.lock()
	c.setPolicy(q.policy)
	if route := q.routeGate(now, c.route); route != nil {
		reads = append(reads, read{q.store.client.NewRead(now, route.scope), []*gate{&q.gate, route}})
	} else {
		reads = append(reads, read{q.store.client.NewRead(now), []*gate{&q.gate}})
	}
	if o := q.overall; o != nil {
		reads = append(reads, read{o.store.client.NewRead(now), []*gate{&o.gate}})
	}
	gr.unlock(now)

	all := readings{}
	for _, r := range reads {
		states, err := r.Send(ctx)
		for i, g := range r.gates {
			all[g] = reading{states[i], err}
		}
	}
	return all, ctx.Err()
}

// refusal returns the refusal of a waiter whose cap is spent, or that cannot go while its
// store is down. It returns nil for any other.
func (all readings) refusal(now meter.Time, gr *group, w *waiter, p *path) *Error {
	for _, g := range p {
		r, found := all[g]
		if !found {
			continue
		}
		s := g.queue.store
		call := s.call(w, p)
		if r.err != nil && (s.client.Capped(call) || s.client.Down() != nil && !s.client.Bypasses(call)) {
			why := p.refusal(ErrStore, SettingStore, "")
			why.Cause, why.RetryAfter = r.err, max(0, s.client.RetryAt()-now)
			return why
		}
		var need meter.Charge
		need.Add(gr.ahead(w, g), 1)
		for granted := range s.client.Granted(meter.Never) {
			need.Add(granted, -1) // the store has counted those
		}
		reopens := r.CapWait(need, w.Charge())
		if reopens > 0 {
			w.heldBy = byCap
			why := w.tooLate(now, p, meter.Add(now, reopens))
			why.Setting, why.Value = g.limitCause().String(), ""
			return why
		}
	}
	return nil
}

// addPauses puts a forecast off until the pauses that other processes have shared are over.
func (all readings) addPauses(now meter.Time, w *waiter, p *path, f *forecast) {
	for _, r := range all {
		resumes := meter.Add(now, min(r.Paused, p.queue().policy.maxPause()))
		if resumes > f.at {
			f.at, f.late = resumes, f.late || resumes >= w.leaveBy(p)
			w.heldBy, w.heldWidth = byPause, 0
		}
	}
}
