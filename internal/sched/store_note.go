package sched

import (
	"slices"
	"time"

	"github.com/sluice/sluice/internal/meter"
	"github.com/sluice/sluice/throttle"
)

// resendFor is how far into an outage notes are sent again unprompted. A Ledger
// remembers a request's number for longer.
const resendFor = 4 * time.Minute

// An outbox holds what a queue has to tell its store.
type outbox struct {
	notes  map[*gate]*note // for the next round trip
	stored chan struct{}   // closed when they have been delivered
	// unsure is a failed request, which the store may have had. Its notes go again,
	// alone and under its number, until that is answered; so each counts once.
	unsure *ask
	resend *time.Timer
}

// A note is what the store has yet to hear about a gate.
type note struct {
	pause, leave bool
	settlements  []throttle.Settlement
}

func (r *remote) noteFor(g *gate) *note {
	if r.notes == nil {
		r.notes = map[*gate]*note{}
	}
	if r.notes[g] == nil {
		r.notes[g] = new(note)
	}
	return r.notes[g]
}

func (r *remote) notePause(g *gate) { r.noteFor(g).pause = true }

// noteSettlement corrects a grant that the store made at storedAt.
func (r *remote) noteSettlement(route *gate, storedAt int64, delta meter.Charge) {
	if storedAt == 0 {
		return // it left during an outage, so the store never charged it
	}
	for _, g := range [...]*gate{route, &r.q.gate} {
		if g == nil {
			continue
		}
		for _, u := range append([]meter.Unit{{N: delta.Cost}}, delta.Units...) {
			counts := func(rule meter.Rule) bool { return rule.Unit == u.Name }
			if u.N != 0 && slices.ContainsFunc(g.meter.Limit().Rules(), counts) {
				n := r.noteFor(g)
				n.settlements = append(n.settlements, throttle.Settlement{At: time.Unix(0, storedAt), Unit: u.Name, Delta: u.N})
				if u.N < 0 {
					r.hasten(g)
				}
			}
		}
	}
}

// noteUnbilled takes a call that was made, but not acted on, off its caps.
func (r *remote) noteUnbilled(t *ticket) {
	capsCalls := func(rule meter.Rule) bool { return rule.IsCap() && rule.Unit == "" }
	for _, g := range [...]*gate{t.route, &r.q.gate} {
		if g != nil && t.charge.Cost > 0 && slices.ContainsFunc(g.meter.Limit().Rules(), capsCalls) {
			n := r.noteFor(g)
			n.settlements = append(n.settlements, throttle.Settlement{At: time.Unix(0, t.storedAt), Delta: -t.charge.Cost, CapsOnly: true})
		}
	}
}

func (r *remote) pending() bool { return len(r.notes) > 0 || r.unsure != nil }

func (r *remote) worthResending(now meter.Time) bool {
	return now-r.downAt < resendFor || r.down == nil
}

func (r *remote) keepUnsure(failed *ask) {
	if len(failed.notes) > 0 {
		r.unsure = &ask{notes: failed.notes, req: throttle.Request{Seq: failed.req.Seq}}
	}
}

// takeNotes moves the next notes into a, and numbers it.
func (r *remote) takeNotes(now meter.Time, a *ask) {
	if r.unsure == nil {
		a.notes, a.stored, a.req.Seq = r.notes, r.stored, r.seq.Add(1)
		r.notes, r.stored = nil, nil
	} else {
		a.notes, a.req.Seq, a.forCalls = r.unsure.notes, r.unsure.req.Seq, false
		r.unsure = nil
	}
	for g, n := range a.notes {
		if !r.worthResending(now) { // a debt can bear counting twice; a refund cannot
			n.settlements = slices.DeleteFunc(slices.Clone(n.settlements), func(s throttle.Settlement) bool { return s.Delta < 0 })
		}
		i := a.scope(g)
		s := &a.req.Scopes[i]
		if s.Settlements, s.Leave = n.settlements, n.leave; n.pause {
			s.Pause = max(0, g.paused-now)
		}
	}
}

// flushLocked sees to it that the notes are sent. It returns a channel that is
// closed once that has been tried, or nil if there is nothing to wait for.
func (r *remote) flushLocked(now meter.Time) <-chan struct{} {
	switch {
	case !r.pending():
		return nil
	case r.down != nil && now < r.retryAt:
		r.resendLaterLocked(now)
		return nil
	case r.asking == nil:
		r.askLocked(false, nil)
	}
	if r.down != nil {
		return nil
	}
	if r.stored == nil {
		r.stored = make(chan struct{})
	}
	return r.stored
}

// resendLaterLocked delivers the notes even if no call comes to take them along.
// Until then other processes would spend what this one owes.
func (r *remote) resendLaterLocked(now meter.Time) {
	if r.resend != nil || !r.worthResending(now) || r.q.set.closed.Load() {
		return
	}
	r.resend = time.AfterFunc(max(r.retryAt-now, (now-r.downAt)/4), func() {
		gr, now := r.q.lock()
		defer gr.mu.Unlock()
		if r.resend = nil; !r.q.set.closed.Load() {
			r.flushLocked(now)
		}
	})
}
