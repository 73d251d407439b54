package main

import (
	"fmt"
	"io"
	"strings"
	"text/tabwriter"
	"time"
)

const (
	interval     = 500 * time.Millisecond
	callsPerMark = 2
)

// drawArrivals draws a bar for each interval.
func drawArrivals(out io.Writer, r result) {
	type bar struct{ accepted, throttled int }
	bars := make([]bar, r.waits[len(r.waits)-1]/interval+1)
	for _, a := range r.arrivals {
		if b := &bars[a.Time.Sub(r.start)/interval]; a.Throttled {
			b.throttled++
		} else {
			b.accepted++
		}
	}

	marks := func(mark string, calls int) string { return strings.Repeat(mark, (calls+callsPerMark-1)/callsPerMark) }
	fmt.Fprintf(out, "\n%s: arrivals in each %v (█ accepted, ░ 429)\n", r.name, interval)
	for i, b := range bars {
		fmt.Fprintf(out, "  %.1fs %3d %s%s\n", (time.Duration(i) * interval).Seconds(),
			b.accepted+b.throttled, marks("█", b.accepted), marks("░", b.throttled))
	}
}

func printCounts(out io.Writer, without, with result) error {
	table := tabwriter.NewWriter(out, 0, 0, 3, ' ', 0)
	row := func(label string, figure func(result) any) {
		fmt.Fprintf(table, "%s\t%v\t%v\n", label, figure(without), figure(with))
	}
	ended := func(label string, o outcome) {
		row(fmt.Sprintf("%s (%s)", label, o), func(r result) any { return r.outcomes[o] })
	}
	waited := func(label string, rank int) {
		row(label, func(r result) any { return r.waits[rank].Round(10 * time.Millisecond) })
	}

	fmt.Fprintln(out)
	row("", func(r result) any { return r.name })
	row("429s from the provider", func(r result) any { return r.throttled() })
	row("Duplicate charges", func(r result) any { return r.duplicates })
	ended("Succeeded", succeeded)
	ended("Refused at once, never sent", refused)
	ended("Gave up on a 429", gaveUp)
	ended("Got a 502, to be reconciled", unknown)
	waited("Median wait for an outcome", (charges+searches)/2)
	waited("Longest wait", charges+searches-1)
	return table.Flush()
}
