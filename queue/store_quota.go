package queue

import (
	"encoding/json"

	"github.com/sluice/sluice/internal/meter"
	"github.com/sluice/sluice/internal/quota"
	"github.com/sluice/sluice/internal/scope"
	"github.com/sluice/sluice/throttle"
)

// This file passes learned quotas between a queue and the other processes.

// shareQuota tells the other processes of a quota that a call's answer shows to be spent, if that is news.
func (q *hostQueue) shareQuota(now meter.Time, id Identity, b *quota.Binding) {
	if q.store == nil {
		return
	}
	summary, spent := q.quotas.Spent(sourceOf(id))
	if !spent {
		return
	}
	key := q.scopes(id).Key(quotaWidth(b))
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
