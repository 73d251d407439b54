package queue

import (
	"fmt"
	"strings"
	"time"

	"github.com/sluice/sluice/internal/hold"
	"github.com/sluice/sluice/internal/meter"
	"github.com/sluice/sluice/internal/scope"
	"github.com/sluice/sluice/throttle"
)

// This file shares what a queue has learned with other processes, as notes in the store.
// A note's name is its kind and its scope. Names and values are a stored format, and a
// process ignores any that it does not know.

const (
	holdNote = "hold"

	heldValue    = "held"
	clearedValue = "cleared"
)

// listenEvery is how often a queue whose calls are held asks the store whether the hold
// has been lifted. Held calls ask for no grants, so no other request would find out.
const listenEvery = time.Second

func noteName(kind string, key scope.Key) string {
	return fmt.Sprintf("%s/%d/%x/%x", kind, uint8(key.Width), key.Who, key.What)
}

// parseNoteName undoes noteName. process is whatever follows the scope.
func parseNoteName(name string) (kind string, key scope.Key, process string, ok bool) {
	kind, rest, _ := strings.Cut(name, "/")
	parts, _ := fmt.Sscanf(rest, "%d/%x/%x/%s", &key.Width, &key.Who, &key.What, &process)
	return kind, key, process, parts >= 3 && key.Width < scope.Widths
}

// shareHolds tells the store, if q has one, how an answer has changed the holds.
func (q *hostQueue) shareHolds(changes []hold.Change) {
	if q.store == nil {
		return
	}
	for _, c := range changes {
		value := clearedValue
		if !c.Cleared {
			value = heldValue
			q.store.expectNews(c.Key, c.Until)
		}
		q.store.client.Note(noteName(holdNote, c.Key), value, c.Until)
	}
}

// adopt takes over what other processes have learned, and reports whether waiters may now be too late.
func (s *storeSide) adopt(now meter.Time, notes []throttle.Note) (slower bool) {
	q := s.queue
	if len(notes) == 0 || q.policy.NoLearning {
		return false
	}
	// A pace's note already allows for the throttles, so those come first.
	for _, note := range notes {
		switch kind, key, process, ok := parseNoteName(note.Name); {
		case ok && kind == throttleNote:
			s.hearThrottle(now, key, process, note)
		case ok && kind == passNote:
			s.hearPass(now, key, note)
		case ok && kind == lostNote:
			s.hearLoss(now, note)
		case ok && kind == wonNote:
			s.hearWin(now, note)
		}
	}
	for _, note := range notes {
		switch kind, key, _, ok := parseNoteName(note.Name); {
		case ok && kind == holdNote:
			slower = s.adoptHold(now, key, note) || slower
		case ok && kind == paceNote:
			slower = s.adoptPace(now, key, note) || slower
		case ok && kind == quotaNote:
			slower = s.adoptQuota(now, key, note) || slower
		}
	}
	q.learning.Store(q.hasGuesses())
	return slower
}

func (s *storeSide) adoptHold(now meter.Time, key scope.Key, note throttle.Note) (slower bool) {
	q := s.queue
	switch {
	case note.Value == heldValue:
		until := meter.Add(now, min(note.Life, q.policy.maxPause()))
		s.expectNews(key, until)
		slower = q.makeThrottles().holds.Adopt(now, key, until)
		if slower && q.gate.waiting() > 0 {
			s.noteLoss(now)
		}
	case note.Value == clearedValue && q.throttles != nil:
		q.throttles.holds.Clear(now, key)
	}
	return slower
}

// expectNews notes that another process may clear a hold before it ends. None tests the narrowest.
func (s *storeSide) expectNews(key scope.Key, until meter.Time) {
	if key.Width != scope.OwnResource {
		s.listenUntil = max(s.listenUntil, until)
	}
}

// isListening reports whether the store may have news that would let waiters go: that a
// hold has been lifted, or that an outage is over.
func (s *storeSide) isListening(now meter.Time) bool {
	return now < s.listenUntil || s.client.Down() != nil
}

// listenAll is listen for the queue and for its Overall limit.
func (s *storeSide) listenAll(now meter.Time) {
	s.listen(now)
	if o := s.overall(); o != nil {
		o.listen(now)
	}
}

// listen asks the store for news if that is due, and returns when it is next due.
func (s *storeSide) listen(now meter.Time) meter.Time {
	switch {
	case !s.isListening(now):
		return meter.Never
	case now < s.heardAt+listenEvery:
		return s.heardAt + listenEvery
	case s.trip == nil && !s.queue.engine.closed.Load():
		s.start(&roundTrip{})
	}
	return now + listenEvery
}
