package header

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestCredentialFollowsTheSignerAndNotTheSignature(t *testing.T) {
	// The first figure is who calls, and the second changes with each call.
	for _, line := range []string{
		"Authorization: Bearer t%d%.0s",
		"Authorization: bearer t%d%.0s",
		"Authorization: Basic dXNlcjpw%d==%.0s",
		"Authorization: t%d%.0s",
		"Authorization: AWS4-HMAC-SHA256 Credential=AKIA%[1]d/2025010%[2]s/eu-west-1/s3/aws4_request, SignedHeaders=host;x-amz-date, Signature=%[2]s",
		"Authorization: SharedKey account%d:%s",
		`Authorization: OAuth oauth_consumer_key="app", oauth_token="%d", oauth_nonce="%s"`,
		`Authorization: Digest username="u%d", realm="a,b", response="%s"`,
		"X-Api-Key: %d%.0s", "api-key: %d%.0s", "X-Goog-Api-Key: %d%.0s",
		"X-Shopify-Access-Token: %d%.0s", "Private-Token: %d%.0s", "Stripe-Account: acct_%d%.0s",
	} {
		of := func(who int, call string) uint64 {
			return Credential(headers(fmt.Sprintf(line, who, call), "Idempotency-Key: "+call, "X-Csrf-Token: "+call))
		}
		assert.Equal(t, of(1, "1"), of(1, "2"), line)
		assert.NotEqual(t, of(1, "1"), of(2, "1"), line)

		h := headers(fmt.Sprintf(line, 1, "1"))
		assert.Zero(t, testing.AllocsPerRun(10, func() { Credential(h) }), line)
	}
	assert.Zero(t, Credential(headers("Accept: */*")))
}

func BenchmarkCredential(b *testing.B) {
	h := headers("Accept: application/json", "Authorization: Bearer 0123456789abcdef0123456789abcdef", "User-Agent: test/1.0")
	for b.Loop() {
		Credential(h)
	}
}
