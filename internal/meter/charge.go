package meter

import "slices"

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

// Add adds d, times scale, to c. Amounts round towards zero. It writes to
// c.Units, which must not be shared.
func (c *Charge) Add(d Charge, scale float64) {
	c.Cost += int64(float64(d.Cost) * scale)
	for _, u := range d.Units {
		c.addUnit(u.Name, int64(float64(u.N)*scale))
	}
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
