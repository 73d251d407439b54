// Package learn works out limits that nobody configured. A [Book] learns quotas
// from what answers report, and a [Pace] learns a rate from bare 429s.
//
// It is arithmetic alone: it has no goroutines, timers or locks, and is handed
// the time. Its callers keep each value to one goroutine at a time.
package learn
