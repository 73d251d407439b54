package benchmarks

import (
	"slices"
	"testing"
)

// A sweep says how much of a scenario in virtual time to run. The zero sweep runs all of it.
type sweep struct {
	alone  bool // leave the peers out
	stride int  // run the first cell of every so many; zero runs them all
	seen   int  // cells so far
}

// quick reports whether the sweep is a sample of the cells.
func (s *sweep) quick() bool { return s.stride > 0 }

// skipsNext counts one cell, and reports whether the sweep leaves it out.
func (s *sweep) skipsNext() bool {
	skipped := s.seen%max(s.stride, 1) != 0
	s.seen++
	return skipped
}

// contenders returns those of cs that the sweep runs.
func (s *sweep) contenders(cs []contender) []contender {
	return slices.DeleteFunc(slices.Clone(cs), func(c contender) bool { return s.alone && c.name != sluice })
}

// cell runs the sweep's next cell in virtual time, unless the sweep leaves it out.
func (s *sweep) cell(t *testing.T, cs []contender, run func(*testing.T, contender)) {
	t.Helper()
	if !s.skipsNext() {
		inVirtualTime(t, s.contenders(cs), run)
	}
}
