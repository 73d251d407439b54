package transport_test

import (
	"bytes"
	"compress/flate"
	"compress/gzip"
	"compress/zlib"
	"crypto/rand"
	"io"
	"net/http"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sluice/sluice/queue"
	"github.com/sluice/sluice/throttle"
	"github.com/sluice/sluice/transport"
)

type classifier = func(*transport.Answer, transport.Verdict) transport.Verdict

// onWord gives a verdict on answers whose body has a word in it.
func onWord(word string, v transport.Verdict) classifier {
	return func(a *transport.Answer, otherwise transport.Verdict) transport.Verdict {
		if bytes.Contains(a.Peek(), []byte(word)) {
			return v
		}
		return otherwise
	}
}

var turnedAway = transport.Verdict{Retry: true, Rejected: true, Slow: transport.SlowQueue, After: 2 * sec}

func TestThrottlingInsideA200(t *testing.T) {
	const body = `{"errors":[{"extensions":{"code":"THROTTLED"}}]}`
	bubble(t, "with a classifier", func(t *testing.T) {
		r := hostRig(t, transport.Host{Classify: onWord("THROTTLED", turnedAway)}, ok200.saying(body), ok200.saying("data"))
		res := r.do(t.Context(), "POST /graphql")
		res.answered(t, 200, 2*sec)
		assert.Equal(t, "data", res.body)
		assert.Len(t, r.sent(), 2)
	})
	bubble(t, "without one, no byte is peeked", func(t *testing.T) {
		r := newRig(t, transport.Config{}, ok200.saying(body))
		got := r.hold(t.Context(), "POST /graphql")
		defer got.Close()
		synctest.Wait()
		assert.Zero(t, r.bodies[len(r.bodies)-1].read.Load())
		assert.Len(t, r.sent(), 1)
	})
}

func TestClassifierIsGivenEachAnswerAndTheDefault(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var (
			answers  []transport.Answer
			verdicts []transport.Verdict
		)
		r := hostRig(t, transport.Host{Classify: func(a *transport.Answer, v transport.Verdict) transport.Verdict {
			assert.Equal(t, a.Err != nil, a.Peek() == nil)
			answers, verdicts = append(answers, *a), append(verdicts, v)
			return v
		}}, retryAfter("2"), undialled, lost, status(503, "Retry-After", "9"), ok200)
		assert.Equal(t, "answer 200", r.do(t.Context(), "PUT /path").body)
		assert.Equal(t, []transport.Verdict{
			turnedAway, {Retry: true, Rejected: true}, {Retry: true}, {Retry: true, Slow: transport.SlowQueue, After: 9 * sec}, {},
		}, verdicts)
		for i, a := range answers {
			assert.Equal(t, i+1, a.Attempt)
			assert.Equal(t, "/path", a.Request.URL.Path)
		}
	})
}

func TestVerdictDecidesRetryAndSlowingApart(t *testing.T) {
	for _, tc := range []struct {
		name               string
		verdict            transport.Verdict
		line               string
		attempts           int
		route, rest, acted bool // whom it pauses, and what the receipt says
	}{
		{"nothing", transport.Verdict{}, "PUT /r", 1, false, false, true},
		{"retry a safe call", transport.Verdict{Retry: true, After: 5 * sec}, "PUT /r", 2, false, false, true},
		{"but not an unsafe one", transport.Verdict{Retry: true}, "POST /r", 1, false, false, true},
		{"unless it was rejected", transport.Verdict{Retry: true, Rejected: true}, "POST /r", 2, false, false, false},
		{"slow the route", transport.Verdict{Slow: transport.SlowRoute, After: 5 * sec}, "PUT /r", 1, true, false, true},
		{"leave the scope to the evidence", transport.Verdict{Slow: transport.SlowQueue, After: 5 * sec}, "PUT /r", 1, false, false, true},
		{"slow a route that it has not", transport.Verdict{Slow: transport.SlowRoute, After: 5 * sec}, "PUT /", 1, true, true, true},
	} {
		bubble(t, tc.name, func(t *testing.T) {
			r := hostRig(t, transport.Host{Routes: routes{"/r": {}}, MaxAttempts: 2, Classify: func(a *transport.Answer, _ transport.Verdict) transport.Verdict {
				if a.Request.Method == http.MethodGet {
					return transport.Verdict{}
				}
				return tc.verdict
			}}, retryAfter("60"))
			ctx, receipt := queue.Track(t.Context())
			call := r.begin(ctx, tc.line)
			assert.Equal(t, tc.route, !r.passes("GET /r"))
			assert.Equal(t, tc.rest, !r.passes("GET /"))
			assert.Equal(t, "answer 429", call().body)
			assert.Equal(t, tc.attempts, receipt.Attempts())
			assert.Equal(t, tc.acted, receipt.MaybeSent())
		})
	}
}

func TestClassifierCannotOverruleTheServersDoNotRetry(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := hostRig(t, transport.Host{Classify: onWord("answer", turnedAway)}, status(400, "X-Should-Retry", "false"))
		r.get().answered(t, 400, 0)
	})
}

func TestA429ThatWaitingCannotMendLeavesThePaceAlone(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const body = "error: insufficient_quota"
		r := hostRig(t, transport.Host{
			Limit: throttle.Leaky(10, sec), Classify: onWord("insufficient_quota", transport.Verdict{Rejected: true}),
		}, status(429).saying(body))
		for i, res := range r.crowd(t.Context(), 5, "POST /")() {
			res.answered(t, 429, time.Duration(i)*100*ms)
			assert.Equal(t, body, res.body)
		}
	})
}

func TestPeekIsBoundedAndPutBack(t *testing.T) {
	long := strings.Repeat("0123456789abcdef", 20<<10)
	for _, tc := range []struct {
		name         string
		answer       reply
		peeked, body string
		took         time.Duration
	}{
		{"empty", ok200.saying(""), "", "", 0},
		{"short", ok200.saying("short"), "short", "short", 0},
		{"long", ok200.saying(long), long[:64<<10], long, 0},
		{"a stream", ok200.dripping(time.Minute, "a", "b", "c"), "a", "abc", sec},
	} {
		bubble(t, tc.name, func(t *testing.T) {
			res := hostRig(t, transport.Host{MaxInFlight: 1, Classify: func(a *transport.Answer, v transport.Verdict) transport.Verdict {
				clear(a.Peek()) // the classifier's to spoil
				assert.Equal(t, tc.peeked, string(a.Peek()))
				return v
			}}, tc.answer).get()
			res.answered(t, 200, tc.took)
			assert.Equal(t, tc.body, res.body)
		})
	}
	bubble(t, "closing a stream that was peeked at ends the read", func(t *testing.T) {
		r := hostRig(t, transport.Host{Classify: onWord("x", turnedAway)}, ok200.dripping(time.Hour, "a", "b"))
		require.NoError(t, r.hold(t.Context(), "GET /").Close())
	})
}

func TestPeekDecompressesAndTheCallerGetsTheBodyAsItCame(t *testing.T) {
	compress := func(format, text string) string {
		var packed strings.Builder
		raw, err := flate.NewWriter(&packed, flate.DefaultCompression)
		require.NoError(t, err)
		w := map[string]io.WriteCloser{"gzip": gzip.NewWriter(&packed), "zlib": zlib.NewWriter(&packed), "raw": raw}[format]
		_, err = io.WriteString(w, text)
		require.NoError(t, err)
		require.NoError(t, w.Close())
		return packed.String()
	}
	const problem = `{"error":"slow down"}`
	repetitive := strings.Repeat("x", 8<<20)
	var varied strings.Builder
	for varied.Len() < 256<<10 {
		varied.WriteString(rand.Text())
	}
	short := compress("gzip", problem)
	for _, tc := range []struct{ name, encoding, body, peeked string }{
		{"gzip", "gzip", short, problem},
		{"gzip by its old name", "X-Gzip", short, problem},
		{"deflate", "deflate", compress("zlib", problem), problem},
		{"deflate with no wrapper", "deflate", compress("raw", problem), problem},
		{"a small body that expands greatly", "gzip", compress("gzip", repetitive), repetitive[:64<<10]},
		{"longer than a peek", "gzip", compress("gzip", varied.String()), varied.String()[:64<<10]},
		{"cut short", "gzip", short[:len(short)-4], problem},
		{"wrongly labelled gzip", "gzip", problem, problem},
		{"wrongly labelled deflate", "deflate", "failed", "failed"},
		{"an unknown encoding", "br", short, short},
		{"empty", "gzip", "", ""},
	} {
		bubble(t, tc.name, func(t *testing.T) {
			var peeked string
			res := hostRig(t, transport.Host{Classify: func(a *transport.Answer, v transport.Verdict) transport.Verdict {
				peeked = string(a.Peek())
				return v
			}}, status(400, "Content-Encoding", tc.encoding).saying(tc.body)).get()
			res.answered(t, 400, 0)
			assert.Equal(t, tc.peeked, peeked)
			assert.Equal(t, tc.body, res.body)
		})
	}
}
