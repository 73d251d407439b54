package queue

import (
	"encoding/json"
	"math"
	"strings"
	"time"

	"github.com/sluice/sluice/internal/meter"
	"github.com/sluice/sluice/internal/pace"
	"github.com/sluice/sluice/internal/quota"
	"github.com/sluice/sluice/internal/scope"
	"github.com/sluice/sluice/internal/storeclient"
	"github.com/sluice/sluice/throttle"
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

func (s *storeSide) note(name string, value any, until meter.Time) {
	text, err := json.Marshal(value)
	if err == nil {
		s.client.Note(name, string(text), until)
	}
}

// setPaceLimit brings the store's limit for a path's shared pace, if it has one, up to the present rate.
func (s *storeSide) setPaceLimit(p *path) {
	g := p[guessLevel]
	if g.storeScope() == nil || !g.scope.Counted || s.isOverall() {
		return
	}
	g.scope.Limit = meter.Limit{}
	if rate := g.guesses.pace.Rate(); rate > 0 {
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
	t.paces.Adopt(now, key, summary, note.Age)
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

// shareQuota tells the other processes of a quota that a call's answer shows to be spent, if that is news.
func (q *hostQueue) shareQuota(now meter.Time, id Identity, b *quota.Binding) {
	if q.store == nil {
		return
	}
	summary, spent := q.quotas.Spent(sourceOf(id))
	if !spent {
		return
	}
	key := id.call().Key(quotaWidth(b))
	known := q.store.learned.quotas[key]
	if known != nil && summary == (quota.Summary{}) {
		summary = known.Summary // a quota of tokens must not displace one of calls
	}
	if known != nil && known.Size == summary.Size {
		// A process that came late in a period has seen only a part of it.
		summary.Period, summary.Enforced = max(summary.Period, known.Period), summary.Enforced || known.Enforced
		if summary == known.Summary && now < known.notedAt+learnedLife/4 {
			return
		}
	}
	q.store.setQuota(now, key, summary)
	q.store.note(noteName(quotaNote, key), summary, now+learnedLife)
}

// setQuota records a shared quota. The store applies only one that has throttled a call. It
// also cannot test one, so it applies none that could hold calls for longer than MaxPause.
func (s *storeSide) setQuota(notedAt meter.Time, key scope.Key, summary quota.Summary) {
	shared := entry(&s.learned.quotas, key)
	shared.Summary, shared.notedAt = summary, notedAt
	shared.scope.Route, shared.scope.Limit = learnedPrefix+noteName(quotaNote, key), meter.Limit{}
	if summary.Enforced && summary.Size > 0 && summary.Period > 0 && summary.Period <= s.queue.policy.maxPause() {
		shared.scope.Limit = meter.NewLimit(meter.Rule{Kind: meter.Window, N: summary.Size, Per: summary.Period})
	}
}

// adoptQuota takes over a quota, and reports whether waiters have to be looked at again. A
// process that has had no answer yet does not know what is left of the quota. So it holds the
// scope for an instant, after which one call goes alone, and that call's answer tells.
func (s *storeSide) adoptQuota(now meter.Time, key scope.Key, note throttle.Note) (review bool) {
	var summary quota.Summary
	if json.Unmarshal([]byte(note.Value), &summary) != nil {
		return false
	}
	s.setQuota(now-note.Age, key, summary)
	if q := s.queue; q.quotas == nil {
		q.makeThrottles().holds.Adopt(now, key, now+1)
	}
	return true
}
