package answer

import (
	"io"
	"net/http"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

var (
	ordinary = Reading{}
	proven   = Reading{Kind: Throttled, Rejected: true}
	unproven = Reading{Kind: Throttled}
)

func (r Reading) after(wait time.Duration) Reading {
	r.Wait = wait
	return r
}

// read reads an answer with headers such as "Name: value", and reports how often it was peeked at.
func read(status int, body string, lines ...string) (r Reading, peeks int) {
	resp := &http.Response{StatusCode: status, Header: http.Header{}, Body: io.NopCloser(nil), ContentLength: int64(len(body))}
	for _, line := range lines {
		name, value, _ := strings.Cut(line, ": ")
		resp.Header.Add(name, value)
	}
	r = Read(resp, time.Unix(1735689600, 0), func() []byte {
		peeks++
		return []byte(body)
	})
	return r, peeks
}

const (
	awsThrottle = `{"__type":"com.amazonaws.sqs#ThrottlingException","message":"Rate exceeded"}`
	retryInfo   = `{"error":{"code":429,"details":[{"@type":"type.googleapis.com/google.rpc.Help"},` +
		`{"@type":"type.googleapis.com/google.rpc.RetryInfo","retryDelay":"45.8s"}]}}`
	rateLimited = `{"extensions":{"code":"RATELIMITED"}}`
)

var samples = map[string]struct {
	status int
	body   string
	header string // lines
	want   Reading
}{
	"a bare 429":            {429, "", "", proven},
	"a 429 with a hint":     {429, "slow down", "Retry-After: 7", proven.after(7 * time.Second)},
	"Connect's bare code":   {429, `{"code":"resource_exhausted","message":"disk full"}`, "", unproven},
	"Connect's RetryInfo":   {429, `{"code":"resource_exhausted","details":[{"type":"google.rpc.RetryInfo","debug":{"retryDelay":"3s"}}]}`, "", proven.after(3 * time.Second)},
	"Connect's large reply": {429, `{"code":"resource_exhausted","message":"message size 9 exceeds sendMaxBytes 8"}`, "", Reading{Kind: Final}},
	"a gateway's bare code": {429, `{"code":8,"message":"disk full","details":[]}`, "", unproven},
	"a gateway's quota":     {429, `{"code":8,"details":[{"@type":"type.googleapis.com/google.rpc.QuotaFailure"}]}`, "", proven},
	"another's code 8":      {429, `{"code":8}`, "", proven},
	"a bare 403":            {403, `{"message":"Forbidden"}`, "", ordinary},
	"a 403 with a hint":     {403, "", "Retry-After: 7", unproven.after(7 * time.Second)},
	"a 400 with a hint":     {400, "", "Retry-After: 7", ordinary.after(7 * time.Second)},
	"a bare 503":            {503, "<html>Service Unavailable</html>", "", ordinary},
	"a 503 with no delay":   {503, "", "Retry-After: 0", ordinary},
	"a 503 with a hint":     {503, "", "Retry-After: 7", unproven.after(7 * time.Second)},
	"a 529 with a hint":     {529, "", "Retry-After: 7", unproven.after(7 * time.Second)},
	"a 418 with a hint":     {418, "", "Retry-After: 7", unproven.after(7 * time.Second)},
	"a 500 with a hint":     {500, "", "Retry-After: 7", ordinary.after(7 * time.Second)},
	"a bare 529":            {529, `{"error":{"type":"overloaded_error"}}`, "", ordinary},

	"AWS, JSON":   {400, awsThrottle, "Content-Type: application/x-amz-json-1.0", proven},
	"AWS, header": {400, "", "X-Amzn-Errortype: ThrottlingException:http://internal.amazon.com/coral/\nX-Amz-Retry-After: 1500", proven.after(1500 * time.Millisecond)},
	"AWS, query": {
		400, `<ErrorResponse xmlns="https://iam.amazonaws.com/doc/2010-05-08/"><Error><Type>Sender</Type><Code>Throttling</Code></Error></ErrorResponse>`,
		"Content-Type: text/xml", proven,
	},
	"AWS, 403":                 {403, `<ErrorResponse><Error><Code>RequestThrottled</Code></Error></ErrorResponse>`, "", proven},
	"EC2":                      {503, `<Response><Errors><Error><Code>RequestLimitExceeded</Code></Error></Errors></Response>`, "", unproven},
	"S3":                       {503, `<?xml version="1.0" encoding="UTF-8"?>` + "\n<Error><Code>SlowDown</Code></Error>", "Content-Type: application/xml", unproven},
	"AWS, a code with a 502":   {502, "", "X-Amzn-Errortype: EC2ThrottledException", unproven},
	"AWS, a code with a 409":   {409, "", "X-Amzn-Errortype: ThrottlingException", unproven},
	"AWS, a transaction":       {400, `{"__type":"TransactionInProgressException"}`, "", unproven},
	"AWS, a prior request":     {400, `<ErrorResponse><Error><Code>PriorRequestNotComplete</Code></Error></ErrorResponse>`, "", unproven},
	"AWS, a limit":             {400, `{"__type":"LimitExceededException"}`, "", unproven},
	"AWS, the header wins":     {400, awsThrottle, "X-Amzn-Errortype: ValidationException", ordinary},
	"Google, 403":              {403, `{"error":{"errors":[{"domain":"usageLimits","reason":"userRateLimitExceeded"}],"code":403}}`, "Content-Type: application/json; charset=UTF-8", proven},
	"Google, for the day":      {403, `{"error":{"errors":[{"reason":"dailyLimitExceeded"}]}}`, "", ordinary},
	"Google, two errors":       {403, `{"error":{"errors":[{"reason":"rateLimitExceeded"},{}]}}`, "", unproven},
	"Google, RetryInfo":        {429, retryInfo, "", proven.after(45800 * time.Millisecond)},
	"Google, streamed":         {429, "[" + retryInfo + "]", "", proven.after(45800 * time.Millisecond)},
	"Google, RetryInfo on 503": {503, retryInfo, "", unproven.after(45800 * time.Millisecond)},
	"Telegram":                 {429, `{"ok":false,"error_code":429,"parameters":{"retry_after":35}}`, "", proven.after(35 * time.Second)},
	"Discord":                  {429, `{"retry_after":64.57,"global":false}`, "", proven.after(64570 * time.Millisecond)},
	"a header's wait wins":     {429, `{"retry_after":64570}`, "Retry-After: 65", proven.after(65 * time.Second)},
	"a wait as an instant":     {429, `{"retry_after":1735689630}`, "", proven.after(30 * time.Second)},
	"a negative wait":          {429, `{"retry_after":-5}`, "", proven},
	"Linear":                   {400, `{"errors":[` + rateLimited + `]}`, "", proven},
	"Linear, with data":        {400, `{"data":{"a":1},"errors":[` + rateLimited + `]}`, "", unproven},
	"GitHub, primary":          {403, "", "X-RateLimit-Remaining: 0\nX-RateLimit-Resource: core", proven},
	"GitHub, no permission":    {403, "", "X-RateLimit-Remaining: 9\nX-RateLimit-Resource: core", ordinary},
	"GitHub, secondary":        {403, `{"documentation_url":"https://docs.github.com/rest#about-secondary-rate-limits"}`, "", proven},
	"another's spent quota":    {403, "", "X-RateLimit-Remaining: 0", ordinary},
	"Stripe, a lock":           {429, `{"error":{"code":"lock_timeout"}}`, "", Reading{Kind: Locked, Rejected: true}},
	"OpenAI, no credit":        {429, `{"error":{"type":"insufficient_quota","code":null}}`, "", Reading{Kind: Final, Rejected: true}},
	"Anthropic, no credit":     {429, `{"error":{"details":{"error_code":"enforced_spend_limit_reached"}}}`, "", Reading{Kind: Final, Rejected: true}},
	"no credit, with a hint":   {429, `{"error":{"code":"insufficient_quota"}}`, "Retry-After: 7", proven.after(7 * time.Second)},
}

func TestKnownAnswersAreRecognised(t *testing.T) {
	for name, s := range samples {
		got, peeks := read(s.status, s.body, strings.Split(s.header, "\n")...)
		assert.Equal(t, s.want, got, name)
		assert.LessOrEqual(t, peeks, 1, name)
	}
}

func TestAnErrorThatOnlyQuotesACodeIsOrdinary(t *testing.T) {
	for _, body := range []string{
		`ThrottlingException`,
		`{"__type":"ValidationException","message":"ThrottlingException"}`,
		`{"__type":"NotAThrottlingException"}`,
		`{"__type":"throttlingexception"}`,
		`{"__TYPE":"ThrottlingException"}`,
		`{"__type":["ThrottlingException"]}`,
		`{"received":` + awsThrottle + `}`,
		`{"reason":"rateLimitExceeded"}`,
		`{"error":{"errors":[{"reason":"forbidden","message":"rateLimitExceeded"}]}}`,
		`{"error":{"errors":"rateLimitExceeded"}}`,
		`{"error":{"code":"lock_timeout"}}`,
		`{"retry_after":5}`,
		`[` + awsThrottle + `,{"ok":true}]`,
		awsThrottle + ` was sent`,
		awsThrottle[:len(awsThrottle)-1],
		`<Error><Code>InvalidArgument</Code><Message><Code>Throttling</Code></Message></Error>`,
		`<Order><Code>Throttling</Code></Order>`,
		`<Error><Code>Throttling</Code>`,
	} {
		for _, status := range []int{400, 403} {
			got, _ := read(status, body)
			assert.Equal(t, ordinary, got, body)
		}
	}
}

func TestOnlyWhatMayBeAThrottleIsPeekedAt(t *testing.T) {
	for _, status := range []int{101, 200, 206, 304, 401, 404, 409, 422, 500, 502} {
		got, peeks := read(status, awsThrottle)
		assert.Equal(t, ordinary, got, status)
		assert.Zero(t, peeks, status)
	}
	for _, kind := range []string{"text/html", "text/event-stream", "application/x-ndjson", "application/octet-stream", "application/xhtml+xml"} {
		_, peeks := read(400, awsThrottle, "Content-Type: "+kind)
		assert.Zero(t, peeks, kind)
	}
	for past, want := range []int{1, 0} {
		_, peeks := read(400, strings.Repeat(" ", maxBody+past))
		assert.Equal(t, want, peeks)
	}
}

func TestTheDocsListEveryCode(t *testing.T) {
	page, err := os.ReadFile("../../docs/throttles.md")
	require.NoError(t, err)
	for _, s := range signs {
		for _, code := range s.codes {
			assert.Contains(t, string(page), "`"+code+"`")
		}
	}
}

func FuzzNoBodyMakesAServerErrorProof(f *testing.F) {
	for _, s := range samples {
		f.Add(s.body)
	}
	f.Fuzz(func(t *testing.T, body string) {
		got, _ := read(503, body)
		require.False(t, got.Rejected)
		require.GreaterOrEqual(t, got.Wait, time.Duration(0))
	})
}

func BenchmarkOrdinaryError(b *testing.B) {
	for b.Loop() {
		read(400, `{"error":{"type":"invalid_request_error","code":"parameter_missing","message":"Missing required param: amount."}}`)
	}
}
