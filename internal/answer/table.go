package answer

import "net/http"

// A sign is a code, in the field where a provider documents it.
type sign struct {
	in       field
	statuses []int // that it counts with; nil means any error
	codes    []string
	kind     Kind
	// proof means that the provider sends the code only before it does any work.
	// Even so, it proves nothing with a status other than 400 or 403.
	proof bool
}

var (
	on400 = []int{http.StatusBadRequest}
	on403 = []int{http.StatusForbidden}
	on429 = []int{http.StatusTooManyRequests}
)

// signs lists the codes that Sluice knows. The first row that fits decides.
// docs/throttles.md shows the same table.
var signs = [...]sign{
	// AWS. These two rows are DefaultThrottleErrorCodes in aws-sdk-go-v2. The codes
	// of the second also tell of work that is under way, or that stopped part way.
	{awsCode, nil, []string{
		"Throttling", "ThrottlingException", "ThrottledException", "RequestThrottled", "RequestThrottledException",
		"TooManyRequestsException", "ProvisionedThroughputExceededException", "RequestLimitExceeded",
		"BandwidthLimitExceeded", "SlowDown", "EC2ThrottledException",
	}, Throttled, true},
	{awsCode, nil, []string{"TransactionInProgressException", "PriorRequestNotComplete", "LimitExceededException"}, Throttled, false},

	// Google.
	{inJSON("error.errors.[].reason"), on403, []string{"rateLimitExceeded", "userRateLimitExceeded"}, Throttled, true},
	// Linear.
	{inJSON("errors.[].extensions.code"), on400, []string{"RATELIMITED"}, Throttled, true},
	// GitHub's primary limit, and its secondary limits.
	{gitHubRemaining, on403, []string{"0"}, Throttled, true},
	{gitHubTopic, on403, []string{"secondary-rate-limits", "about-secondary-rate-limits", "abuse-rate-limits"}, Throttled, true},

	// Stripe's and Azure's locks.
	{inJSON("error.code"), on429, []string{"lock_timeout", "RetryableErrorDueToAnotherOperation"}, Locked, true},

	// OpenAI.
	{inJSON("error.type"), on429, []string{"insufficient_quota"}, Final, true},
	{inJSON("error.code"), on429, []string{
		"insufficient_quota", "credit_balance_exhausted", "organization_spend_limit_exceeded",
		"project_spend_limit_exceeded", "organization_usage_limit_exceeded",
	}, Final, true},
	// Anthropic.
	{inJSON("error.details.error_code"), on429, []string{"enforced_spend_limit_reached", "contract_spend_limit_reached"}, Final, true},
}

// waits lists the fields of a body that say how long to wait, in seconds.
var waits = [...]field{
	inJSON("error.details.[].retryDelay"), // Google's RetryInfo
	inJSON("details.[].retryDelay"),       // the same, from grpc-gateway
	inJSON("details.[].debug.retryDelay"), // the same, from Connect
	inJSON("parameters.retry_after"),      // Telegram
	inJSON("retry_after"),                 // Discord
}

const (
	statusBandwidthExceeded = 509
	statusOverloaded        = 529
)

// A rule is what a status means before any code is looked for.
type rule struct {
	peek        bool // providers put a code or a wait in the body
	throttled   bool // it is a throttle, and proves that nothing was done
	hintSlows   bool // it is a throttle if it comes with a wait
	codeIsProof bool // a code can prove that nothing was done
}

// rules has no entry for a status that is an ordinary error unless a header has a code.
var rules = map[int]rule{
	http.StatusBadRequest:         {peek: true, codeIsProof: true},
	http.StatusForbidden:          {peek: true, codeIsProof: true, hintSlows: true},
	http.StatusTeapot:             {hintSlows: true}, // Binance's ban
	http.StatusTooManyRequests:    {peek: true, throttled: true},
	http.StatusServiceUnavailable: {peek: true, hintSlows: true},
	statusBandwidthExceeded:       {peek: true},
	statusOverloaded:              {hintSlows: true},
}
