package sdks

import (
	"net/http"

	"github.com/slack-go/slack"

	"github.com/sluice/sluice/transport"
)

// Slack returns a client that calls through t. Leave slack.OptionRetry out of more.
func Slack(t *transport.Transport, token string, more ...slack.Option) *slack.Client {
	return slack.New(token, append(more, slack.OptionHTTPClient(&http.Client{Transport: t}))...)
}
