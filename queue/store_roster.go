package queue

import (
	"context"
	"encoding/json"
	"slices"
	"strings"
	"sync"
	"time"

	"golang.org/x/time/rate"

	"github.com/sluice/sluice/internal/meter"
	"github.com/sluice/sluice/throttle"
)

// The settings do not say which keys, or which hosts under a wildcard, are in use, and a store
// cannot list its keys. So processes enter such queues in a roster, as notes in the store, and
// Allowances finds them there. A store keeps only the latest notes, which bounds the roster.
// A capped port is entered too, since later settings may merge it into its host and no longer name it.

// rosterKeys is part of a stored format. Queues with caps have the second roster to
// themselves, or a crowd of short-lived queues would push them out.
var rosterKeys = [...]string{"#rates", "#caps"}

const (
	// enterEvery is how often a queue that is in use is entered again.
	enterEvery = 10 * time.Minute
	// A process makes rosterBurst entries at once, and then one in each rosterGap, however many queues it has.
	rosterBurst, rosterGap = 256, 2 * time.Second
)

// A rosterNote is the value of a queue's note, whose name is the host and the key's suffix. It is a stored format.
type rosterNote struct {
	Scheme string `json:"scheme,omitempty"`
	// Limit is set on a host with a KeyLimit, which a reader cannot ask, since it lacks the key.
	Limit string `json:"limit,omitempty"`
}

// A roster holds the entries that a process has yet to write.
type roster struct {
	mu      sync.Mutex // taken after any group's
	room    *rate.Limiter
	unsent  []throttle.Note
	written delivery // of unsent
	writing bool
}

// enterInRoster is told when the store has answered the queue.
func (s *storeSide) enterInRoster(now meter.Time) {
	q := s.queue
	if now < s.enterAt || !q.engine.forHosts || s.isOverall() || !q.isTransient(q.policy) && !q.policy.hasKeys() && !s.isCappedPort() {
		return
	}
	s.enterAt = now + rosterGap
	limits := []meter.Limit{q.gate.meter.Limit(), meter.Unbox(q.policy.Overall)}
	for _, r := range q.policy.Routes {
		limits = append(limits, meter.Unbox(r.Limit))
	}
	if !slices.ContainsFunc(limits, func(l meter.Limit) bool { return !l.IsZero() }) {
		return
	}
	which := 0
	if slices.ContainsFunc(limits, meter.Limit.HasCap) {
		which = 1
	}
	r := &q.engine.rosters[which]
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.room == nil {
		r.room = rate.NewLimiter(rate.Every(rosterGap), rosterBurst)
	}
	if !r.room.Allow() {
		return
	}
	s.enterAt = now + enterEvery
	if r.written == nil {
		r.written = make(delivery)
	}
	r.unsent, s.entered = append(r.unsent, q.rosterNote(limits)), r.written
	if !r.writing {
		r.writing = true
		q.engine.busy.Add(1)
		go q.engine.writeRoster(which)
	}
}

// isCappedPort reports whether the queue, or its Overall limit, has a cap on only a part of a host.
func (s *storeSide) isCappedPort() bool {
	o := s.overall()
	return s.client.Keys().Wider != "" || o != nil && o.client.Keys().Wider != ""
}

// rosterNote returns q's entry, which lasts for as long as any of its limits could show its calls.
func (q *hostQueue) rosterNote(limits []meter.Limit) throttle.Note {
	var life time.Duration
	now := time.Now()
	for _, limit := range limits {
		for _, rule := range limit.Rules() {
			life = max(life, rule.Per, limit.Memory())
			if rule.IsCap() {
				_, end := rule.Period(now.Add(enterEvery))
				life = max(life, end.Sub(now))
			}
		}
	}
	value := rosterNote{Scheme: q.to.Scheme}
	if q.policy.KeyLimit != nil {
		value.Limit = meter.Box[throttle.Limit](q.gate.meter.Limit()).String()
	}
	text, _ := json.Marshal(value) // it cannot fail
	return throttle.Note{Name: q.name + keySuffix(q.key), Value: string(text), Life: meter.Add(life, enterEvery)}
}

// writeRoster writes entries until none is left. Those of a failed request wait for their queues' next turn.
func (e *Engine) writeRoster(which int) {
	defer e.done()
	r := &e.rosters[which]
	for {
		r.mu.Lock()
		notes, written := r.unsent, r.written
		r.unsent, r.written, r.writing = nil, nil, len(notes) > 0
		r.mu.Unlock()
		if len(notes) == 0 {
			return
		}
		_ = e.link.WriteNotes(context.Background(), rosterKeys[which], notes) // the queues report the store's outages
		written.end()
	}
}

// readRosters returns the latest maxListedQueues queues that any process has entered, those with caps first.
func (e *Engine) readRosters(ctx context.Context) (all []listing, err error) {
	if e.link == nil || !e.forHosts {
		return nil, nil
	}
	for _, key := range slices.Backward(rosterKeys[:]) {
		notes, _, err := e.link.ReadNotes(ctx, key)
		if err != nil {
			return all, unreadError(err)
		}
		for _, note := range slices.Backward(notes) {
			if l, ok := e.parseRosterNote(note); ok && len(all) < maxListedQueues {
				all = append(all, l)
			}
		}
	}
	return all, nil
}

// parseRosterNote returns the listing for an entry, and false if that is damaged, or is of a
// queue that this process's settings do not have.
func (e *Engine) parseRosterNote(note throttle.Note) (l listing, ok bool) {
	var value rosterNote
	if json.Unmarshal([]byte(note.Value), &value) != nil {
		return l, false
	}
	host, hash, hasKey := strings.Cut(note.Name, "#")
	l.host, l.policy = e.settings.Load().Resolve(destinationOf(value.Scheme, host))
	l.suffix, l.limit = note.Name[len(host):], meter.Unbox(l.policy.Limit)
	if capNames := e.settings.Load().CapNames; l.host != host && capNames != nil {
		if _, _, whole := capNames(host); whole == l.host {
			l.ports, host = []string{host}, whole
		}
	}
	if l.host != host || hasKey && (len(hash) < shortHash || l.policy.ignoresKey) {
		return l, false
	}
	if l.policy.KeyLimit == nil {
		return l, true
	}
	var limit throttle.Limit
	ok = limit.UnmarshalText([]byte(value.Limit)) == nil
	l.limit = meter.Unbox(limit)
	return l, ok
}
