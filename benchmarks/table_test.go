package benchmarks

import (
	"cmp"
	"fmt"
	"math"
	"slices"
	"strconv"
	"strings"
)

// sluice names the column that targets apply to. Every other column is a peer.
const sluice = "Sluice"

// A table holds what one scenario measured.
type table struct {
	sweep
	rows []*row
}

// row returns the row of that name, adding it on first use.
func (t *table) row(name string, u unit, g goal) *row {
	if r := t.find(name); r != nil {
		return r
	}
	if t.alone && g.relative {
		g = goal{sign: g.sign} // There is no peer to compare with.
	}
	r := &row{name: name, unit: u, goal: g}
	t.rows = append(t.rows, r)
	return r
}

func (t *table) find(name string) *row {
	if i := slices.IndexFunc(t.rows, func(r *row) bool { return r.name == name }); i >= 0 {
		return t.rows[i]
	}
	return nil
}

// columns lists the peers in the order first measured, then Sluice.
func (t *table) columns() []string {
	var names []string
	for _, r := range t.rows {
		for _, s := range r.samples {
			if s.who != sluice && !slices.Contains(names, s.who) {
				names = append(names, s.who)
			}
		}
	}
	return append(names, sluice)
}

// misses describes the targets that were missed, except in the rows named.
func (t *table) misses(except ...string) []string {
	var misses []string
	for _, r := range t.rows {
		if r.missed() && !slices.Contains(except, r.name) {
			misses = append(misses, fmt.Sprintf("%s: %s, not %s", r.name, r.figure(sluice), r.target()))
		}
	}
	return misses
}

func (t *table) markdown() string {
	var b strings.Builder
	line := func(cells []string) { fmt.Fprintf(&b, "| %s |\n", strings.Join(cells, " | ")) }
	columns := t.columns()
	head := slices.Concat([]string{"Measure"}, columns, []string{"Target", "Result", "Sluice's worst cell"})
	line(head)
	line(slices.Repeat([]string{"---"}, len(head)))
	for _, r := range t.rows {
		cells := []string{r.name}
		for _, who := range columns {
			cells = append(cells, r.figure(who))
		}
		line(append(cells, r.target(), r.result(), r.worstCell()))
	}
	return b.String()
}

// A row is one measure, taken for each contender in each cell of a sweep.
type row struct {
	name    string
	unit    unit
	goal    goal
	samples []sample
}

type sample struct {
	who, cell string
	value     float64
}

// add records who's figure in one cell, which is described for the reader: "20/s, seed 2".
func (r *row) add(who, cell string, value float64) {
	r.samples = append(r.samples, sample{who, cell, value})
}

// ranked returns the samples that keep accepts, worst first. NaN is worst of all.
func (r *row) ranked(samples []sample, keep func(sample) bool) []sample {
	kept := slices.DeleteFunc(slices.Clone(samples), func(s sample) bool { return !keep(s) })
	slices.SortStableFunc(kept, func(a, b sample) int { return cmp.Compare(a.value*r.goal.sign, b.value*r.goal.sign) })
	return kept
}

func (r *row) of(who string) []sample {
	return r.ranked(r.samples, func(s sample) bool { return s.who == who })
}

// judged returns what the goal applies to, worst first: Sluice's figures or,
// for a relative goal, each over the best peer's in the same cell.
func (r *row) judged() []sample {
	own := r.of(sluice)
	if !r.goal.relative {
		return own
	}
	for i, s := range own {
		peers := r.ranked(r.samples, func(p sample) bool { return p.who != sluice && p.cell == s.cell })
		if len(peers) == 0 {
			own[i].value = math.NaN()
		} else if s.value != 0 {
			own[i].value /= peers[len(peers)-1].value
		}
	}
	return r.ranked(own, func(sample) bool { return true })
}

// missed reports whether the row has a target that Sluice was not shown to meet in every cell.
func (r *row) missed() bool {
	judged := r.judged()
	return r.goal.met != nil && (len(judged) == 0 || slices.ContainsFunc(judged, func(s sample) bool { return !r.goal.met(s.value) }))
}

func (r *row) figure(who string) string {
	samples := r.of(who)
	if len(samples) == 0 {
		return ""
	}
	text := r.unit(samples[0].value)
	if best := r.unit(samples[len(samples)-1].value); best != text {
		text += " (" + best + ")"
	}
	if who == sluice && r.goal.relative {
		text += ", " + times(r.judged()[0].value)
	}
	return text
}

func (r *row) target() string {
	switch {
	case r.goal.met == nil:
		return ""
	case r.goal.relative:
		return r.goal.words + " " + times(r.goal.bound) + " the best peer"
	}
	return r.goal.words + " " + r.unit(r.goal.bound)
}

func (r *row) result() string {
	switch {
	case r.goal.met == nil:
		return ""
	case r.missed():
		return "**MISSED**"
	}
	return "met"
}

func (r *row) worstCell() string {
	judged := r.judged()
	switch {
	case len(judged) < 2:
		return ""
	case judged[0].value == judged[len(judged)-1].value:
		return fmt.Sprintf("all %d alike", len(judged))
	}
	return fmt.Sprintf("%s (of %d)", judged[0].cell, len(judged))
}

// A goal says which way is better and, if there is a target, what meets it.
type goal struct {
	sign     float64 // 1 if higher is better, -1 if lower
	met      func(float64) bool
	words    string
	bound    float64
	relative bool
}

// These goals set no target.
var (
	higherIsBetter = goal{sign: 1}
	lowerIsBetter  = goal{sign: -1}
)

func atLeast(bound float64) goal {
	return goal{sign: 1, words: "at least", bound: bound, met: func(v float64) bool { return v >= bound }}
}

func atMost(bound float64) goal {
	return goal{sign: -1, words: "at most", bound: bound, met: func(v float64) bool { return v <= bound }}
}

func under(bound float64) goal {
	return goal{sign: -1, words: "under", bound: bound, met: func(v float64) bool { return v < bound }}
}

// timesBestPeer makes g a bound on Sluice's figure over the best peer's, cell by cell.
func (g goal) timesBestPeer() goal {
	g.relative = true
	return g
}

// A unit prints a figure.
type unit func(float64) string

// count prints three significant digits, or all of a larger whole number.
func count(v float64) string {
	if math.Abs(v) >= 100 {
		return strconv.FormatFloat(v, 'f', 0, 64)
	}
	return strconv.FormatFloat(v, 'g', 3, 64)
}

func percent(share float64) string { return fmt.Sprintf("%.1f%%", 100*share) }
func times(ratio float64) string   { return count(ratio) + "×" }

func seconds(s float64) string {
	return scaled(s*1e9, 1000, "ns", "µs", "ms", "s")
}

func size(bytes float64) string {
	return scaled(bytes, 1024, "B", "KiB", "MiB", "GiB")
}

func scaled(v, step float64, names ...string) string {
	if v == 0 {
		return "0"
	}
	for math.Abs(v) >= step && len(names) > 1 {
		v, names = v/step, names[1:]
	}
	return count(v) + " " + names[0]
}
