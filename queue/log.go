package queue

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"slices"
	"sync"
	"sync/atomic"
	"time"
)

const (
	// slowWait is the shortest wait that is logged at Info instead of Debug.
	slowWait = time.Second
	// quietFor is how long after a line further events on its topic are suppressed.
	quietFor = 10 * time.Second
	// maxTopics bounds memory and the number of lines. Beyond it, events are grouped by level only.
	maxTopics = 128
)

// Log returns an OnEvent hook that writes to logger, or to [slog.Default] if
// that is nil. Queues and transports may share one.
//
//	Error  the downstream is down, or the Store fails
//	Warn   a call is refused, an answer says to slow down, concurrency is cut, a lost cap is restored,
//	       a host is paused or resumed, or a unit is unknown
//	Info   a call left or hung up after a second or more, a call will be retried, the downstream or
//	       Store is back, or a concurrency limit is lifted
//	Debug  an attempt failed, or a call left or hung up after a shorter wait
//
// A call that leaves at once costs no line, lock or allocation.
//
// The first event of a kind is logged at once. Further events with the same pattern,
// route, priority and cause are summed up in one line every ten seconds. That line shows the event
// with the longest wait, with its time in "at" and the number of others in "suppressed".
// The hook has no timer, so the last such line is written only when another event, of
// any kind, arrives.
func Log(logger *slog.Logger) func(context.Context, Event) {
	l := &eventLog{logger: logger, epoch: time.Now(), topics: map[topic]*digest{}}
	return func(ctx context.Context, e Event) {
		if due := l.due.Load(); due != 0 && time.Since(l.epoch) >= time.Duration(due) {
			for _, d := range l.takeDue() {
				// These are other calls' events, so they must not carry this call's trace.
				l.write(context.Background(), &d.event, slog.Time("at", l.epoch.Add(d.at)), slog.Int("suppressed", d.count-1))
			}
		}
		if e.Kind == EventSent && e.Wait == 0 {
			return
		}
		level, _ := describe(&e)
		if !l.target().Enabled(ctx, level) {
			return
		}
		// A Pause or a Resume is someone's decision, and an unknown unit comes only once, so none is suppressed.
		isDue := e.Kind == EventPaused || e.Kind == EventResumed || e.Kind == EventUnknownUnit || l.record(topicOf(&e, level), &e)
		if isDue {
			l.write(ctx, &e)
		}
	}
}

type eventLog struct {
	logger *slog.Logger
	epoch  time.Time    // other times count from here
	due    atomic.Int64 // when a digest next needs writing or forgetting; 0 if there are none

	mu     sync.Mutex
	topics map[topic]*digest
}

// A topic is the fields by which events are grouped for suppression.
type topic struct {
	level                       slog.Level
	kind, pattern, route, cause string
	status                      int
	priority                    Priority
}

// A digest sums up the events that have been suppressed on one topic.
type digest struct {
	until time.Duration
	count int
	event Event // the latest of those that waited longest
	at    time.Duration
}

func topicOf(e *Event, level slog.Level) topic {
	if e.Kind == EventStoreDown || e.Kind == EventStoreUp {
		// Both kinds share a topic, so that the last line about a flapping store shows
		// its present state.
		return topic{kind: EventStoreDown}
	}
	if e.Kind == EventDown || e.Kind == EventUp { // likewise
		return topic{level: slog.LevelError, kind: EventDown, pattern: e.Pattern}
	}
	t := topic{level: level, kind: e.Kind, pattern: e.Pattern, route: e.Route, cause: e.HeldBy, status: e.Status, priority: e.Priority}
	if refusal, ok := errors.AsType[*Error](e.Err); ok {
		t.cause = refusal.Setting
	}
	return t
}

// record notes e under its topic, and reports whether to write it now. If not, e is
// counted in the topic's digest.
func (l *eventLog) record(t topic, e *Event) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	now, d := time.Since(l.epoch), l.topics[t]
	if d == nil && len(l.topics) >= maxTopics && t.kind != EventStoreDown {
		t = topic{level: t.level}
		d = l.topics[t]
	}
	if d == nil {
		l.topics[t] = &digest{until: now + quietFor}
		l.due.CompareAndSwap(0, int64(now+quietFor))
		return true
	}
	d.count++
	if e.Wait >= d.event.Wait || t.kind == EventDown {
		d.event, d.at = *e, now
	}
	return false
}

// takeDue returns the digests whose time has come, oldest first, and forgets the
// topics that have gone quiet.
func (l *eventLog) takeDue() (due []digest) {
	l.mu.Lock()
	defer l.mu.Unlock()
	now, next := time.Since(l.epoch), time.Duration(0)
	for t, d := range l.topics {
		if d.until <= now && d.count > 0 {
			due = append(due, *d)
			*d = digest{until: d.until + quietFor}
		}
		if d.until <= now {
			delete(l.topics, t)
		} else if next == 0 || d.until < next {
			next = d.until
		}
	}
	l.due.Store(int64(next))
	slices.SortFunc(due, func(a, b digest) int { return cmp.Compare(a.at, b.at) })
	return due
}

func (l *eventLog) target() *slog.Logger { return cmp.Or(l.logger, slog.Default()) }

func (l *eventLog) write(ctx context.Context, e *Event, more ...slog.Attr) {
	var attrs []slog.Attr
	add := func(set bool, a slog.Attr) {
		if set {
			attrs = append(attrs, a)
		}
	}
	wait := "wait"
	switch e.Kind {
	case EventThrottled, EventPaused:
		wait = "pause"
	case EventUp:
		wait = "outage"
	}
	add(true, slog.String("host", e.Host))
	add(e.Pattern != e.Host, slog.String("pattern", e.Pattern))
	add(e.Route != "", slog.String("route", e.Route))
	add(e.Priority != Normal, slog.String("priority", e.Priority.String()))
	add(e.Attempt > 0, slog.Int("attempt", e.Attempt))
	add(e.Status != 0, slog.Int("status", e.Status))
	add(e.Wait > 0, slog.Duration(wait, e.Wait))
	add(e.HeldBy != "", slog.String("held_by", e.HeldBy))
	add(e.Scope != "", slog.String("scope", e.Scope))
	add(e.LearnedRate > 0, slog.Float64("learned_rate", e.LearnedRate))
	add(e.LearnedConcurrency > 0, slog.Int("learned_concurrency", e.LearnedConcurrency))
	if refusal, ok := errors.AsType[*Error](e.Err); ok {
		add(refusal.Setting != "", slog.String("setting", refusal.Setting))
	}
	add(e.Err != nil, slog.Any("error", e.Err))
	level, message := describe(e)
	l.target().LogAttrs(ctx, level, message, append(attrs, more...)...)
}

func describe(e *Event) (slog.Level, string) {
	switch e.Kind {
	case EventStoreDown:
		return slog.LevelError, "sluice: store is down"
	case EventStoreUp:
		return slog.LevelInfo, "sluice: store is back"
	case EventDown:
		return slog.LevelError, "sluice: downstream is down, so calls wait"
	case EventUp:
		return slog.LevelInfo, "sluice: downstream is back"
	case EventPaused:
		return slog.LevelWarn, "sluice: host is paused"
	case EventResumed:
		return slog.LevelWarn, "sluice: host is resumed"
	case EventFailed:
		return slog.LevelDebug, "sluice: attempt failed"
	case EventCapRestored:
		return slog.LevelWarn, "sluice: the store had lost a cap's tally, which is now restored"
	case EventUnknownUnit:
		if errors.Is(e.Err, errNoEstimate) {
			return slog.LevelWarn, "sluice: a call has no units for its cap to count"
		}
		return slog.LevelWarn, "sluice: a call names a unit that its cap does not count"
	case EventRefused:
		return slog.LevelWarn, "sluice: call refused"
	case EventThrottled:
		return slog.LevelWarn, "sluice: told to slow down"
	case EventConcurrency:
		if e.LearnedConcurrency == 0 {
			return slog.LevelInfo, "sluice: concurrency limit lifted"
		}
		return slog.LevelWarn, "sluice: downstream is overloaded"
	case EventRetry:
		return slog.LevelInfo, "sluice: retrying"
	}
	level := slog.LevelInfo
	if e.Wait < slowWait {
		level = slog.LevelDebug
	}
	if e.Kind == EventAbandoned {
		return level, "sluice: caller hung up while waiting"
	}
	return level, "sluice: call waited"
}
