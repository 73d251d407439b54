package scope

import "slices"

// Members is the credentials and the families of endpoints, within one scope, whose calls
// have met some trouble. A guess about the scope has no evidence on the others. Once the
// members are very many, the trouble must be everyone's but for the credentials that have been
// seen to be spared. The zero Members has none.
type Members struct{ who, what, spared []uint64 }

const maxMembers = 128

func (c Call) memberParts(w Width) (who, what uint64) {
	if w.Anyone() {
		who = c.Credential
	}
	if w >= OwnEverything {
		what = c.Family
	}
	return who, what
}

// Add makes a call a member of its scope of width w.
func (m *Members) Add(c Call, w Width) {
	who, what := c.memberParts(w)
	m.AddParts([]uint64{who}, []uint64{what})
}

// Spare notes that a call in its scope of width w has passed.
func (m *Members) Spare(c Call, w Width) {
	if who, _ := c.memberParts(w); w.Anyone() && !hasPart(m.who, who) {
		m.spared = addParts(m.spared, who)
	}
}

// Has reports whether a call is a member of its scope of width w.
func (m *Members) Has(c Call, w Width) bool {
	who, what := c.memberParts(w)
	return hasPart(m.who, who) && hasPart(m.what, what) && !slices.Contains(m.spared, who)
}

// Within returns the members as a scope of width w has them, which is m's own or lies inside it. It shares nothing with m.
func (m *Members) Within(w Width) Members {
	within := Members{who: []uint64{0}, what: []uint64{0}} // see memberParts
	if w.Anyone() {
		within.who, within.spared = slices.Clone(m.who), slices.Clone(m.spared)
	}
	if w >= OwnEverything {
		within.what = slices.Clone(m.what)
	}
	return within
}

// Parts returns the members' credentials and families, which the caller must not change.
func (m *Members) Parts() (who, what []uint64) { return m.who, m.what }

// AddParts adds what Parts returned, perhaps in another process.
func (m *Members) AddParts(who, what []uint64) {
	m.who, m.what = addParts(m.who, who...), addParts(m.what, what...)
	m.spared = slices.DeleteFunc(m.spared, func(other uint64) bool { return slices.Contains(who, other) })
}

func addParts(parts []uint64, more ...uint64) []uint64 {
	for _, part := range more {
		if !hasPart(parts, part) {
			parts = append(parts, part)
		}
	}
	return parts
}

func hasPart(parts []uint64, part uint64) bool {
	return len(parts) >= maxMembers || slices.Contains(parts, part)
}
