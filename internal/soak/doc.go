// Package soak holds one long test, which runs Sluice over real connections,
// nginx and Redis while all of them fail. It takes a few seconds by default, and
// "make soak" runs it for ten minutes.
package soak
