package meter

import (
	"math"
	"slices"
	"sort"
)

// window passes at most N in any span of length Per, by keeping a log.
type window struct {
	rule *Rule
	log  []entry // oldest first; log[:head] has expired
	head int
	used int64 // the sum of log[head:]
}

// An entry is what was spent from first to last. All of it expires one period after last.
type entry struct {
	first, last Time
	n           int64
}

// exactEntries is how many entries are kept exactly. Past it, charges within
// Per/exactEntries of each other share one, so the log is never twice as long
// and at most a thousandth of the allowance goes unused.
const exactEntries = 1024

func newWindow(now Time, r *Rule, old counter) *window {
	w := &window{rule: r}
	if o, ok := old.(*window); ok {
		o.expire(now)
		w.log, w.used = slices.Clone(o.log[o.head:]), o.used
	} else if old != nil {
		if _, spent := old.balance(now); spent > 0 {
			w.spend(now, now, int64(math.Ceil(min(spent, float64(MaxAmount)))))
		}
	}
	return w
}

func (w *window) expire(now Time) {
	for w.head < len(w.log) && now-w.log[w.head].last >= w.rule.Per {
		w.used -= w.log[w.head].n
		w.head++
	}
}

func (w *window) readyAt(now Time, ahead, n int64) Time {
	w.expire(now)
	excess := w.used + ahead + n - w.rule.N // this much has to expire first
	if excess <= 0 {
		return now
	}
	// Each whole allowance among the waiting calls delays this call by one more period.
	periods := max(0, ahead+n-1) / w.rule.N
	excess -= periods * w.rule.N
	at := now
	for i := w.head; excess > 0; i++ {
		excess -= w.log[i].n
		at = Add(w.log[i].last, w.rule.Per)
	}
	return Add(at, times(w.rule.Per, periods))
}

func (w *window) spend(now, _ Time, n int64) {
	w.used += n
	if live := len(w.log) - w.head; live > 0 {
		e := &w.log[len(w.log)-1]
		if e.last == now || live >= exactEntries && now-e.first < w.rule.Per/exactEntries {
			e.last, e.n = now, e.n+n
			return
		}
	}
	if w.head > len(w.log)/2 {
		w.log, w.head = slices.Delete(w.log, 0, w.head), 0
	}
	w.log = append(w.log, entry{now, now, n})
}

func (w *window) settle(now, at Time, delta int64) {
	w.expire(now)
	if delta > 0 {
		w.spend(now, now, delta)
		return
	}
	live := w.log[w.head:]
	if i := sort.Search(len(live), func(i int) bool { return live[i].last >= at }); i < len(live) && live[i].first <= at {
		refund := min(-delta, live[i].n)
		live[i].n -= refund
		w.used -= refund
	}
}

func (w *window) balance(now Time) (free, spent float64) {
	w.expire(now)
	return float64(w.rule.N - w.used), float64(w.used)
}

func (w *window) restAt(Time) Time {
	if w.used == 0 {
		return 0
	}
	return Add(w.log[len(w.log)-1].last, w.rule.Per)
}
