// Package preset describes known providers as plain [transport.Host] values:
//
//	transport.Config{Hosts: map[string]transport.Host{"api.stripe.com": preset.Stripe()}}
//
// A preset knows how its provider says "slow down", whose allowance a call
// spends, and which calls are safe to repeat. It sets only the limits that the
// provider publishes for every account, and leaves the rest to be learned. Each
// call returns a fresh value, which is yours to amend. Each has a Classify, which one
// of your own can call.
//
// Presets that split a host by credential must see the credential, so add it to
// a request before Sluice, not in Config.Base. Their keys hold only a digest of
// it. Where several credentials share one allowance, or one is rotated often,
// name the allowance with [transport.WithKey].
//
// Some presets read the request's body. They do so through GetBody, in bounded
// memory and no further than 64 MiB. If a request has no GetBody, they can read its
// body only if the transport keeps a copy, as it does for a known length of up to
// 1 MiB. A body that they cannot read is given a cautious estimate of its units.
package preset

import (
	"bytes"
	"encoding/json"
	"time"

	"github.com/sluice/sluice/internal/classifier"
	"github.com/sluice/sluice/transport"
)

// A classifier that comes to look inside a success must be taken off this list.
func init() {
	for _, classify := range []any{classifyStripe, classifyPayPal, classifyAdyen, keepVerdict, classifyOpenAI, classifyAnthropic, classifyNginx} {
		classifier.Declare(classify, classifier.Never)
	}
	classifier.Declare(classifyGitHub, isGitHubGraphQL)
	classifier.Declare(classifyShopify, isShopifyGraphQL)
}

// keepVerdict is the classifier of a provider whose answers need no rules of their own.
func keepVerdict(_ *transport.Answer, v transport.Verdict) transport.Verdict { return v }

// status returns the answer's status, or 0 if the attempt got none.
func status(a *transport.Answer) int {
	if a.Response == nil {
		return 0
	}
	return a.Response.StatusCode
}

// peekJSON returns as much of the answer's body as fits T. A body that is not
// JSON, or is too long to peek at, gives the zero T, and so the default verdict.
func peekJSON[T any](a *transport.Answer) (body T) {
	_ = json.Unmarshal(a.Peek(), &body)
	return body
}

// peekErrors returns the body of a GraphQL answer that has errors and no data, and otherwise
// the zero T. With data, some of a mutation may have run.
func peekErrors[T any](a *transport.Answer) (body T) {
	text := a.Peek()
	if !bytes.Contains(text, []byte(`"errors"`)) {
		return body // most answers, which are spared the decoding
	}
	var outcome struct{ Data *json.RawMessage }
	if json.Unmarshal(text, &outcome) == nil && outcome.Data == nil {
		_ = json.Unmarshal(text, &body)
	}
	return body
}

// turnedAway is the verdict on a call that the provider did nothing with, and
// will take later.
func turnedAway(slow transport.Scope, after time.Duration) transport.Verdict {
	return transport.Verdict{Retry: true, Rejected: true, Slow: slow, After: after}
}
