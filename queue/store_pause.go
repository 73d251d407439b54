package queue

import (
	"context"
	"encoding/json"
	"fmt"
	"sync/atomic"
	"time"
	"weak"

	"github.com/sluice/sluice/internal/meter"
	"github.com/sluice/sluice/throttle"
)

// A store keeps each of a host's keys apart, perhaps on different servers, so no queue's own
// request can bring news of a pause of them all. The orders are notes under one more key.
// A process reads those beside its queues' requests, and by a timer while it knows of a pause.
//
// The last write to a note is not always the latest order: a process may have been cut off, or
// the store may have lost data. So an order carries a stamp, the latest stands, and a process
// that finds an earlier one in the store writes its own again.

const (
	// pausesKey is part of a stored format. No host's name starts with "#".
	pausesKey = "#pauses"

	// A process reads the orders every readPausesEvery. Its calls wait for that only if what it
	// knows is older than pausesGoodFor, so a busy process never waits.
	readPausesEvery = time.Second
	pausesGoodFor   = 1500 * time.Millisecond

	// minOrderLife keeps even an order that seems to replace nothing. A process that is cut off
	// may have an earlier one, which it must not be able to revive when it is back.
	minOrderLife = 24 * time.Hour
	// A store keeps maxStoredNotes under a key. Pauses may take half, and the rest is for orders that have ended.
	maxStoredNotes  = 256
	maxSharedPauses = maxStoredNotes / 2
)

var errTooManyPauses = fmt.Errorf("%d hosts are paused already, which is the most that a store holds", maxSharedPauses)

// A pauseNote is the value of a host's note. It is a stored format.
type pauseNote struct {
	ID  string        `json:"id"`
	At  int64         `json:"at"`  // the stamp
	For time.Duration `json:"for"` // from when the note was written
}

// A pauseWatch says when to read the orders. manualPauses.mu guards all but turn and spare.
type pauseWatch struct {
	turn             chan struct{} // has an element during sharePauses
	reading          delivery      // nil unless checkPauses has a read under way
	dueAt, goodUntil meter.Time
	triedAt          meter.Time // when the last read ended, well or badly
	timer            *time.Timer
	took             time.Duration // by the last read that succeeded
	spare            atomic.Int64  // the least time that a call could wait for a read; 0 until one has had to. It needs no lock
	wrote            bool          // since the last reading began, so a write of another process may have crossed it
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
		// During a Shutdown, calls may still wait for a Resume. After it, the store is left alone.
		isAlone := e.busy.Add(1) == 1
		if isAlone && e.closed.Load() {
			e.done()
			return nil
		}
		w.reading, w.dueAt, w.wrote = make(delivery), now+readPausesEvery, false
		go e.readPauses(now)
	}
	if now < w.goodUntil {
		return nil
	}
	return w.reading
}

// mayMissPause reports whether both the queue and the process had been out of touch with the
// store when w came. An outage that the queue knows of may then be long over, and the host paused.
func (s *storeSide) mayMissPause(w *waiter) bool {
	e := s.queue.engine
	if !e.forHosts || w.Arrival < s.heardAt+pausesGoodFor {
		return false
	}
	e.pauses.mu.Lock()
	defer e.pauses.mu.Unlock()
	return w.Arrival >= e.pauses.watch.triedAt+pausesGoodFor
}

// noteSpare is told how long a call can wait for the store before it goes without.
func (e *Engine) noteSpare(spare time.Duration) {
	w := &e.pauses.watch
	least := time.Duration(w.spare.Load())
	// A call must have much less than the last, so that most calls take no lock.
	if e.forHosts && spare < e.link.Timeout() && (least == 0 || spare < least*3/4) {
		w.spare.Store(int64(max(spare, 1)))
		e.watchPauses()
	}
}

// isTooSlow reports whether some of this process's calls might not be able to wait for a read.
// The process then reads the orders even while it is idle, so that those calls need not.
func (w *pauseWatch) isTooSlow() bool {
	spare := time.Duration(w.spare.Load())
	return spare > 0 && spare < 2*w.took
}

func (e *Engine) readPauses(began meter.Time) {
	defer e.done()
	_ = e.sharePauses(context.Background()) // the known pauses stand, and the queues report the store's outages
	p, w := &e.pauses, &e.pauses.watch
	p.mu.Lock()
	defer p.mu.Unlock()
	w.reading.end()
	w.reading, w.goodUntil, w.triedAt = nil, began+pausesGoodFor, e.now()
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
	notes, storeTime, err := e.link.ReadNotes(ctx, pausesKey)
	if err != nil {
		return err
	}
	p.mu.Lock()
	p.watch.took = e.now() - askedAt
	p.mu.Unlock()
	stored := parseOrders(e.now(), notes)
	p.stampOrders(storeTime.Add(-askedAt), stored)
	news := p.adopt(e.now(), stored)
	if len(news) > 0 {
		e.applyPauses()
	}
	for _, host := range news {
		e.announce(e.pauseEvent(host, stored[host].until-e.now()))
	}

	now := e.now()
	missing, tooMany := p.missingFrom(now, stored)
	if len(missing) == 0 {
		return tooMany
	}
	renewed := pushedOut(now, notes, stored, missing)
	if err := e.link.WriteNotes(ctx, pausesKey, append(orderNotes(now, renewed), orderNotes(now, missing)...)); err != nil {
		return err
	}
	p.markSent(missing)
	return tooMany
}

// pushedOut returns the pauses in force that a full store would drop to make room for the missing
// orders. It drops its oldest notes, so to write those pauses again makes it drop others.
func pushedOut(now meter.Time, notes []throttle.Note, stored, missing map[string]manualPause) map[string]manualPause {
	pauses, excess := map[string]manualPause{}, len(notes)+len(missing)-maxStoredNotes
	for _, note := range notes {
		_, isReplaced := missing[note.Name]
		switch {
		case excess <= 0 || isReplaced:
		case stored[note.Name].until > now:
			pauses[note.Name] = stored[note.Name]
		default:
			excess--
		}
	}
	return pauses
}

// parseOrders reads the notes of a reply that has just come. It errs towards a pause that lasts longer.
func parseOrders(now meter.Time, notes []throttle.Note) map[string]manualPause {
	orders := make(map[string]manualPause, len(notes))
	for _, note := range notes {
		var value pauseNote
		if json.Unmarshal([]byte(note.Value), &value) != nil {
			continue
		}
		order := manualPause{id: value.ID, stamp: value.At, keepUntil: meter.Add(now, note.Life)}
		if value.For > note.Age {
			order.until = meter.Add(now, value.For-note.Age)
		}
		orders[note.Name] = order
	}
	return orders
}

func orderNotes(now meter.Time, orders map[string]manualPause) (notes []throttle.Note) {
	for host, order := range orders {
		value, _ := json.Marshal(pauseNote{ID: order.id, At: order.stamp, For: max(0, order.until-now)}) // it cannot fail
		notes = append(notes, throttle.Note{Name: host, Value: string(value), Life: max(order.keepUntil-now, minOrderLife)})
	}
	return notes
}

// replace readies a new order for the store. previous is the host's last, and may be zero.
func (order *manualPause) replace(now meter.Time, previous manualPause) {
	order.keepUntil = max(order.keepUntil, previous.keepUntil, now+minOrderLife)
	order.stamp, order.givenAt = previous.stamp+1, now
	order.unstamped, order.awaited, order.unsent = true, true, true
}

// isAfter reports whether order replaces other. Every process breaks a tie the same way.
func (order *manualPause) isAfter(other manualPause) bool {
	return order.stamp > other.stamp || order.stamp == other.stamp && order.id > other.id
}

// stampOrders stamps this process's new orders. epoch is the engine's, by the store's clock.
func (p *manualPauses) stampOrders(epoch time.Time, stored map[string]manualPause) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for host, order := range p.byHost {
		if order.unstamped {
			order.stamp, order.unstamped = max(order.stamp, epoch.Add(order.givenAt).UnixMicro()), false
		}
		if order.awaited && order.unsent && order.id != stored[host].id {
			order.stamp = max(order.stamp, stored[host].stamp+1) // the store's clock may have been set back
		}
		p.byHost[host] = order
	}
}

// adopt takes over the store's orders that are later than this process's. It returns the
// hosts whose pause has changed.
func (p *manualPauses) adopt(now meter.Time, stored map[string]manualPause) (changed []string) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for host, theirs := range stored {
		ours := p.byHost[host]
		keepUntil := max(ours.keepUntil, theirs.keepUntil)
		switch {
		case ours.id == theirs.id:
			ours.unsent = false
		case !ours.unstamped && theirs.isAfter(ours):
			if max(ours.until, theirs.until) > now {
				changed = append(changed, host)
			}
			ours = theirs
		}
		ours.keepUntil = keepUntil
		p.byHost[host] = ours
	}
	return changed
}

// missingFrom returns the orders that the store should be given: those that are unsent or
// later than its own, and the pauses that it has lost. Its error says that it has left some out.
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
		theirs, isStored := stored[host]
		isLost := isStored && theirs.id != order.id || !isStored && order.until > now
		takesRoom := order.until > now && theirs.until <= now
		switch {
		case order.unstamped: // it was given during this read, and has a read of its own to come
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

// stopAwaiting is told when the Pause or Resume that gave an order returns. It reports
// whether the store has yet to get that order for any of the hosts.
func (p *manualPauses) stopAwaiting(id string, hosts []string) (unsent bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, host := range hosts {
		order := p.byHost[host]
		unsent = unsent || order.unsent
		if order.id == id {
			order.awaited = false
			p.byHost[host] = order
		}
	}
	return unsent
}

func (p *manualPauses) markSent(sent map[string]manualPause) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.watch.wrote = true
	for host, order := range sent {
		if ours := p.byHost[host]; ours.id == order.id {
			ours.unsent = false
			p.byHost[host] = ours
		}
	}
}

// watchPauses has the orders read again soon, if a host is paused or an order is unsent or
// just written. A paused queue sends the store no requests, so nothing else would hear of a Resume.
// It also does so for calls that cannot wait for a read.
func (e *Engine) watchPauses() {
	p, w := &e.pauses, &e.pauses.watch
	p.mu.Lock()
	defer p.mu.Unlock()
	now, needed := e.now(), w.wrote || w.isTooSlow()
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
			if e := engine.Value(); e != nil {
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
