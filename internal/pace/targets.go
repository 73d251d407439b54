package pace

import (
	"time"

	"github.com/sluice/sluice/internal/meter"
)

const (
	// paceMaxTargets bounds the memory for refused URLs. Past it, they are learned again.
	paceMaxTargets = 1024

	// pacePicky is how long a host stays picky after its last strike.
	pacePicky = 30 * time.Second

	// paceCondemned is the number of strikes from which a URL is taken to be bad.
	paceCondemned = 2

	// paceFirstShare is the share of 429s assumed at the first, so that it takes
	// a few successes to suspect a URL rather than the rate.
	paceFirstShare = 0.3
)

// paceTargets tells a 429 about the rate from a 429 about one URL. Under a rate
// limit a refused URL passes later. One that is refused again, although others
// passed in between, gets a strike. A host with such URLs is picky: it may have
// hundreds more, so there a 429 counts only once its URL has passed.
type paceTargets struct {
	suspects map[uint64]paceSuspect // refused, and not passed since

	passedAt   meter.Time // when the latest call to pass left
	clearedAt  meter.Time // the same, among suspects
	proven     bool       // a suspect has passed, so some limit is real
	condemned  int        // how many suspects are
	pickyUntil meter.Time

	share float64 // of 429s among the last eight answers or so
}

type paceSuspect struct {
	since    meter.Time // a call that leaves from here on, and passes, speaks against it
	strikes  int
	withheld *Outcome // its first 429, if that has not been counted
}

// passed records a success. It returns a 429 that this shows to count after all, or nil.
func (t *paceTargets) passed(o Outcome) *Outcome {
	t.passedAt = max(t.passedAt, o.SentAt)
	t.share -= t.share / 8
	s, known := t.suspects[o.Target]
	if !known {
		return nil
	}
	delete(t.suspects, o.Target)
	if s.strikes >= paceCondemned {
		t.condemned--
	}
	if t.condemned == 0 {
		t.pickyUntil = 0
	}
	t.proven, t.clearedAt = true, o.SentAt
	return s.withheld
}

// refused records a 429, and reports whether it counts.
func (t *paceTargets) refused(now meter.Time, o Outcome) bool {
	s, known := t.suspects[o.Target]
	// While other suspects pass, a second 429 is mere bad luck.
	if !known || t.clearedAt >= s.since {
		s.since = now
	} else if t.passedAt >= s.since {
		s.since = now
		if s.strikes++; s.strikes == paceCondemned {
			t.condemned++
		}
		if s.strikes >= paceCondemned || !t.proven && t.share < 0.5 {
			t.pickyUntil = now + pacePicky
		}
	}
	// Where URLs may be bad, retries are left out: they would count each five times.
	if s.strikes < paceCondemned && (o.Attempt <= 1 || t.proven && now >= t.pickyUntil) {
		t.share += (1 - t.share) / 8
	}
	if o.Target == 0 {
		return true
	}
	// When nearly all is refused it is no single URL, unless bad ones are known:
	// those bunch up behind any hold.
	counts := s.strikes == 0 && now >= t.pickyUntil || t.share > 0.75 && (t.condemned == 0 || now >= t.pickyUntil)
	if !counts && !known {
		s.withheld = new(o)
	}
	if !known && (t.suspects == nil || len(t.suspects) >= paceMaxTargets) {
		t.suspects, t.condemned = make(map[uint64]paceSuspect), 0
	}
	t.suspects[o.Target] = s
	return counts
}

// dense reports whether 429s are too common of late to be strays.
func (t *paceTargets) dense() bool { return t.share > 0.3 }

// unlimited reports whether bad URLs can account for every 429 so far.
func (t *paceTargets) unlimited() bool { return !t.proven && t.share < 0.6 }

// struck reports whether the URL has been refused again while others passed.
func (t *paceTargets) struck(o Outcome) bool { return t.suspects[o.Target].strikes > 0 }

// doubts reports whether bad URLs are a likelier cause of a run of 429s than an outage.
func (t *paceTargets) doubts(now meter.Time) bool {
	return now < t.pickyUntil || t.pickyUntil > 0 && !t.proven
}
