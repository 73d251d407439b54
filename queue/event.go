package queue

import "time"

// The kinds of [Event].
const (
	// EventSent means that an attempt is leaving, after waiting for Wait.
	EventSent = "sent"
	// EventRefused means that a call was refused with Err, an [*Error], after Wait.
	EventRefused = "refused"
	// EventAbandoned means that a caller hung up after Wait, and its call was not sent.
	EventAbandoned = "abandoned"
	// EventRetry means that an attempt got Status, or no answer, and that another will
	// follow in Wait or more. Err is set if the cause was a [net.OpError].
	EventRetry = "retry"
	// EventThrottled means that an answer with Status said to slow down. Wait is the pause
	// that it asked for, if any. LearnedRate is the calls a second allowed from now on.
	EventThrottled = "throttled"
	// EventFailed means that an attempt failed with Status, or got no answer. Err is as for EventRetry.
	EventFailed = "failed"
	// EventDown means that nearly every call of Scope fails, so that the rest now wait.
	// Status and Err are those of the last failure.
	EventDown = "down"
	// EventUp means that a call of Scope has passed, after an outage that lasted Wait.
	EventUp = "up"
	// EventConcurrency means that losses have set or lowered the LearnedConcurrency. If that
	// is zero, the limit has been lifted.
	EventConcurrency = "concurrency"
	// EventPaused means that Pause has stopped calls to Host for Wait. A process that hears
	// of it through the Store reports it with its next call.
	EventPaused = "paused"
	// EventResumed means that Resume has been called for Host, and is reported likewise.
	EventResumed = "resumed"
	// EventStoreDown means that the Store has failed with Err.
	EventStoreDown = "store_down"
	// EventStoreUp means that the Store answers again.
	EventStoreUp = "store_up"
	// EventCapRestored means that the Store had lost some of a cap's count, and that this
	// process has restored the last count that it saw.
	EventCapRestored = "cap_restored"
	// EventUnknownUnit means that a call under a cap on units has named a unit that none of its
	// limits counts, or has neither an estimate nor a Receipt, so that it may have slipped past the cap.
	// Err says which. It comes once for each Pattern and unit. With no OnEvent hook it is written to
	// [log/slog.Default].
	EventUnknownUnit = "unknown_unit"
)

// An Event is something that a queue did. The OnEvent hook gets it on the calling
// goroutine, or a gRPC stream's own, with that call's context and no lock held, so it may be called from
// many goroutines at once, and a slow hook slows the call. An Event holds no URL,
// header value, key or tenant.
type Event struct {
	// Kind is one of the Event constants, which say what else is set.
	Kind string
	// Host is the host, or a Queue's Name. Pattern is as in [Stats]; it has few
	// values, so unlike Host it suits a metric's label. Route is the route's pattern, if any.
	Host, Pattern, Route string
	// Priority is the call's. It is Normal in an event that is about no one call.
	Priority Priority
	// Attempt is how many attempts of this call have left.
	Attempt int
	Wait    time.Duration
	// HeldBy says what a call waited for longest. It is one of the HeldBy constants, such as [HeldByLimit].
	HeldBy string
	// Scope says how wide an outage or a learned pause, rate or quota is: it holds the calls that have
	// this one's "resource", "endpoint", "credential", "credential and resource",
	// "credential and endpoint" or "host". It is empty for any other hold.
	Scope string
	// Status is an HTTP status, or 0 if there was none. For gRPC it is the one that means the same.
	Status      int
	LearnedRate float64
	// LearnedConcurrency is how many calls may be in flight from now on.
	LearnedConcurrency int
	Err                error
}
