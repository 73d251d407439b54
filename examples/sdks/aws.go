package sdks

import (
	"net/http"
	"strings"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/service/sqs"
	smithyhttp "github.com/aws/smithy-go/transport/http"

	"github.com/sluice/sluice/throttle"
	"github.com/sluice/sluice/transport"
)

// SQS returns a client that calls through t, and leaves retries to it. The SDK's own
// HTTP client stays, as the base, with its timeouts, TLS settings and rule for redirects.
func SQS(t *transport.Transport, cfg aws.Config) *sqs.Client {
	return sqs.NewFromConfig(cfg, func(o *sqs.Options) {
		o.HTTPClient = smithyhttp.ClientDoFunc(t.Wrap(base{o.HTTPClient}).RoundTrip)
		o.Retryer, o.RetryMaxAttempts = aws.NopRetryer{}, 0
	})
}

type base struct{ aws.HTTPClient }

func (b base) RoundTrip(req *http.Request) (*http.Response, error) { return b.Do(req) }

// SQSHost paces calls, and says which are safe to repeat, since every SQS call is a POST.
func SQSHost() transport.Host {
	return transport.Host{
		Limit: throttle.Leaky(300, time.Second), // a FIFO queue's; set your own, or leave it to be learned
		Idempotent: func(req *http.Request) bool {
			action := strings.TrimPrefix(req.Header.Get("X-Amz-Target"), "AmazonSQS.")
			return strings.HasPrefix(action, "Get") || strings.HasPrefix(action, "List") || action == "DeleteMessage"
		},
	}
}
