package sdks_test

import (
	"context"
	"net/http"
	"testing"
	"testing/synctest"
	"time"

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

// This file holds the code of docs/llm.md.

func newLLM(base http.RoundTripper, key string) (*openai.Client, error) {
	host := preset.OpenAI()
	host.AttemptTimeout = 10 * time.Minute // as the SDK's own HTTP client has
	host.KeyLimit = preset.KeyLimits(map[string]throttle.Limit{
		"gpt-4o": throttle.All(throttle.Leaky(500, time.Minute), throttle.Window(30_000, time.Minute).Of("tokens")),
	})
	t, err := transport.New(transport.Config{
		Base:  base, // leave this out to use the network
		Hosts: map[string]transport.Host{"api.openai.com": host},
	})
	if err != nil {
		return nil, err
	}
	client := openai.NewClient(
		option.WithHTTPClient(&http.Client{Transport: t}),
		option.WithAPIKey(key),
		option.WithMaxRetries(0), // Sluice retries
	)
	return &client, nil
}

func ask(ctx context.Context, client *openai.Client, prompt string) (*openai.ChatCompletion, error) {
	ctx, receipt := queue.Track(ctx)
	answer, err := client.Chat.Completions.New(ctx, openai.ChatCompletionNewParams{
		Model:               "gpt-4o",
		Messages:            []openai.ChatCompletionMessageParamUnion{openai.UserMessage(prompt)},
		MaxCompletionTokens: openai.Int(1000),
	})
	if err != nil {
		return nil, err // if the call may have been billed, its estimate stays charged
	}
	receipt.Settle("tokens", int(answer.Usage.TotalTokens))
	return answer, nil
}

// Each prompt is estimated at 1,000 tokens and uses 3,000, so only settling keeps the job inside the limit.
func TestSettledPromptsStayInsideAModelsTokens(t *testing.T) {
	t.Setenv("OPENAI_BASE_URL", "https://api.openai.com/v1/") // the fake provider answers in memory
	synctest.Test(t, func(t *testing.T) {
		provider := transporttest.New(transporttest.Config{
			Rules:   []transporttest.Rule{{Limit: transporttest.SlidingWindow(30_000, time.Minute), Cost: func(*http.Request) int { return 3000 }}},
			Handler: problem{status: http.StatusOK, body: `{"choices":[],"usage":{"total_tokens":3000}}`},
		})
		client, err := newLLM(provider, "fake")
		require.NoError(t, err)

		start := time.Now()
		for range 25 {
			_, err := ask(t.Context(), client, "Hello")
			require.NoError(t, err)
		}
		_, throttled := tally(provider)
		assert.Zero(t, throttled)
		assert.InDelta(t, 120, time.Since(start).Seconds(), 2, "ten prompts fit in each minute")
	})
}
