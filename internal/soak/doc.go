// Package soak holds one long test, which runs a fleet over real connections, nginx,
// gRPC and Redis while all of them fail, and while Update and Pause are called. It checks
// that no unsafe call arrives twice, that no cap is overspent or used up by calls that were
// turned away, that nothing leaks, and that the fleet is back at full speed within 30 s of
// each fault's end.
//
// By default it takes a few seconds, and checks nothing that depends on the machine's
// speed. "make soak" runs it for ten minutes.
package soak
