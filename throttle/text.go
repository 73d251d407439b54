package throttle

import (
	"fmt"
	"strconv"
	"strings"
	"time"

	"github.com/sluice/sluice/internal/meter"
)

// noLimit is the text of the zero Limit. It is not the empty string, so that an
// unset variable or a blank setting never lifts a limit.
const noLimit = "none"

// String returns l in the form that [Limit.UnmarshalText] reads.
func (l Limit) String() string {
	var texts []string
	for _, r := range meter.Unbox(l).Rules() {
		texts = append(texts, ruleText(r))
	}
	if texts == nil {
		return noLimit
	}
	return strings.Join(texts, ", ")
}

// MarshalText implements [encoding.TextMarshaler]. It fails if the text could
// not be read back: l was made with a bad argument, or with a time zone that
// [time.LoadLocation] does not know.
func (l Limit) MarshalText() ([]byte, error) {
	if err := meter.Unbox(l).Validate(); err != nil {
		return nil, fmt.Errorf("limit %q: %w", l, err)
	}
	text := []byte(l.String())
	if err := new(Limit).UnmarshalText(text); err != nil {
		return nil, err
	}
	return text, nil
}

// UnmarshalText implements [encoding.TextUnmarshaler], so a Limit can come from
// [flag.TextVar], JSON or an environment variable. It reads these forms:
//
//	leaky 25/s                       Leaky(25, time.Second), as is a bare 25/s
//	token 10/s burst 50              Token(10, time.Second, 50)
//	window 100/10s                   Window(100, 10*time.Second)
//	daily 1000 UTC                   Daily(1000, time.UTC)
//	monthly 5000 Europe/Paris        Monthly(5000, paris)
//	50 in flight                     InFlight(50)
//	window 90000/min of tokens       Window(90000, time.Minute).Of("tokens")
//	leaky 5/s, window 1000/h         All of those
//	none                             the zero Limit
//
// Letter case and spacing do not matter, and "600 per minute", "1,000 requests an hour"
// and "0.5/s" work. A unit's name must match the program's exactly, so one that
// has capitals or spaces goes in double quotes. Blank text and a count of zero
// are errors. On an error l is left as it was.
func (l *Limit) UnmarshalText(text []byte) error {
	rules, err := parseRules(string(text))
	if err != nil {
		return fmt.Errorf("limit %.80q: %w", text, err)
	}
	*l = limitOf(rules...)
	return nil
}

func ruleText(r meter.Rule) string {
	text := fmt.Sprintf("%s %d", strings.ToLower(r.Kind.String()), r.N)
	switch {
	case r.Kind == meter.InFlight:
		text = fmt.Sprintf("%d in flight", r.N)
	case r.IsCap():
		text += " " + zoneText(r.Loc)
	default:
		text += "/" + periodText(r.Per)
	}
	if r.Kind == meter.Token {
		text += fmt.Sprintf(" burst %d", r.Burst)
	}
	switch {
	case r.Unit == "":
		return text
	case isPlainUnit(r.Unit):
		return text + " of " + r.Unit
	}
	return text + " of " + strconv.Quote(r.Unit)
}

func isPlainUnit(name string) bool {
	return strings.Trim(name, "abcdefghijklmnopqrstuvwxyz0123456789_-.") == ""
}

// periodText writes d in the largest unit that divides it.
func periodText(d time.Duration) string {
	for _, unit := range []struct {
		name   string
		length time.Duration
	}{{"h", time.Hour}, {"min", time.Minute}, {"s", time.Second}, {"ms", time.Millisecond}, {"us", time.Microsecond}} {
		switch {
		case d == unit.length:
			return unit.name
		case d%unit.length == 0:
			return fmt.Sprintf("%d%s", d/unit.length, unit.name)
		}
	}
	return fmt.Sprintf("%dns", d)
}

// zoneText names loc. A zone that never changes is written as its offset, since
// the name given to [time.FixedZone] can be anything.
func zoneText(loc *time.Location) string {
	if loc == nil {
		return "<nil>"
	}
	at := time.Unix(0, 0).In(loc)
	if start, end := at.ZoneBounds(); loc == time.Local || !start.IsZero() || !end.IsZero() {
		return loc.String()
	}
	_, offset := at.Zone()
	if offset == 0 {
		return "UTC"
	}
	sign := '+'
	if offset < 0 {
		sign, offset = '-', -offset
	}
	text := fmt.Sprintf("UTC%c%02d:%02d:%02d", sign, offset/3600, offset/60%60, offset%60)
	return strings.TrimSuffix(text, ":00")
}
