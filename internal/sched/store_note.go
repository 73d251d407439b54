package sched

import (
	"slices"
	"time"

	"github.com/sluice/sluice/internal/meter"
	"github.com/sluice/sluice/throttle"
)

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

// flushLocked sees to it that the notes are sent. It returns a channel that is
// closed once that has been tried, or nil if there is nothing to wait for.
func (r *remote) flushLocked(now meter.Time) <-chan struct{} {
	if len(r.notes) == 0 || r.down != nil && now < r.retryAt {
		return nil
	}
	if r.stored == nil {
		r.stored = make(chan struct{})
	}
	stored := r.stored
	if r.asking == nil {
		r.askLocked(new(ask))
	}
	if r.down != nil {
		return nil
	}
	return stored
}
