package preset

import (
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/sluice/sluice/internal/classifier"
	"github.com/sluice/sluice/transport"
)

func TestAClassifierIsSparedOnlyTheSuccessesThatItWouldLeaveAlone(t *testing.T) {
	const throttle = `{"errors":[{"type":"RATE_LIMITED","extensions":{"code":"THROTTLED"}}],"error":{"type":"overloaded_error"}}`
	spared := 0
	for i, host := range []transport.Host{Stripe(), GitHub(), OpenAI(), Anthropic(), Shopify(), PayPal(), Adyen(), Square(), Nginx(), Slack()} {
		for _, path := range []string{"/v1/things", "/graphql", "/admin/api/2025-01/graphql.json"} {
			req := httptest.NewRequestWithContext(t.Context(), http.MethodPost, path, nil)
			if classifier.MayObject(host.Classify)(req) {
				continue
			}
			spared++
			for code := http.StatusOK; code < http.StatusBadRequest; code++ {
				resp := &http.Response{StatusCode: code, Body: io.NopCloser(strings.NewReader(throttle)), Header: http.Header{
					"X-Ratelimit-Remaining": {"0"}, "Transient-Error": {"true"}, "Stripe-Rate-Limited-Reason": {"global-rate"},
				}}
				got := host.Classify(&transport.Answer{Request: req, Response: resp, Attempt: 1}, transport.Verdict{})
				assert.Zero(t, got, "preset %d, %s, status %d", i, path, code)
			}
		}
	}
	assert.Equal(t, 9*3-2, spared) // all but Slack's, and the two kinds of GraphQL
}

func TestAClassifierThatWrapsAPresetsSeesEverySuccess(t *testing.T) {
	inner := Stripe().Classify
	outer := func(a *transport.Answer, v transport.Verdict) transport.Verdict { return inner(a, v) }
	assert.True(t, classifier.MayObject(outer)(httptest.NewRequestWithContext(t.Context(), http.MethodGet, "/", nil)))
}
