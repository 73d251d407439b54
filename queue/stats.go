package queue

import "time"

// Stats is a snapshot of a queue, or of a host. For a host with keys, counts are
// summed over its queues, and rates and times are those of the worst.
type Stats struct {
	// Pattern is the key of Config.Hosts that governs the host, "*" if none does,
	// or a Queue's Name.
	Pattern string
	// Queues is how many queues this covers. Waiting and InFlight count calls now.
	Queues, Waiting, InFlight int
	// Rate is the configured calls a second, and LearnedRate what quota headers
	// or 429s have shown. Zero means none.
	Rate, LearnedRate float64
	// Paused is what is left of a pause. ExpectedWait is how long a call would
	// wait behind all that wait now. Latency is the recent mean time to an answer.
	Paused, ExpectedWait, Latency time.Duration
	// StoreDown reports whether the last round trip to the Store failed.
	StoreDown bool

	// Sent counts attempts, and Retries those that were not a call's first.
	// Throttled counts the answers that said to slow down, and Abandoned the
	// callers who hung up while they waited.
	Sent, Retries, Throttled, Abandoned int64
	// These count refusals by their Reason.
	RefusedClosed, RefusedCost, RefusedFull, RefusedTooLate, RefusedStore int64
}
