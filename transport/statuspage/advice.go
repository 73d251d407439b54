package statuspage

import "github.com/sluice/sluice/queue"

// advice says what each hold means, and what to change. docs/operations.md says more.
var advice = map[string]string{
	queue.HeldByLimit:      "Calls come faster than the limit. Raise Limit if the provider allows, or put urgent calls first with WithPriority.",
	queue.HeldByRouteLimit: "Calls come faster than their route's limit. Raise that if the provider allows, or put urgent calls first with WithPriority.",
	queue.HeldByOverall:    "All keys together call faster than the host's Overall limit. Raise that if the provider allows.",
	queue.HeldByTotalLimit: "All hosts together are called faster than Total.Limit. Raise it, or call less.",
	queue.HeldByCap:        "A cap is used up, so its calls are refused until it resets. Raise the cap to let them go sooner.",

	queue.HeldByInFlight:         "Every slot of an InFlight limit is taken. Look for slow answers and unclosed bodies in any process, then raise it.",
	queue.HeldByMaxInFlight:      "Every slot is taken. Look for slow answers and unclosed bodies, then raise MaxInFlight.",
	queue.HeldByTotalMaxInFlight: "Every slot for all hosts is taken. Look for slow answers and unclosed bodies, then raise Total.MaxInFlight.",

	queue.HeldByManualPause: "Someone has called Pause for this host. Call Resume to end it sooner.",
	queue.HeldByPause:       "The host has said to wait. Set Limit under its own, and share a Store among processes.",
	queue.HeldByOutage:      "Nearly every call fails, so one at a time tests the host. To fail over sooner, lower MaxWait and look for ErrDown.",
	queue.HeldByRamp:        "A crowd of calls is being let go by stages. That takes about a second, so change nothing.",
	queue.HeldByBackoff:     "Calls have failed, and wait to be sent again. The log says why. Backoff and MaxAttempts set how long that takes.",

	queue.HeldByLearnedRate:        "429s have lowered the pace. Set Limit just under the host's own.",
	queue.HeldByLearnedQuota:       "The host's headers say that its quota is spent, or nearly. Call less, or find who else uses the credential.",
	queue.HeldByLearnedConcurrency: "The host is overloaded, so fewer calls go at once. Call less, or give it more capacity.",

	queue.HeldByRoom:  "Calls have too little time left for an answer. Give them a longer deadline, or call less.",
	queue.HeldByStore: "Calls wait for the store to answer. If that lasts, look at its latency.",
}

// This advice is for a host whose calls nothing holds.
const (
	lowAdvice       = "A cap or a quota is at least 80% spent. Call less until it resets, or have it raised."
	storeDownAdvice = "Capped calls are refused until the store is back, and other limited calls keep to a share or are refused. The log has its error."
)
