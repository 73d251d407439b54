package storetest_test

import (
	"net/http"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sluice/sluice/transport"
	"github.com/sluice/sluice/transport/transporttest"
)

// status makes one call, and returns the status of its last answer, or 0 if it was refused.
func (p pod) status(t *testing.T) int {
	t.Helper()
	req, err := http.NewRequestWithContext(t.Context(), http.MethodGet, "https://api.example.com/v1/items", nil)
	require.NoError(t, err)
	resp, err := p.RoundTrip(req)
	if err != nil {
		return 0
	}
	defer resp.Body.Close()
	return resp.StatusCode
}

func TestNoCallFailsForLosingRacesToOtherProcesses(t *testing.T) {
	for _, c := range []struct {
		name                                 string
		retryAfter                           bool
		perMinute, processes, callers, calls int
	}{
		{"pools with Retry-After", true, 60, 5, 5, 12},
		{"lone callers with Retry-After", true, 10, 30, 1, 2},
		{"lone callers with bare 429s", false, 60, 20, 1, 8},
	} {
		t.Run(c.name, func(t *testing.T) {
			inBubble(t, func(t *testing.T, r *rig) {
				r.setRTT(2 * ms)
				provider := transporttest.New(transporttest.Config{
					Limit: transporttest.FixedWindow(c.perMinute, time.Minute), RetryAfter: c.retryAfter, Latency: slowly,
				})
				for _, p := range r.pods(c.processes, transport.Config{Base: provider}) {
					for range c.callers {
						r.workers.Go(func() {
							for range c.calls {
								assert.Equal(t, http.StatusOK, p.status(t))
							}
						})
					}
					time.Sleep(100 * ms)
				}
			})
		})
	}
}

func TestABanOnAWholeFleetIsNoRace(t *testing.T) {
	for _, c := range []struct {
		name, retryAfter string
		attempts         int
		within           time.Duration
	}{{"bare 429s", "", 5, 90 * sec}, {"Retry-After", "60", 3, 125 * sec}} {
		t.Run(c.name, func(t *testing.T) {
			inBubble(t, func(t *testing.T, r *rig) {
				r.setRTT(2 * ms)
				for range 4 {
					attempts := 0
					p := r.pods(1, transport.Config{Base: roundTripFunc(func(*http.Request) (*http.Response, error) {
						attempts++
						time.Sleep(slowly())
						return &http.Response{StatusCode: http.StatusTooManyRequests, Header: http.Header{"Retry-After": {c.retryAfter}}, Body: http.NoBody}, nil
					})})[0]
					r.workers.Go(func() {
						assert.Equal(t, http.StatusTooManyRequests, p.status(t))
						assert.LessOrEqual(t, attempts, c.attempts)
						assert.Less(t, r.now(), c.within)
					})
				}
			})
		})
	}
}
