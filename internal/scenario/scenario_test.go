package scenario

import (
	"net/http"
	"slices"
	"testing"
	"time"

	"github.com/sluice/sluice/transport"
)

func unharmed(t *testing.T, f Figures) {
	t.Helper()
	atLeast(t, "share of healthy calls that succeeded", f.Succeeded, 0.995)
	atLeast(t, "share of healthy calls that waited under 300 ms", f.Prompt, 0.99)
}

func TestHealthyCallsPassBesideThrottledOnes(t *testing.T) {
	each(t, unconfigured, unharmed, Neighbours...)
}

func TestHealthyCallsPassDespiteMisleadingHeaders(t *testing.T) {
	each(t, unconfigured, unharmed, Misleading...)
}

func TestHealthyCallsPassAnEmptyBucketWithAClassifier(t *testing.T) {
	each(t, func(t *testing.T) Client { return sluice(t, transport.Host{Classify: retryAfter(time.Second)}) },
		unharmed, Kind{"After of 1 s", []Scenario{EmptyBucket}})
}

// retryAfter is a classifier that knows how long a 429 lasts.
func retryAfter(d time.Duration) func(*transport.Answer, transport.Verdict) transport.Verdict {
	return func(a *transport.Answer, v transport.Verdict) transport.Verdict {
		if a.Response != nil && a.Response.StatusCode == http.StatusTooManyRequests {
			v.After = d
		}
		return v
	}
}

func TestCallsAmidNoiseWaitOnlyForTheirOwnRetries(t *testing.T) {
	each(t, unconfigured, func(t *testing.T, f Figures) {
		atLeast(t, "share of calls that succeeded", f.Succeeded, 0.995)
		atLeast(t, "share of calls that waited only for their own retries", f.Unhindered, 0.95)
	}, Noise)
}

func TestFewCallsAreSentIntoABan(t *testing.T) {
	sends := func(most int) func(*testing.T, Figures) {
		return func(t *testing.T, f Figures) {
			atLeast(t, "calls that met the ban", f.IntoBan, 1)
			atMost(t, "calls sent into the ban, besides those in flight", f.IntoBan, most)
			atMost(t, "calls that failed", f.Failed, 0)
		}
	}
	each(t, unconfigured, sends(2), BanOfAlikeCalls)
	each(t, unconfigured, sends(10), BanOfMixedCalls)
}

func TestAQuotaOverManyEndpointsIsKept(t *testing.T) {
	each(t, unconfigured, func(t *testing.T, f Figures) {
		atMost(t, "429s in 20 windows", f.Throttled, 10)
		atMost(t, "calls that failed", f.Failed, 0)
	}, QuotaOverEndpoints)
}

func TestAQuotaOverManyCredentialsIsKept(t *testing.T) {
	each(t, unconfigured, func(t *testing.T, f Figures) {
		atMost(t, "429s in 100 calls", 100*float64(f.Throttled)/float64(f.Calls), 3)
		atMost(t, "calls that failed", f.Failed, 0)
	}, QuotaOverCredentials)
}

func TestARealLimitIsUsedDespiteBadURLs(t *testing.T) {
	each(t, unconfigured, func(t *testing.T, f Figures) {
		atLeast(t, "share of the allowance used", f.Used, 0.85)
		atMost(t, "good calls that failed", f.Failed, 0)
	}, LimitWithBadURLs)
}

func TestNobodyWaitsForASlowTest(t *testing.T) {
	each(t, unconfigured, unharmed, SlowTest)
}

// A scenario that called a call healthy, though the provider had no room for it, would set an unfair target.
func TestAPlainClientServesEveryHealthyCall(t *testing.T) {
	each(t, plain, func(t *testing.T, f Figures) {
		atMost(t, "calls that failed", f.Failed, 0)
		atLeast(t, "share of healthy calls that waited only for their own retries", f.Unhindered, 1)
	}, slices.Concat(Neighbours, Misleading, []Kind{Noise, SlowTest})...)
}

// A ban or a quota that any client kept to would test nothing.
func TestAPlainClientRunsIntoBansAndQuotas(t *testing.T) {
	each(t, plain, func(t *testing.T, f Figures) {
		atLeast(t, "429s", f.Throttled, 10)
	}, BanOfAlikeCalls, QuotaOverEndpoints, QuotaOverCredentials)
}
