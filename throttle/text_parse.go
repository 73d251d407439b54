package throttle

import (
	"errors"
	"fmt"
	"math/big"
	"slices"
	"strconv"
	"strings"
	"time"
	"unicode"

	"github.com/sluice/sluice/internal/human"
	"github.com/sluice/sluice/internal/meter"
)

func parseRules(text string) ([]meter.Rule, error) {
	text = strings.TrimSpace(text)
	switch {
	case text == "":
		return nil, errors.New(`it is blank; write a rate such as "10/s", or "none" for no limit`)
	case strings.EqualFold(text, noLimit):
		return nil, nil
	}
	s := &scanner{rest: text}
	var rules []meter.Rule
	for {
		rules = append(rules, s.rule())
		if s.err != nil || s.rest == "" {
			return rules, s.err
		}
		hasComma := s.accept(",", ";")
		hasAnd := s.accept("and")
		if !hasComma && !hasAnd {
			s.expected("a comma or the end")
		}
	}
}

// A scanner reads the text of a Limit. Once err is set, the values that its methods
// return must be ignored.
type scanner struct {
	rest string // never starts with a space
	err  error
}

func (s *scanner) rule() meter.Rule {
	r, named := s.kind()
	n := s.number(`a positive count, as in "10/s", "token 10/s burst 50", "window 1000/h" or "daily 500 UTC"`)
	// Any other noun is refused: a misspelt one would name a unit that no call
	// spends, and so limit nothing.
	s.accept("requests", "request", "reqs", "req", "r", "calls", "call")
	if !named && s.acceptInFlight() {
		return meter.Rule{Kind: meter.InFlight, N: s.whole(n)}
	}
	if r.IsCap() {
		r.Unit, r.Loc = s.unit(), s.zone()
	} else {
		r.Per, r.Unit = s.period(), s.unit()
		s.burst(&r, named)
	}
	if r.Unit == "" {
		r.Unit = s.unit()
	}
	if !n.IsInt() && (r.Kind == meter.Leaky || r.Kind == meter.Token) {
		// For these kinds only the rate matters, so 2.5/s can be written as 5/2s.
		per := new(big.Int).Mul(n.Denom(), big.NewInt(int64(r.Per)))
		if !per.IsInt64() {
			s.fail(errors.New("the count has too many decimals"))
		}
		r.Per, n = time.Duration(per.Int64()), new(big.Rat).SetInt(n.Num())
	}
	r.N = s.whole(n)
	return r
}

// kind starts a rule, and reports whether the text names its kind.
func (s *scanner) kind() (r meter.Rule, named bool) {
	for kind := meter.Leaky; kind <= meter.Monthly; kind++ {
		if s.accept(strings.ToLower(kind.String())) {
			s.accept("bucket")
			s.accept(":")
			return meter.Rule{Kind: kind}, true
		}
	}
	return meter.Rule{Kind: meter.Leaky}, false
}

// acceptInFlight consumes "in flight", and reports whether that came next. A period can start with "in" too.
func (s *scanner) acceptInFlight() bool {
	before := s.rest
	if s.accept("in") {
		s.accept("-", "_")
		if s.accept("flight") {
			return true
		}
	}
	s.rest = before
	return s.accept("inflight")
}

func (s *scanner) period() time.Duration {
	switch {
	case s.accept("rps", "qps"):
		return time.Second
	case s.accept("rpm", "qpm"):
		return time.Minute
	case !s.accept("/", "per", "a", "an", "every", "each", "in"):
		s.expected(`a period, as in "10/s", "600 per minute" or, to count a unit, "9000/min of tokens"`)
	case s.accept("month", "mo"):
		s.fail(errors.New(`months differ in length; write a cap, as in "monthly 1000 UTC"`))
	}
	if word, rest := human.CutWord(s.rest); word != "" {
		if human.Unit(word) == 0 {
			s.expected("a unit of time: ms, s, min, h or day")
		}
		s.advance(rest)
		return human.Unit(word)
	}
	per, rest, err := human.CutDuration(s.rest)
	s.fail(err)
	if per == 0 {
		s.fail(errors.New("the period is zero; make it positive"))
	}
	s.advance(rest)
	return per
}

// burst reads a token bucket's burst. A rate that has a burst is a token bucket, even
// without the word "token".
func (s *scanner) burst(r *meter.Rule, named bool) {
	before := s.rest
	s.accept(",")
	s.accept("with")
	switch {
	case !s.accept("burst"):
		s.rest = before
		if r.Kind == meter.Token {
			s.expected(`a burst, as in "token 10/s burst 50"`)
		}
	case named && r.Kind != meter.Token:
		s.fail(errors.New(`only a token bucket has a burst, as in "token 10/s burst 50"`))
	default:
		s.accept("=", ":", "of")
		r.Kind, r.Burst = meter.Token, s.whole(s.number("a positive burst"))
	}
}

// unit reads "of tokens", if that comes next.
func (s *scanner) unit() string {
	if !s.accept("of") {
		return ""
	}
	if quoted, err := strconv.QuotedPrefix(s.rest); err == nil && quoted[0] == '"' && len(quoted) > 2 {
		s.advance(s.rest[len(quoted):])
		name, _ := strconv.Unquote(quoted)
		return name
	}
	name := s.name()
	if name == "" || !isPlainUnit(name) {
		s.fail(errors.New(`a unit's name must match the program's exactly; write it in lower case, as in "of tokens", or else in double quotes`))
	}
	return name
}

func (s *scanner) zone() *time.Location {
	s.accept("in")
	name := s.name()
	if name == "" {
		s.expected(`the provider's time zone, as in "daily 1000 UTC"`)
	}
	loc, err := loadZone(name)
	if err != nil {
		s.fail(fmt.Errorf(`write the time zone like "UTC", "UTC+05:30" or "America/New_York": %w`, err))
	}
	return loc
}

func loadZone(name string) (*time.Location, error) {
	if offset, ok := strings.CutPrefix(strings.ToUpper(name), "UTC"); ok {
		return fixedZone(offset)
	}
	loc, err := time.LoadLocation(name)
	if err == nil {
		return loc, nil
	}
	// Zone names are case-sensitive. Try again with only the first letter of each word
	// in capitals, which is how nearly all are spelt.
	last := '/'
	return time.LoadLocation(strings.Map(func(r rune) rune {
		inWord := unicode.IsLetter(last)
		last = r
		if inWord {
			return unicode.ToLower(r)
		}
		return unicode.ToUpper(r)
	}, name))
}

func fixedZone(offset string) (*time.Location, error) {
	if offset == "" {
		return time.UTC, nil
	}
	for _, layout := range []string{"15", "15:04", "1504", "15:04:05"} {
		clock, err := time.Parse(layout, offset[1:])
		if sign := strings.IndexByte("-+", offset[0]); err == nil && sign >= 0 {
			h, m, sec := clock.Clock()
			return time.FixedZone("UTC"+offset, (2*sign-1)*(h*3600+m*60+sec)), nil
		}
	}
	return nil, fmt.Errorf("%q is not an offset", offset)
}

// name reads up to a space or a separator.
func (s *scanner) name() string {
	end := strings.IndexFunc(s.rest+",", func(r rune) bool { return unicode.IsSpace(r) || r == ',' || r == ';' })
	name := s.rest[:end]
	s.advance(s.rest[end:])
	return name
}

func (s *scanner) number(what string) *big.Rat {
	n, rest, err := human.CutNumber(s.rest)
	s.fail(err)
	if n == nil {
		s.expected(what)
		return new(big.Rat)
	}
	if n.Sign() == 0 {
		s.fail(errors.New(`zero would let nothing through; make it positive, or write "none" for no limit`))
	}
	s.advance(rest)
	return n
}

func (s *scanner) whole(n *big.Rat) int64 {
	i, err := human.Int(n)
	s.fail(err)
	return int64(i)
}

// accept consumes the next word or punctuation character if it is one of the choices,
// which are in lower case, and reports whether it did.
func (s *scanner) accept(choices ...string) bool {
	next, rest := human.CutWord(s.rest)
	if next == "" && rest != "" {
		next, rest = rest[:1], rest[1:]
	}
	found := slices.Contains(choices, next)
	if found {
		s.advance(rest)
	}
	return found
}

func (s *scanner) advance(rest string) { s.rest = strings.TrimSpace(rest) }

func (s *scanner) expected(what string) {
	if s.rest == "" {
		s.fail(fmt.Errorf("at the end, expected %s", what))
	} else {
		s.fail(fmt.Errorf("at %.20q, expected %s", s.rest, what))
	}
}

// fail keeps the first error.
func (s *scanner) fail(err error) {
	if s.err == nil {
		s.err = err
	}
}
