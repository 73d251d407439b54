package preset

import (
	"net/http"
	"strings"

	"github.com/sluice/sluice/transport"
)

// Slack is for slack.com and hooks.slack.com. Each Web API method has its own
// allowance for each token, whether that is in a header, the body or the query,
// and so has each webhook. A Retry-After therefore holds one method in one
// workspace. Slack publishes only what it allows at least, so no limit is set; to
// set some, see [KeyLimits].
//
// Slack limits chat.postMessage by channel too, to about one a second. A 429 for a
// post therefore holds no other call: the channel's throttled posts are sent again
// after the hint, about a second apart. The method is paused only if three channels
// are throttled at once, or a minute's worth of posts meet a hint of over a second. A
// limit or cap that you set still covers all channels together.
//
// Clients send reads as POSTs. Methods that only read, such as users.info and
// conversations.history, are known by their names, and are safe to repeat.
//
// See https://docs.slack.dev/apis/web-api/rate-limits.
func Slack() transport.Host {
	return transport.Host{Key: slackKey, Idempotent: isSlackRead, Classify: new(slackChannels).classify}
}

func slackKey(req *http.Request) string {
	method, ok := slackMethod(req)
	if !ok {
		return keyOf("webhook", req.URL.Path, token(req)) // a webhook's path is its credential
	}
	secret := token(req)
	if secret == "" {
		secret = parameter(req, "token")
	}
	return keyOf(method, secret)
}

// parameter returns an argument of a call, from its body or else its query.
func parameter(req *http.Request, name string) string {
	if value := fieldOf(req, name); value != "" {
		return value
	}
	return req.URL.Query().Get(name)
}

func slackMethod(req *http.Request) (string, bool) { return strings.CutPrefix(req.URL.Path, "/api/") }

func isSlackRead(req *http.Request) bool {
	method, ok := slackMethod(req)
	switch method[strings.LastIndexByte(method, '.')+1:] {
	case "get", "getPermalink", "getPresence", "history", "identity", "info", "list",
		"lookupByEmail", "members", "replies", "teamInfo":
		return ok
	}
	return strings.HasPrefix(method, "search.") || method == "auth.test" || method == "users.conversations"
}
