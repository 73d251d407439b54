package benchmarks

import (
	"flag"
	"fmt"
	"maps"
	"regexp"
	"runtime"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

var (
	picked = flag.String("scenarios", "", "run the scenarios whose names match this regular expression")
	alone  = flag.Bool("alone", false, "leave the peers out of the scenarios in virtual time")
)

// A scenario fills one table of the report. Each registers itself from its own file.
type scenario struct {
	title string
	run   func(*testing.T, *table)
}

var scenarios = map[string]scenario{}

// register adds a scenario. Tables are printed in the order of their names.
func register(name, title string, run func(*testing.T, *table)) {
	if _, taken := scenarios[name]; taken {
		panic("two scenarios are named " + name)
	}
	scenarios[name] = scenario{title, run}
}

// TestReport prints the report. It fails if a scenario cannot be measured. A
// missed target is a result, so it is marked in its table and listed at the end.
func TestReport(t *testing.T) {
	if *picked == "" {
		t.Skip("the scenarios run under `make bench`")
	}
	pattern, err := regexp.Compile(*picked)
	require.NoError(t, err, "-scenarios")
	all := slices.Sorted(maps.Keys(scenarios))
	names := slices.DeleteFunc(slices.Clone(all), func(name string) bool { return !pattern.MatchString(name) })
	require.NotEmpty(t, names, "no scenario matches %q; there are %s", *picked, strings.Join(all, ", "))

	fmt.Printf("%s, %s/%s, %d cores. Each figure is the worst of its sweep, with the best in brackets.\n\n",
		runtime.Version(), runtime.GOOS, runtime.GOARCH, runtime.GOMAXPROCS(0))
	tables, misses := map[string]*table{}, []string{}
	for _, name := range names {
		t.Run(name, func(t *testing.T) {
			tab := &table{sweep: sweep{alone: *alone}}
			scenarios[name].run(t, tab)
			fmt.Printf("### %s (`%s`)\n\n%s\n", scenarios[name].title, name, tab.markdown())
			tables[name] = tab
			for _, miss := range tab.misses() {
				misses = append(misses, fmt.Sprintf("- `%s`: %s\n", name, miss))
			}
		})
	}
	fmt.Printf("Targets missed: %d\n%s\n", len(misses), strings.Join(misses, ""))
	if !*alone {
		saveChart(t, tables)
	}
}
