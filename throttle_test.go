package sluice_test

import (
	"errors"
	"net/http"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sluice/sluice/queue"
	"github.com/sluice/sluice/throttle"
	"github.com/sluice/sluice/transport"
)

const (
	ms  = time.Millisecond
	sec = time.Second
)

// A wave is some calls that arrive at once, and what must become of them.
type wave struct {
	at      time.Duration
	leave   []time.Duration // when each accepted call leaves
	refused int             // how many more are refused, on arrival
}

// spaced returns n times, a step apart.
func spaced(n int, first, step time.Duration) (times []time.Duration) {
	for i := range n {
		times = append(times, first+time.Duration(i)*step)
	}
	return times
}

func atOnce(at time.Duration, pass, refused int) wave { return wave{at, spaced(pass, at, 0), refused} }

type answerOK struct{}

func (answerOK) RoundTrip(*http.Request) (*http.Response, error) {
	return &http.Response{StatusCode: http.StatusOK, Body: http.NoBody}, nil
}

func TestWorkedCases(t *testing.T) {
	leaky := transport.Host{Limit: throttle.Leaky(2, sec), Capacity: 5}
	for _, tc := range []struct {
		name   string
		host   transport.Host
		reason error
		waves  []wave
	}{
		{
			"token bucket refills, but only to its burst",
			transport.Host{Limit: throttle.Token(2, sec, 6), MaxWait: queue.NoWait}, queue.ErrTooLate,
			[]wave{atOnce(0, 6, 1), atOnce(sec, 2, 1), atOnce(time.Hour+sec, 6, 1)},
		},
		{
			"token bucket saves while idle",
			transport.Host{Limit: throttle.Token(10, sec, 50), MaxWait: queue.NoWait}, queue.ErrTooLate,
			[]wave{atOnce(0, 50, 5), atOnce(sec, 10, 5), atOnce(3*sec, 20, 5)},
		},
		{
			"leaky bucket overflows, and is empty once the last interval ends", leaky, queue.ErrFull,
			[]wave{{0, spaced(5, 0, 500*ms), 1}, {2500 * ms, spaced(5, 2500*ms, 500*ms), 1}},
		},
		{
			"leaky bucket is not empty a moment sooner", leaky, queue.ErrFull,
			[]wave{{0, spaced(5, 0, 500*ms), 1}, {2500*ms - 1, spaced(4, 2500*ms, 500*ms), 2}},
		},
		{
			"an arrival first releases what is due", leaky, queue.ErrFull,
			[]wave{{0, spaced(4, 0, 500*ms), 0}, {sec, spaced(3, 2*sec, 500*ms), 1}},
		},
		{
			"traffic inside a leaky limit does not wait", leaky, nil,
			[]wave{atOnce(0, 1, 0), atOnce(sec, 1, 0), atOnce(2*sec, 1, 0), atOnce(3*sec, 1, 0), atOnce(4*sec, 1, 0), atOnce(5*sec, 1, 0)},
		},
		{
			"a larger leaky bucket", transport.Host{Limit: throttle.Leaky(5, sec), Capacity: 20}, queue.ErrFull,
			[]wave{{0, spaced(20, 0, 200*ms), 5}, {4 * sec, spaced(20, 4*sec, 200*ms), 5}},
		},
		{
			"MaxWait refuses on arrival", transport.Host{Limit: throttle.Leaky(5, sec), MaxWait: 2 * sec}, queue.ErrTooLate,
			[]wave{{0, spaced(10, 0, 200*ms), 15}},
		},
		{
			"intervals that do not divide a second do not drift", transport.Host{Limit: throttle.Leaky(3, sec)}, nil,
			[]wave{{0, []time.Duration{0, 333333333, 666666666, sec}, 0}},
		},
		{
			"a window passes n in any span", transport.Host{Limit: throttle.Window(100, sec), MaxWait: 2 * sec}, queue.ErrTooLate,
			[]wave{{0, append(spaced(100, 0, 0), spaced(100, sec, 0)...), 1}},
		},
		{
			"All waits for each of its limits",
			transport.Host{Limit: throttle.All(throttle.Leaky(10, sec), throttle.Window(3, sec))}, nil,
			[]wave{{0, []time.Duration{0, 100 * ms, 200 * ms, sec, 1100 * ms}, 0}},
		},
		{
			"All charges none of its limits for a refused call",
			transport.Host{Limit: throttle.All(throttle.Window(3, time.Hour), throttle.Token(1, sec, 1)), MaxWait: queue.NoWait},
			queue.ErrTooLate,
			[]wave{atOnce(0, 1, 5), atOnce(sec, 1, 5), atOnce(2*sec, 1, 5), atOnce(3*sec, 0, 1)},
		},
	} {
		t.Run(tc.name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				tr, err := transport.New(transport.Config{Base: answerOK{}, Hosts: map[string]transport.Host{"api.example.com": tc.host}})
				require.NoError(t, err)
				client, start := &http.Client{Transport: tr}, time.Now()
				var waves sync.WaitGroup
				for _, w := range tc.waves {
					time.Sleep(w.at - time.Since(start))
					waves.Go(func() { assert.Equal(t, w, play(t, client, start, w, tc.reason)) })
				}
				waves.Wait()
			})
		})
	}
}

// play sends as many calls as a wave has, and returns what became of them.
func play(t *testing.T, client *http.Client, start time.Time, w wave, reason error) wave {
	t.Helper()
	got := wave{at: w.at}
	var mu sync.Mutex
	var calls sync.WaitGroup
	for range len(w.leave) + w.refused {
		calls.Go(func() {
			req, _ := http.NewRequestWithContext(t.Context(), http.MethodGet, "https://api.example.com/", nil)
			resp, err := client.Do(req)
			mu.Lock()
			defer mu.Unlock()
			if err == nil {
				assert.NoError(t, resp.Body.Close())
				got.leave = append(got.leave, time.Since(start))
			} else if errors.Is(err, reason) && time.Since(start) == w.at {
				got.refused++
			}
		})
	}
	calls.Wait()
	slices.Sort(got.leave)
	return got
}
