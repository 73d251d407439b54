// Package sdks wires vendors' Go clients through Sluice. Copy the functions that
// you need; docs/sdks.md explains them.
package sdks

import (
	"time"

	"github.com/sluice/sluice/transport"
	"github.com/sluice/sluice/transport/preset"
)

// Hosts is for transport.Config. One Transport serves every client.
func Hosts() map[string]transport.Host {
	openAI := preset.OpenAI()
	openAI.AttemptTimeout = 10 * time.Minute // as openai-go's own client has

	return map[string]transport.Host{
		"api.stripe.com":              preset.Stripe(),
		"files.stripe.com":            preset.Stripe(),
		"api.github.com":              preset.GitHub(),
		"api.openai.com":              openAI,
		"api.anthropic.com":           preset.Anthropic(),
		"slack.com":                   preset.Slack(),
		"sqs.us-east-1.amazonaws.com": SQSHost(),
	}
}
