package throttle

import (
	"slices"
	"time"

	"github.com/sluice/sluice/internal/meter"
)

// maxNotes bounds the notes of one Ledger. The note that was written longest ago makes room.
const maxNotes = 256

// A storedNote is a Note in a Ledger. It is a stored format.
type storedNote struct {
	Name    string        `json:"name"`
	Value   string        `json:"value,omitempty"`
	At      meter.Time    `json:"at"`
	Life    time.Duration `json:"life"`
	Version int64         `json:"version"`
}

// age is never negative, so a clock that is set back gives no reader a longer Life.
func (n storedNote) age(wall meter.Time) time.Duration { return max(0, wall-n.At) }

func (n storedNote) left(wall meter.Time) time.Duration { return n.Life - n.age(wall) }

// notesVersion returns the version of the latest note, or 0 if there is none.
func (s *ledgerState) notesVersion() int64 {
	if len(s.Notes) == 0 {
		return 0
	}
	return s.Notes[len(s.Notes)-1].Version
}

// notesExpire returns when the last note runs out.
func (s *ledgerState) notesExpire() (at meter.Time) {
	for _, n := range s.Notes {
		at = max(at, n.At+n.Life)
	}
	return at
}

// exchangeNotes writes a request's notes, and puts in the reply those that the process has not read.
func (s *ledgerState) exchangeNotes(wall meter.Time, req Request, reply *Reply) {
	before, read := s.notesVersion(), req.NotesVersion
	if read > before {
		read = 0 // the store has lost data, or its clock has been set back
	}
	// A version is a time, so that versions keep rising even if the store loses its data.
	version := max(before+1, int64(wall/meter.Tick))
	for _, n := range req.Notes {
		s.writeNote(wall, storedNote{Name: n.Name, Value: n.Value, At: wall, Life: meter.Ticks(n.Life), Version: version})
	}
	for _, n := range s.Notes {
		if read < n.Version && n.Version <= before && n.left(wall) > 0 {
			reply.Notes = append(reply.Notes, Note{Name: n.Name, Value: n.Value, Life: n.left(wall), Age: n.age(wall)})
		}
	}
	reply.NotesVersion = s.notesVersion()
}

func (s *ledgerState) writeNote(wall meter.Time, note storedNote) {
	saysAsMuch := func(n storedNote) bool {
		return n.Name == note.Name && n.Value == note.Value && n.left(wall) >= note.Life
	}
	if note.Life == 0 || slices.ContainsFunc(s.Notes, saysAsMuch) {
		return
	}
	s.Notes = slices.DeleteFunc(s.Notes, func(n storedNote) bool { return n.Name == note.Name || n.left(wall) <= 0 })
	if len(s.Notes) >= maxNotes {
		s.Notes = slices.Delete(s.Notes, 0, 1)
	}
	s.Notes = append(s.Notes, note)
}
