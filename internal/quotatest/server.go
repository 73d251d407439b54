// Package quotatest is a fake provider that publishes its quota in headers, for
// the tests and benchmarks of learning. It has more ways to count, and to spell
// the count, than users' tests need. It is meant for testing/synctest.
package quotatest

import (
	"math"
	"math/rand/v2"
	"net/http"
	"strconv"
	"sync"
	"time"
)

// A Shape is a way to count calls, with what its reset means.
type Shape string

// The shapes that providers use.
const (
	Fixed         Shape = "fixed window"               // resets on the clock
	Anchored      Shape = "window from the first call" // resets a period after it
	SlidingOldest Shape = "sliding window, next"       // the reset is when the oldest call expires
	SlidingNewest Shape = "sliding window, full"       // or when the newest does
	BucketFull    Shape = "bucket, full"               // the reset is when it is full
	BucketNext    Shape = "bucket, next"               // or when it gains one call
)

// Shapes lists them all.
var Shapes = []Shape{Fixed, Anchored, SlidingOldest, SlidingNewest, BucketFull, BucketNext}

// IsBucket reports whether s refills steadily.
func (s Shape) IsBucket() bool { return s == BucketFull || s == BucketNext }

// Config describes a Server.
type Config struct {
	Shape    Shape
	Spelling Spelling
	Size     int
	Period   time.Duration // a window's length, or how long an empty bucket takes to fill
	Latency  time.Duration // there and back, half each way
	Jitter   float64       // each way varies evenly by this fraction, up and down
	Skew     time.Duration // of the server's clock
	Other    float64       // the share of the quota that another client tries to spend, at random moments
	Seed     uint64

	// Ideal holds each call until it fits, and says nothing of the quota. No client
	// can be faster than one that calls such a server.
	Ideal bool
}

// A Result is what a Server has seen of its client.
type Result struct {
	Early     int           // 429s for calls that left before any answer had come back
	Throttled int           // all other 429s
	Silence   time.Duration // the longest time between accepted calls, after the first period
}

// A Server is an http.RoundTripper. Its 429s carry Retry-After.
type Server struct {
	cfg Config

	mu       sync.Mutex
	random   *rand.Rand
	start    time.Time
	calls    []time.Time // in the window
	level    float64     // of the bucket
	levelAt  time.Time
	otherAt  time.Time
	answered bool
	last     time.Time
	result   Result
}

// New returns a Server whose quota is unspent.
func New(cfg Config) *Server {
	now := time.Now().Add(cfg.Skew)
	return &Server{cfg: cfg, random: rand.New(rand.NewPCG(cfg.Seed, 1)), start: now, level: float64(cfg.Size), levelAt: now, otherAt: now}
}

// Result returns what s has seen so far.
func (s *Server) Result() Result {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.result
}

// RoundTrip answers any request.
func (s *Server) RoundTrip(req *http.Request) (*http.Response, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	early := !s.answered
	s.sleepLocked(s.legLocked())
	now, wait := s.arriveLocked()
	for wait > 0 && s.cfg.Ideal {
		s.sleepLocked(wait)
		now, wait = s.arriveLocked()
	}

	resp := &http.Response{StatusCode: http.StatusOK, Header: http.Header{}, Body: http.NoBody, Request: req}
	if !s.cfg.Ideal {
		resp.Header["Date"] = []string{now.UTC().Format(http.TimeFormat)}
		s.cfg.Spelling.Write(resp.Header, s.stateLocked(now))
	}
	switch {
	case wait == 0 && s.last.Sub(s.start) > s.cfg.Period:
		s.result.Silence = max(s.result.Silence, now.Sub(s.last))
	case wait > 0 && early:
		s.result.Early++
	case wait > 0:
		s.result.Throttled++
	}
	if wait == 0 {
		s.last = now
	} else {
		resp.StatusCode = http.StatusTooManyRequests
		resp.Header.Set("Retry-After", strconv.Itoa(ceilSeconds(wait)))
	}
	s.sleepLocked(s.legLocked())
	s.answered = true
	return resp, nil
}

func (s *Server) sleepLocked(d time.Duration) {
	s.mu.Unlock()
	defer s.mu.Lock()
	time.Sleep(d)
}

func (s *Server) legLocked() time.Duration {
	return time.Duration(float64(s.cfg.Latency) / 2 * (1 + s.cfg.Jitter*(2*s.random.Float64()-1)))
}

// interval returns the period divided by the size of the quota.
func (s *Server) interval() float64 { return float64(s.cfg.Period) / float64(s.cfg.Size) }

// arriveLocked counts the other client's calls up to now, and then accepts or refuses a call.
func (s *Server) arriveLocked() (now time.Time, wait time.Duration) {
	now = time.Now().Add(s.cfg.Skew)
	for s.cfg.Other > 0 && !s.otherAt.After(now) {
		s.takeLocked(s.otherAt)
		s.otherAt = s.otherAt.Add(time.Duration(2 * s.random.Float64() * s.interval() / s.cfg.Other))
	}
	return now, s.takeLocked(now)
}

// takeLocked counts a call, or returns how long it would have to wait.
func (s *Server) takeLocked(now time.Time) time.Duration {
	if s.cfg.Shape.IsBucket() {
		s.level = min(s.level+float64(now.Sub(s.levelAt))/s.interval(), float64(s.cfg.Size))
		s.levelAt = now
		if s.wholeLevel() < 1 {
			return s.untilLevel(1)
		}
		s.level--
		return 0
	}
	for len(s.calls) > 0 && !s.expiry(0).After(now) {
		s.calls = s.calls[1:]
		if s.cfg.Shape == Anchored {
			s.calls = nil
		}
	}
	if len(s.calls) == s.cfg.Size {
		return s.expiry(0).Sub(now)
	}
	s.calls = append(s.calls, now)
	return 0
}

func (s *Server) wholeLevel() int { return int(s.level + 1e-6) }

func (s *Server) untilLevel(n int) time.Duration {
	return time.Duration(math.Ceil((float64(n) - s.level - 1e-7) * s.interval()))
}

func (s *Server) expiry(i int) time.Time {
	if s.cfg.Shape == Fixed {
		return s.calls[i].Truncate(s.cfg.Period).Add(s.cfg.Period)
	}
	return s.calls[i].Add(s.cfg.Period)
}

func (s *Server) stateLocked(now time.Time) State {
	st := State{Now: now, Size: s.cfg.Size, Period: s.cfg.Period, Remaining: s.cfg.Size - len(s.calls)}
	switch s.cfg.Shape {
	case BucketFull:
		st.Remaining, st.Reset = s.wholeLevel(), s.untilLevel(s.cfg.Size)
	case BucketNext:
		st.Remaining, st.Reset = s.wholeLevel(), s.untilLevel(s.wholeLevel()+1)
	case SlidingNewest:
		st.Reset = s.expiry(len(s.calls) - 1).Sub(now)
	default:
		st.Reset = s.expiry(0).Sub(now)
	}
	return st
}
