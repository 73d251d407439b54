package benchmarks

import (
	"context"
	"net/http"
	"testing"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws/retry"
	"github.com/aws/smithy-go"
	"github.com/aws/smithy-go/middleware"
	smithyhttp "github.com/aws/smithy-go/transport/http"
	"github.com/stretchr/testify/assert"

	"github.com/sluice/sluice/transport/transporttest"
)

// awsAdaptive is the one peer that learns a rate. It is never told one.
var awsAdaptive = contender{"AWS adaptive", buildAWS}

// buildAWS runs the SDK's own retry middleware in adaptive mode, with the five
// attempts that the others have. A 429 reaches it as a service client would
// report it: as a ThrottlingException. Requests must have no body.
func buildAWS(_ testing.TB, s setup) http.RoundTripper {
	retryer := retry.NewAdaptiveMode(func(o *retry.AdaptiveModeOptions) {
		o.StandardOptions = append(o.StandardOptions, func(o *retry.StandardOptions) { o.MaxAttempts = 5 })
	})
	attempts := retry.NewAttemptMiddleware(retryer, smithyhttp.RequestCloner)
	return roundTripFunc(func(req *http.Request) (*http.Response, error) {
		var resp *http.Response
		in := middleware.FinalizeInput{Request: smithyhttp.NewStackRequest()}
		_, _, err := attempts.HandleFinalize(ticking{req.Context()}, in, middleware.FinalizeHandlerFunc(
			func(context.Context, middleware.FinalizeInput) (_ middleware.FinalizeOutput, _ middleware.Metadata, err error) {
				resp, err = s.base.RoundTrip(req) //nolint:bodyclose // The caller closes the one that it gets.
				if err == nil && resp.StatusCode == http.StatusTooManyRequests {
					resp.Body.Close()
					err = &smithy.GenericAPIError{Code: "ThrottlingException"}
				}
				return middleware.FinalizeOutput{}, middleware.Metadata{}, err
			}))
		if err != nil {
			return nil, err
		}
		return resp, nil
	})
}

// ticking makes each of the SDK's sleeps last a microsecond at least. A token
// that is due in under a nanosecond makes it sleep for zero and look again,
// which on a virtual clock never ends.
type ticking struct{ context.Context }

func (c ticking) Done() <-chan struct{} {
	time.Sleep(time.Microsecond)
	return c.Context.Done()
}

// A peer that is wired wrongly would flatter Sluice.
func TestAWSAdaptsAndRetries(t *testing.T) {
	inVirtualTime(t, []contender{awsAdaptive}, func(t *testing.T, c contender) {
		provider := transporttest.New(transporttest.Config{Limit: transporttest.Bucket(40, time.Second, 40), Latency: around(50*ms, 0, 0)})
		start := time.Now()
		assert.Zero(t, batch(t.Context(), c.build(t, setup{base: provider}), providerURL, 4000, 10))
		assert.Less(t, time.Since(start), 125*time.Second)
		assert.InDelta(t, 80, tally(provider.Arrivals(), throttled), 79)
	})
}
