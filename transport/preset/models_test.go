package preset_test

import (
	"fmt"
	"net/http"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/sluice/sluice/queue"
	"github.com/sluice/sluice/throttle"
	"github.com/sluice/sluice/transport"
	"github.com/sluice/sluice/transport/preset"
)

// chat returns a call that names its model after its messages, as the SDKs do.
func chat(model, text string) call {
	return ask("POST /v1/messages", fmt.Sprintf(`{"messages":[{"content":%q}],"model":%q}`, text, model))
}

func TestOpenAIAnswers(t *testing.T) {
	const busy = `{"error":{"type":"service_unavailable_error","code":"server_is_overloaded"}}`
	exchanges := []exchange{
		{name: "a rate limit", call: chat("m", "hi"), replies: []reply{answer(429, `{"error":{"code":"rate_limit_exceeded"}}`, "retry-after-ms: 1500"), ok}, attempts: at(0, 1500*ms), slows: true},
		{name: "told not to retry", call: chat("m", "hi"), replies: []reply{answer(429, "{}", "x-should-retry: false")}, attempts: at(0), slows: true, unsent: true},
		{name: "overloaded, with a hint", call: chat("m", "hi"), replies: []reply{answer(503, busy, "Retry-After: 3"), ok}, attempts: at(0, 3*sec), slows: true},
		{name: "overloaded, without", call: chat("m", "hi"), replies: []reply{answer(503, busy), ok}, attempts: at(0, pause)},
		{name: "another 503", call: chat("m", "hi"), replies: []reply{answer(503, `{"error":{"code":"server_error"}}`, "Retry-After: 3")}, attempts: at(0), slows: true},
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
		{name: "a contract's spend limit", call: chat("m", "hi"), replies: []reply{answer(429, `{"error":{"details":{"error_code":"contract_spend_limit_reached"}}}`)}, attempts: at(0), unsent: true},
		{name: "spend limit", call: chat("m", "hi"), replies: []reply{answer(429, `{"error":{"details":{"error_code":"enforced_spend_limit_reached"}}}`)}, attempts: at(0), unsent: true},
	})
	play(t, preset.OpenAI, []exchange{
		{name: "529 elsewhere", call: chat("m", "hi"), replies: []reply{answer(529, busy, "Retry-After: 3")}, attempts: at(0), slows: true},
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
	ids := strings.Repeat("1234, ", 7999) + "0"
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
		{"a plain-text document", `{"model":"m","x":[{"data":"` + text + `","type":"text"}]}`, 1005, 1005},
		{"the same, with its type first", `{"model":"m","x":[{"type":"text","data":"` + text + `"}]}`, 1005, 1005},
		{"a PDF beside text", `{"model":"m","x":[{"type":"text","y":{"data":"` + image + `","type":"base64"}}]}`, 8, 8},
		{"a generated image", `{"model":"m","x":[{"result":"` + image + `","type":"image_generation_call"}]}`, 10, 10},
		{"a tool's input", `{"model":"m","x":[{"input":{"rows":[{"data":"` + text + `"}]}}]}`, 1005, 1005},
		{"another result", `{"model":"m","x":[{"result":"` + text + `"}]}`, 1004, 1004},
		{"token ids", `{"model":"m","input":[` + ids + `]}`, 8000, 8000},
		{"lists of token ids", `{"prompt":[[` + ids + `],[` + ids + `]],"model":"m"}`, 16000, 16000},
		{"other numbers", `{"model":"m","input":[{"x":[` + ids + `]}]}`, 3, 3},
		{"no model", `{"input":"` + text + `"}`, 1002, 1002},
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

func TestFastModeHasItsOwnPauseAndItsModelsLimit(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		fast := ask("POST /v1/messages", `{"model":"m","speed":"fast"}`)
		h := preset.Anthropic()
		h.KeyLimit = preset.KeyLimits(map[string]throttle.Limit{"m": throttle.Leaky(1, sec)})
		r := newRig(t, h, answer(429, "", "Retry-After: 30"))
		r.once(fast)
		assert.Zero(t, r.wait(chat("m", "hi")))
		assert.Equal(t, 30*sec, r.wait(fast))
		assert.GreaterOrEqual(t, r.wait(fast), sec)
	})
}

func TestOnlyWhatFollowsTheLastCachedBlockCounts(t *testing.T) {
	// Each capital letter stands for 10,000 tokens of text, and * for a cache_control.
	expand := strings.NewReplacer("T", `"text":"`+strings.Repeat("word", 10_000)+`"`, "*", `"cache_control":{"type":"ephemeral"}`)
	for members, want := range map[string]int{
		`"system":[{T}],"messages":[{T}]`:                                 20_000,
		`"system":[{T,*}],"messages":[{T}]`:                               10_000,
		`"system":[{*,T},{T}],"messages":[{T}]`:                           20_000,
		`"messages":[{T},{T}],"system":[{T,*}],"tools":[{T}]`:             20_000,
		`"messages":[{T}],"system":[{T}],"tools":[{T,*},{T}]`:             30_000,
		`"messages":[{"content":[{T,*},{T,*},{T}]},{T}],"system":[{T,*}]`: 20_000,
		`"messages":[{"content":[{T,*}]}],"system":[{T}]`:                 1,
		`"messages":[{T,"cache_control":null}]`:                           10_000,
		`*,"system":[{T}],"messages":[{T},{"content":[{T},{T}]}]`:         20_000,
		`"tools":[{T,*}],"system":"` + strings.Repeat("word", 500) + `"`:  500,
	} {
		req := ask("POST /v1/messages", `{"model":"m",`+expand.Replace(members)+`}`).request(t.Context())
		got := preset.Anthropic().Estimate(req)["input-tokens"]
		assert.InDelta(t, want, got, 20, members)
		assert.Positive(t, got, members)
	}
}

func TestABodyThatCannotBeReadIsNeverFree(t *testing.T) {
	const multipart = "Content-Type: multipart/form-data; boundary=b"
	long := strings.Repeat("word", 10_000)
	asItIs := func(*http.Request) {}
	noCopy := func(req *http.Request) { req.GetBody = nil }
	stream := func(req *http.Request) { req.GetBody, req.ContentLength = nil, -1 }
	for _, c := range []struct {
		name   string
		call   call
		change func(*http.Request)
		want   int
	}{
		{"no GetBody", ask("POST /v1/messages", long), noCopy, 10_000},
		{"short, with no GetBody", chat("m", "hi"), noCopy, 4096},
		{"of unknown length", chat("m", long), stream, 4096},
		{"compressed", ask("POST /v1/messages", long, "Content-Encoding: gzip"), asItIs, 40_000},
		{"not JSON", ask("POST /v1/messages", long), asItIs, 10_000},
		{"labelled as a form", ask("POST /v1/messages", long, form), asItIs, 10_000},
		{"cut short", ask("POST /v1/messages", `{"model":"m","x":"`+long[:39_982]), asItIs, 10_000},
		{"nested too deeply", ask("POST /v1/messages", `{"x":`+strings.Repeat("[", 19_997)+strings.Repeat("]", 19_997)+"}"), asItIs, 10_000},
		{"audio, whose length says nothing", ask("POST /v1/audio/transcriptions", long, multipart), noCopy, 4096},

		{"a listing", ask("GET /v1/models", ""), asItIs, 0},
		{"an upload", ask("POST /v1/files", long, multipart), stream, 0},
		{"part of an upload", ask("POST /v1/uploads/u/parts", long, multipart), noCopy, 0},
		{"a batch", ask("POST /v1/messages/batches", `{"requests":[{"model":"m","x":"`+long+`"}]}`), asItIs, 0},
		{"a count", ask("POST /v1/messages/count_tokens", long), noCopy, 0},
	} {
		req := c.call.request(t.Context())
		c.change(req)
		assert.Equal(t, c.want, preset.OpenAI().Estimate(req)["tokens"], c.name)
		assert.Equal(t, c.want, preset.Anthropic().Estimate(req)["input-tokens"], c.name)
	}
}

func TestStreamedCallsAreHeldToALimitOnTokens(t *testing.T) {
	hourly := throttle.Window(10_000, time.Hour).Of("tokens")
	byModel := preset.KeyLimits(map[string]throttle.Limit{"m": hourly, "cheap": throttle.Window(1e6, time.Hour).Of("tokens")})
	byHost, unnamed, openAI, anthropic := preset.OpenAI(), preset.OpenAI(), preset.OpenAI(), preset.Anthropic()
	byHost.Limit = hourly
	byHost.KeyLimit = preset.KeyLimits(map[string]throttle.Limit{"cheap": throttle.Window(1e6, time.Hour).Of("tokens")})
	unnamed.KeyLimit = preset.KeyLimits(map[string]throttle.Limit{"": hourly})
	openAI.KeyLimit, anthropic.KeyLimit = byModel, byModel
	for name, h := range map[string]transport.Host{"Limit": byHost, "no model's": unnamed, "OpenAI's models'": openAI, "Anthropic's models'": anthropic} {
		bubble(t, name, func(t *testing.T) {
			r := newRig(t, h)
			for range 50 {
				req := chat("m", strings.Repeat("word", 4000)).request(t.Context())
				req.GetBody, req.ContentLength = nil, -1
				resp, err := r.RoundTrip(req)
				if err != nil {
					assert.ErrorIs(t, err, queue.ErrTooLate)
					continue
				}
				assert.NoError(t, resp.Body.Close())
			}
			assert.Len(t, r.arrivals, 2)
			assert.Zero(t, r.wait(ask("GET /v1/models", "")))
			assert.Zero(t, r.wait(ask("POST /v1/files", strings.Repeat("x", 1<<20))))
		})
	}
}
