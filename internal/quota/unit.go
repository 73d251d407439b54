package quota

import "slices"

// A Unit is what a quota counts.
type Unit uint8

// The units that providers report.
const (
	Calls Unit = iota
	Tokens
	InputTokens
	OutputTokens
)

// unitNames holds each Unit's name in a Charge.
var unitNames = [...]string{Calls: "", Tokens: "tokens", InputTokens: "input-tokens", OutputTokens: "output-tokens"}

// unitNamed returns the unit with that name. A unit that is not known counts as calls.
func unitNamed(name string) Unit { return Unit(max(slices.Index(unitNames[:], name), 0)) }

// IsUnit reports whether a quota may count the unit with that name.
func IsUnit(name string) bool { return unitNamed(name) != Calls }
