package preset

import (
	"net/http"
	"slices"
	"strings"

	"github.com/sluice/sluice/transport"
)

// PayPal is for api-m.paypal.com and api-m.sandbox.paypal.com. PayPal publishes no
// limit, so the pace is learned from its 429s.
//
// A POST is safe to repeat only with a PayPal-Request-Id. Not every PayPal API
// honours that header: send it only to those that do. Such a call is sent again
// after a 5xx or a lost connection, and after a 409 that says an earlier request
// is still in progress.
//
// See https://developer.paypal.com/reference/guidelines/idempotency and
// https://developer.paypal.com/api/rest/reference/rate-limiting.
func PayPal() transport.Host {
	return transport.Host{IdempotencyHeader: "PayPal-Request-Id", Classify: classifyPayPal}
}

func classifyPayPal(a *transport.Answer, v transport.Verdict) transport.Verdict {
	type detail struct{ Issue string }
	type body struct{ Details []detail }
	if status(a) == http.StatusConflict && slices.Contains(peekJSON[body](a).Details, detail{"PREVIOUS_REQUEST_IN_PROGRESS"}) {
		v.Retry = true
	}
	return v
}

// Adyen is for "*.adyen.com" and "*.adyenpayments.com". Adyen publishes no general
// limit, so the pace is learned from its 429s.
//
// A POST is safe to repeat only with an Idempotency-Key. It is sent again if no
// answer came, if the answer has "transient-error: true", or if it says that an
// attempt of this call is still running. Adyen saves any other error under the
// key, a 500 too, so that is final.
//
// See https://docs.adyen.com/development-resources/api-idempotency.
func Adyen() transport.Host {
	return transport.Host{IdempotencyHeader: "Idempotency-Key", Classify: classifyAdyen}
}

func classifyAdyen(a *transport.Answer, v transport.Verdict) transport.Verdict {
	if status(a) < http.StatusBadRequest || v.Rejected {
		return v
	}
	type body struct{ ErrorCode string }
	const inProgress = "704"
	switch transient := a.Response.Header.Get("Transient-Error"); {
	case transient != "":
		v.Retry = strings.EqualFold(transient, "true")
	case status(a) == http.StatusConflict: // the default knows whether an attempt may be running
	case status(a) == http.StatusUnprocessableEntity:
		v.Retry = a.Attempt > 1 && peekJSON[body](a).ErrorCode == inProgress
	case a.Request.Method == http.MethodPost:
		v.Retry = false
	}
	return v
}

// Square is for connect.squareup.com and connect.squareupsandbox.com. Square
// publishes no limit, so each access token's pace is learned from its 429s.
//
// A POST is safe to repeat if its body has an idempotency_key at the top level.
//
// See https://developer.squareup.com/docs/working-with-apis/idempotency.
func Square() transport.Host {
	return transport.Host{
		Key:               func(req *http.Request) string { return keyOf("token", token(req)) },
		Idempotent:        hasSquareKey,
		IdempotencyHeader: "-", // Square reads none
		Classify:          keepVerdict,
	}
}

func hasSquareKey(req *http.Request) bool {
	return fieldOf(req, "idempotency_key") != ""
}
