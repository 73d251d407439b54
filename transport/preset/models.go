package preset

import (
	"net/http"
	"strconv"
	"strings"
	"time"

	"github.com/sluice/sluice/transport"
)

// OpenAI is for api.openai.com. Each model, as the request's body names it, has
// its own allowance for each credential, organization and project. Limits depend
// on the account, so they are learned from the x-ratelimit headers; to set them,
// see [KeyLimits].
//
// A call's "tokens" are estimated as OpenAI counts them: the larger of its bound
// on output and a quarter of its text's length, or the number of its token ids.
// Images, audio and files count nothing. A body that cannot be read counts a quarter
// of its length, or all of its length if it is compressed, and at least 4,096. Calls
// with no body, uploads and batches count nothing. Use queue.WithUnits to give a
// better figure.
//
// A 429 for spent credit, a spending limit or a request larger than the limit
// comes back at once and slows nobody. A 503 that says server_is_overloaded is sent
// again, whatever the method, and pauses the model if it has a Retry-After. A POST
// that fails with another 5xx or a lost connection may have been billed, and is not
// sent again.
//
// See https://developers.openai.com/api/docs/guides/rate-limits and
// https://developers.openai.com/api/docs/guides/error-codes.
func OpenAI() transport.Host {
	return transport.Host{
		Key: func(req *http.Request) string {
			body := prompt(req)
			return keyOf(body.model(req), token(req), headerOf(req, "Openai-Organization"), headerOf(req, "Openai-Project"))
		},
		Estimate: estimateOpenAI,
		Classify: classifyOpenAI,
	}
}

func estimateOpenAI(req *http.Request) map[string]int {
	body := prompt(req)
	tokens, ok := body.inputTokens(req, body.text)
	if !ok {
		return nil
	}
	for _, name := range outputBounds {
		bound := body.field(name)
		if bound == "" {
			continue // ParseInt would allocate an error
		}
		if n, err := strconv.ParseInt(bound, 10, 32); err == nil {
			tokens = max(tokens, int(n))
		}
	}
	return map[string]int{"tokens": tokens}
}

func classifyOpenAI(a *transport.Answer, v transport.Verdict) transport.Verdict {
	type body struct {
		Error struct{ Code, Message string }
	}
	if status(a) == http.StatusServiceUnavailable && peekJSON[body](a).Error.Code == "server_is_overloaded" {
		return overloaded(v.After)
	}
	// No wait makes room for a call that is larger than the whole limit.
	if status(a) == http.StatusTooManyRequests && strings.HasPrefix(peekJSON[body](a).Error.Message, "Request too large") {
		return transport.Verdict{Rejected: true}
	}
	return v
}

// Anthropic is for api.anthropic.com. Each model, as the request's body names it,
// has its own allowance for each credential, for each workspace that the header
// Anthropic-Workspace-Id names, and for fast mode. Limits depend on the account, so
// they are learned from the anthropic-ratelimit headers; to set them, see
// [KeyLimits].
//
// A call's "input-tokens", and its "tokens", are estimated as a quarter of its
// text's length, plain-text documents included. Images and other files count
// nothing. Most models do not count what is read from the cache, so only what
// follows the last block with a cache_control counts or, with a cache_control at
// the top level, only the last message. A body that cannot be read counts as for
// [OpenAI]. Output is not estimated, since max_tokens is not charged. Use
// queue.WithUnits and queue.Receipt.Settle to give better figures, as for a call
// that writes to the cache.
//
// A 529 that says overloaded_error is sent again, whatever the method, and pauses
// the model if it has a Retry-After. A 429 for a monthly or contractual spend limit
// comes back at once and slows nobody. A POST that fails with another 5xx or a lost
// connection may have been billed, and is not sent again.
//
// See https://platform.claude.com/docs/en/api/rate-limits and
// https://platform.claude.com/docs/en/api/errors.
func Anthropic() transport.Host {
	return transport.Host{Key: anthropicKey, Estimate: estimateAnthropic, Classify: classifyAnthropic}
}

func anthropicKey(req *http.Request) string {
	body := prompt(req)
	// Stores hold caps under these keys, so a call that has no workspace and no fast
	// mode must get nothing added to its key.
	whose := append(make([]string, 0, 3), token(req)+headerOf(req, "X-Api-Key"))
	if workspace := headerOf(req, "Anthropic-Workspace-Id"); workspace != "" {
		whose = append(whose, "workspace "+workspace)
	}
	if body.field("speed") == "fast" {
		whose = append(whose, "fast")
	}
	return keyOf(body.model(req), whose...)
}

func estimateAnthropic(req *http.Request) map[string]int {
	body := prompt(req)
	tokens, ok := body.inputTokens(req, body.uncachedText())
	if !ok {
		return nil
	}
	return map[string]int{"tokens": tokens, "input-tokens": tokens}
}

func classifyAnthropic(a *transport.Answer, v transport.Verdict) transport.Verdict {
	const statusOverloaded = 529
	type body struct{ Error struct{ Type string } }
	// Only the body shows that the 529 is Anthropic's own, and not a proxy's.
	if status(a) == statusOverloaded && peekJSON[body](a).Error.Type == "overloaded_error" {
		return overloaded(v.After)
	}
	return v
}

// overloaded is the verdict on a call that a model was too busy to take. Other
// customers' load says nothing of our own pace, so only a hint holds other calls.
func overloaded(hint time.Duration) transport.Verdict {
	if hint > 0 {
		return turnedAway(transport.SlowQueue, hint)
	}
	return turnedAway(transport.SlowNobody, 0)
}
