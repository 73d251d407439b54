package transport_test

import (
	"fmt"
	"math"
	"math/rand/v2"
	"net/http"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/sluice/sluice/transport"
)

// These tests meet quotas as the middleware of common web frameworks keeps them.

// A windowServer has a fixed window for each credential. It counts a call as it comes.
type windowServer struct {
	size             int
	period, latency  time.Duration // an answer takes from half of latency to one and a half times that
	showsLateCount   bool          // it reads the count as it answers
	hidesReset       bool          // from all but throttles
	windowStartsLate bool          // with its first call, and not on the clock

	mu        sync.Mutex
	random    *rand.Rand
	windows   map[string]*fixedCount
	throttled int
}

type fixedCount struct {
	ends time.Time
	used int
}

func (s *windowServer) open(t *testing.T, seed uint64) *transport.Transport {
	t.Helper()
	s.random, s.windows = rand.New(rand.NewPCG(seed, 0)), map[string]*fixedCount{}
	return quotaTransport(t, quotaBase(s.serve), transport.Host{})
}

func (s *windowServer) serve(req *http.Request) (int, []string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	user, now := req.Header.Get("Authorization"), time.Now()
	w := s.windows[user]
	if w == nil || !now.Before(w.ends) {
		w = &fixedCount{ends: now.Truncate(s.period).Add(s.period)}
		if s.windowStartsLate {
			w.ends = now.Truncate(time.Second).Add(s.period)
		}
		s.windows[user] = w
	}
	reset := math.Ceil(w.ends.Sub(now).Seconds())
	if w.used == s.size {
		s.throttled++
		return http.StatusTooManyRequests, quotaLines(s.size, 0, reset, fmt.Sprint("Retry-After: ", reset))
	}
	w.used++
	left, latency := s.size-w.used, s.latency/2+time.Duration(s.random.Int64N(int64(s.latency)))
	s.mu.Unlock()
	time.Sleep(latency)
	s.mu.Lock()
	if s.showsLateCount {
		left = s.size - w.used
	}
	if s.hidesReset {
		return 0, []string{fmt.Sprint("X-RateLimit-Limit: ", s.size), fmt.Sprint("X-RateLimit-Remaining: ", left)}
	}
	return 0, quotaLines(s.size, left, reset, fmt.Sprintf("RateLimit-Policy: %d;w=%.0f", s.size, s.period.Seconds()))
}

// runJob shares n calls among workers. Users take turns, and each call is for a new id under one of the endpoints.
func runJob(t *testing.T, rt http.RoundTripper, n, workers, users int, endpoints ...string) time.Duration {
	t.Helper()
	return shareOut(n, workers, func(i int) {
		endpoint := endpoints[rand.New(rand.NewPCG(uint64(i), 0)).IntN(len(endpoints))]
		quotaWait(t, rt, fmt.Sprint(endpoint, 1000+i), func(req *http.Request) { req.Header.Set("Authorization", fmt.Sprint("Bearer ", i%users)) })
	})
}

func TestACountThatIsReadAsTheServerAnswersIsStillBelieved(t *testing.T) {
	for _, workers := range []int{4, 10} {
		bubble(t, fmt.Sprint(workers, " workers"), func(t *testing.T) {
			s := &windowServer{size: 10, period: 10 * sec, latency: 200 * time.Millisecond, showsLateCount: true}
			took := runJob(t, s.open(t, 1), 80, workers, 1, "/items/")
			assert.Zero(t, s.throttled)
			assert.Less(t, took, 75*sec)
		})
	}
}

func TestUsersWhoAreEquallyBusyKeepTheirOwnQuotas(t *testing.T) {
	const seeds, windows = 24, 20
	var took time.Duration
	for seed := range uint64(seeds) {
		bubble(t, fmt.Sprint("seed ", seed), func(t *testing.T) {
			s := &windowServer{size: 10, period: time.Minute, latency: 100 * time.Millisecond}
			took += runJob(t, s.open(t, seed), 4*windows*s.size, 10, 4, "/items/", "/orders/", "/users/")
		})
	}
	assert.Less(t, took/seeds, windows*time.Minute*4/3)
}

func TestALateAnswerFromTheLastWindowIsNoSignOfOtherClients(t *testing.T) {
	for seed := range uint64(5) {
		bubble(t, fmt.Sprint("seed ", seed), func(t *testing.T) {
			s := &windowServer{size: 5, period: sec, latency: 300 * time.Millisecond}
			rt := s.open(t, seed)
			var wg sync.WaitGroup
			for range 300 {
				wg.Go(func() { assert.Less(t, quotaWait(t, rt, "/"), 3*sec) })
				time.Sleep(222 * time.Millisecond)
			}
			wg.Wait()
		})
	}
}

func TestAWindowThatOnlyItsThrottlesTimeIsNotTakenForALongerOne(t *testing.T) {
	for _, period := range []time.Duration{2 * sec, 5 * sec, 10 * sec} {
		for seed := range uint64(4) {
			bubble(t, fmt.Sprint(period, ", seed ", seed), func(t *testing.T) {
				const windows = 40
				s := &windowServer{size: 10, period: period, latency: 200 * time.Millisecond, showsLateCount: true, hidesReset: true, windowStartsLate: true}
				assert.Less(t, runJob(t, s.open(t, seed), windows*s.size, 4, 1, "/items/"), windows*period*5/4)
			})
		}
	}
}

func TestAWindowOfASecondWithNoResetKeepsUpWithEvenTraffic(t *testing.T) {
	for seed := range uint64(5) {
		bubble(t, fmt.Sprint("seed ", seed), func(t *testing.T) {
			s := &windowServer{size: 5, period: sec, latency: 100 * time.Millisecond, hidesReset: true}
			rt := s.open(t, seed)
			var wg sync.WaitGroup
			for i := range 200 {
				wg.Go(func() { assert.Less(t, quotaWait(t, rt, "/"), 3*sec) })
				time.Sleep(250*time.Millisecond - time.Duration(i%7)*time.Microsecond)
			}
			wg.Wait()
		})
	}
}

func TestAConstantCountIsNotTakenForOneThatIsReadLate(t *testing.T) {
	bubble(t, "ten workers under a limit of ten", func(t *testing.T) {
		tr := quotaTransport(t, quotaBase(func(*http.Request) (int, []string) {
			time.Sleep(300 * time.Millisecond)
			return 0, []string{"X-RateLimit-Limit: 10", "X-RateLimit-Remaining: 1"}
		}), transport.Host{})
		assert.Less(t, quotaBatch(t, tr, 200, 10), 8*sec)
	})
}
