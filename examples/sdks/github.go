package sdks

import (
	"github.com/google/go-github/v93/github"

	"github.com/sluice/sluice/transport"
)

// GitHub returns a client that calls through t.
func GitHub(t *transport.Transport, token string, more ...github.ClientOptionsFunc) (*github.Client, error) {
	return github.NewClient(append([]github.ClientOptionsFunc{
		github.WithTransport(t),
		github.WithAuthToken(token),
		github.WithDisableRateLimitCheck(),
	}, more...)...)
}
