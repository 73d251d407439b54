package preset

import (
	"net/http"
	"slices"
	"strings"

	"github.com/sluice/sluice/internal/memo"
)

const (
	// bytesPerToken is both providers' rule of thumb for English.
	bytesPerToken = 4
	// unreadTokens is the least that is estimated for a body that cannot be read.
	unreadTokens = 4096
)

// outputBounds are the names under which OpenAI takes a bound on a call's output.
var outputBounds = []string{"max_tokens", "max_completion_tokens", "max_output_tokens"}

// promptFields are all that a model's key or estimate depends on.
var promptFields = append([]string{"model", "speed"}, outputBounds...)

// A part is the tools, the system prompt or the messages. Its sizes are bytes of text.
type part struct {
	text   int // all of it
	cached int // up to the end of its last block that has a cache_control
	last   int // its last item
}

func (s *summary) partNamed(key keyword) *part {
	if key < keyTools {
		return nil
	}
	return &s.parts[key-keyTools]
}

// uncachedText returns the size of the text that cannot be read from Anthropic's cache.
func (s *summary) uncachedText() int {
	if s.autoCached {
		// The whole prompt is cached, but its last message is new and has to be written.
		return s.parts[len(s.parts)-1].last
	}
	after := 0
	for _, p := range slices.Backward(s.parts[:]) {
		after += p.text - p.cached
		if p.cached > 0 {
			return after
		}
	}
	return s.text
}

// prompt summarizes a request for its model, once for both Key and Estimate. A call that
// only counts tokens names a model too, but spends nothing of that model's allowance.
func prompt(req *http.Request) *summary {
	return memo.Of(req, func(req *http.Request) *summary {
		if onlyCounts(req) {
			return new(summary)
		}
		return new(summarize(req, promptFields))
	})
}

func onlyCounts(req *http.Request) bool {
	return strings.HasSuffix(req.URL.Path, "/count_tokens") || strings.HasSuffix(req.URL.Path, "/input_tokens")
}

// onlyStores reports whether a call hands over files, or a batch that has limits of
// its own. Such a body may be huge, and spends no tokens.
func onlyStores(req *http.Request) bool {
	for segment := range strings.SplitSeq(req.URL.Path, "/") {
		switch segment {
		case "files", "uploads", "batches", "skills":
			return true
		}
	}
	return false
}

// runsModel reports whether a request may spend a model's tokens.
func (s *summary) runsModel(req *http.Request) bool {
	hasBody := req.Body != nil && req.Body != http.NoBody
	return s.field("model") != "" || hasBody && !onlyCounts(req) && !onlyStores(req)
}

// model returns the name of the allowance that a request spends: its model's,
// unreadModel, or "" if it names none.
func (s *summary) model(req *http.Request) string {
	name := s.field("model")
	if name == "" && !s.complete && s.runsModel(req) {
		return unreadModel
	}
	return name
}

// inputTokens estimates a request's tokens, given how much of its text counts. It
// reports false for a call that runs no model.
func (s *summary) inputTokens(req *http.Request, text int) (int, bool) {
	if !s.runsModel(req) {
		return 0, false
	}
	if s.complete {
		// One token is enough to make a call wait while the headers say that none are left.
		return max(tokensIn(text), s.tokenIDs, 1), true
	}
	length := int(min(req.ContentLength, maxBody))
	switch {
	case hasType(req, multipartForm) && s.field("model") != "": // images and audio count nothing
		return 0, true
	case hasType(req, multipartForm):
		return unreadTokens, true
	case headerOf(req, "Content-Encoding") != "": // text compresses to about a byte a token
		return max(length, unreadTokens), true
	}
	return max(tokensIn(max(length, s.text)), s.tokenIDs, unreadTokens), true
}

func tokensIn(text int) int { return (text + bytesPerToken - 1) / bytesPerToken }
