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

func parseNoteName(name string) (kind string, key scope.Key, ok bool) {
	kind, rest, _ := strings.Cut(name, "/")
	_, err := fmt.Sscanf(rest, "%d/%x/%x", &key.Width, &key.Who, &key.What)
	return kind, key, err == nil && key.Width < scope.Widths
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
	for _, note := range notes {
		kind, key, ok := parseNoteName(note.Name)
		if ok && kind == holdNote {
			slower = s.adoptHold(now, key, note) || slower
		}
	}
	q.learning.Store(q.hasGuesses())
	return slower
}

func (s *storeSide) adoptHold(now meter.Time, key scope.Key, note throttle.Note) (slower bool) {
	q := s.queue
	switch {
	case note.Value == heldValue:
		if q.throttles == nil {
			q.throttles = new(throttles)
		}
		until := meter.Add(now, min(note.Life, q.policy.maxPause()))
		s.expectNews(key, until)
		return q.throttles.holds.Adopt(now, key, until)
	case note.Value == clearedValue && q.throttles != nil:
		q.throttles.holds.Clear(now, key)
	}
	return false
}

// expectNews notes that another process may clear a hold before it ends. None tests the narrowest.
func (s *storeSide) expectNews(key scope.Key, until meter.Time) {
	if key.Width != scope.OwnResource {
		s.listenUntil = max(s.listenUntil, until)
	}
}

// listen asks the store for news if that is due, and returns when it is next due.
func (s *storeSide) listen(now meter.Time) meter.Time {
	switch {
	case now >= s.listenUntil:
		return meter.Never
	case now < s.heardAt+listenEvery:
		return s.heardAt + listenEvery
	case s.trip == nil && !s.queue.engine.closed.Load():
		s.start(&roundTrip{})
	}
	return now + listenEvery
}
