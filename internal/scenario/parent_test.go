package scenario

import (
	"fmt"
	"net/http"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
)

func itemOf(role role, account, item int) request {
	return request{role: role, target: withID(withID("GET /v1/accounts", account)+"/items", item)}
}

func perAccount(c *call) string { return strings.Split(c.target, "/")[3] }

// waysToSay are the answers with which a provider may enforce 60 calls a minute.
var waysToSay = map[string]limit{
	"bare":        {algorithm: fixedWindow, size: 60, period: time.Minute},
	"Retry-After": {algorithm: fixedWindow, size: 60, period: time.Minute, hint: true},
	"headers":     {algorithm: fixedWindow, size: 60, period: time.Minute, hint: true, headers: gitHubHeaders},
}

func TestABusyAccountDoesNotHoldTheOthers(t *testing.T) {
	for name, l := range waysToSay {
		inBubble(t, name, func(t *testing.T) {
			l.per = perAccount
			r := newRun(unconfigured(t), Conditions{})
			r.provide(l.rule())
			r.steady(5, 2*time.Minute, func(i int) request { return itemOf(doomed, 0, i) })
			r.steady(10, 2*time.Minute, func(i int) request { return itemOf(healthy, 1+i%200, i) })

			untouched(t, measured(t, r))
		})
	}
}

func TestABusyItemDoesNotHoldTheRestOfItsAccount(t *testing.T) {
	for _, period := range []time.Duration{time.Minute, time.Hour} {
		inBubble(t, period.String(), func(t *testing.T) {
			r := newRun(unconfigured(t), Conditions{})
			r.provide(limit{algorithm: fixedWindow, size: 20, period: period, hint: true, headers: gitHubHeaders, per: perResource}.rule())
			r.steady(2, 2*time.Minute, same(itemOf(doomed, 0, 0)))
			r.steady(2, 2*time.Minute, func(i int) request { return itemOf(healthy, 0, 1+i%50) })

			untouched(t, measured(t, r))
		})
	}
}

func TestAFewBannedAccountsCostTheOthersNoCall(t *testing.T) {
	for _, banned := range []int{1, 2, 3} {
		inBubble(t, fmt.Sprint(banned), func(t *testing.T) {
			r := newRun(unconfigured(t), Conditions{})
			r.provide(only(isDoomed, refuse(http.StatusTooManyRequests, time.Hour)))
			r.steady(10, time.Minute, func(i int) request { return itemOf(doomed, i%banned, i) })
			r.sleepUntil(5 * time.Second)
			r.steady(2, time.Minute, func(i int) request { return itemOf(limited, 10+i%20, i) })

			atMost(t, "calls that failed", measured(t, r).Failed, 0)
		})
	}
}

func TestOneEndpointsQuotaOverManyAccountsHoldsNoOtherEndpoint(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRun(unconfigured(t), Conditions{})
		r.provide(only(under("GET /v1/accounts"), waysToSay["headers"].rule()))
		r.stream(100, 100*time.Millisecond, func(i int) request { return itemOf(limited, i, i) })
		r.sleepUntil(15 * time.Second)
		r.steady(2, 10*time.Second, same(request{target: "GET /v1/orders"}))

		f := measured(t, r)
		untouched(t, f)
		assert.Zero(t, f.Throttled)
	})
}

func TestAJobOverAccountsUsesTheAllowanceOfEachIfHintsShowThat(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const accounts, items = 20, 80
		r := newRun(unconfigured(t), Conditions{})
		r.provide(limit{algorithm: fixedWindow, size: 60, period: time.Minute, hint: true, per: perAccount}.rule())
		for i := range accounts * items {
			r.start(itemOf(limited, i/items, i))
		}

		allServed(t, r)
		atMost(t, "minutes; one allowance for all would take 26", r.now().Minutes(), 4)
	})
}

func TestOneLimitOverManyAccountsIsKept(t *testing.T) {
	for name, l := range waysToSay {
		for _, perAccount := range []int{1, 10} {
			inBubble(t, fmt.Sprint(name, ", items in each: ", perAccount), func(t *testing.T) {
				r := newRun(unconfigured(t), Conditions{})
				r.provide(l.rule())
				r.span, r.allowance = 20*time.Minute, 20*60
				r.pool(10, r.span, func(i int) request { return itemOf(limited, i/perAccount, i) })

				f := measured(t, r)
				assert.Zero(t, f.Failed)
				atLeast(t, "share of the allowance used", f.Used, 0.85)
				atMost(t, "429s in 100 calls", 100*float64(f.Throttled)/float64(f.Calls), 8)
			})
		}
	}
}
