package sched

import (
	"errors"
	"time"
)

// The reasons for a refusal. Package queue documents them.
var (
	ErrClosed  = errors.New("shut down")
	ErrCost    = errors.New("cost can never fit")
	ErrFull    = errors.New("queue full")
	ErrTooLate = errors.New("cannot leave in time")
	ErrStore   = errors.New("store unavailable")
)

// SettingDeadline is the Setting of a refusal that the context's deadline caused.
const SettingDeadline = "context deadline"

// Refusal converts to queue.Error, which documents it.
type Refusal struct {
	Reason      error
	Host, Route string
	Setting     string
	Value       string
	HeldBy      string
	RetryAfter  time.Duration
	Cause       error
}

// The kinds of Event. Package queue documents them.
const (
	EventSent        = "sent"
	EventRefused     = "refused"
	EventAbandoned   = "abandoned"
	EventRetry       = "retry"
	EventThrottled   = "throttled"
	EventStoreDown   = "store_down"
	EventStoreUp     = "store_up"
	EventCapRestored = "cap_restored"
)

// Event converts to queue.Event, which documents it.
type Event struct {
	Kind                 string
	Host, Pattern, Route string
	Attempt              int
	Wait                 time.Duration
	HeldBy               string
	Status               int
	LearnedRate          float64
	Err                  error
}

// A hold is why a gate keeps a call waiting.
type hold uint8

const (
	notHeld hold = iota
	byLimit
	byRouteLimit
	byTotalLimit
	bySlots
	byTotalSlots
	byPause
	byPace
	byQuota
	byBackoff
	byStore
	byCap
)

func (h hold) String() string {
	return [...]string{
		notHeld: "", byLimit: "Limit", byRouteLimit: "Route.Limit", byTotalLimit: "Total.Limit",
		bySlots: "MaxInFlight", byTotalSlots: "Total.MaxInFlight", byPause: "pause",
		byPace: "learned rate", byQuota: "learned quota", byBackoff: "backoff", byStore: "Store", byCap: "spent cap",
	}[h]
}
