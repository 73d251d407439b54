// Package benchmarks measures Sluice beside its peers. All of it lives in test
// files, since virtual time needs a test. Run it with make bench; README.md
// gives the method.
package benchmarks
