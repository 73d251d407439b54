package statuspage

import (
	"cmp"
	"crypto/sha256"
	_ "embed"
	"encoding/base64"
	"fmt"
	"html/template"
	"slices"
	"strconv"
	"time"
)

// maxBars bounds the allowances that are drawn for a host, unless it is the only one.
const maxBars = 8

var (
	//go:embed page.html
	pageHTML string
	//go:embed page.css
	pageCSS string

	page = template.Must(template.New("page").Funcs(template.FuncMap{
		"css":    func() template.CSS { return template.CSS(pageCSS) },
		"number": number,
		"span":   span,
		"until":  func(t time.Time) seconds { return secondsOf(time.Until(t)) },
		"rate":   func(r float64) string { return strconv.FormatFloat(significant(r), 'f', -1, 64) },
	}).Parse(pageHTML))

	// securityPolicy has a browser apply the page's own style, and run or fetch nothing.
	securityPolicy = "default-src 'none'; img-src data:; form-action 'self'; base-uri 'none'; frame-ancestors 'self'; style-src " + hashSource(pageCSS)
)

func hashSource(text string) string {
	sum := sha256.Sum256([]byte(text))
	return "'sha256-" + base64.StdEncoding.EncodeToString(sum[:]) + "'"
}

// bars is the allowances to draw for a host, and the number left out.
type bars struct {
	Drawn []allowance
	More  int
}

// Bars returns a host's bars. If they are too many, it keeps the most worrying.
func (r *report) Bars(h host) bars {
	if len(h.Allowances) <= maxBars || len(r.Hosts) == 1 || h.Host == r.Filter {
		return bars{Drawn: h.Allowances}
	}
	worst := slices.SortedStableFunc(slices.Values(h.Allowances), func(a, b allowance) int {
		return cmp.Or(cmp.Compare(concern(b), concern(a)), cmp.Compare(b.Spent, a.Spent))
	})
	return bars{worst[:maxBars], len(worst) - maxBars}
}

// concern ranks a budget that is running out above a rate that is all in use.
func concern(a allowance) int {
	return slices.Index([]string{stateOK, stateWaiting, stateLow, stateStopped}, a.State())
}

// number writes a count, which is not negative, with commas between its thousands.
func number(n any) string {
	digits := fmt.Sprint(n)
	for i := len(digits) - 3; i > 0; i -= 3 {
		digits = digits[:i] + "," + digits[i:]
	}
	return digits
}

// significant rounds x to three figures.
func significant(x float64) float64 {
	rounded, _ := strconv.ParseFloat(strconv.FormatFloat(x, 'g', 3, 64), 64) // it reads what FormatFloat wrote
	return rounded
}

// span writes a length of time in its one or two largest units.
func span(s seconds) string {
	const minute, hour, day = 60, 60 * 60, 24 * 60 * 60
	whole := int64(s + 0.5)
	two := func(large, small int64, largeName, smallName string) string {
		if rest := whole % large / small; rest > 0 {
			return fmt.Sprintf("%s %s %d %s", number(whole/large), largeName, rest, smallName)
		}
		return fmt.Sprintf("%s %s", number(whole/large), largeName)
	}
	switch {
	case s <= 0:
		return "0 s"
	case s < 0.9995:
		return fmt.Sprintf("%.0f ms", max(1, 1000*s))
	case s < 9.95:
		return fmt.Sprintf("%.1f s", s)
	case whole < minute:
		return fmt.Sprintf("%d s", whole)
	case whole < hour:
		return two(minute, 1, "min", "s")
	case whole < day:
		return two(hour, minute, "h", "min")
	}
	return two(day, hour, "d", "h")
}
