package header

import (
	"fmt"
	"strings"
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
			return Credential(headers(fmt.Sprintf(line, who, call), "Idempotency-Key: "+call, "X-Csrf-Token: "+call), "")
		}
		assert.Equal(t, of(1, "1"), of(1, "2"), line)
		assert.NotEqual(t, of(1, "1"), of(2, "1"), line)

		h := headers(fmt.Sprintf(line, 1, "1"))
		assert.Zero(t, testing.AllocsPerRun(10, func() { Credential(h, "") }), line)
	}
	assert.Zero(t, Credential(headers("Accept: */*"), ""))
}

func BenchmarkCredential(b *testing.B) {
	h := headers("Accept: application/json", "Authorization: Bearer 0123456789abcdef0123456789abcdef", "User-Agent: test/1.0")
	for b.Loop() {
		Credential(h, "")
	}
}

// places returns the credential of a request that has a named value as a header, a cookie and a parameter.
func places(name, value string) [3]uint64 {
	return [...]uint64{
		Credential(headers(name+": "+value), ""),
		Credential(headers("Cookie: theme="+value+"; "+name+"="+value), ""),
		Credential(nil, "q="+value+"&"+name+"="+value),
	}
}

func TestANameThatSuggestsACredentialTellsCallersApart(t *testing.T) {
	for name := range strings.FieldsSeq(`key api_key apiKey access_token token X-Vault-Token Xero-Tenant-Id X-MBX-APIKEY
		session sessionid JSESSIONID PHPSESSID connect.sid sid account_id client_id appid AWSAccessKeyId Key-Pair-Id
		Ocp-Apim-Subscription-Key OpenAI-Organization OpenAI-Project Stripe-Context anthropic-workspace-id X-Authorization
		X-PagerDuty-Token __Secure-next-auth.session-token`) {
		one, two := places(name, "1"), places(name, "2")
		for i := range one {
			assert.NotZero(t, one[i], name)
			assert.NotEqual(t, one[i], two[i], name)
		}
	}
	assert.NotEqual(t, Credential(nil, "account=1&tenant=2"), Credential(nil, "account=2&tenant=1"))
	assert.Equal(t, Credential(nil, "account=1&tenant=2"), Credential(nil, "tenant=2&account=1"))
}

func TestWhatChangesWithEachCallIsNoCredential(t *testing.T) {
	for name := range strings.FieldsSeq(`Idempotency-Key chargebee-idempotency-key X-Request-Id ClientRequestToken
		x-ms-client-request-id traceparent X-Amzn-Trace-Id Sec-WebSocket-Key pageToken next_token continuation-token
		$skiptoken syncToken csrftoken XSRF-TOKEN csrf_access_token __RequestVerificationToken oauth_nonce X-Amz-Signature sig
		sort_key sortKey startkey NextPartitionKey max-keys keyword status_id x-ms-session-token Proxy-Authorization
		X-Amz-Server-Side-Encryption-Customer-Key X-Amz-Server-Side-Encryption-Aws-Kms-Key-Id`) {
		assert.Zero(t, places(name, "1"), name)
	}
}

func TestAPresignedURLIsItsSigners(t *testing.T) {
	presigned := func(key, day string) uint64 {
		return Credential(nil, "X-Amz-Credential="+key+"%2F"+day+"%2Fus-east-1%2Fs3%2Faws4_request&X-Amz-Date="+day+"&X-Amz-Signature="+day)
	}
	assert.Equal(t, presigned("AKIA1", "20270101"), presigned("AKIA1", "20270102"))
	assert.NotEqual(t, presigned("AKIA1", "20270101"), presigned("AKIA2", "20270101"))
}

func TestCookiesAndAQueryAreReadUpToTheBoundAndNoFurther(t *testing.T) {
	for past, read := range []bool{true, false} {
		pair := "key=" + strings.Repeat("x", maxCredentialBytes-len("key=")+past)
		assert.Equal(t, read, Credential(nil, pair) != 0)
		assert.Equal(t, read, Credential(headers("Cookie: "+pair), "") != 0)
	}
}

func TestTheQuickTestRulesOutUsualHeadersAndNoCredential(t *testing.T) {
	for _, nouns := range credentialNouns {
		for _, noun := range nouns {
			for _, name := range []string{noun, "X-" + strings.ToUpper(noun), noun + "Id", noun + "_id", noun + "[]", "sid"} {
				assert.True(t, mayNameCredential(name), name)
			}
		}
	}
	for _, name := range []string{"Accept", "Accept-Encoding", "Content-Type", "Content-Length", "User-Agent"} {
		assert.False(t, mayNameCredential(name), name)
	}
}
