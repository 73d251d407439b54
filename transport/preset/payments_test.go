package preset_test

import (
	"fmt"
	"strconv"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/sluice/sluice/transport/preset"
)

const key = "Idempotency-Key: k1"

func TestStripeAnswers(t *testing.T) {
	charge := ask("POST /v1/charges", "amount=5", key)
	locked := answer(429, `{"error":{"code":"lock_timeout","type":"invalid_request_error"}}`)
	failed := `{"error":{"type":"api_error"}}`
	play(t, preset.Stripe, []exchange{
		{name: "a lock timeout slows nobody", call: ask("POST /v1/charges", "amount=5"), replies: []reply{locked, ok}, attempts: at(0, pause)},
		{name: "a rate limit does", call: charge, replies: []reply{answer(429, `{"error":{"code":"rate_limit"}}`), ok}, attempts: at(0, pause), slows: true},
		{name: "a replayed 500 is final", call: charge, replies: []reply{answer(500, failed), answer(500, failed, "Idempotent-Replayed: true")}, attempts: at(0, pause)},
		{name: "told not to retry", call: charge, replies: []reply{answer(500, failed, "Stripe-Should-Retry: false")}, attempts: at(0)},
		{name: "told to retry", call: charge, replies: []reply{answer(409, failed, "Stripe-Should-Retry: true"), ok}, attempts: at(0, pause)},
		{name: "told to retry, with no key", call: ask("POST /v1/charges", ""), replies: []reply{answer(500, failed, "Stripe-Should-Retry: true")}, attempts: at(0)},
		{name: "another header is no key", call: ask("POST /v1/charges", "", "X-Idempotency-Key: k"), replies: []reply{answer(500, failed)}, attempts: at(0)},
	})
}

func TestStripeRates(t *testing.T) {
	spread := []string{"GET /v1/charges", "POST /v1/charges", "GET /v1/charges/ch_%d", "POST /v1/charges/ch_%d", "POST /v1/charges/ch_%d/capture",
		"GET /v1/refunds", "POST /v1/refunds", "GET /v1/customers/cus_%d", "DELETE /v1/customers/cus_%d", "GET /v1/balance"}
	for _, c := range []struct {
		targets       []string
		live, sandbox int // calls a second
	}{
		{spread, 100, 25},
		{[]string{"GET /v1/payment_intents/pi_%d"}, 25, 25},
		{[]string{"GET /v1/customers/search"}, 20, 20},
		{[]string{"POST /v1/files"}, 20, 20},
		{[]string{"POST /v1/payouts"}, 15, 15},
		{[]string{"POST /v1/accounts"}, 30, 5},
		{[]string{"POST /v1/billing/meter_events"}, 1000, 25},
		{[]string{"POST /v1/not_yet_invented"}, 100, 25},
	} {
		for name, rate := range map[string]int{"Stripe": c.live, "StripeSandbox": c.sandbox} {
			bubble(t, name+" "+c.targets[0], func(t *testing.T) {
				r := newRig(t, presets[name]())
				const n = 61
				for i := range n {
					r.wait(ask(strings.ReplaceAll(c.targets[i%len(c.targets)], "%d", strconv.Itoa(i)), ""))
				}
				assert.InDelta(t, (n-1)*sec/time.Duration(rate), r.arrivals[n-1], float64(time.Microsecond))
			})
		}
	}
}

func TestStripeMeterEventsSpendNoneOfTheAccount(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t, preset.Stripe())
		r.wait(ask("POST /v2/billing/meter_events", ""))
		assert.Zero(t, r.wait(ask("GET /v1/balance", "")))
	})
}

func TestStripeSlowsWhatTheReasonNames(t *testing.T) {
	for reason, othersWait := range map[string]bool{
		"global-rate": true, "global-concurrency": true,
		"endpoint-rate": false, "endpoint-concurrency": false, "resource-specific": false,
	} {
		for _, target := range []string{"POST /v1/refunds", "POST /v1/not_yet_invented"} {
			bubble(t, reason+" "+target, func(t *testing.T) {
				h := preset.Stripe()
				h.NoLearning = true
				// Stripe sends no hint, but one makes it plain who is held.
				r := newRig(t, h, answer(429, "{}", "Stripe-Rate-Limited-Reason: "+reason, "Retry-After: 5"))
				r.once(ask(target, ""))
				assert.Equal(t, othersWait, r.wait(ask("POST /v1/charges", "")) >= 5*sec)
				r.wait(ask(target, ""))
				assert.GreaterOrEqual(t, r.arrivals[2], 5*sec)
			})
		}
	}
}

func TestPayPalAnswers(t *testing.T) {
	capture := ask("POST /v2/checkout/orders/1/capture", "{}", "PayPal-Request-Id: k1")
	running := answer(409, `{"name":"RESOURCE_CONFLICT","details":[{"issue":"PREVIOUS_REQUEST_IN_PROGRESS","description":"Wait."}]}`)
	play(t, preset.PayPal, []exchange{
		{name: "its key makes a call safe", call: capture, replies: []reply{answer(503, ""), lost, ok}, attempts: at(0, pause, 2*pause)},
		{name: "the usual key does not", call: ask("POST /v2/checkout/orders", "{}", key), replies: []reply{answer(503, "")}, attempts: at(0)},
		{name: "in progress", call: capture, replies: []reply{running, ok}, attempts: at(0, pause)},
		{name: "in progress, with no key", call: ask("POST /v2/checkout/orders", "{}"), replies: []reply{running}, attempts: at(0)},
		{name: "another conflict", call: capture, replies: []reply{answer(409, `{"details":[{"issue":"OTHER"}]}`)}, attempts: at(0)},
	})
}

func TestAdyenAnswers(t *testing.T) {
	pay := ask("POST /v71/payments", "{}", key)
	running := `{"status":422,"errorCode":"704"}`
	play(t, preset.Adyen, []exchange{
		{name: "transient", call: pay, replies: []reply{answer(503, "", "transient-error: true"), answer(409, "", "transient-error: true"), ok}, attempts: at(0, pause, 2*pause)},
		{name: "transient, with no key", call: ask("POST /v71/payments", "{}"), replies: []reply{answer(503, "", "transient-error: true")}, attempts: at(0)},
		{name: "not transient", call: pay, replies: []reply{lost, answer(409, "", "transient-error: false")}, attempts: at(0, pause)},
		{name: "a bare 500 is final", call: pay, replies: []reply{answer(500, "")}, attempts: at(0)},
		{name: "our lost attempt still runs", call: pay, replies: []reply{lost, answer(409, running), answer(422, running), ok}, attempts: at(0, pause, 2*pause, 3*pause)},
		{name: "another's attempt runs", call: pay, replies: []reply{answer(422, running)}, attempts: at(0)},
		{name: "a bad request", call: pay, replies: []reply{lost, answer(422, `{"errorCode":"101"}`)}, attempts: at(0, pause)},
	})
}

func TestSquareAnswers(t *testing.T) {
	var exchanges []exchange
	for body, safe := range map[string]bool{
		`{"amount_money":{"amount":5},"idempotency_key":"k1"}`: true,
		`{"idempotency_key":""}`:                               false,
		`{"idempotency_key":null}`:                             false,
		`{"order":{"idempotency_key":"k1"}}`:                   false,
		`{"note":"\"idempotency_key\":\"k1\""}`:                false,
	} {
		for _, headers := range [][]string{nil, {key}} {
			e := exchange{name: fmt.Sprint(body, headers), call: ask("POST /v2/payments", body, headers...), replies: []reply{answer(500, "")}, attempts: at(0)}
			if safe {
				e.replies, e.attempts = append(e.replies, ok), at(0, pause)
			}
			exchanges = append(exchanges, e)
		}
	}
	play(t, preset.Square, exchanges)
}
