package meter

import (
	"slices"
	"strings"
)

// MaxAmount bounds the cost and the units of one call, so that sums over a
// full queue fit in 64 bits and single amounts are exact in Redis's floats.
const MaxAmount int64 = 1 << 46

// A Charge is what a call spends: calls, and any other units.
type Charge struct {
	Cost  int64
	Units []Unit
}

// A Unit is an amount of something other than calls, such as tokens.
type Unit struct {
	Name string
	N    int64
}

// Of returns the amount of a unit. The empty name stands for calls.
func (c Charge) Of(unit string) int64 {
	if unit == "" {
		return c.Cost
	}
	for _, u := range c.Units {
		if u.Name == unit {
			return u.N
		}
	}
	return 0
}

// Equal reports whether c and d list the same amounts.
func (c Charge) Equal(d Charge) bool {
	return c.Cost == d.Cost && slices.Equal(c.Units, d.Units)
}

// With returns a copy of c in which unit has the amount n.
func (c Charge) With(unit string, n int64) Charge {
	c.Units = slices.Clone(c.Units)
	c.addUnit(unit, n-c.Of(unit))
	return c
}

// WithDefaults returns a copy of c that also has those of the units that c lacks,
// in order of name.
func (c Charge) WithDefaults(units map[string]int) Charge {
	all := append(make([]Unit, 0, len(c.Units)+len(units)), c.Units...)
	for name, n := range units {
		if name != "" && !slices.ContainsFunc(c.Units, func(u Unit) bool { return u.Name == name }) {
			all = append(all, Unit{name, int64(n)})
		}
	}
	slices.SortFunc(all, func(a, b Unit) int { return strings.Compare(a.Name, b.Name) })
	return Charge{c.Cost, all}
}

// Add adds sign×d to c. It writes to c.Units, which must not be shared.
func (c *Charge) Add(d Charge, sign int64) {
	c.Cost += d.Cost * sign
	for _, u := range d.Units {
		c.addUnit(u.Name, u.N*sign)
	}
}

// Scale multiplies c by f, rounding towards zero. Like Add it writes to c.Units.
func (c *Charge) Scale(f float64) {
	c.Cost = int64(float64(c.Cost) * f)
	for i := range c.Units {
		c.Units[i].N = int64(float64(c.Units[i].N) * f)
	}
}

// Negated returns the refund of c.
func (c Charge) Negated() (refund Charge) {
	refund.Add(c, -1)
	return refund
}

// Reset empties c and keeps its storage.
func (c *Charge) Reset() { c.Cost, c.Units = 0, c.Units[:0] }

func (c *Charge) addUnit(name string, n int64) {
	if name == "" {
		c.Cost += n
		return
	}
	for i := range c.Units {
		if c.Units[i].Name == name {
			c.Units[i].N += n
			return
		}
	}
	c.Units = append(c.Units, Unit{name, n})
}

// Debts returns c without its negative amounts.
func (c Charge) Debts() Charge {
	return Charge{Cost: max(c.Cost, 0), Units: slices.DeleteFunc(slices.Clone(c.Units), func(u Unit) bool { return u.N < 0 })}
}
