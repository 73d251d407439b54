package transport_test

import (
	"bytes"
	"compress/gzip"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sluice/sluice/transport"
)

const (
	awsThrottling   = `{"__type":"ThrottlingException"}`
	googleRateLimit = `{"error":{"errors":[{"reason":"userRateLimitExceeded"}]}}`
)

func zipped(text string) string {
	var b bytes.Buffer
	w := gzip.NewWriter(&b)
	_, _ = io.WriteString(w, text)
	_ = w.Close()
	return b.String()
}

func TestAThrottledWriteIsRepeatedOnlyOnProof(t *testing.T) {
	for name, c := range map[string]struct {
		reply       reply
		write, read int // attempts
		throttled   int
	}{
		"AWS's 400":             {status(400).saying(awsThrottling), 2, 2, 1},
		"Google's 403":          {status(403).saying(googleRateLimit), 2, 2, 1},
		"compressed":            {status(403, "Content-Encoding", "gzip").saying(zipped(googleRateLimit)), 2, 2, 1},
		"in two pieces":         {status(400).dripping(100*ms, awsThrottling[:9], awsThrottling[9:]), 2, 2, 1},
		"a lock":                {status(429).saying(`{"error":{"code":"lock_timeout"}}`), 2, 2, 0},
		"S3's 503":              {status(503).saying(`<Error><Code>SlowDown</Code></Error>`), 1, 2, 1},
		"a transaction":         {status(400).saying(`{"__type":"TransactionInProgressException"}`), 1, 2, 1},
		"a 403 with a hint":     {status(403, "Retry-After", "1"), 1, 2, 1},
		"a 418 with a hint":     {status(418, "Retry-After", "1"), 1, 2, 1},
		"a 503 with a hint":     {status(503, "Retry-After", "1"), 1, 2, 1},
		"a 529 with a hint":     {status(529, "Retry-After", "1"), 1, 2, 1},
		"an echo":               {status(400).saying(`{"message":"ThrottlingException"}`), 1, 1, 0},
		"spent credit":          {status(429).saying(`{"error":{"type":"insufficient_quota"}}`), 1, 1, 0},
		"too long decompressed": {status(400, "Content-Encoding", "gzip").saying(zipped(`{"__type":"Throttling","a":"` + strings.Repeat("a", 1<<20) + `"}`)), 1, 1, 0},
	} {
		for line, attempts := range map[string]int{"POST /": c.write, "GET /": c.read} {
			bubble(t, name+", "+line, func(t *testing.T) {
				r := newRig(t, transport.Config{}, c.reply, ok200)
				require.NoError(t, r.do(t.Context(), line).err)
				assert.Len(t, r.sent(), attempts)
				assert.EqualValues(t, c.throttled, r.Stats()["api.test"].Throttled)
			})
		}
	}
}

func TestAWaitInTheBodyOrOnA503PausesTheNextCall(t *testing.T) {
	for name, first := range map[string]reply{
		"Google":   status(429).saying(`{"error":{"details":[{"retryDelay":"45s"}]}}`),
		"Telegram": status(429).saying(`{"parameters":{"retry_after":45}}`),
		"503":      status(503, "Retry-After", "45"),
		"418":      status(418, "Retry-After", "45"),
	} {
		bubble(t, name, func(t *testing.T) {
			r := hostRig(t, transport.Host{MaxAttempts: 1}, first, ok200)
			require.NoError(t, r.get().err)
			r.get().answered(t, 200, 45*sec)
		})
	}
}

func TestAStreamedErrorArrivesWholeAndHardlyLate(t *testing.T) {
	for name, c := range map[string]struct {
		reply reply
		at    time.Duration
	}{
		"a success":      {status(200, "Content-Type", "application/json"), 0},
		"a 404":          {status(404, "Content-Type", "application/json"), 0},
		"events":         {status(400, "Content-Type", "text/event-stream"), 0},
		"a page":         {status(403, "Content-Type", "text/html"), 0},
		"a long 400":     {status(400).with(func(resp *http.Response) { resp.ContentLength = 1 << 20 }), 0},
		"a 400, as JSON": {status(400, "Content-Type", "application/json"), 250 * ms},
	} {
		bubble(t, name, func(t *testing.T) {
			got := newRig(t, transport.Config{}, c.reply.dripping(time.Minute, `{"a":`, `1`, `}`)).get()
			assert.Equal(t, result{status: got.status, body: `{"a":1}`, at: c.at}, got)
		})
	}
}

func TestAClassifierMayPeekForLongerThanSluiceDid(t *testing.T) {
	bubble(t, "a body that takes 600 ms", func(t *testing.T) {
		var seen string
		classify := func(a *transport.Answer, v transport.Verdict) transport.Verdict {
			seen = string(a.Peek())
			return v
		}
		hostRig(t, transport.Host{Classify: classify}, status(400).dripping(300*ms, "a", "b", "c")).get().answered(t, 400, 600*ms)
		assert.Equal(t, "abc", seen)
	})
}

// A caller that sets Accept-Encoding gets the body still compressed, and so does Sluice.
func TestACompressedThrottleIsRecognisedOnTheWire(t *testing.T) {
	var calls atomic.Int32
	refusal := zipped(`{"__type":"ValidationException"}`)
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Content-Type", "application/x-amz-json-1.1")
		w.Header().Set("Content-Encoding", "gzip")
		w.WriteHeader(http.StatusBadRequest)
		body := refusal
		if calls.Add(1) == 1 {
			body = zipped(awsThrottling)
		}
		_, _ = io.WriteString(w, body)
	}))
	defer server.Close()
	client := &http.Client{Transport: mustNew(t, transport.Config{Base: server.Client().Transport})}

	got := fetch(client, request(t.Context(), "POST "+server.URL, "Accept-Encoding", "gzip"))
	assert.Equal(t, result{status: 400, body: refusal}, got)
	assert.EqualValues(t, 2, calls.Load())
}
