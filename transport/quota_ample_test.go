package transport_test

import (
	"net/http"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"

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
