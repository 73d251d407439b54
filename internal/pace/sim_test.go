package pace_test

import (
	"cmp"
	"container/heap"
	"math"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/sluice/sluice/internal/meter"
	"github.com/sluice/sluice/internal/pace"
)

// paceWorld is a queue, its callers and a provider, as a loop over events with
// no goroutines: minutes of traffic take milliseconds.
type paceWorld struct {
	rate    float64       // what the provider allows a second; 0 for no limit
	burst   float64       // of a bucket
	window  time.Duration // makes it a window instead
	sliding bool
	counted bool    // refused calls use up a window too
	hints   bool    // a 429 says when to come back, in whole seconds
	change  float64 // multiplies rate and burst at half time
	strays  float64 // the share of calls refused at random

	workers  int
	arrivals float64 // Poisson arrivals a second, beside the workers
	oneURL   bool
	badURLs  int     // how many always get a 429; three calls a second go to them
	badShare float64 // of the workers' calls go to URLs that always get a 429, each a new one
	cost     int64
	ceiling  float64

	latency time.Duration
	jitter  float64       // each leg of a trip varies by this share, either way
	late    time.Duration // the most that a timer is late
	length  time.Duration
	seed    uint64
}

type paceResult struct {
	accepted, refused, volley, failed int
	allowed                           float64
}

// used is the percentage of the allowance that was spent.
func (r paceResult) used() float64 { return 100 * float64(r.accepted) / r.allowed }

// per100 is the number of 429s in 100 calls, less those of calls that left
// before the first 429 came back.
func (r paceResult) per100() float64 { return 100 * float64(r.refused-r.volley) / float64(r.accepted) }

type paceCall struct {
	id, target     uint64
	arrived, ready meter.Time
	attempt        int
	worker, bad    bool
}

type paceEvent struct {
	at  meter.Time
	seq int
	run func()
}

type paceEvents []paceEvent

func (e paceEvents) Len() int      { return len(e) }
func (e paceEvents) Swap(i, j int) { e[i], e[j] = e[j], e[i] }
func (e paceEvents) Less(i, j int) bool {
	return cmp.Or(cmp.Compare(e[i].at, e[j].at), e[i].seq-e[j].seq) < 0
}
func (e *paceEvents) Push(x any) { *e = append(*e, x.(paceEvent)) }
func (e *paceEvents) Pop() any {
	last := (*e)[len(*e)-1]
	*e = (*e)[:len(*e)-1]
	return last
}

type paceSim struct {
	paceWorld
	paceResult
	pace   pace.Pace
	rng    *rand.Rand
	events paceEvents
	seq    int
	now    meter.Time

	waiting                 []*paceCall
	calls                   uint64
	timer, paused, interval meter.Time
	scouting, answered      bool

	tokens float64
	filled meter.Time
	log    []meter.Time
}

func (w paceWorld) run() paceResult {
	s := &paceSim{paceWorld: w, rng: rand.New(rand.NewPCG(w.seed, 1)), tokens: w.burst}
	s.cost = max(s.cost, 1)
	s.pace.SetCeiling(w.ceiling)
	// The run starts part of the way through a window.
	start := time.Hour + time.Duration(s.rng.Float64()*float64(w.window))
	s.now, s.allowed = start, w.rate*w.length.Seconds()/float64(s.cost)
	if w.change > 0 {
		s.allowed *= (1 + w.change) / 2
		s.at(start+w.length/2, func() { s.rate, s.burst = s.rate*w.change, max(s.burst*w.change, 1) })
	}
	for range w.workers {
		s.arrive(&paceCall{worker: true})
	}
	s.stream(w.arrivals, false)
	if w.badURLs > 0 {
		s.stream(3, true)
	}
	for len(s.events) > 0 && s.events[0].at < start+w.length {
		e := heap.Pop(&s.events).(paceEvent)
		s.now = e.at
		e.run()
	}
	return s.paceResult
}

func (s *paceSim) at(t meter.Time, run func()) {
	s.seq++
	heap.Push(&s.events, paceEvent{t, s.seq, run})
}

func (s *paceSim) stream(perSecond float64, bad bool) {
	if perSecond > 0 {
		s.at(s.now+meter.Seconds(s.rng.ExpFloat64()/perSecond), func() {
			s.arrive(&paceCall{bad: bad})
			s.stream(perSecond, bad)
		})
	}
}

func (s *paceSim) arrive(c *paceCall) {
	s.calls++
	c.id, c.target, c.arrived, c.ready = s.calls, s.calls+1e6, s.now, s.now
	switch {
	case c.worker && s.badShare > 0 && s.rng.Float64() < s.badShare:
		c.bad = true
	case c.bad:
		c.target = 2 + s.rng.Uint64N(uint64(s.badURLs))
	case s.oneURL:
		c.target = 1
	}
	s.waiting = append(s.waiting, c)
	s.dispatch()
}

func (s *paceSim) dispatch() {
	for {
		i := slices.IndexFunc(s.waiting, func(c *paceCall) bool { return c.ready <= s.now })
		if i < 0 {
			return
		}
		c := s.waiting[i]
		due := max(c.ready, s.paused, s.interval)
		if s.pace.Active() {
			due = max(due, s.pace.ReadyAt(s.now, 0))
		}
		if due > s.now {
			if s.timer != due {
				s.timer = due
				s.at(due+time.Duration(s.rng.Float64()*float64(s.late)), s.dispatch)
			}
			return
		}
		s.waiting = slices.Delete(s.waiting, i, i+1)
		if s.now-c.arrived > 90*time.Second {
			s.finish(c, false)
			return
		}
		since := s.now
		if due == s.timer {
			since = max(due, s.now-2*time.Millisecond)
		} else if due > s.timer && s.now-s.timer <= s.late {
			since = due
		}
		s.send(c, since)
	}
}

func (s *paceSim) send(c *paceCall, since meter.Time) {
	c.attempt++
	o := pace.Outcome{Stamp: s.pace.Sent(s.now, since, s.cost), SentAt: s.now, Cost: s.cost, Target: c.target, Attempt: c.attempt}
	if s.ceiling > 0 {
		s.interval = since + meter.Seconds(float64(s.cost)/s.ceiling)
	}
	scout, volley := s.scouting, !s.answered
	if scout {
		s.scouting, s.paused = false, s.now+time.Second
	}
	s.at(s.now+s.leg(), func() {
		var wait time.Duration
		if !c.bad {
			wait = s.admit()
		}
		o.Throttled = c.bad || wait > 0 || s.rng.Float64() < s.strays
		if s.hints && o.Throttled {
			o.Hint = max((wait + time.Second - 1).Truncate(time.Second), time.Second)
		}
		switch {
		case !o.Throttled:
			s.accepted++
		case c.bad:
		case volley:
			s.volley++
			fallthrough
		default:
			s.refused++
		}
		s.at(s.now+s.leg(), func() { s.answer(c, o, scout) })
	})
}

func (s *paceSim) leg() time.Duration {
	return time.Duration(float64(s.latency) / 2 * (1 + s.jitter*(2*s.rng.Float64()-1)))
}

func (s *paceSim) answer(c *paceCall, o pace.Outcome, scout bool) {
	s.answered = s.answered || o.Throttled
	if o.Throttled || s.pace.Active() {
		s.pace.Answered(s.now, o)
	}
	if scout && s.paused == o.SentAt+time.Second {
		s.paused = s.now
	}
	if o.Hint > 0 {
		s.paused, s.scouting = max(s.paused, s.now+o.Hint), true
	}
	if !o.Throttled || c.attempt == 5 {
		s.finish(c, !o.Throttled)
		return
	}
	backoff := float64(250*time.Millisecond<<(c.attempt-1)) * (1 + s.rng.Float64()/2)
	c.ready = s.now + max(o.Hint, time.Duration(backoff))
	i, _ := slices.BinarySearchFunc(s.waiting, c, func(a, b *paceCall) int { return cmp.Compare(a.id, b.id) })
	s.waiting = slices.Insert(s.waiting, i, c)
	s.at(c.ready, s.dispatch)
	s.dispatch()
}

func (s *paceSim) finish(c *paceCall, ok bool) {
	if !ok && !c.bad {
		s.failed++
	}
	if c.worker {
		s.arrive(&paceCall{worker: true})
	} else {
		s.dispatch()
	}
}

// admit is the provider. It returns 0 for a call that it accepts, or else how
// long until it would.
func (s *paceSim) admit() time.Duration {
	if s.rate == 0 {
		return 0
	}
	cost := float64(s.cost)
	if s.window == 0 {
		s.tokens, s.filled = min(s.tokens+s.rate*(s.now-s.filled).Seconds(), s.burst), s.now
		if s.tokens < cost-1e-6 {
			return meter.Seconds((cost-s.tokens)/s.rate) + 1
		}
		s.tokens -= cost
		return 0
	}
	from := s.now.Truncate(s.window)
	if s.sliding {
		from = s.now - s.window + 1
	}
	old, _ := slices.BinarySearch(s.log, from)
	s.log = s.log[old:]
	size := int(math.Round(s.rate * s.window.Seconds() / cost))
	full := len(s.log) >= size
	if !full || s.counted {
		s.log = append(s.log, s.now)
	}
	switch {
	case !full:
		return 0
	case s.sliding:
		return s.log[len(s.log)-size] + s.window - s.now
	}
	return from + s.window - s.now
}
