package queue

import (
	"encoding/json"
	"time"

	"github.com/sluice/sluice/internal/hold"
	"github.com/sluice/sluice/internal/meter"
	"github.com/sluice/sluice/internal/scope"
	"github.com/sluice/sluice/throttle"
)

// When a fleet races for a scarce allowance, a process with few callers may lose every time.
// By its own answers it could not tell that from a ban, or from a call that can never pass.
// So processes that are shut out say so, and the rest then tell them of the calls that pass.

const (
	lostNote = "lost"
	wonNote  = "won"

	// raceLife is how long such news counts. It outlasts a round of a window that the default wait can bridge.
	raceLife = 2 * time.Minute
	// raceNoteEvery is how often a process writes either note, at most.
	raceNoteEvery = 5 * time.Second
)

// A race is what a queue knows of its fleet's. Each field is the time at which some news stops counting.
type race struct {
	ownLoss   meter.Time // the last that this process told of
	otherLoss meter.Time // of another process
	win       meter.Time // of any process
}

// isRecent reports whether news that counts until the given time is less than age old.
func isRecent(now, until meter.Time, age time.Duration) bool { return until-now > raceLife-age }

// hasRivals reports whether other processes are being throttled too. s may be nil.
func (s *storeSide) hasRivals(now meter.Time) bool { return s != nil && now < s.race.otherLoss }

// hasWinners reports whether a call has passed meanwhile, in any process. s may be nil.
func (s *storeSide) hasWinners(now meter.Time) bool { return s != nil && now < s.race.win }

// isRacing reports whether other processes are being throttled, while calls pass often enough
// for that to be a slow line and not a stall. s may be nil.
func (s *storeSide) isRacing(now meter.Time) bool {
	return s.hasRivals(now) && isRecent(now, s.race.win, defaultMaxWait)
}

// shareRace tells the other processes of the call's outcome, if that is news of a race.
func (c *Call) shareRace(now meter.Time, o *Outcome) {
	s, t := c.queue.store, c.queue.throttles
	if s == nil || s.client.Down() != nil {
		return
	}
	switch {
	case o.Slow && t != nil:
		isShutOut := t.passedAt <= c.firstSent && (c.attempt.isRetry || o.After > 0)
		if isShutOut || t.isContested(now) {
			s.noteLoss(now)
		}
	case !o.Slow && o.Result == ResultDone:
		s.noteWin(now, c.queue.scopes(c.attempt.id))
	}
}

// noteLoss tells the other processes that this one is shut out.
func (s *storeSide) noteLoss(now meter.Time) {
	if isRecent(now, s.race.ownLoss, raceNoteEvery) {
		return
	}
	s.race.ownLoss = now + raceLife
	// Under one name a process would replace its rivals' news unread. Under one for each,
	// a large fleet would crowd out all other notes.
	s.client.Note(raceNoteName(lostNote)+"/"+s.client.Member()[:1], "", s.race.ownLoss)
}

// noteWin tells them that a call has passed, if any process is shut out.
func (s *storeSide) noteWin(now meter.Time, call scope.Call) {
	if now >= max(s.race.ownLoss, s.race.otherLoss) || isRecent(now, s.race.win, raceNoteEvery) {
		return
	}
	s.race.win = now + raceLife
	s.note(raceNoteName(wonNote), call, s.race.win)
}

func raceNoteName(kind string) string { return noteName(kind, scope.Key{Width: scope.AnyEverything}) }

// hearLoss takes the news that another process is shut out.
func (s *storeSide) hearLoss(now meter.Time, note throttle.Note) {
	s.race.otherLoss = max(s.race.otherLoss, now+raceLife-note.Age)
}

// hearWin takes the news that another process's call has passed. That moves the lines at the
// holds that the call was in, as it would if the call were this process's.
func (s *storeSide) hearWin(now meter.Time, note throttle.Note) {
	var call scope.Call
	if json.Unmarshal([]byte(note.Value), &call) != nil {
		return
	}
	s.race.win = max(s.race.win, now+raceLife-note.Age)
	if q := s.queue; q.throttles != nil {
		q.throttles.holds.Doors(now, call, func(d *hold.Door) { q.guessGates[guessKey{door: d}].move(now - note.Age) })
	}
}

// judgeRace looks at a throttle again, with the news that came back when the store was told of it.
// It takes the lock.
func (c *Call) judgeRace(o *Outcome) {
	s := c.queue.store
	gr, now := c.queue.lock()
	defer gr.unlock(now)
	// A 429 outruns the news of this round's winners, and in a call's first round there is no other.
	if s.isRacing(now) || s.hasRivals(now) && now-c.firstSent < defaultMaxWait {
		c.movedAt = now
	}
	c.forgiveLostRace(now, o)
}
