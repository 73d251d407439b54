package main

import (
	"fmt"
	"io"
	"slices"
	"strings"
	"text/tabwriter"
	"time"
)

const callsPerMark = 3

// draw shows a bar for the calls that reached the provider in each second, and a mark for each order.
func draw(out io.Writer, r result) {
	type bar struct{ accepted, throttled int }
	bars := make([]bar, r.took/time.Second+1)
	for _, a := range r.arrivals {
		b := &bars[a.Time.Sub(r.start)/time.Second]
		if a.Throttled {
			b.throttled++
		} else {
			b.accepted++
		}
	}

	marks := func(mark string, calls int) string { return strings.Repeat(mark, (calls+callsPerMark-1)/callsPerMark) }
	for second, b := range bars {
		fmt.Fprintf(out, "  %d s     %s%s\n", second, marks("█", b.accepted), marks("░", b.throttled))
	}
	fmt.Fprint(out, "  orders  ")
	for _, f := range slices.Sorted(slices.Values(r.fates)) {
		fmt.Fprint(out, f)
	}
	fmt.Fprint(out, "\n\n")
}

// printCounts explains the marks, and ends with the difference that matters most.
func printCounts(out io.Writer, without, with result) error {
	table := tabwriter.NewWriter(out, 0, 0, 3, ' ', 0)
	row := func(label string, figure func(result) any) {
		fmt.Fprintf(table, "%s\t%v\t%v\n", label, figure(without), figure(with))
	}
	orders := func(f fate, label string) {
		row(string(f)+" "+label, func(r result) any { return count(r.fates, f) })
	}

	fmt.Fprintln(table, "\tWithout\tWith Sluice")
	orders(chargedOnce, "Orders charged once")
	orders(chargedTwice, "Orders charged TWICE")
	orders(lost, "Orders lost after seconds of retries")
	orders(turnedAway, "Orders refused at once, never sent")
	row("  502s left for the caller to look up", func(r result) any { return count(r.orders, unknown) })
	row("  Searches that failed", func(r result) any { return searches - count(r.searches, succeeded) })
	row("█ Calls that the provider accepted", func(r result) any { return len(r.arrivals) - r.throttled() })
	row("░ Calls that got a 429", func(r result) any { return r.throttled() })
	row("  Time until the last call ended", func(r result) any { return r.took.Round(100 * time.Millisecond) })

	fmt.Fprintf(table, "\nWithout Sluice, %d customers paid once and %d paid twice.\n", count(without.fates, chargedOnce), count(without.fates, chargedTwice))
	fmt.Fprintf(table, "With Sluice, %d paid once and %d paid twice.\n", count(with.fates, chargedOnce), count(with.fates, chargedTwice))
	return table.Flush()
}
