package preset

import (
	"cmp"
	"maps"
	"net/http"
	"sync"
	"time"

	"github.com/sluice/sluice/transport"
)

const (
	// postInterval is Slack's second between posts to a channel, plus a margin for jitter.
	postInterval = 1100 * time.Millisecond
	// retryGrace is how late a retry may be before its channel's schedule is dropped.
	retryGrace = 5 * time.Second
	// longestSchedule is how far past a long hint retries are given times.
	longestSchedule = time.Minute
	// workspaceChannels is how many throttled channels show a limit on the workspace.
	workspaceChannels = 3
)

// slackChannels spaces out the retries of posts to throttled channels. A key for each
// channel would do that too, but would give each channel the whole of a user's limit
// or cap.
type slackChannels struct {
	mu      sync.Mutex
	byKey   map[string]map[string]*schedule // by the call's key, then by channel
	sweptAt time.Time
}

// A schedule holds the times of one channel's retries.
type schedule struct {
	hintEnds time.Time // when the latest Retry-After ends
	next     time.Time // the first time that no retry has been given
	// expires is put off by each retry that is answered. Calls may give up instead of
	// retrying, and the times that they were given must not delay later calls for long.
	expires time.Time
	// flooded means that too many posts were sent into a long hint. Only a pause can hold
	// new posts, so from then on the channel's 429s pause the method.
	flooded bool
}

func (c *slackChannels) classify(a *transport.Answer, v transport.Verdict) transport.Verdict {
	throttled := status(a) == http.StatusTooManyRequests
	if throttled && v.Slow == transport.SlowQueue {
		v.Slow = transport.SlowRoute // Slack's word: the whole method, so there is nothing to test
	}
	if a.Request.URL.Path != "/api/chat.postMessage" || !throttled && a.Attempt == 1 {
		return v
	}
	channel := parameter(a.Request, "channel")
	if channel == "" {
		return v
	}
	key, now := slackKey(a.Request), time.Now()

	c.mu.Lock()
	defer c.mu.Unlock()
	c.sweep(now)
	s := c.byKey[key][channel]
	if s != nil && a.Attempt > 1 {
		s.expires = later(s.expires, now.Add(retryGrace))
	}
	if !throttled || c.workspaceThrottled(key, channel, now) {
		return v
	}
	if s == nil {
		s = c.add(key, channel)
	}
	if v.After > postInterval && s.next.Sub(now) > v.After+longestSchedule {
		s.flooded = true
	}
	if s.flooded {
		s.expires = later(s.expires, now.Add(v.After+retryGrace))
		return v
	}
	return turnedAway(transport.SlowNobody, s.reserve(now, cmp.Or(v.After, postInterval)))
}

// workspaceThrottled reports whether enough other channels are throttled, besides
// this one, to show that the limit is not theirs.
func (c *slackChannels) workspaceThrottled(key, channel string, now time.Time) bool {
	throttled := 1
	for other, s := range c.byKey[key] {
		if other != channel && s.hintEnds.After(now) {
			throttled++
		}
	}
	return throttled >= workspaceChannels
}

func (c *slackChannels) add(key, channel string) *schedule {
	if c.byKey == nil {
		c.byKey = map[string]map[string]*schedule{}
	}
	if c.byKey[key] == nil {
		c.byKey[key] = map[string]*schedule{}
	}
	s := new(schedule)
	c.byKey[key][channel] = s
	return s
}

// sweep drops the schedules that have expired, at most once in each interval.
func (c *slackChannels) sweep(now time.Time) {
	if now.Sub(c.sweptAt) < postInterval {
		return
	}
	c.sweptAt = now
	for key, channels := range c.byKey {
		maps.DeleteFunc(channels, func(_ string, s *schedule) bool { return now.After(s.expires) })
		if len(channels) == 0 {
			delete(c.byKey, key)
		}
	}
}

// reserve returns the wait until the first free time after the hint, and takes that time.
func (s *schedule) reserve(now time.Time, hint time.Duration) time.Duration {
	s.hintEnds = now.Add(hint)
	if !s.next.After(s.hintEnds) { // this is the next retry that is due
		s.next = s.hintEnds
		s.expires = s.hintEnds.Add(retryGrace)
	}
	wait := s.next.Sub(now)
	s.next = s.next.Add(postInterval)
	return wait
}

func later(a, b time.Time) time.Time {
	if a.After(b) {
		return a
	}
	return b
}
