package storetest

import (
	"fmt"
	"strings"
	"time"

	"github.com/sluice/sluice/throttle"
)

func note(name, value string, life time.Duration) []throttle.Note {
	return []throttle.Note{{Name: name, Value: value, Life: life}}
}

func noteTimelines() []timeline {
	const kept = 256
	var flood []throttle.Note
	var latest []string
	for i := range kept + 10 {
		flood = append(flood, note(fmt.Sprint(i), "on", sec)...)
		latest = append(latest, fmt.Sprint(i, " is on for 1s, since 0s"))
	}
	return []timeline{
		{name: "each other process reads a note once, while it lasts", steps: []step{
			{notes: note("x", "on", 5*sec)},
			{at: sec, who: "b", want: "x is on for 4s, since 1s"},
			{at: sec, who: "b"},
			{at: sec, notes: note("y", "on", 9*sec)},
			{at: 2 * sec, who: "b", want: "y is on for 8s, since 1s"},
			{at: 5 * sec, who: "c", want: "y is on for 5s, since 4s"},
			{at: 5 * sec},
			{at: 10 * sec, who: "d"},
		}},
		{name: "the same value only extends a note, and another replaces it", steps: []step{
			{notes: note("x", "on", 5*sec)},
			{who: "b", notes: note("x", "on", 2*sec), want: "x is on for 5s, since 0s"},
			{},
			{who: "b", notes: note("x", "on", 7*sec)},
			{want: "x is on for 7s, since 0s"},
			{notes: note("x", "off", sec)},
			{who: "b", want: "x is off for 1s, since 0s"},
			{at: sec, who: "c"},
		}},
		{name: "a clock that is set back hides no note, and lengthens none", steps: []step{
			{notes: note("x", "on", sec)},
			{at: -hour, who: "b", want: "x is on for 1s, since 0s"},
			{at: -hour, notes: note("y", "on", sec)},
			{at: -hour, who: "b", want: "y is on for 1s, since 0s"},
		}},
		{name: "only the latest notes are kept", steps: []step{
			{notes: flood},
			{who: "b", want: strings.Join(latest[10:], "; ")},
		}},
	}
}
