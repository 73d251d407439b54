package queue

import (
	"encoding/json"
	"math"
	"strings"
	"time"

	"github.com/sluice/sluice/internal/meter"
	"github.com/sluice/sluice/internal/pace"
	"github.com/sluice/sluice/internal/scope"
	"github.com/sluice/sluice/internal/storeclient"
	"github.com/sluice/sluice/throttle"
)

// This file passes throttles and learned paces between a queue and the other processes.

// sharedPace returns what q shares of p, which is the call's pace or nil. It returns nil if that is nothing.
func (q *hostQueue) sharedPace(call scope.Call, p *pace.Pace) *sharedPace {
	if q.store == nil || p == nil {
		return nil
	}
	return q.store.learned.paces[call.Key(p.Width())]
}

// paceSent records a departure with the paces.
func (q *hostQueue) paceSent(now, since meter.Time, call scope.Call, cost int64) pace.Stamp {
	paces := &q.throttles.paces
	if q.store == nil {
		return paces.Sent(now, since, call, cost)
	}
	p := paces.Find(now, call)
	switch shared := q.sharedPace(call, p); {
	case shared != nil && q.store.client.Down() != nil:
		shared.Restrain(now, p)
		return paces.Sent(now, since, call, q.store.fleetCost(cost))
	case shared != nil && shared.IsShared(now):
		return shared.Sent(now, paces, p, call, cost)
	}
	return paces.Sent(now, since, call, cost)
}

// fleetCost returns what a call counts as under the whole fleet's pace. In an outage nothing
// is heard of the other processes, so it stands for one call by each of them.
func (s *storeSide) fleetCost(cost int64) int64 {
	if s.client.Down() == nil {
		return cost
	}
	return cost * int64(max(1, s.client.Members()))
}

// paceThrottled records a throttle with the paces, and tells the other processes of it. It
// reports whether waiting calls may now leave later than they were told.
func (q *hostQueue) paceThrottled(now meter.Time, o pace.Outcome) (slower bool) {
	paces := &q.throttles.paces
	before := paces.Find(now, o.Call)
	if q.store.hasWinners(now) {
		o.WonAt = q.store.race.win - raceLife
	}
	if shared := q.sharedPace(o.Call, before); shared != nil {
		o.Cost = q.store.fleetCost(o.Cost)
		if shared.IsShared(now) {
			o.Recent = shared.Recent()
		}
	}
	slower = paces.Answered(now, o)
	p := paces.Find(now, o.Call)
	if q.store == nil || p == nil {
		return slower
	}
	s, key := q.store, o.Key(p.Width())
	if p.Rate() == 0 {
		return slower
	}
	shared := s.sharePace(key)
	if s.client.Down() != nil {
		return slower
	}
	news, isNews := shared.Throttled(now, p, o)
	if isNews {
		s.noteThrottle(now, key, news)
	}
	if isNews || p != before {
		s.notePace(now, key, shared.Summary(p))
	}
	return slower
}

// notePace writes the note of a shared pace. The zero Summary withdraws it.
func (s *storeSide) notePace(now meter.Time, key scope.Key, summary pace.Summary) {
	life := learnedLife
	switch {
	case summary.Rate == 0:
		life = throttleLife
	case summary.Busy:
		life = busyLife
	}
	s.sharePace(key).noted(now, summary)
	s.note(noteName(paceNote, key), summary, now+life)
}

func (shared *sharedPace) noted(at meter.Time, summary pace.Summary) {
	shared.isNoted, shared.notedAt = summary.Rate > 0, at
}

// tendPaceNotes renews the notes of the paces that hold calls back, and withdraws those of the
// paces that have lapsed. It must follow a reply's notes: if another process is still using a
// pace, its renewal has then brought this one's copy back.
func (s *storeSide) tendPaceNotes(now meter.Time) {
	if now < s.learned.tendAt || s.queue.policy.NoLearning {
		return
	}
	s.learned.tendAt = now + time.Second
	for key, shared := range s.learned.paces {
		var p *pace.Pace
		if t := s.queue.throttles; t != nil {
			p = t.paces.Get(now, key)
		}
		if p == nil || p.Rate() == 0 {
			if shared.isNoted {
				s.notePace(now, key, pace.Summary{})
			}
			continue
		}
		summary, isDue := shared.Renewal(now, p, now-shared.notedAt)
		if isDue {
			s.notePace(now, key, summary)
		}
	}
}

// mightRefuse reports whether p, which is untested, could cost a call that has to leave by the
// given time, or a place to wait. Such a call goes without p, and so tests it.
func (s *storeSide) mightRefuse(now, leaveBy meter.Time, call scope.Call, p *pace.Pace) bool {
	g := &s.queue.gate
	wait := p.UntestedWait(now, g.waiting()*max(1, s.client.Members()))
	if shared := s.queue.sharedPace(call, p); shared != nil {
		wait = max(wait, s.client.Turn(&shared.scope, int(Low))-now)
	}
	return leaveBy-now <= 2*wait || 2*g.waiting() >= g.capacity
}

func (s *storeSide) noteThrottle(now meter.Time, key scope.Key, news pace.Throttle) {
	s.note(noteName(throttleNote, key)+"/"+s.client.Member(), news, now+throttleLife)
}

// pacePassed records a call that was not throttled with the paces. It tells the other
// processes if that ends a run of throttles.
func (q *hostQueue) pacePassed(now meter.Time, o pace.Outcome) {
	paces := &q.throttles.paces
	paces.Answered(now, o)
	if q.store == nil {
		return
	}
	p := paces.Find(now, o.Call)
	shared := q.sharedPace(o.Call, p)
	if shared == nil {
		return
	}
	news, isNews := shared.Passed(now, p, o)
	if isNews && q.store.client.Down() == nil {
		q.store.note(noteName(passNote, o.Key(p.Width())), news, now+throttleLife)
	}
}

func (s *storeSide) sharePace(key scope.Key) *sharedPace {
	shared := entry(&s.learned.paces, key)
	shared.scope.Route, shared.scope.Counted = learnedPrefix+noteName(paceNote, key), true
	return shared
}

// setPaceLimit brings the store's limit for a path's shared pace, if it has one, up to the present rate.
func (s *storeSide) setPaceLimit(p *path) {
	g := p[guessLevel]
	if g.storeScope() == nil || !g.scope.Counted || s.isOverall() {
		return
	}
	g.scope.Limit = meter.Limit{}
	if rate := g.guesses.pace.SendRate(); rate > 0 {
		perHour := int64(min(math.Ceil(rate*time.Hour.Seconds()), float64(meter.MaxAmount)))
		g.scope.Limit = meter.NewLimit(meter.Rule{Kind: meter.Leaky, N: perHour, Per: time.Hour})
	}
}

// countPaces tells the shared paces what the whole fleet has sent.
func (s *storeSide) countPaces(now meter.Time, counts []storeclient.Count) {
	t := s.queue.throttles
	for _, count := range counts {
		_, key, _, _ := parseNoteName(strings.TrimPrefix(count.Scope.Route, learnedPrefix))
		if t == nil || s.learned.paces[key] == nil {
			continue
		}
		if p := t.paces.Get(now, key); p != nil {
			s.learned.paces[key].Counted(now, p, count.All, count.Own)
		}
	}
}

// hearThrottle takes another process's news of its throttles.
func (s *storeSide) hearThrottle(now meter.Time, key scope.Key, process string, note throttle.Note) {
	var news pace.Throttle
	if json.Unmarshal([]byte(note.Value), &news) != nil {
		return
	}
	news.Hint = min(news.Hint, s.queue.policy.maxPause())
	shared, p := s.sharePace(key), s.queue.makeThrottles().paces.Get(now, key)
	shared.Hear(now, p, process, news, note.Age)
	if p != nil {
		shared.Pool(now, p)
	}
}

// hearPass takes another process's news that a call has passed.
func (s *storeSide) hearPass(now meter.Time, key scope.Key, note throttle.Note) {
	var news pace.Pass
	shared, t := s.learned.paces[key], s.queue.throttles
	if shared == nil || t == nil || json.Unmarshal([]byte(note.Value), &news) != nil {
		return
	}
	p := t.paces.Get(now, key)
	if p != nil {
		shared.HearPass(now, p, news, note.Age)
	}
}

// adoptPace copies a pace, and reports whether waiters have to be looked at again.
func (s *storeSide) adoptPace(now meter.Time, key scope.Key, note throttle.Note) (isNew bool) {
	var summary pace.Summary
	if json.Unmarshal([]byte(note.Value), &summary) != nil {
		return false
	}
	s.sharePace(key).noted(now-note.Age, summary)
	if summary.Rate == 0 {
		return false // a copy that this process has lapses by itself, or is renewed
	}
	t := s.queue.makeThrottles()
	isNew = t.paces.Get(now, key) == nil
	t.paces.Adopt(now, key, summary, note.Age, s.queue.isCappedAt(summary.Ceiling))
	p, shared := t.paces.Get(now, key), s.sharePace(key)
	if p == nil {
		return false
	}
	shared.Pool(now, p)
	if isNew && summary.Partial {
		news, isNews := shared.Join(now, p, s.queue.traffic, note.Age)
		if isNews {
			s.noteThrottle(now, key, news)
		}
	}
	return isNew
}

// isCappedAt reports whether the queue's configured rate is no more than rate, or a route in use has that very rate.
func (q *hostQueue) isCappedAt(rate float64) bool {
	for _, g := range q.routes {
		if g.meter.Limit().Rate() == rate {
			return true
		}
	}
	own := q.gate.meter.Limit().Rate()
	return own > 0 && own <= rate
}
