package preset_test

import (
	"fmt"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/sluice/sluice/throttle"
	"github.com/sluice/sluice/transport/preset"
)

// chat returns a call that names its model after its messages, as the SDKs do.
func chat(model, text string) call {
	return ask("POST /v1/messages", fmt.Sprintf(`{"messages":[{"content":%q}],"model":%q}`, text, model))
}

func TestOpenAIAnswers(t *testing.T) {
	exchanges := []exchange{
		{name: "a rate limit", call: chat("m", "hi"), replies: []reply{answer(429, `{"error":{"code":"rate_limit_exceeded"}}`, "retry-after-ms: 1500"), ok}, attempts: at(0, 1500*ms), slows: true},
		{name: "told not to retry", call: chat("m", "hi"), replies: []reply{answer(429, "{}", "x-should-retry: false")}, attempts: at(0), slows: true, unsent: true},
	}
	for _, problem := range []string{
		`{"type":"insufficient_quota","code":null}`, `{"code":"insufficient_quota"}`, `{"code":"project_spend_limit_exceeded"}`,
		`{"code":"rate_limit_exceeded","message":"Request too large for m in organization o on tokens per min"}`,
	} {
		exchanges = append(exchanges, exchange{name: problem, call: chat("m", "hi"), replies: []reply{answer(429, `{"error":`+problem+`}`)}, attempts: at(0), unsent: true})
	}
	play(t, preset.OpenAI, exchanges)
}

func TestSpentCreditLeavesThePaceAlone(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		broke := answer(429, `{"error":{"message":"`+strings.Repeat("Pay. ", 2000)+`","type":"insufficient_quota"}}`)
		r := newRig(t, preset.OpenAI(), broke, broke)
		assert.Equal(t, broke, r.do(t.Context(), chat("m", "hi")))
		assert.Equal(t, broke, r.do(t.Context(), chat("m", "hi")))
		assert.Zero(t, r.burst(50, func(int) call { return chat("m", "hi") }))
		assert.Zero(t, r.stats().LearnedRate)
	})
}

func TestAnthropicAnswers(t *testing.T) {
	busy := `{"type":"error","error":{"type":"overloaded_error"}}`
	play(t, preset.Anthropic, []exchange{
		{name: "529 with a hint", call: chat("m", "hi"), replies: []reply{answer(529, busy, "Retry-After: 3"), ok}, attempts: at(0, 3*sec), slows: true},
		{name: "529 without", call: chat("m", "hi"), replies: []reply{answer(529, busy), ok}, attempts: at(0, pause)},
		{name: "529, told not to retry", call: chat("m", "hi"), replies: []reply{answer(529, busy, "x-should-retry: false")}, attempts: at(0), unsent: true},
		{name: "spend limit", call: chat("m", "hi"), replies: []reply{answer(429, `{"error":{"details":{"error_code":"enforced_spend_limit_reached"}}}`)}, attempts: at(0), unsent: true},
	})
	play(t, preset.OpenAI, []exchange{
		{name: "529 elsewhere", call: chat("m", "hi"), replies: []reply{answer(529, busy, "Retry-After: 3")}, attempts: at(0)},
	})
}

func TestEachModelHasItsOwnPause(t *testing.T) {
	long := strings.Repeat(`"model":"small" `, 10_000)
	for _, name := range []string{"OpenAI", "Anthropic"} {
		bubble(t, name, func(t *testing.T) {
			r := newRig(t, presets[name](), answer(429, "", "Retry-After: 30"))
			r.once(chat("big", long))
			assert.Zero(t, r.wait(chat("small", long)))
			assert.Zero(t, r.wait(ask("GET /v1/models", "")))
			assert.Zero(t, r.wait(ask("POST /v1/messages/count_tokens", `{"model":"big"}`)))
			assert.Equal(t, 30*sec, r.wait(chat("big", "hi")))
		})
	}
}

func TestEstimates(t *testing.T) {
	image := strings.Repeat("A", 100_000)
	text := strings.Repeat("word", 1000)
	for _, c := range []struct {
		name, body        string
		openAI, anthropic int
	}{
		{"text", `{"model":"m","input":"` + text + `"}`, 1003, 1003},
		{"escapes count once", `{"model":"m","input":"` + strings.Repeat(`\u003c\n`, 2000) + `"}`, 1003, 1003},
		{"a small bound on output", `{"model":"m","input":"` + text + `","max_tokens":5}`, 1006, 1006},
		{"a large one", `{"model":"m","max_completion_tokens":4096}`, 4096, 7},
		{"an absurd one", `{"model":"m","max_output_tokens":99999999999999999999}`, 6, 6},
		{"a negative one", `{"model":"m","max_tokens":-5}`, 4, 4},
		{"a data URL", `{"model":"m","x":[{"url":"data:image/png;base64,` + image + `"}]}`, 3, 3},
		{"a base64 source", `{"model":"m","x":[{"data":"` + image + `"}]}`, 3, 3},
		{"a cached prompt", `{"model":"m","x":[{"text":"` + text + `","cache_control":{}}]}`, 1006, 1},
		{"no model", `{"requests":[{"model":"m"}]}`, 0, 0},
	} {
		req := ask("POST /v1/x", c.body).request(t.Context())
		assert.Equal(t, c.openAI, preset.OpenAI().Estimate(req)["tokens"], c.name)
		assert.Equal(t, c.anthropic, preset.Anthropic().Estimate(req)["input-tokens"], c.name)
	}
}

func TestEstimateIsChargedToTheModel(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		h := preset.OpenAI()
		h.Limit = throttle.Window(1000, time.Minute).Of("tokens")
		r := newRig(t, h)
		big := ask("POST /v1/responses", `{"model":"a","max_output_tokens":600}`)
		assert.Zero(t, r.wait(big))
		assert.Zero(t, r.wait(ask("POST /v1/responses", `{"model":"b","max_output_tokens":600}`)))
		assert.Equal(t, time.Minute, r.wait(big))
	})
}
