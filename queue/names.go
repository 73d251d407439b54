package queue

// What can hold a call, as [Event], [Error], [Stats] and [Receipt.HeldBy] name it.
// docs/operations.md says what to change for each.
const (
	HeldByLimit      = "Limit" // the host's, or the key's
	HeldByRouteLimit = "Route.Limit"
	HeldByOverall    = "Overall" // the limit on all of a host's keys together
	HeldByTotalLimit = "Total.Limit"
	HeldByCap        = "spent cap" // a Daily or Monthly cap; see [ErrCapSpent]

	HeldByInFlight         = "InFlight" // a limit made by throttle.InFlight
	HeldByMaxInFlight      = "MaxInFlight"
	HeldByTotalMaxInFlight = "Total.MaxInFlight"

	HeldByManualPause = "manual pause" // the program has called Pause
	HeldByPause       = "pause"        // the downstream has said to wait, or has throttled call after call
	HeldByOutage      = "outage"
	HeldByRamp        = "ramp"
	HeldByBackoff     = "backoff"

	HeldByLearnedRate        = "learned rate"
	HeldByLearnedQuota       = "learned quota"
	HeldByLearnedConcurrency = "learned concurrency"

	HeldByRoom  = "room for the answer" // the call gave way to one with more time left
	HeldByStore = "Store"               // a round trip to the store
)

// The settings that can cause a refusal, as [Error] names them.
const (
	// These go with [ErrTooLate].
	SettingMaxWait     = "MaxWait"
	SettingWithMaxWait = "WithMaxWait"
	SettingDeadline    = "context deadline"
	SettingMaxPause    = "MaxPause"

	// These go with [ErrFull].
	SettingCapacity      = "Capacity"
	SettingTotalCapacity = "Total.Capacity"
	SettingMaxQueues     = "MaxQueues"

	// These go with [ErrCost] or [ErrCapSpent]. Each has the text of its HeldBy constant.
	SettingLimit      = HeldByLimit
	SettingRouteLimit = HeldByRouteLimit
	SettingOverall    = HeldByOverall
	SettingTotalLimit = HeldByTotalLimit

	// These go with [ErrCost].
	SettingKeyLimit  = "KeyLimit"
	SettingWithCost  = "WithCost"
	SettingWithUnits = "WithUnits"

	SettingStore    = "Store"    // goes with [ErrStore]
	SettingShutdown = "Shutdown" // goes with [ErrClosed]
)
