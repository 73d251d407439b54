package preset

import (
	"maps"
	"slices"
	"strings"

	"github.com/sluice/sluice/internal/meter"
	"github.com/sluice/sluice/throttle"
)

// unreadModel is the name in the key of a call whose model cannot be read.
const unreadModel = "(unread)"

// KeyLimits returns a Host.KeyLimit that gives limits by name: to the models of
// [OpenAI] and [Anthropic], or the methods of [Slack]. Each credential gets the
// whole limit. A key set by [transport.WithKey] is its own name, up to any space.
// A name that has no limit here gets Host.Limit. The name "" stands for the calls
// that name no model.
//
// A call whose model cannot be read may be for any of them. Such calls have the name
// "(unread)". Unless that name is given a limit, they share the tightest of the limits
// on each unit, any limit on calls that "" has, and Host.Limit.
func KeyLimits(byName map[string]throttle.Limit) func(key string) throttle.Limit {
	limits := map[string]throttle.Limit{}
	maps.Copy(limits, byName)
	if meter.Unbox(limits[unreadModel]).IsZero() {
		limits[unreadModel] = unreadLimit(byName)
	}
	return func(key string) throttle.Limit {
		name, _, _ := strings.Cut(key, " ")
		return limits[name]
	}
}

// unreadLimit returns every model's rules on units at once, and all the rules of the name "".
func unreadLimit(byName map[string]throttle.Limit) throttle.Limit {
	var limit meter.Limit
	for _, name := range slices.Sorted(maps.Keys(byName)) { // so that all processes get the same order
		for _, rule := range meter.Unbox(byName[name]).Rules() {
			if rule.Unit != "" || name == "" {
				limit = limit.With(rule)
			}
		}
	}
	limit.Adds = true
	return meter.Box[throttle.Limit](limit)
}
