package throttle_test

import (
	"encoding/json"
	"flag"
	"math"
	"strings"
	"testing"
	"time"
	_ "time/tzdata" // The zones named here must exist on any machine.

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/sluice/sluice/internal/meter"
	"github.com/sluice/sluice/throttle"
)

// spellings maps the text that a Limit prints to other ways of typing it.
var spellings = map[string][]string{
	"none":           {" NONE\r\n"},
	"leaky 25/s":     {"25/s", "25 / S", "Leaky25/sec", "25 per second", "25 rps", "25r/s", "25 req/s", "leaky bucket: 25/1s", "025/s", "25.0/s", "\t25\u00a0/\u00a0s\r\n"},
	"leaky 600/min":  {"600 per minute", "600/m", "600/M", "600 RPM", "600 calls a minute", "600/60s"},
	"leaky 100/10s":  {"100/10s", "100 per 10 seconds", "100 every 10 s", "100 requests in 10secs"},
	"leaky 1000/h":   {"1,000/h", "1_000/hr", "1k/hour", "1,000 requests an hour"},
	"leaky 1000/24h": {"1000/day", "1000 per 1 d"},
	"leaky 5/90s":    {"5/1m30s", "5/1.5min", "5 per 1 min 30 s"},
	"leaky 1/2s":     {"0.5/s", ".5/s", "0.500/s"},
	"leaky 5/2s":     {"2.5/s"},
	"leaky 3/1500us": {"3/1.5ms", "3/1500µs"},
	"token 10/s burst 50": {
		"TOKEN 10/S BURST 50", "token bucket 10/s, burst 50", "10/s burst 50", "10r/s burst=50", "10 per second with burst of 50",
	},
	"window 90000/min of tokens":            {"Window 90k per minute OF tokens", `window 90,000/min of "tokens"`},
	"token 10/s burst 50 of tokens":         {"token 10/s of tokens burst 50"},
	`leaky 1/s of "US, cents"`:              {`1/s of "US, cents"`},
	"daily 1000 UTC":                        {"DAILY 1,000 utc", "daily 1000 calls in UTC", "daily 1000 Etc/UTC", "daily 1000 UTC+0"},
	"daily 1 UTC-08:00":                     {"daily 1 utc-8", "daily 1 UTC-0800", "daily 1 Etc/GMT+8"},
	"daily 1 UTC+05:30":                     {"daily 1 UTC+5:30"},
	"daily 1 Local":                         {"daily 1 local"},
	"monthly 5 America/New_York of cents":   {"monthly 5 of cents in america/new_york", "MONTHLY 5 AMERICA/NEW_YORK OF cents"},
	"token 10/s burst 50, window 1000/h":    {"token 10/s burst 50;window 1000/h", "10/s burst 50 and window 1,000/h", "10/s burst 50, and window 1k/h"},
	"50 in flight":                          {"50 In Flight", "50 in-flight", "50 inflight", "50 requests in flight"},
	"leaky 10/s, 5 in flight":               {"10/s and 5 in flight"},
	"leaky 10/s, leaky 100/min":             {"10/s,100/m"},
	"daily 1 Europe/Isle_of_Man, leaky 1/s": {"daily 1 Europe/Isle_of_Man,1/s"},
}

func parse(t require.TestingT, text string) throttle.Limit {
	var l throttle.Limit
	require.NoError(t, l.UnmarshalText([]byte(text)))
	return l
}

func TestLimitsAsPeopleTypeThem(t *testing.T) {
	for want, others := range spellings {
		for _, text := range append(others, want) {
			assert.Equal(t, want, parse(t, text).String(), text)
		}
	}
}

func TestTextMeansWhatTheFunctionsDo(t *testing.T) {
	for text, want := range map[string]throttle.Limit{
		"none":                       {},
		"50 in flight":               throttle.InFlight(50),
		"100/10s":                    throttle.Leaky(100, 10*time.Second),
		"token 10/s burst 50":        throttle.Token(10, time.Second, 50),
		"window 9/min of tokens":     throttle.Window(9, time.Minute).Of("tokens"),
		"daily 7 UTC, monthly 9 UTC": throttle.All(throttle.Daily(7, time.UTC), throttle.Monthly(9, time.UTC)),
	} {
		assert.Equal(t, want, parse(t, text), text)
	}
}

var badLimits = map[string]string{
	"0 in flight":             "zero would let nothing through",
	"2.5 in flight":           "whole",
	"5 in flight of tokens":   "expected a comma",
	"":                        "it is blank",
	" \r\n":                   "it is blank",
	"0/s":                     "zero would let nothing through",
	"token 5/s burst 0":       "zero would let nothing through",
	"5/0s":                    "the period is zero",
	"-5/s":                    "expected a positive count",
	"5/-1s":                   "expected a positive duration",
	"unlimited":               "expected a positive count",
	"leeky 5/s":               `at "leeky 5/s", expected a positive count`,
	"none, 5/s":               "expected a positive count",
	"5/s,":                    "at the end, expected a positive count",
	"100":                     "at the end, expected a period",
	"100/10":                  "the duration has no unit",
	"100/":                    "expected a positive duration",
	"100/fortnight":           "expected a unit of time",
	"100/2 secnds":            `"secnds" is not a unit of time`,
	"100/month":               "monthly 1000 UTC",
	"100 reqests/min":         "expected a period",
	"9000 tokens/min":         "9000/min of tokens",
	"1.000/h":                 "thousands or a fraction",
	"2,5/s":                   "expected a period",
	"1 000/h":                 "expected a period",
	"1e3/s":                   "expected a period",
	"5/s 6/min":               "expected a comma or the end",
	"5/s brust 9":             "expected a comma or the end",
	"token 5/s":               "expected a burst",
	"token 5/s burst 1.5":     "must be whole",
	"leaky 5/s burst 9":       "only a token bucket",
	"window 2.5/s":            "must be whole",
	"99999999999999999999/s":  "too large",
	"1/9999999h":              "too long",
	"1/0.5ns":                 "finer than a nanosecond",
	"0.00000000001/h":         "too many decimals",
	"5/s of":                  "a unit's name",
	`5/s of ""`:               "a unit's name",
	"5/s of Tokens":           "a unit's name",
	`5/s of "tokens`:          "a unit's name",
	"daily 5":                 "expected the provider's time zone",
	"daily 5 Mars/Olympus":    "unknown time zone",
	"daily 5 UTC+99":          "not an offset",
	"daily 5 UTC5":            "not an offset",
	strings.Repeat("9", 1000): "too long",
}

func TestBadTextNamesTheCauseAndChangesNothing(t *testing.T) {
	before := throttle.Leaky(1, time.Second)
	for text, cause := range badLimits {
		l := before
		assert.ErrorContains(t, l.UnmarshalText([]byte(text)), cause, text)
		assert.Equal(t, before, l, text)
	}
}

func TestBadLimitPrintsButDoesNotMarshal(t *testing.T) {
	for want, l := range map[string]throttle.Limit{
		"leaky 0/s":            throttle.Leaky(0, time.Second),
		"window 1/-5s":         throttle.Window(1, -5*time.Second),
		"token 1/s burst -1":   throttle.Token(1, time.Second, -1),
		"daily 1 <nil>":        throttle.Daily(1, nil),
		"monthly 1 UTC+100:00": throttle.Monthly(1, time.FixedZone("", 100*3600)),
	} {
		assert.Equal(t, want, l.String())
		_, err := l.MarshalText()
		assert.ErrorContains(t, err, want)
	}
}

func TestLimitInFlagsAndJSON(t *testing.T) {
	var settings struct{ Set, Unset throttle.Limit }
	flags := flag.NewFlagSet("", flag.ContinueOnError)
	flags.TextVar(&settings.Set, "limit", throttle.Leaky(1, time.Second), "")
	assert.Equal(t, "leaky 1/s", flags.Lookup("limit").DefValue)
	require.NoError(t, flags.Parse([]string{"-limit", "window 600 per minute"}))

	data, err := json.Marshal(settings)
	require.NoError(t, err)
	assert.JSONEq(t, `{"Set": "window 600/min", "Unset": "none"}`, string(data))

	settings.Set, settings.Unset = settings.Unset, settings.Set
	require.NoError(t, json.Unmarshal(data, &settings))
	assert.Equal(t, throttle.Window(600, time.Minute), settings.Set)
	assert.Zero(t, settings.Unset)
}

func anyLimit(t *rapid.T) throttle.Limit {
	n := rapid.IntRange(1, math.MaxInt).Draw(t, "n")
	unit := rapid.SampledFrom([]time.Duration{1, time.Microsecond, time.Millisecond, time.Second, time.Minute, time.Hour}).Draw(t, "unit")
	per := unit * time.Duration(rapid.Int64Range(1, math.MaxInt64/int64(unit)).Draw(t, "per"))
	name := rapid.SampledFrom([]string{"", "UTC", "Local", "EST5EDT", "Etc/GMT-14", "Asia/Kolkata", "America/Port-au-Prince"}).Draw(t, "zone")
	loc, err := time.LoadLocation(name)
	require.NoError(t, err)
	if name == "" {
		loc = time.FixedZone("Europe/Paris", rapid.IntRange(-86399, 86399).Draw(t, "offset"))
	}
	return rapid.SampledFrom([]throttle.Limit{
		throttle.Leaky(n, per), throttle.Token(n, per, rapid.IntRange(1, math.MaxInt).Draw(t, "burst")),
		throttle.Window(n, per), throttle.Daily(n, loc), throttle.Monthly(n, loc),
	}).Draw(t, "kind").Of(rapid.OneOf(
		rapid.SampledFrom([]string{"", "tokens", "of", "and", "burst", "none", "in", "calls", "5", "\xff", `"`}), rapid.String(),
	).Draw(t, "of"))
}

func TestEveryLimitSurvivesText(t *testing.T) {
	if seed := flag.Lookup("rapid.seed").Value; seed.String() == "0" {
		require.NoError(t, seed.Set("1"))
	}
	rapid.Check(t, func(t *rapid.T) {
		assertSurvives(t, throttle.All(rapid.SliceOfN(rapid.Custom(anyLimit), 0, 8).Draw(t, "limits")...))
	})
}

func assertSurvives(t require.TestingT, l throttle.Limit) {
	text, err := l.MarshalText()
	require.NoError(t, err)
	want, got := meter.Unbox(l).Rules(), meter.Unbox(parse(t, string(text))).Rules()
	require.Len(t, got, len(want))
	for i, w := range want {
		g := got[i]
		for _, month := range []time.Month{time.January, time.July} {
			if w.IsCap() {
				assert.WithinDuration(t, time.Date(2025, month, 1, 0, 0, 0, 0, w.Loc), time.Date(2025, month, 1, 0, 0, 0, 0, g.Loc), 0)
			}
		}
		w.Loc, g.Loc = nil, nil
		assert.Equal(t, w, g, string(text))
	}
}

func FuzzLimitText(f *testing.F) {
	for text, others := range spellings {
		f.Add(text)
		f.Add(others[0])
	}
	for text := range badLimits {
		f.Add(text)
	}
	f.Fuzz(func(t *testing.T, text string) {
		var l throttle.Limit
		if l.UnmarshalText([]byte(text)) == nil {
			assert.Equal(t, strings.EqualFold(strings.TrimSpace(text), "none"), meter.Unbox(l).IsZero())
			assertSurvives(t, l)
		}
	})
}
