package transport

import (
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestOnlyASignedRequestIsSignedWithTime(t *testing.T) {
	// Each case is a header, or a query that starts with "?".
	for want, cases := range map[bool][]string{
		true: {
			"Authorization: AWS4-HMAC-SHA256 Credential=AKIA/20270101/us-east-1/sqs/aws4_request, SignedHeaders=host, Signature=ab",
			"Authorization: AWS4-ECDSA-P256-SHA256 Credential=AKIA", "Authorization: AWS AKIA:ab", "authorization: GOOG4-RSA-SHA256 Credential=a",
			`Authorization: OAuth oauth_consumer_key="app", oauth_timestamp="1735689600", oauth_signature="ab"`,
			"Authorization: SharedKey account:ab", "Authorization: SharedKeyLite account:ab", "Authorization: type%3dmaster%26ver%3d1.0%26sig%3dab",
			`Authorization: Signature keyId="k",headers="date",signature="ab"`, `Authorization: Hawk id="a", ts="1735689600"`,
			"Authorization: HMAC-SHA256 Credential=a&Signature=ab", "Authorization: EG1-HMAC-SHA256 client_token=a;timestamp=1",
			"Authorization: DPoP token", "DPoP: a.b.c", "Signature: sig1=:YWI=:", "CB-ACCESS-SIGN: ab", "X-Signature: ab",
			"?X-Amz-Date=20270101T000000Z&X-Amz-Signature=ab", "?X-Goog-Signature=ab", "?Expires=1735689600&Signature=ab",
			"?sv=2024-11-04&se=2027-01-01&sig=ab", "?oauth_timestamp=1&oauth_signature=ab", "?timestamp=1&signature=ab",
		},
		false: {
			"Accept: */*", "Authorization: Bearer AWS4-token", "Authorization: Basic dXNlcjpw", "Authorization: OAuth token",
			"X-Api-Key: k", "X-Amz-Date: 20270101T000000Z", "Date: Fri, 01 Jan 2027 00:00:00 GMT", "Signature: ", "X-Design: flat",
			"?q=signature", "?signature=", "?design=flat&timestamp=1", "?signature_request_id=1",
		},
	} {
		for _, c := range cases {
			req := httptest.NewRequest(http.MethodGet, "/", nil)
			if name, value, isHeader := strings.Cut(c, ": "); isHeader {
				req.Header[name] = []string{value}
			} else {
				req.URL.RawQuery = c[1:]
			}
			assert.Equal(t, want, signedWithTime(req), c)
			assert.Zero(t, testing.AllocsPerRun(10, func() { signedWithTime(req) }), c)
		}
	}
}
