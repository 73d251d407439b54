package preset

import (
	"net/http"
	"strconv"
	"strings"

	"github.com/sluice/sluice/transport"
)

// bytesPerToken is both providers' rule of thumb for English.
const bytesPerToken = 4

// OpenAI is for api.openai.com. Each model, as the request's body names it, has
// its own allowance for each credential, organization and project. Limits depend
// on the account, so they are learned from the x-ratelimit headers; to set them,
// see [KeyLimits].
//
// A call's "tokens" are estimated as OpenAI counts them: the larger of its bound
// on output and a quarter of its text's length. Images, audio and files count
// nothing. Use queue.WithUnits to give a better figure.
//
// A 429 for spent credit, a spending limit or a request larger than the limit
// comes back at once and slows nobody. A POST that fails with a 5xx or a lost
// connection may have been billed, and is not sent again.
//
// See https://developers.openai.com/api/docs/guides/rate-limits and
// https://developers.openai.com/api/docs/guides/error-codes.
func OpenAI() transport.Host {
	return transport.Host{
		Key: func(req *http.Request) string {
			return keyOf(model(req), token(req), req.Header.Get("Openai-Organization"), req.Header.Get("Openai-Project"))
		},
		Estimate: estimateOpenAI,
		Classify: classifyOpenAI,
	}
}

func estimateOpenAI(req *http.Request) map[string]int {
	bounds := []string{"max_tokens", "max_completion_tokens", "max_output_tokens"}
	body, ok := prompt(req, bounds...)
	if !ok {
		return nil
	}
	tokens := body.tokens()
	for _, name := range bounds {
		if n, err := strconv.ParseInt(body.fields[name], 10, 32); err == nil {
			tokens = max(tokens, int(n))
		}
	}
	return map[string]int{"tokens": tokens}
}

func classifyOpenAI(a *transport.Answer, v transport.Verdict) transport.Verdict {
	if status(a) != http.StatusTooManyRequests {
		return v
	}
	type body struct {
		Error struct{ Type, Code, Message string }
	}
	e := peekJSON[body](a).Error
	switch e.Code {
	case "insufficient_quota", "credit_balance_exhausted", "organization_spend_limit_exceeded",
		"project_spend_limit_exceeded", "organization_usage_limit_exceeded":
		return hopeless()
	}
	if e.Type == "insufficient_quota" || strings.HasPrefix(e.Message, "Request too large") {
		return hopeless()
	}
	return v
}

// Anthropic is for api.anthropic.com. Each model, as the request's body names it,
// has its own allowance for each credential. Limits depend on the account, so
// they are learned from the anthropic-ratelimit headers; to set them, see
// [KeyLimits].
//
// A call's "input-tokens", and its "tokens", are estimated as a quarter of its
// text's length. Images and files count nothing. A call that uses cache_control
// is estimated at one token, since most models do not count what is read from the
// cache. Output is not estimated, since max_tokens is not charged. Use
// queue.WithUnits and queue.Receipt.Settle to give better figures.
//
// A 529 (overloaded) is sent again, whatever the method, and pauses the model if
// it has a Retry-After. A 429 for the monthly spend limit comes back at once and
// slows nobody. A POST that fails with another 5xx or a lost connection may have
// been billed, and is not sent again.
//
// See https://platform.claude.com/docs/en/api/rate-limits and
// https://platform.claude.com/docs/en/api/errors.
func Anthropic() transport.Host {
	return transport.Host{
		Key: func(req *http.Request) string {
			return keyOf(model(req), token(req)+req.Header.Get("X-Api-Key"))
		},
		Estimate: estimateAnthropic,
		Classify: classifyAnthropic,
	}
}

func estimateAnthropic(req *http.Request) map[string]int {
	body, ok := prompt(req)
	if !ok {
		return nil
	}
	tokens := body.tokens()
	if body.cached {
		tokens = 1 // enough to wait while the headers say that none are left
	}
	return map[string]int{"tokens": tokens, "input-tokens": tokens}
}

func classifyAnthropic(a *transport.Answer, v transport.Verdict) transport.Verdict {
	const overloaded = 529
	type body struct {
		Error struct {
			Details struct {
				Code string `json:"error_code"`
			}
		}
	}
	switch {
	case status(a) == overloaded && v.After > 0:
		return turnedAway(transport.SlowQueue, v.After)
	case status(a) == overloaded: // others' load says nothing of our own pace
		return turnedAway(transport.SlowNobody, 0)
	case status(a) == http.StatusTooManyRequests && peekJSON[body](a).Error.Details.Code == "enforced_spend_limit_reached":
		return hopeless()
	}
	return v
}

// model returns the model whose allowance a request spends, or "".
func model(req *http.Request) string {
	body, _ := prompt(req)
	return body.fields["model"]
}

// prompt summarizes a request, and reports whether it runs a model. One that only
// counts tokens names a model too, but spends nothing of its allowance.
func prompt(req *http.Request, names ...string) (summary, bool) {
	if path := req.URL.Path; strings.HasSuffix(path, "/count_tokens") || strings.HasSuffix(path, "/input_tokens") {
		return summary{}, false
	}
	body := summarize(req, append([]string{"model"}, names...)...)
	return body, body.fields["model"] != ""
}

func (s *summary) tokens() int { return (s.text + bytesPerToken - 1) / bytesPerToken }
