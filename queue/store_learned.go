package queue

import (
	"encoding/json"
	"time"

	"github.com/sluice/sluice/internal/meter"
	"github.com/sluice/sluice/internal/pace"
	"github.com/sluice/sluice/internal/quota"
	"github.com/sluice/sluice/internal/scope"
	"github.com/sluice/sluice/internal/storeclient"
)

// This file shares learned paces and quotas. A note says what has been learned, and each
// process then has the store apply that as one more limit, to the calls of its scope.

const (
	paceNote     = "pace"
	throttleNote = "throttle" // one for each process
	passNote     = "pass"
	quotaNote    = "quota"

	// learnedPrefix, before a note's name, names the store's scope for that limit. No route's pattern starts so.
	learnedPrefix = "(learned) "

	// learnedLife lets an hourly job start from what the last run learned.
	learnedLife = 2 * time.Hour
	// busyLife is for a pace that failures started. Those may have been a bad spell, and not a limit.
	busyLife = 5 * time.Minute
	// throttleLife lets every process that is sending hear of a throttle or a pass, though a spent window holds it.
	throttleLife = time.Minute
	// maxLearned bounds a queue's shared paces, and its shared quotas. A store keeps no more notes than that.
	maxLearned = 256
)

// learned is the paces and quotas that a queue shares. The queue's lock guards it.
type learned struct {
	paces  map[scope.Key]*sharedPace
	quotas map[scope.Key]*sharedQuota
	tendAt meter.Time // when the paces' notes are next looked at
}

type sharedPace struct {
	pace.Fleet
	scope   storeclient.Scope
	isNoted bool // the store has a note of it, which was written at notedAt
	notedAt meter.Time
}

type sharedQuota struct {
	quota.Summary
	notedAt meter.Time
	scope   storeclient.Scope
}

// entry returns the entry for a key, which it makes if need be. A full map first drops any one entry.
func entry[E any](entries *map[scope.Key]*E, key scope.Key) *E {
	if *entries == nil {
		*entries = map[scope.Key]*E{}
	}
	if e := (*entries)[key]; e != nil {
		return e
	}
	for other := range *entries {
		if len(*entries) < maxLearned {
			break
		}
		delete(*entries, other)
	}
	(*entries)[key] = new(E)
	return (*entries)[key]
}

// sharedScope returns the store's scope for the learned limit that holds a call, or nil. A
// call has one at most, and a quota is the surer guide.
func (q *hostQueue) sharedScope(call scope.Call, guesses guessKey) *storeclient.Scope {
	if q.store == nil {
		return nil
	}
	if b := guesses.quota; b != nil {
		shared := q.store.learned.quotas[call.Key(quotaWidth(b))]
		if shared != nil && !shared.scope.Limit.IsZero() && b.Matches(shared.Summary) {
			return &shared.scope
		}
	}
	if shared := q.sharedPace(call, guesses.pace); shared != nil {
		return &shared.scope
	}
	return nil
}

// noteLearnedWaiters marks the learned limits that calls wait for. Several gates may have one
// limit, and the first of them to empty has said that none does.
func (s *storeSide) noteLearnedWaiters() {
	if s.learned.paces == nil && s.learned.quotas == nil {
		return
	}
	for _, g := range s.queue.guessGates {
		if g.scope != nil && g.waiting() > 0 {
			g.scope.HasWaiters = true
		}
	}
}

func (s *storeSide) note(name string, value any, until meter.Time) {
	text, err := json.Marshal(value)
	if err == nil {
		s.client.Note(name, string(text), until)
	}
}
