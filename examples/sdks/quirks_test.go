package sdks_test

import (
	"bytes"
	"net/http"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws/retry"
	"github.com/openai/openai-go/v3"
	"github.com/openai/openai-go/v3/option"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sluice/sluice/queue"
	"github.com/sluice/sluice/throttle"
	"github.com/sluice/sluice/transport"
	"github.com/sluice/sluice/transport/preset"
	"github.com/sluice/sluice/transport/transporttest"
)

// inTurn answers with each handler once, and with the last from then on.
func inTurn(handlers ...http.Handler) http.HandlerFunc {
	var calls atomic.Int32
	return func(w http.ResponseWriter, r *http.Request) {
		handlers[min(int(calls.Add(1)), len(handlers))-1].ServeHTTP(w, r)
	}
}

func withHeader(name, value string, h http.Handler) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set(name, value)
		h.ServeHTTP(w, r)
	}
}

func TestStripeLockTimeoutThenReplayed500(t *testing.T) {
	t.Parallel()
	locked := problem{status: 429, body: `{"error":{"type":"invalid_request_error","code":"lock_timeout"}}`}
	s := onLoopback(t, stripeGo, inTurn(locked, stripeGo.failed, withHeader("Idempotent-Replayed", "true", stripeGo.failed)))
	assert.True(t, stripeGo.failed.is(s.write(t.Context())))
	s.assertRepeats(stripeGo, 3)
	assert.Zero(t, s.stats().Throttled)
}

// Left to itself, go-github would refuse the second call without asking its transport.
func TestGitHubWaitsForTheReset(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := inMemory(t, goGitHub, goGitHub.limited(transporttest.FixedWindow(1, time.Minute), 0))
		began := time.Now()
		require.NoError(t, s.read(t.Context()))
		require.NoError(t, s.read(t.Context()))
		assert.InDelta(t, time.Minute, time.Since(began), float64(time.Second))
		assert.Len(t, s.seen(), 2)
	})
}

func TestGitHubSecondaryLimitIsWaitedOut(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		secondary := problem{status: 403, body: `{"documentation_url":"https://docs.github.com/rest#about-secondary-rate-limits"}`}
		s := inMemory(t, goGitHub, inTurn(secondary, goGitHub.accepting()))
		began := time.Now()
		require.NoError(t, s.write(t.Context()))
		assert.Equal(t, time.Minute, time.Since(began))
		s.assertRepeats(goGitHub, 2)
	})
}

func TestModelIsReadFromWhatTheSDKSends(t *testing.T) {
	s := onLoopback(t, openAIGo, openAIGo.accepting(), func(h *transport.Host) {
		h.KeyLimit = preset.KeyLimits(map[string]throttle.Limit{"large": throttle.Leaky(1, time.Hour)})
	})
	c, long := openAIClient(s), strings.Repeat("Long. ", 50_000)
	require.NoError(t, second(c.Chat.Completions.New(t.Context(), chat("large", long))))
	require.Greater(t, strings.Index(s.seen()[0].body, `"model"`), len(long))
	assert.NoError(t, second(c.Chat.Completions.New(t.Context(), chat("small", long))))
	assert.ErrorIs(t, second(c.Chat.Completions.New(t.Context(), chat("large", long))), queue.ErrTooLate)

	upload := openai.AudioTranscriptionNewParams{Model: "large", File: strings.NewReader(long)}
	assert.ErrorIs(t, second(c.Audio.Transcriptions.New(t.Context(), upload)), queue.ErrTooLate)
}

// Given a *bytes.Reader, the SDK's GetBody rewinds the reader that Body reads too.
func TestSharedReaderIsSentWhole(t *testing.T) {
	t.Parallel()
	s := onLoopback(t, openAIGo, inTurn(openAIGo.refusing(), openAIGo.accepting()), brisk)
	const body = `{"input":"Hello","model":"m"}`
	c := openAIClient(s)
	require.NoError(t, c.Post(t.Context(), "responses", nil, nil, option.WithRequestBody("application/json", bytes.NewReader([]byte(body)))))
	s.assertRepeats(openAIGo, 2)
	assert.JSONEq(t, body, s.seen()[0].body)
}

func TestOpenAISpentCreditIsNotRetried(t *testing.T) {
	s := onLoopback(t, openAIGo, problem{status: 429, body: `{"error":{"type":"insufficient_quota","code":"insufficient_quota"}}`})
	var own *openai.Error
	require.ErrorAs(t, s.write(t.Context()), &own)
	assert.Equal(t, "insufficient_quota", own.Code)
	assert.Len(t, s.seen(), 1)
}

func TestAnthropicOverloadIsRetried(t *testing.T) {
	t.Parallel()
	overloaded := problem{status: 529, body: `{"type":"error","error":{"type":"overloaded_error"}}`}
	s := onLoopback(t, anthropicGo, inTurn(overloaded, anthropicGo.accepting()))
	require.NoError(t, s.write(t.Context()))
	s.assertRepeats(anthropicGo, 2)
}

// After an upgrade of the SDK, this says what Sluice's table of codes lacks.
func TestEveryThrottleCodeOfTheAWSSDKIsKnown(t *testing.T) {
	noProof := map[string]bool{"TransactionInProgressException": true, "PriorRequestNotComplete": true, "LimitExceededException": true}
	for code := range retry.DefaultThrottleErrorCodes {
		bubble(t, code, func(t *testing.T) {
			s := inMemory(t, awsSQS, inTurn(problem{status: 400, body: `{"__type":"com.amazonaws.sqs#` + code + `"}`}, awsSQS.accepting()))
			err := s.write(t.Context())
			assert.Equal(t, noProof[code], err != nil, "%v", err)
			assert.EqualValues(t, 1, s.stats().Throttled)
		})
	}
}

func TestSlackPauseHoldsOneMethodOfOneToken(t *testing.T) {
	s := onLoopback(t, slackGo, inTurn(withHeader("Retry-After", "600", slackGo.throttled), slackGo.accepting()))
	require.Error(t, s.read(t.Context()))
	require.Empty(t, s.seen()[0].header.Get("Authorization"), "the token is in the body")

	assert.ErrorIs(t, s.read(t.Context()), queue.ErrTooLate)
	assert.NoError(t, s.write(t.Context()))
	assert.NoError(t, second(slackClient(s, "xoxb-other").GetUserInfoContext(t.Context(), "U1")))
}
