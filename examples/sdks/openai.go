package sdks

import (
	"net/http"

	"github.com/openai/openai-go/v3"
	"github.com/openai/openai-go/v3/option"

	"github.com/sluice/sluice/transport"
)

// OpenAI returns a client that calls through t.
func OpenAI(t *transport.Transport, key string, more ...option.RequestOption) openai.Client {
	return openai.NewClient(append([]option.RequestOption{
		option.WithHTTPClient(&http.Client{Transport: t}),
		option.WithAPIKey(key),
		option.WithMaxRetries(0),
	}, more...)...)
}
