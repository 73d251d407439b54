package benchmarks

import (
	"fmt"
	"html"
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

const chartPath = "../docs/comparison.svg"

// A panel draws one row of one scenario.
type panel struct{ scenario, row, title string }

var panels = []panel{
	{"job-headers", "httprate: used", "Nothing configured: a batch against a real limiter"},
	{"job-headers", "httprate: calls that failed", "The same batch, of 3,000 calls"},
	{"overload-deadline", "Allowance answered in time", "Three times the rate arrives, with 1 s deadlines"},
	{"retry-ban", "Calls sent into the ban", "The provider bans for 6 s, with Retry-After"},
	{"retry-charge", "Charges for one POST", "The provider charges, then answers 5xx"},
	{"speed-everyday", "GET, one caller", "The cost of a call inside its limit"},
}

// The chart's geometry, in pixels.
const (
	margin      = 24
	panelWidth  = 440
	panelHeight = 160
	labelWidth  = 190
	barWidth    = 160
	barPitch    = 23
)

// saveChart draws the chart if this run measured all of it.
func saveChart(t *testing.T, tables map[string]*table) {
	t.Helper()
	for _, p := range panels {
		if tables[p.scenario] == nil {
			return
		}
	}
	require.NoError(t, os.WriteFile(chartPath, []byte(drawChart(t, panels, tables)), 0o644))
	fmt.Println("Drew docs/comparison.svg.")
}

func drawChart(t *testing.T, panels []panel, tables map[string]*table) string {
	t.Helper()
	var b strings.Builder
	width, height := 2*margin+2*panelWidth, 2*margin+(len(panels)+1)/2*panelHeight
	fmt.Fprintf(&b, `<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 %[1]d %[2]d" width="%[1]d" height="%[2]d" role="img" font-family="Helvetica, Arial, sans-serif" font-size="12" fill="#1f2328">
<title>Sluice beside its peers</title>
<rect width="100%%" height="100%%" rx="6" fill="#fff"/>
`, width, height)
	for i, p := range panels {
		tab := tables[p.scenario]
		r := tab.find(p.row)
		require.NotNil(t, r, "%s has no row %q", p.scenario, p.row)
		fmt.Fprintf(&b, `<g transform="translate(%d %d)">`+"\n", margin+i%2*panelWidth, margin+i/2*panelHeight)
		drawPanel(&b, p.title, r, tab.columns())
		b.WriteString("</g>\n")
	}
	fmt.Fprintf(&b, `<text x="%d" y="%d" fill="#59636e">Each bar is that library's worst result in the scenario's sweep. Drawn by make bench.</text>
</svg>
`, margin, height-margin+6)
	return b.String()
}

func drawPanel(b *strings.Builder, title string, r *row, columns []string) {
	better := "lower"
	if r.goal.sign > 0 {
		better = "higher"
	}
	fmt.Fprintf(b, `<text y="12" font-size="14" font-weight="bold">%s</text>
<text y="30" fill="#59636e">%s; %s is better</text>
`, html.EscapeString(title), html.EscapeString(r.name), better)

	longest := 1e-12 // Not zero, since it divides.
	for _, who := range columns {
		longest = max(longest, r.of(who)[0].value)
	}
	for i, who := range columns {
		colour, weight := "#afb8c1", "normal"
		if who == sluice {
			colour, weight = "#0969da", "bold"
		}
		value := r.of(who)[0].value
		length := max(barWidth*value/longest, 1)
		fmt.Fprintf(b, `<g transform="translate(0 %d)" font-weight="%s"><text y="12">%s</text><rect x="%d" width="%.1f" height="16" fill="%s"/><text x="%.1f" y="12">%s</text></g>`+"\n",
			42+i*barPitch, weight, html.EscapeString(who), labelWidth, length, colour, labelWidth+length+6, r.unit(value))
	}
}
