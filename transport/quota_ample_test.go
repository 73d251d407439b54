package transport_test

import (
	"fmt"
	"net/http"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	xrate "golang.org/x/time/rate"

	"github.com/sluice/sluice/transport"
)

// afterAmpleAnswers makes calls whose answers show an ample quota, and then one whose answer has
// other lines. It does so for each place among the sixteen answers from one study to the next.
func afterAmpleAnswers(t *testing.T, host transport.Host, news []string, check func(*testing.T, http.RoundTripper)) {
	t.Helper()
	for usual := 32; usual < 48; usual++ {
		synctest.Test(t, func(t *testing.T) {
			calls := 0
			rt := quotaTransport(t, quotaBase(func(*http.Request) (int, []string) {
				calls++
				if calls == usual+1 {
					return 0, news
				}
				return 0, quotaLines(5000, 5000-calls, 30, "ETag: 7")
			}), host)
			for range usual + 1 {
				assert.Zero(t, quotaWait(t, rt, "/"))
			}
			check(t, rt)
		})
	}
}

func TestASpentQuotaIsHeardAtOnceAfterManyAmpleAnswers(t *testing.T) {
	for name, news := range map[string][]string{
		"the same quota": quotaLines(5000, 0, 30, "ETag: 7"),
		"another quota":  quotaLines(5000, 4900, 30, "ETag: 7", "RateLimit-Limit: 10", "RateLimit-Remaining: 0", "RateLimit-Reset: 30"),
	} {
		afterAmpleAnswers(t, transport.Host{}, news, func(t *testing.T, rt http.RoundTripper) {
			assert.Positive(t, quotaWait(t, rt, "/"), name)
		})
	}
}

func TestAClassifierSeesASuccessesHintAfterManyAmpleAnswers(t *testing.T) {
	var hint time.Duration
	host := transport.Host{Classify: func(_ *transport.Answer, v transport.Verdict) transport.Verdict {
		hint = v.After
		return v
	}}
	afterAmpleAnswers(t, host, quotaLines(5000, 4900, 30, "Retry-After: 9"), func(t *testing.T, _ http.RoundTripper) {
		assert.Equal(t, 9*time.Second, hint)
	})
}

func TestAClassifierCanThrottleASuccessAfterManyAmpleAnswers(t *testing.T) {
	host := transport.Host{Classify: func(a *transport.Answer, v transport.Verdict) transport.Verdict {
		if a.Response.Header.Get("X-Slow") != "" {
			v.Slow, v.After = transport.SlowQueue, 5*time.Second
		}
		return v
	}}
	afterAmpleAnswers(t, host, quotaLines(5000, 4900, 30, "X-Slow: 1"), func(t *testing.T, rt http.RoundTripper) {
		assert.GreaterOrEqual(t, quotaWait(t, rt, "/"), 5*time.Second)
	})
}

func TestAnAmpleBucketsRefillIsNotCountedAfterAnotherClientHasTakenIt(t *testing.T) {
	const size, rate = 1000, 10
	for usual := 400; usual < 416; usual += 3 {
		synctest.Test(t, func(t *testing.T) {
			var mu sync.Mutex
			bucket, throttled := xrate.NewLimiter(rate, size), 0
			r := newRig(t, transport.Config{}, reply(func(req *http.Request) (*http.Response, error) {
				mu.Lock()
				defer mu.Unlock()
				code := 200
				if !bucket.Allow() {
					code = 429
					throttled++
				}
				fullIn := time.Duration((size - bucket.Tokens()) / rate * float64(sec)).Round(ms)
				return status(code, "X-Ratelimit-Limit-Requests", fmt.Sprint(size),
					"X-Ratelimit-Remaining-Requests", fmt.Sprint(int(bucket.Tokens())), "X-Ratelimit-Reset-Requests", fullIn.String())(req)
			}).after(20*ms))
			for range usual {
				r.get()
			}
			time.Sleep(25 * sec)
			bucket.AllowN(time.Now(), 25*rate)
			for range 8 {
				r.get()
			}
			r.crowd(t.Context(), 1100, "GET /")()
			assert.Zero(t, throttled, "after %d calls", usual)
		})
	}
}

func TestAnAmpleWindowsNewResetIsReadAtOnce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		left, reset := 5000, time.Now().Add(time.Hour)
		r := newRig(t, transport.Config{}, reply(func(req *http.Request) (*http.Response, error) {
			if time.Now().After(reset) {
				left, reset = 5000, reset.Add(time.Hour)
			}
			left--
			return status(200, "X-Ratelimit-Limit", "5000", "X-Ratelimit-Remaining", fmt.Sprint(left), "X-Ratelimit-Reset", fmt.Sprint(reset.Unix()))(req)
		}).after(20*ms))
		for range 2002 {
			r.get()
		}
		time.Sleep(time.Hour)
		for range 10 {
			r.get()
		}
		all, err := r.Allowances(t.Context())
		require.NoError(t, err)
		require.Len(t, all, 1)
		assert.Equal(t, left, all[0].Remaining)
		assert.WithinDuration(t, reset, all[0].Reset, 2*sec)
	})
}
