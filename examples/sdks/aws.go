package sdks

import (
	"encoding/json"
	"net/http"
	"strings"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/aws/retry"
	"github.com/aws/aws-sdk-go-v2/service/sqs"
	smithyhttp "github.com/aws/smithy-go/transport/http"

	"github.com/sluice/sluice/throttle"
	"github.com/sluice/sluice/transport"
)

// SQS returns a client that calls through t. The SDK's own HTTP client stays, as
// the base, with its timeouts, TLS settings and rule for redirects.
func SQS(t *transport.Transport, cfg aws.Config) *sqs.Client {
	return sqs.NewFromConfig(cfg, func(o *sqs.Options) {
		o.HTTPClient = smithyhttp.ClientDoFunc(t.Wrap(base{o.HTTPClient}).RoundTrip)
	})
}

type base struct{ aws.HTTPClient }

func (b base) RoundTrip(req *http.Request) (*http.Response, error) { return b.Do(req) }

// SQSHost paces calls, and leaves retries to the SDK.
func SQSHost() transport.Host {
	return transport.Host{
		Limit:       throttle.Leaky(300, time.Second), // a FIFO queue's; set your own
		MaxAttempts: 1,
		Classify: func(a *transport.Answer, v transport.Verdict) transport.Verdict {
			if a.Response == nil || a.Response.StatusCode < http.StatusBadRequest {
				return v
			}
			var body struct {
				Type string `json:"__type"` // "com.amazonaws.sqs#ThrottlingException"
			}
			_ = json.Unmarshal(a.Peek(), &body) // what is not JSON names no code
			code := body.Type[strings.IndexByte(body.Type, '#')+1:]
			if _, ok := retry.DefaultThrottleErrorCodes[code]; ok {
				v.Slow = transport.SlowQueue
			}
			// Some codes in the SDK's list also come from calls that ran. These do not.
			if a.Response.StatusCode < http.StatusInternalServerError && (code == "ThrottlingException" || code == "RequestThrottled") {
				v.Rejected = true
			}
			return v
		},
	}
}
