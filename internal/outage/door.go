package outage

import (
	"time"

	"github.com/sluice/sluice/internal/meter"
	"github.com/sluice/sluice/internal/scope"
)

// A Door is the way through a breaker for one sort of call. Calls that wait at the same
// Door may go at the same time. The zero Door stands for none.
type Door struct {
	breaker *breaker
	history History
	isNew   bool // its calls have not failed, though others like them may have
	hurried bool // or a poor test for another reason
	unlike  bool // its calls carry something other than the latest failures did
	sort
}

// A sort is what decides whether a call is owed a test.
type sort struct{ safe, brief bool }

// IsSet reports whether d is not the zero Door.
func (d Door) IsSet() bool { return d.breaker != nil }

// Width returns how wide the breaker's scope is.
func (d Door) Width() scope.Width { return d.breaker.width }

// DownSince returns when the outage began, or meter.Never if it is over or d is not set.
func (d Door) DownSince() meter.Time {
	if !d.IsSet() || !d.breaker.open {
		return meter.Never
	}
	return d.breaker.since
}

// ReadyAt returns when a call may pass the door, unless another call does first.
func (d Door) ReadyAt(now meter.Time) meter.Time {
	b := d.breaker
	if !b.open {
		return b.ramp.ReadyAt(now, b.released)
	}
	const headStart = 2 * time.Millisecond // so that the best test that waits gets there first
	places := 2 * d.rank()
	if d.hurried {
		places++
	}
	at := b.nextTest
	if d.isOwedATest() {
		at = min(at, b.otherTest)
	}
	if d.IsPaced() {
		at = min(at, max(b.testedAt, b.openedAt)+b.row.spacing)
	}
	at += time.Duration(places) * headStart
	if d.brief && !d.safe {
		at += headStart / 4 // it has a line of its own, which must not make a user's write the test in place of a job's
	}
	if d.unlike {
		at -= 3 * headStart / 2 // ahead of its rank, even if it is hurried
	}
	return at
}

// isOwedATest reports whether the door's calls may test out of turn, since the last test was of the other sort. A test that
// is not safe has an unknown outcome. So that takes a reason to doubt the outage, and no safe call to test it.
func (d Door) isOwedATest() bool {
	b := d.breaker
	return d.brief != b.tested.brief && (b.row.mayBeBadItems || b.hasCostBrief) && (d.safe || !b.tested.safe)
}

// Refused notes that a call has been refused at the door, which may be the zero Door. wake is as for Set.Sent.
func (d Door) Refused(wake func(Door)) {
	if d.brief && !d.breaker.hasCostBrief {
		d.breaker.hasCostBrief = true
		d.breaker.wakeAll(wake)
	}
}

// rank orders the doors by how good a test their calls make, the best first. A safe call
// costs nothing if it fails, and one unlike those that have failed is the likeliest to pass.
func (d Door) rank() int {
	const (
		groups = int(histories)
		// Safe calls that can never pass must not keep all other calls out.
		unsafeEvery = 8
	)
	var rank int
	switch d.history {
	case 0:
		if d.breaker.tests%unsafeEvery == unsafeEvery-1 {
			return 0
		}
	case d.breaker.turn:
		rank = 1
	default:
		rank = 2
	}
	if !d.safe {
		rank += groups
	}
	return rank
}

// wakeAll calls wake for every Door that the breaker can have.
func (b *breaker) wakeAll(wake func(Door)) {
	const bools = 5
	for h := range histories {
		for set := range 1 << bools {
			wake(Door{breaker: b, history: h, isNew: set&1 != 0, hurried: set&2 != 0, unlike: set&4 != 0, sort: sort{set&8 != 0, set&16 != 0}})
		}
	}
}
