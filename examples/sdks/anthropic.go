package sdks

import (
	"net/http"

	"github.com/anthropics/anthropic-sdk-go/v2"
	"github.com/anthropics/anthropic-sdk-go/v2/option"

	"github.com/sluice/sluice/transport"
)

// Anthropic returns a client that calls through t.
func Anthropic(t *transport.Transport, key string, more ...option.RequestOption) anthropic.Client {
	return anthropic.NewClient(append([]option.RequestOption{
		option.WithHTTPClient(&http.Client{Transport: t}),
		option.WithAPIKey(key),
		option.WithMaxRetries(0),
	}, more...)...)
}
