package queue

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"sync"
	"time"
	"weak"

	"github.com/sluice/sluice/internal/meter"
	"github.com/sluice/sluice/internal/storeclient"
	"github.com/sluice/sluice/throttle"
)

const (
	// checkEvery is shorter than the pause with which a store meets the news of a loss.
	checkEvery = 2 * time.Second
	// A process that has spent under no cap for this many intervals checks ever less often.
	checksAtFullRate = 1800
	// checkBatch is how many queues are checked at once.
	checkBatch = 8
)

// A capWatch has an idle process restore the caps that its store has lost. That process
// may be the only one that saw the highest count, and the others would spend it again.
//
// Each check reads a batch of queues, in rotation. A store mostly loses all its data at
// once, so any sign of a loss has every queue read.
type capWatch struct {
	mu            sync.Mutex  // taken after any group's
	timer         *time.Timer // nil while there is no count to lose
	usedAt, dueAt meter.Time  // the latest reply with a tally, and the next check
	next          int         // where the next batch starts
	sawLoss       bool        // since the last check
}

// watchCaps is told of each reply from the store.
func (s *storeSide) watchCaps(now meter.Time, reply throttle.Reply) {
	if len(reply.Tallies) == 0 {
		return
	}
	s.checkAt.Store(int64(now + checkEvery)) // each request is a check too
	e := s.queue.engine
	e.caps.mu.Lock()
	defer e.caps.mu.Unlock()
	e.caps.usedAt, e.caps.sawLoss = now, e.caps.sawLoss || reply.Restored
	if e.caps.timer == nil || e.caps.dueAt > now+checkEvery {
		e.scheduleCheck(now, checkEvery)
	}
}

// scheduleCheck needs e.caps.mu.
func (e *Engine) scheduleCheck(now meter.Time, wait time.Duration) {
	w := &e.caps
	wait = max(wait, (now-w.usedAt)/checksAtFullRate)
	w.dueAt = now + wait
	switch {
	case e.closed.Load():
	case w.timer != nil:
		w.timer.Reset(wait)
	default:
		engine := weak.Make(e) // the timer must not keep alive an Engine that was dropped with no Shutdown
		w.timer = time.AfterFunc(wait, func() {
			if e := engine.Value(); e != nil {
				e.checkCaps()
			}
		})
	}
}

// endCapWatch makes a last check, for which Shutdown waits.
func (e *Engine) endCapWatch() {
	e.caps.mu.Lock()
	defer e.caps.mu.Unlock()
	if e.caps.timer == nil {
		return
	}
	e.caps.timer.Stop()
	e.caps.timer = nil
	e.busy.Add(1)
	go func() {
		defer e.done()
		e.checkCaps()
	}()
}

// checkCaps makes one check, and schedules the next if there is still a count to lose.
func (e *Engine) checkCaps() {
	began := e.now()
	due, busy, busyUntil := e.watchedQueues(began)
	w := &e.caps
	w.mu.Lock()
	first, readAll, timer := w.next%max(1, len(due)), w.sawLoss, w.timer
	w.next, w.sawLoss = first+checkBatch, false
	w.mu.Unlock()

	all := slices.Concat(due[first:], due[:first], busy)
	sample := min(len(due), checkBatch)
	if e.closed.Load() {
		sample = min(len(all), checkBatch)
	}
	lost, err := e.checkBatch(all[:sample])
	for batch := range slices.Chunk(all[sample:], checkBatch) {
		if err != nil || !readAll && !lost {
			break
		}
		_, err = e.checkBatch(batch)
	}

	w.mu.Lock()
	defer w.mu.Unlock()
	switch now := e.now(); {
	case len(due) == 0 && len(busy) > 0:
		e.scheduleCheck(now, max(busyUntil-now, checkEvery/8))
	case len(due) > 0 || w.usedAt >= began:
		e.scheduleCheck(now, checkEvery)
	case w.timer == timer:
		w.timer = nil
	}
}

// watchedQueues returns the queues that may have a count to lose: those that are due a
// check, and those that have just heard from the store. The first of these is due at busyUntil.
func (e *Engine) watchedQueues(now meter.Time) (due, busy []*storeSide, busyUntil meter.Time) {
	busyUntil = meter.Never
	e.mu.Lock()
	queues := slices.AppendSeq(e.allQueues(), maps.Values(e.overalls))
	e.mu.Unlock()
	for _, q := range queues {
		s := q.store
		switch at := meter.Time(s.checkAt.Load()); {
		case at > now:
			busy, busyUntil = append(busy, s), min(busyUntil, at)
		case at != 0:
			due = append(due, s)
		}
	}
	return due, busy, busyUntil
}

// checkBatch checks some queues at once, and reports whether the store had lost any of their caps.
func (e *Engine) checkBatch(batch []*storeSide) (lost bool, err error) {
	type result struct {
		lost bool
		err  error
	}
	results := make(chan result, len(batch))
	for _, s := range batch {
		go func() {
			lost, err := s.checkCaps()
			results <- result{lost, err}
		}()
	}
	for range batch {
		r := <-results
		lost, err = lost || r.lost, cmp.Or(err, r.err)
	}
	return lost, err
}

// checkCaps reads the queue's tallies, and restores any that the store has lost. It takes the lock.
func (s *storeSide) checkCaps() (lost bool, err error) {
	q := s.queue
	gr, now := q.lock()
	var routes []*storeclient.Scope
	for _, g := range q.routes {
		routes = append(routes, g.scope)
	}
	check := s.client.NewCheck(routes)
	if check == nil {
		s.checkAt.Store(0)
	}
	gr.unlock(now)
	if check == nil {
		return false, nil
	}

	reply, err := check.Send()
	if err != nil {
		return false, err
	}

	gr, now = q.lock()
	var delivered deliveries
	lost = s.client.ReceiveCheck(check, reply)
	if s.client.HasReports() { // a loss, or what an outage has held back for too long to be sent unprompted
		delivered = q.flush(now)
	}
	gr.unlock(now)
	delivered.wait(context.Background())
	return lost, nil
}

// lacksRoomToSettle refuses a call that has a grant, if it has no estimate for a cap that is exactly
// spent, and a Receipt that may charge it later. It returns nil for any other call. The store
// grants such a call, since to the store it is free.
func (s *storeSide) lacksRoomToSettle(now meter.Time, w *waiter, p *path) *Error {
	if w.opts.receipt == nil {
		return nil
	}
	full, reopens := s.client.FullFor(s.call(w, p))
	if full == nil {
		return nil
	}
	d := throttle.Decision{Wait: reopens, Capped: true}
	if full != &s.client.Queue {
		d.Scope = 1
	}
	return s.refusal(now, w, d, full)
}

// capSetting names the setting from which g has the cap that refuses c.
func (g *gate) capSetting(c meter.Charge) string {
	if rule, found := g.scope.SpentCap(c); found {
		return g.settingOf(rule)
	}
	return g.limitCause().String()
}

// partKey returns the key that would count w's caps if its part of the host had its own, or "".
func (s *storeSide) partKey(w *waiter, call storeclient.Call) string {
	q := s.queue
	partName := q.engine.settings.Load().PartName
	if partName == nil || !s.client.Capped(call) {
		return ""
	}
	switch name := partName(w.protocolRequest()); {
	case name == "":
		return ""
	case s.isOverall():
		return storeclient.OverallKey(name)
	case q.policy.ignoresKey:
		return name
	default:
		return storeclient.Key(name, q.key)
	}
}
