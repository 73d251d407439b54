package queue

import (
	"context"
	"encoding/json"
	"fmt"
	"time"
	"weak"

	"github.com/sluice/sluice/internal/meter"
	"github.com/sluice/sluice/throttle"
)

// A store keeps each of a host's keys apart, perhaps on different servers, so no queue's own
// request can bring news of a pause of them all. The orders are notes under one more key.
// A process reads those beside its queues' requests, and by a timer while it knows of a pause.

const (
	// pausesKey is part of a stored format. No host's name starts with "#".
	pausesKey = "#pauses"

	// A process reads the orders every readPausesEvery. Its calls wait for that only if what it
	// knows is older than pausesGoodFor, so a busy process never waits.
	readPausesEvery = time.Second
	pausesGoodFor   = 1500 * time.Millisecond

	// minOrderLife keeps even an order that replaces nothing long enough for every process to hear it.
	minOrderLife = time.Minute
	// maxSharedPauses is well below the notes that a store keeps, so that pauses do not push each other out.
	maxSharedPauses = 128
)

var errTooManyPauses = fmt.Errorf("%d hosts are paused already, which is the most that a store holds", maxSharedPauses)

// A pauseNote is the value of a host's note. It is a stored format.
type pauseNote struct {
	ID  string        `json:"id"`
	For time.Duration `json:"for"` // from when the note was written
}

// A pauseWatch says when to read the orders. manualPauses.mu guards all but turn.
type pauseWatch struct {
	turn             chan struct{} // has an element during sharePauses
	reading          delivery      // nil unless checkPauses has a read under way
	dueAt, goodUntil meter.Time
	timer            *time.Timer
}

// checkPauses starts to read the orders if that is due. It returns what a call has to wait
// for before it uses a grant, which is mostly nothing.
func (e *Engine) checkPauses() delivery {
	if e.link == nil || !e.forHosts {
		return nil
	}
	p, w := &e.pauses, &e.pauses.watch
	p.mu.Lock()
	defer p.mu.Unlock()
	now := e.now()
	if w.reading == nil && now >= w.dueAt {
		w.reading, w.dueAt = make(delivery), now+readPausesEvery
		e.busy.Add(1)
		go e.readPauses(now)
	}
	if now < w.goodUntil {
		return nil
	}
	return w.reading
}

func (e *Engine) readPauses(began meter.Time) {
	defer e.done()
	_ = e.sharePauses(context.Background()) // the known pauses stand, and the queues report the store's outages
	p, w := &e.pauses, &e.pauses.watch
	p.mu.Lock()
	defer p.mu.Unlock()
	w.reading.end()
	w.reading, w.goodUntil = nil, began+pausesGoodFor
}

// sharePauses adopts the store's orders, and gives the store those that it lacks.
func (e *Engine) sharePauses(ctx context.Context) error {
	if e.link == nil {
		return nil
	}
	p := &e.pauses
	defer e.watchPauses()
	// Only one runs at a time, or an old reading could undo an order that has just been written.
	select {
	case p.watch.turn <- struct{}{}:
		defer func() { <-p.watch.turn }()
	case <-ctx.Done():
		return ctx.Err()
	}

	askedAt := e.now()
	notes, err := e.link.ReadNotes(ctx, pausesKey)
	if err != nil {
		return err
	}
	stored := parseOrders(askedAt, e.now(), notes)
	news := p.adopt(e.now(), stored)
	if len(news) > 0 {
		e.applyPauses()
	}
	for _, host := range news {
		e.announce(e.pauseEvent(host, stored[host].until-e.now()))
	}

	missing, tooMany := p.missingFrom(e.now(), stored)
	if len(missing) == 0 {
		return tooMany
	}
	if err := e.link.WriteNotes(ctx, pausesKey, orderNotes(e.now(), missing)); err != nil {
		return err
	}
	p.markSent(missing)
	return tooMany
}

// parseOrders reads the notes of a reply that was asked for at one time and came at another.
// It errs towards an order that is older, and that lasts longer.
func parseOrders(askedAt, now meter.Time, notes []throttle.Note) map[string]manualPause {
	orders := make(map[string]manualPause, len(notes))
	for _, note := range notes {
		var value pauseNote
		if json.Unmarshal([]byte(note.Value), &value) != nil {
			continue
		}
		order := manualPause{id: value.ID, setAt: askedAt - note.Age, keepUntil: meter.Add(now, note.Life)}
		if value.For > note.Age {
			order.until = meter.Add(now, value.For-note.Age)
		}
		orders[note.Name] = order
	}
	return orders
}

func orderNotes(now meter.Time, orders map[string]manualPause) (notes []throttle.Note) {
	for host, order := range orders {
		value, _ := json.Marshal(pauseNote{ID: order.id, For: max(0, order.until-now)}) // it cannot fail
		notes = append(notes, throttle.Note{Name: host, Value: string(value), Life: max(order.keepUntil-now, minOrderLife)})
	}
	return notes
}

// adopt takes over the store's orders, but for those that an unsent one replaces. It
// returns the hosts whose pause has changed.
func (p *manualPauses) adopt(now meter.Time, stored map[string]manualPause) (changed []string) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for host, theirs := range stored {
		ours := p.byHost[host]
		switch {
		case ours.id == theirs.id:
			ours.unsent = false
		case ours.unsent && ours.setAt >= theirs.setAt:
		default:
			if max(ours.until, theirs.until) > now {
				changed = append(changed, host)
			}
			ours = theirs
		}
		ours.keepUntil = max(ours.keepUntil, theirs.keepUntil)
		p.byHost[host] = ours
	}
	return changed
}

// missingFrom returns the orders that the store should be given: those that are unsent, and
// the pauses that it has lost. Its error says that it has left some out.
func (p *manualPauses) missingFrom(now meter.Time, stored map[string]manualPause) (missing map[string]manualPause, err error) {
	room := maxSharedPauses
	for _, order := range stored {
		if order.until > now {
			room--
		}
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	p.forget(now)
	missing = map[string]manualPause{}
	for host, order := range p.byHost {
		_, isStored := stored[host]
		// A pause that is about to end may be missing only because the store's copy has ended.
		isLost := !isStored && order.until > now+readPausesEvery
		takesRoom := order.until > now && stored[host].until <= now
		switch {
		case !order.unsent && !isLost:
		case !takesRoom:
			missing[host] = order
		case room > 0:
			missing[host] = order
			room--
		default:
			err = errTooManyPauses
		}
	}
	return missing, err
}

func (p *manualPauses) isUnsent(host string) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.byHost[host].unsent
}

func (p *manualPauses) markSent(sent map[string]manualPause) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for host, order := range sent {
		if ours := p.byHost[host]; ours.id == order.id {
			ours.unsent = false
			p.byHost[host] = ours
		}
	}
}

// watchPauses has the orders read again soon, if a host is paused or an order is unsent. A
// paused queue sends the store no requests, so nothing else would hear of a Resume.
func (e *Engine) watchPauses() {
	p, w := &e.pauses, &e.pauses.watch
	p.mu.Lock()
	defer p.mu.Unlock()
	now, needed := e.now(), false
	for _, order := range p.byHost {
		needed = needed || order.until > now || order.unsent
	}
	switch {
	case !needed:
	case w.timer != nil:
		w.timer.Reset(readPausesEvery)
	default:
		engine := weak.Make(e) // the timer must not keep alive an Engine that was dropped with no Shutdown
		w.timer = time.AfterFunc(readPausesEvery, func() {
			// During a Shutdown, calls may still wait for a Resume.
			if e := engine.Value(); e != nil && (!e.closed.Load() || e.busy.Load() > 0) {
				e.checkPauses()
			}
		})
	}
}

// awaitHandBack is for a call that a manual pause has stopped. The store may have granted it
// before the news came, and a process that exits next must not leave that grant spent. It takes the lock.
func (s *storeSide) awaitHandBack(ctx context.Context) {
	const trips = 2 // the one that brings the grant, and the one that returns it
	for range trips {
		var ended deliveries
		gr, now := s.queue.lock()
		for i, side := range [...]*storeSide{s, s.overall()} {
			if side == nil || side.trip == nil || side.client.Down() != nil {
				continue
			}
			if side.trip.ended == nil {
				side.trip.ended = make(delivery)
			}
			ended[i] = side.trip.ended
		}
		gr.unlock(now)
		ended.wait(ctx)
	}
}
