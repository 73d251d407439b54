package benchmarks

import (
	"cmp"
	"net/http"
	"slices"
	"testing"
	"time"

	"github.com/failsafe-go/failsafe-go"
	"github.com/failsafe-go/failsafe-go/failsafehttp"
	"github.com/failsafe-go/failsafe-go/ratelimiter"
	"github.com/hashicorp/go-retryablehttp"
	"github.com/stretchr/testify/require"
	"go.uber.org/ratelimit"
	"golang.org/x/time/rate"

	"github.com/sluice/sluice/throttle"
	"github.com/sluice/sluice/transport"
)

// A contender is a stack that limits and retries calls.
type contender struct {
	name  string
	build func(testing.TB, setup) http.RoundTripper
}

// A setup is what every contender is told.
type setup struct {
	base    http.RoundTripper
	rate    int           // calls a second; zero means that nobody knows the limit
	burst   int           // zero means evenly spaced
	maxWait time.Duration // for failsafe-go, which does not read a deadline; zero is Sluice's default

	tune func(*transport.Host) // settings that only Sluice has
}

var (
	peers = []contender{
		{"x/time/rate + retryablehttp", buildXTime},
		{"uber ratelimit + retryablehttp", buildUber},
		{"failsafe-go", buildFailsafe},
	}
	sluiceAlone = []contender{{sluice, buildSluice}}
	everyone    = slices.Concat(peers, sluiceAlone)
)

func buildSluice(tb testing.TB, s setup) http.RoundTripper {
	var host transport.Host
	switch {
	case s.burst > 0:
		host.Limit = throttle.Token(s.rate, time.Second, s.burst)
	case s.rate > 0:
		host.Limit = throttle.Leaky(s.rate, time.Second)
	}
	if s.tune != nil {
		s.tune(&host)
	}
	return newTransport(tb, transport.Config{Base: s.base, Hosts: everyHost(host)})
}

func everyHost(h transport.Host) map[string]transport.Host { return map[string]transport.Host{"*": h} }

func newTransport(tb testing.TB, cfg transport.Config) *transport.Transport {
	t, err := transport.New(cfg)
	require.NoError(tb, err)
	return t
}

func buildXTime(_ testing.TB, s setup) http.RoundTripper {
	if s.rate == 0 {
		return retrying(s.base)
	}
	limiter := rate.NewLimiter(rate.Limit(s.rate), max(s.burst, 1))
	return retrying(roundTripFunc(func(req *http.Request) (*http.Response, error) {
		if err := limiter.Wait(req.Context()); err != nil {
			return nil, err
		}
		return s.base.RoundTrip(req)
	}))
}

func buildUber(_ testing.TB, s setup) http.RoundTripper {
	if s.rate == 0 {
		return retrying(s.base)
	}
	limiter := ratelimit.New(s.rate, ratelimit.WithSlack(s.burst))
	return retrying(roundTripFunc(func(req *http.Request) (*http.Response, error) {
		limiter.Take()
		return s.base.RoundTrip(req)
	}))
}

// retrying puts go-retryablehttp over base, with its defaults but no logging.
func retrying(base http.RoundTripper) *retryablehttp.RoundTripper {
	client := retryablehttp.NewClient()
	client.HTTPClient.Transport, client.Logger = base, nil
	return &retryablehttp.RoundTripper{Client: client}
}

// buildFailsafe gets the five attempts that the others have by default, and
// go-retryablehttp's backoff, since its own default is none.
//
//nolint:bodyclose // The responses here are type arguments.
func buildFailsafe(_ testing.TB, s setup) http.RoundTripper {
	policies := []failsafe.Policy[*http.Response]{
		failsafehttp.NewRetryPolicyBuilder().WithMaxAttempts(5).WithBackoff(time.Second, 30*time.Second).Build(),
	}
	if s.rate > 0 {
		limiter := ratelimiter.NewSmoothBuilder[*http.Response](uint(s.rate), time.Second)
		if s.burst > 0 {
			limiter = ratelimiter.NewBurstyBuilder[*http.Response](uint(s.burst), time.Duration(s.burst)*time.Second/time.Duration(s.rate))
		}
		policies = append(policies, limiter.WithMaxWaitTime(cmp.Or(s.maxWait, 90*time.Second)).Build())
	}
	return failsafehttp.NewRoundTripper(s.base, policies...)
}
