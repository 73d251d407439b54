// Package soak holds one long test, which runs Sluice over real connections,
// nginx and Redis while all of them fail. It checks that no unsafe call arrives
// twice, that no cap is overspent or used up by calls that were turned away,
// and that nothing leaks.
//
// It takes a few seconds by default, and
// "make soak" runs it for ten minutes.
package soak
