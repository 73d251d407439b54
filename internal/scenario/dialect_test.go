package scenario

import (
	"compress/gzip"
	"fmt"
	"io"
	"math"
	"net/http"
	"strconv"
	"strings"
	"time"

	"github.com/sluice/sluice/transport/transporttest"
)

// A dialect is how a provider words an answer, given what its limit made of the call.
type dialect func(transporttest.Quota) wording

// A wording is an answer as the client sees it. The zero wording is a plain 200.
type wording struct {
	status int
	header map[string]string
	body   string
}

// These headers carry a wording from a rule to worded, which removes them. The
// run itself records every refusal as a 429, even one that is worded as a 200.
const (
	statusCarrier = "Wording-Status"
	bodyCarrier   = "Wording-Body"
)

// say answers a call in the dialect. The run's client must be worded.
func (d dialect) say(q transporttest.Quota, a *answer) {
	if q.RetryAfter > 0 {
		a.status = http.StatusTooManyRequests
	}
	w := d(q)
	for name, value := range w.header {
		a.header.Set(name, value)
	}
	a.header.Set(statusCarrier, strconv.Itoa(max(w.status, http.StatusOK)))
	a.header.Set(bodyCarrier, w.body)
}

// worded gives a client the statuses and bodies that dialects chose.
func worded(client Client) Client {
	return func(base http.RoundTripper) http.RoundTripper {
		return client(roundTripFunc(func(req *http.Request) (*http.Response, error) {
			resp, err := base.RoundTrip(req)
			if err != nil {
				return nil, err
			}
			body := resp.Header.Get(bodyCarrier)
			resp.Body, resp.ContentLength = io.NopCloser(strings.NewReader(body)), int64(len(body))
			resp.StatusCode, err = strconv.Atoi(resp.Header.Get(statusCarrier))
			resp.Header.Del(bodyCarrier)
			resp.Header.Del(statusCarrier)
			return resp, err
		}))
	}
}

// refusing words refusals, given the wait until there is room. It says nothing in a 200.
func refusing(word func(wait time.Duration) wording) dialect {
	return func(q transporttest.Quota) wording {
		if q.RetryAfter == 0 {
			return wording{}
		}
		return word(q.RetryAfter)
	}
}

// refusingWith words every refusal alike.
func refusingWith(w wording) dialect { return refusing(func(time.Duration) wording { return w }) }

func typed(contentType string, status int, body string) wording {
	return wording{status, map[string]string{"Content-Type": contentType}, body}
}

func inJSON(status int, body string) wording { return typed("application/json", status, body) }

// gzipped compresses bodies, as a provider does for a caller that sets Accept-Encoding itself.
func gzipped(d dialect) dialect {
	return func(q transporttest.Quota) wording {
		w := d(q)
		if w.body == "" {
			return w
		}
		var packed strings.Builder
		z := gzip.NewWriter(&packed)
		_, _ = io.WriteString(z, w.body) // A strings.Builder cannot fail.
		_ = z.Close()
		return wording{w.status, map[string]string{"Content-Type": w.header["Content-Type"], "Content-Encoding": "gzip"}, packed.String()}
	}
}

func google403(reason string) dialect {
	return refusingWith(inJSON(http.StatusForbidden, `{"error":{"errors":[{"domain":"usageLimits","reason":"`+reason+
		`","message":"Rate Limit Exceeded"}],"code":403,"message":"Rate Limit Exceeded"}}`))
}

func awsJSON(code string) dialect {
	return refusingWith(typed("application/x-amz-json-1.0", http.StatusBadRequest, `{"__type":"`+code+`","message":"Rate exceeded"}`))
}

var (
	only429 = refusingWith(wording{status: http.StatusTooManyRequests})

	awsXML = refusingWith(typed("text/xml", http.StatusBadRequest,
		`<ErrorResponse><Error><Type>Sender</Type><Code>Throttling</Code><Message>Rate exceeded</Message></Error></ErrorResponse>`))
	awsHeader  = refusingWith(wording{http.StatusBadRequest, map[string]string{"X-Amzn-Errortype": "ThrottlingException"}, `{"message":"Rate exceeded"}`})
	s3SlowDown = refusingWith(typed("application/xml", http.StatusServiceUnavailable, `<?xml version="1.0" encoding="UTF-8"?>`+"\n"+
		`<Error><Code>SlowDown</Code><Message>Please reduce your request rate.</Message></Error>`))
	nginx503 = refusingWith(typed("text/html", http.StatusServiceUnavailable,
		`<html><head><title>503 Service Temporarily Unavailable</title></head><body><center>nginx</center></body></html>`))

	googleRetryInfo = refusing(func(wait time.Duration) wording {
		return inJSON(http.StatusTooManyRequests, fmt.Sprintf(`{"error":{"code":429,"status":"RESOURCE_EXHAUSTED","details":[`+
			`{"@type":"type.googleapis.com/google.rpc.RetryInfo","retryDelay":"%.9fs"}]}}`, wait.Seconds()))
	})
	telegramRetryAfter = refusing(func(wait time.Duration) wording {
		return inJSON(http.StatusTooManyRequests, fmt.Sprintf(`{"ok":false,"error_code":429,"parameters":{"retry_after":%s}}`, wholeSeconds(wait)))
	})
)

func wholeSeconds(d time.Duration) string { return strconv.Itoa(int(math.Ceil(d.Seconds()))) }

// publishing puts a quota's headers on every answer, and refuses with a 429 that says no more.
func publishing(write func(transporttest.Quota) map[string]string) dialect {
	return func(q transporttest.Quota) wording {
		w := only429(q)
		w.header = write(q)
		return w
	}
}

// resetAt is the instant of a quota's reset, rounded up to a whole second.
func resetAt(q transporttest.Quota) time.Time {
	return time.Now().Add(q.Reset + time.Second - 1).Truncate(time.Second).UTC()
}

// prefixed publishes what is left, and the reset as a Unix time, under a vendor's prefix.
func prefixed(prefix string) dialect {
	return publishing(func(q transporttest.Quota) map[string]string {
		return map[string]string{prefix + "Remaining": strconv.Itoa(q.Remaining), prefix + "Reset": strconv.FormatInt(resetAt(q).Unix(), 10)}
	})
}

var draft12 = publishing(func(q transporttest.Quota) map[string]string {
	return map[string]string{"RateLimit": fmt.Sprintf(`"d";a=%d;w=%s`, q.Remaining, wholeSeconds(q.Reset))}
})

// tokensPerCall is what each call to a model costs.
const tokensPerCall = 500

// inTokens publishes a quota of tokens under names of that pattern. Its 429s carry Retry-After.
func inTokens(pattern string, reset func(transporttest.Quota) string) dialect {
	return publishing(func(q transporttest.Quota) map[string]string {
		h := map[string]string{
			fmt.Sprintf(pattern, "Limit"):     strconv.Itoa(q.Limit * tokensPerCall),
			fmt.Sprintf(pattern, "Remaining"): strconv.Itoa(q.Remaining * tokensPerCall),
			fmt.Sprintf(pattern, "Reset"):     reset(q),
		}
		if q.RetryAfter > 0 {
			h["Retry-After"] = wholeSeconds(q.RetryAfter)
		}
		return h
	})
}

var (
	openAITokens    = inTokens("X-RateLimit-%s-Tokens", func(q transporttest.Quota) string { return q.Reset.Round(time.Millisecond).String() })
	anthropicTokens = inTokens("Anthropic-RateLimit-Tokens-%s", func(q transporttest.Quota) string { return resetAt(q).Format(time.RFC3339) })
)

// Shopify's GraphQL bucket holds this many points, and regains this many a second.
const shopifyPoints, shopifyRestoreRate = 2000, 100

// shopifyGraphQL refuses with a 200, and tells of its bucket only in the body.
func shopifyGraphQL(q transporttest.Quota) wording {
	result := `"data":{"shop":{"name":"Example"}}`
	if q.RetryAfter > 0 {
		result = `"errors":[{"message":"Throttled","extensions":{"code":"THROTTLED"}}]`
	}
	available := int(shopifyPoints - shopifyRestoreRate*q.Reset.Seconds())
	return inJSON(http.StatusOK, fmt.Sprintf(`{%s,"extensions":{"cost":{"requestedQueryCost":%d,`+
		`"throttleStatus":{"maximumAvailable":%d,"currentlyAvailable":%d,"restoreRate":%d}}}}`,
		result, shopifyPoints/q.Limit, shopifyPoints, available, shopifyRestoreRate))
}
