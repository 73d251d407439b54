package meter

import (
	"errors"
	"fmt"
	"slices"
	"time"
)

// Kind says how a Rule counts.
type Kind uint8

// The kinds of Rule. Daily and Monthly are the caps.
const (
	Leaky Kind = iota
	Token
	Window
	Daily
	Monthly
	InFlight
)

func (k Kind) String() string {
	return [...]string{"Leaky", "Token", "Window", "Daily", "Monthly", "InFlight"}[k]
}

// A Rule is one bound on calls or units.
type Rule struct {
	Kind  Kind
	N     int64
	Per   time.Duration  // rates only
	Burst int64          // Token only
	Loc   *time.Location // caps only
	Unit  string         // empty for calls
}

// IsCap reports whether r counts by the calendar.
func (r Rule) IsCap() bool { return r.Kind == Daily || r.Kind == Monthly }

// IsRate reports whether r allows an amount in each period. A Meter tracks only such rules.
func (r Rule) IsRate() bool { return r.Kind <= Window }

// Rate returns the amount a second that r sustains. It is only for rates.
func (r Rule) Rate() float64 { return float64(r.N) / r.Per.Seconds() }

// Most returns the largest amount that one call may take.
func (r Rule) Most() int64 {
	switch r.Kind {
	case Leaky, InFlight:
		return MaxAmount
	case Token:
		return r.Burst
	default:
		return r.N
	}
}

func (r Rule) validate() error {
	switch {
	case r.N <= 0:
		return fmt.Errorf("n is %d; make it at least 1, or leave the limit out to have none", r.N)
	case r.IsCap() && r.Loc == nil:
		return errors.New("the location is nil; give the provider's time zone, such as time.UTC")
	case r.Kind == InFlight && r.Unit != "":
		return fmt.Errorf("it counts calls, and cannot count %q; call Of on the other limits alone", r.Unit)
	case r.IsRate() && r.Per <= 0:
		return fmt.Errorf("the period is %v; make it positive, such as time.Second", r.Per)
	case r.Kind == Token && r.Burst <= 0:
		return fmt.Errorf("the burst is %d; make it at least 1", r.Burst)
	}
	return nil
}

// A Limit is an immutable list of rules that all apply at once.
type Limit struct {
	rules []Rule
	// Adds marks a key's limit that applies as well as its host's, and not in its place.
	Adds bool
}

// NewLimit returns the Limit made of rules, which it keeps.
func NewLimit(rules ...Rule) Limit { return Limit{rules: rules} }

// With returns l and the given rules at once. Of two rules that count the same thing
// over the same period, it keeps the tighter.
func (l Limit) With(more ...Rule) Limit {
	rules := slices.Clone(l.rules)
	for _, rule := range more {
		i := slices.IndexFunc(rules, func(r Rule) bool {
			return r.Kind == rule.Kind && r.Unit == rule.Unit && r.Per == rule.Per && r.Loc.String() == rule.Loc.String()
		})
		if i < 0 {
			rules = append(rules, rule)
			continue
		}
		rules[i].N, rules[i].Burst = min(rules[i].N, rule.N), min(rules[i].Burst, rule.Burst)
	}
	return NewLimit(rules...)
}

// WithCapsOf returns l with other's caps on the units on which l has no cap.
func (l Limit) WithCapsOf(other Limit) Limit {
	rules := slices.Clip(l.rules)
	for _, rule := range other.rules {
		isReplaced := slices.ContainsFunc(l.rules, func(r Rule) bool { return r.IsCap() && r.Unit == rule.Unit })
		if rule.IsCap() && !isReplaced {
			rules = append(rules, rule)
		}
	}
	return NewLimit(rules...)
}

// Rules returns l's rules. The caller must not change them.
func (l Limit) Rules() []Rule { return l.rules }

// IsZero reports whether l limits nothing.
func (l Limit) IsZero() bool { return len(l.rules) == 0 }

// HasCap reports whether any rule counts by the calendar.
func (l Limit) HasCap() bool { return slices.ContainsFunc(l.rules, Rule.IsCap) }

// Slots returns how many calls l lets be in flight at once, or 0 for any number.
func (l Limit) Slots() (least int64) {
	for i := range l.rules {
		if r := &l.rules[i]; r.Kind == InFlight && (least == 0 || r.N < least) {
			least = r.N
		}
	}
	return least
}

// Validate says what is wrong with l, and how to fix it.
func (l Limit) Validate() error {
	for _, r := range l.rules {
		if err := r.validate(); err != nil {
			return fmt.Errorf("%v: %w", r.Kind, err)
		}
	}
	return nil
}

// Fits reports whether c could ever pass l.
func (l Limit) Fits(c Charge) bool { return l.Misfit(c) == nil }

// Misfit returns the first rule that c could never pass, or nil. The caller must not change it.
func (l Limit) Misfit(c Charge) *Rule {
	for i := range l.rules {
		if r := &l.rules[i]; c.Of(r.Unit) > r.Most() {
			return r
		}
	}
	return nil
}

// Rate returns the calls a second that l sustains, or 0 if it sets no rate.
func (l Limit) Rate() float64 {
	var least float64
	for _, r := range l.rules {
		if r.Unit == "" && r.IsRate() && (least == 0 || r.Rate() < least) {
			least = r.Rate()
		}
	}
	return least
}

// Weight returns how many seconds of allowance c takes, under the rule for which
// that is longest.
func (l Limit) Weight(c Charge) float64 {
	var most float64
	for i := range l.rules {
		if r := &l.rules[i]; r.IsRate() {
			most = max(most, float64(c.Of(r.Unit))*float64(r.Per)/(float64(r.N)*float64(time.Second)))
		}
	}
	return most
}

// Span returns how long the charge own waits behind the charge ahead, if nothing has been spent.
func (l Limit) Span(ahead, own Charge) (span time.Duration) {
	for _, r := range l.rules {
		switch a, n := ahead.Of(r.Unit), own.Of(r.Unit); r.Kind {
		case Leaky:
			span = max(span, Seconds(float64(a)/r.Rate()))
		case Token:
			span = max(span, Seconds(float64(a+n-r.Burst)/r.Rate()))
		case Window:
			span = max(span, times(r.Per, max(0, a+n-1)/r.N))
		default:
		}
	}
	return span
}

// Memory returns how long a call can affect later ones by having used up a window or a
// burst. It is 0 if l has neither.
func (l Limit) Memory() (longest time.Duration) {
	for _, r := range l.rules {
		switch r.Kind {
		case Window:
			longest = max(longest, r.Per)
		case Token:
			longest = max(longest, Seconds(float64(r.Burst)/r.Rate()))
		default:
		}
	}
	return longest
}

// Share returns one process's share of l, when n processes cannot coordinate. The
// share is evenly spaced, since no process knows what the others have saved or spent.
func (l Limit) Share(n int) Limit {
	var share Limit
	for _, r := range l.rules {
		if r.IsRate() {
			share.rules = append(share.rules, Rule{Kind: Leaky, N: r.N, Per: times(r.Per, int64(n)), Unit: r.Unit})
		}
	}
	return share
}

// Boxed holds a Limit out of sight. throttle.Limit embeds it, which lets this module
// reach the rules while users see no field or method for that.
type Boxed struct{ limit Limit }

func (b Boxed) unbox() Limit { return b.limit }
func (b *Boxed) box(l Limit) { b.limit = l }

// Unbox returns the Limit inside a throttle.Limit.
func Unbox[L interface{ unbox() Limit }](l L) Limit { return l.unbox() }

// Box returns l as a throttle.Limit.
func Box[L any, P interface {
	*L
	box(Limit)
}](l Limit) (boxed L) {
	P(&boxed).box(l)
	return boxed
}
