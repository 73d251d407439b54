package meter

import (
	"math"
	"slices"
	"time"

	"golang.org/x/time/rate"
)

// bucket is a token bucket. The arithmetic is rate.Limiter's, with explicit times.
type bucket struct {
	rule *Rule
	lim  *rate.Limiter
	// from is when refilling resumes after a hold. The limiter is never shown an
	// earlier time, which it would credit twice.
	from     Time
	minLevel float64 // a lower bound on the level, so that most calls need not ask the limiter
	// unflushed is what was spent between the times first and last, and has not yet
	// been taken from the limiter.
	unflushed   int64
	first, last Time
	// peaks has the highest levels since recent charges, oldest first. Only
	// buckets of units keep it, since only units are refunded late.
	peaks []peak
}

type peak struct {
	at    Time
	level float64
}

const (
	maxPeaks = 16
	// Peaks within sameLevel of each other count as one. A refund often makes two equal,
	// and rounding must not decide whether both are kept.
	sameLevel = 1e-4
	// Charges within batchSpan of each other are taken from the limiter together, at the
	// time of the last. That can only allow fewer calls, by at most the refill of one batchSpan.
	batchSpan = 10 * time.Microsecond
)

// origin turns a Time into the time.Time that the limiter takes. Any instant would do; one with a
// monotonic reading is the quickest to subtract.
var origin = time.Now()

func newBucket(now Time, r *Rule, old counter) *bucket {
	b := &bucket{rule: r}
	if old == nil {
		b.lim = rate.NewLimiter(rate.Limit(r.Rate()), int(r.Burst))
		return b
	}
	free, _ := old.balance(now)
	if o, ok := old.(*bucket); ok {
		b.from, b.peaks = o.from, slices.Clone(o.peaks)
	}
	b.set(now, free)
	return b
}

func (b *bucket) clock(now Time) time.Time { return origin.Add(max(now, b.from)) }

func (b *bucket) level(now Time) float64 {
	b.flush()
	return b.lim.TokensAt(b.clock(now))
}

// flush takes the batched charges from the limiter.
func (b *bucket) flush() {
	if b.unflushed > 0 {
		b.lim.ReserveN(b.clock(b.last), int(b.unflushed))
		b.unflushed = 0
	}
}

// set puts the bucket at the given level. A limiter takes only whole amounts, so the
// fraction is made by starting it a little earlier.
func (b *bucket) set(now Time, level float64) {
	r := b.rule.Rate()
	level = min(max(level, -float64(Never/2)), float64(b.rule.Burst), float64(Never/2))
	whole := math.Floor(level)
	start := b.clock(now).Add(-Seconds((level - whole) / r))
	b.lim = rate.NewLimiter(rate.Limit(r), int(max(whole, 0)))
	if whole < 0 {
		b.lim.SetBurstAt(start, int(-whole))
		b.lim.ReserveN(start, int(-whole))
	}
	b.lim.SetBurstAt(start, int(b.rule.Burst))
	b.minLevel, b.unflushed = 0, 0
}

func (b *bucket) readyAt(now Time, ahead, n int64) Time {
	need := float64(ahead + n)
	if need > 0 && need <= b.minLevel {
		return now
	}
	b.minLevel = b.level(now)
	if need <= b.minLevel {
		return now
	}
	return Add(max(now, b.from), Seconds((need-b.minLevel)/b.rule.Rate()))
}

func (b *bucket) spend(now, _ Time, n int64) {
	if b.unflushed == 0 || now-b.first >= batchSpan || float64(n) > b.minLevel {
		b.flush()
		if b.rule.Unit != "" {
			b.notePeak(now)
		}
		b.first = now
	}
	b.unflushed += n
	b.last = now
	b.minLevel -= float64(n)
}

// notePeak records the level just before a charge, for settle to bound later refunds.
func (b *bucket) notePeak(now Time) {
	level := b.level(now)
	for len(b.peaks) > 0 && b.peaks[len(b.peaks)-1].level <= level+sameLevel {
		b.peaks = b.peaks[:len(b.peaks)-1]
	}
	if len(b.peaks) > 0 && b.peaks[len(b.peaks)-1].at == now {
		return // a higher peak at the same time bounds the same refunds, and more tightly
	}
	if len(b.peaks) == maxPeaks {
		b.peaks[1].level = max(b.peaks[0].level, b.peaks[1].level)
		b.peaks = slices.Delete(b.peaks, 0, 1)
	}
	b.peaks = append(b.peaks, peak{now, level})
}

func (b *bucket) settle(now, at Time, delta int64) {
	if delta > 0 {
		b.notePeak(now)
		b.set(now, b.level(now)-float64(delta))
		return
	}
	// Had the charge been smaller, the bucket might have filled since and stopped
	// refilling. So the refund is at most the room that was left at each later peak.
	refund := float64(-delta)
	for _, p := range b.peaks {
		if p.at > at {
			refund = min(refund, max(0, float64(b.rule.Burst)-p.level))
		}
	}
	for i := range b.peaks {
		if b.peaks[i].at > at {
			b.peaks[i].level += refund
		}
	}
	b.set(now, b.level(now)+refund)
}

// hold stops the refill until the given time, but for the one token that lets a
// first call go then.
func (b *bucket) hold(now, until Time) {
	if until <= b.from {
		return
	}
	level := max(b.level(now), min(b.level(until), 1))
	b.from = until
	b.set(until, level)
}

func (b *bucket) balance(now Time) (free, spent float64) {
	free = b.level(now)
	return free, float64(b.rule.Burst) - free
}

func (b *bucket) restAt(now Time) Time {
	if _, spent := b.balance(now); spent > 0 {
		return Add(max(now, b.from), Seconds(spent/b.rule.Rate()))
	}
	return 0
}
