package header

import (
	"fmt"
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/dunglas/httpsfv"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sluice/sluice/internal/meter"
	"github.com/sluice/sluice/internal/quota"
	"github.com/sluice/sluice/throttle"
)

type readings = []throttle.Quota

var samples = map[string]struct {
	lines []string
	want  readings
}{
	"none": {[]string{"X-RateLimit-Limit: 60", "X-Request-Id: 7"}, nil},
	"draft 3": {
		[]string{"RateLimit-Limit: 10, 10;w=1, 50;w=60", "RateLimit-Remaining: 1", "RateLimit-Reset: 1"},
		readings{{Limit: 10, Remaining: 1, Period: sec, Reset: sec, Grain: sec}},
	},
	"draft 6": {
		[]string{"RateLimit-Limit: 50", "RateLimit-Remaining: 1", "RateLimit-Reset: 7", "RateLimit-Policy: 10;w=1, 50;w=60"},
		readings{{Limit: 50, Remaining: 1, Period: 60 * sec, Reset: 7 * sec, Grain: sec}},
	},
	"draft 7": {
		[]string{"RateLimit: limit=100, remaining=50, reset=5", "RateLimit-Policy: 100;w=10"},
		readings{{Limit: 100, Remaining: 50, Period: 10 * sec, Reset: 5 * sec, Grain: sec}},
	},
	"draft 7 with no count": {[]string{"RateLimit: limit=100, reset=5"}, nil},
	"draft 8": {
		[]string{
			`RateLimit: "burst";r=50;t=30, "a=b,c;r=1";r=999;pk=:dHJpYWwxMjEzMjM=:`, `RateLimit: "size";r=9, "busy";r=1`,
			`RateLimit-Policy: "a=b,c;r=1";q=1000;w=86400,"burst";q=100;w=60;qu="requests"`,
			`RateLimit-Policy: "size";q=65535;qu="content-bytes", "busy";q=4;qu="concurrent-requests"`,
		},
		readings{{Limit: 100, Remaining: 50, Period: 60 * sec, Reset: 30 * sec, Grain: sec}, {Limit: 1000, Remaining: 999, Period: day}},
	},
	"Cloudflare": {
		[]string{`Ratelimit: "default";r=50;t=30`, `Ratelimit-Policy: "burst";q=100;w=60`},
		readings{{Remaining: 50, Reset: 30 * sec, Grain: sec}},
	},
	"GitHub": {
		[]string{"x-ratelimit-limit: 60", "x-ratelimit-remaining: 59", "x-ratelimit-used: 1", "x-ratelimit-reset: 1735689630", "x-ratelimit-resource: core"},
		readings{{Limit: 60, Remaining: 59, Reset: 30 * sec, Grain: sec, Clock: dateUnix}},
	},
	"Discord": {
		[]string{"X-RateLimit-Limit: 10", "X-RateLimit-Remaining: 0", "X-RateLimit-Reset: 1470173023.123", "X-RateLimit-Reset-After: 64.57", "X-RateLimit-Bucket: abcd1234", "Retry-After: 65"},
		readings{{Limit: 10, Reset: 64570 * ms, Grain: 10 * ms}},
	},
	"Unix float": {
		[]string{"X-RateLimit-Remaining: 3", "X-RateLimit-Reset: 1735689602.123"},
		readings{{Remaining: 3, Reset: 2123 * ms, Grain: ms, Clock: dateUnix}},
	},
	"Unix milliseconds": {
		[]string{"X-Rate-Limit-Remaining: 3", "X-Rate-Limit-Reset: 1735689602123"},
		readings{{Remaining: 3, Reset: 2123 * ms, Grain: ms, Clock: dateUnix}},
	},
	"milliseconds from now": {
		[]string{"X-RateLimit-Limit: 9;w=60", "X-RateLimit-Remaining: 3", "X-RateLimit-Reset: 41500"},
		readings{{Limit: 9, Remaining: 3, Period: 60 * sec, Reset: 41500 * ms, Grain: ms}},
	},
	"Reddit": {
		[]string{"X-Ratelimit-Used: 1", "X-Ratelimit-Remaining: 599.0", "X-Ratelimit-Reset: 400"},
		readings{{Remaining: 599, Reset: 400 * sec, Grain: sec}},
	},
	"Atlassian": {
		[]string{"X-RateLimit-Limit: 350", "X-RateLimit-Remaining: 2", "X-RateLimit-Reset: 2025-01-01T01:01Z"},
		readings{{Limit: 350, Remaining: 2, Reset: 61 * time.Minute, Grain: sec, Clock: dateUnix}},
	},
	"HTTP date": {
		[]string{"X-RateLimit-Remaining: 2", "X-RateLimit-Reset: Wed, 01 Jan 2025 00:00:07 GMT"},
		readings{{Remaining: 2, Reset: 7 * sec, Grain: sec, Clock: dateUnix}},
	},
	"a period for a limit": {
		[]string{"x-rate-limit-limit: 1m", "x-rate-limit-remaining: 99"},
		readings{{Remaining: 99, Period: time.Minute}},
	},
	"lists side by side": {
		[]string{"X-RateLimit-Limit: 1, 15000", "X-RateLimit-Remaining: 0, 14000", "X-RateLimit-Reset: 1, 1419704"},
		readings{{Limit: 1, Reset: sec, Grain: sec}, {Limit: 15000, Remaining: 14000, Reset: 1419704 * sec, Grain: sec}},
	},
	"OpenAI": {
		[]string{
			"x-ratelimit-limit-requests: 10000", "x-ratelimit-remaining-requests: 9999", "x-ratelimit-reset-requests: 6ms",
			"x-ratelimit-limit-tokens: 150000", "x-ratelimit-remaining-tokens: 149984", "x-ratelimit-reset-tokens: 6m0s",
		},
		readings{
			{Limit: 10000, Remaining: 9999, Reset: 6 * ms, Grain: ms, Refills: true},
			{Unit: "tokens", Limit: 150000, Remaining: 149984, Reset: 6 * time.Minute, Grain: sec, Refills: true},
		},
	},
	"OpenAI's projects": {
		[]string{"x-ratelimit-remaining-tokens: 900", "x-ratelimit-limit-project-tokens: 600", "x-ratelimit-remaining-project-tokens: 30", "x-ratelimit-reset-project-tokens: 3s"},
		readings{
			{Unit: "tokens", Remaining: 900, Refills: true},
			{Unit: "tokens", Limit: 600, Remaining: 30, Reset: 3 * sec, Grain: sec, Refills: true},
		},
	},
	"Anthropic's fast mode": {
		[]string{"anthropic-fast-input-tokens-limit: 900", "anthropic-fast-input-tokens-remaining: 800", "anthropic-fast-output-tokens-remaining: 70"},
		readings{{Unit: "input-tokens", Limit: 900, Remaining: 800, Refills: true}, {Unit: "output-tokens", Remaining: 70, Refills: true}},
	},
	"Anthropic": {
		[]string{
			"anthropic-ratelimit-requests-limit: 4000", "anthropic-ratelimit-requests-remaining: 3998", "anthropic-ratelimit-requests-reset: 2024-12-31T23:59:58Z",
			"anthropic-ratelimit-input-tokens-limit: 30000", "anthropic-ratelimit-input-tokens-remaining: 29000",
			"anthropic-ratelimit-output-tokens-limit: 8000", "anthropic-ratelimit-output-tokens-remaining: 7999",
		},
		readings{
			{Limit: 4000, Remaining: 3998, Reset: -2 * sec, Grain: sec, Clock: dateUnix, Refills: true},
			{Unit: "input-tokens", Limit: 30000, Remaining: 28500, Slack: 1000, Refills: true},
			{Unit: "output-tokens", Limit: 8000, Remaining: 7999, Refills: true},
		},
	},
	"Shopify": {[]string{"X-Shopify-Shop-Api-Call-Limit: 32/40"}, readings{{Limit: 40, Remaining: 8, Refills: true}}},
	"Azure":   {[]string{"x-ms-ratelimit-remaining-subscription-reads: 11999"}, readings{{Remaining: 11999, Refills: true}}},
	"Zendesk, one quota twice": {
		[]string{
			"X-Rate-Limit: 700", "X-Rate-Limit-Remaining: 699", "ratelimit-limit: 700", "ratelimit-remaining: 699", "ratelimit-reset: 41",
			"zendesk-ratelimit-tickets-index: total=100; remaining=99; resets=41",
		},
		readings{{Limit: 700, Remaining: 699, Reset: 41 * sec, Grain: sec}, {Limit: 100, Remaining: 99, Reset: 41 * sec, Grain: sec}},
	},
	"HubSpot": {
		[]string{
			"X-HubSpot-RateLimit-Max: 100", "X-HubSpot-RateLimit-Remaining: 98", "X-HubSpot-RateLimit-Interval-Milliseconds: 10000",
			"X-HubSpot-RateLimit-Daily: 250000", "X-HubSpot-RateLimit-Daily-Remaining: 7",
		},
		readings{{Limit: 100, Remaining: 98, Period: 10 * sec}, {Limit: 250000, Remaining: 7, Period: day}},
	},
	"Docker Hub": {
		[]string{"ratelimit-limit: 100;w=21600", "ratelimit-remaining: 76;w=21600"},
		readings{{Limit: 100, Remaining: 76, Period: 6 * time.Hour}},
	},
	"a period in the name": {
		[]string{"X-RateLimit-Limit-Minute: 10", "X-RateLimit-Remaining-Minute: 9"},
		readings{{Limit: 10, Remaining: 9, Period: time.Minute, Reset: time.Minute, Grain: sec, Clock: dateUnix}},
	},
	"draft 12": {
		[]string{`RateLimit: "d";a=50;w=30, "old";r=5;t=3;w=60`, `RateLimit-Policy: "d";q=100;w=60`},
		readings{{Limit: 100, Remaining: 50, Period: 60 * sec, Reset: 30 * sec, Grain: sec}, {Remaining: 5, Reset: 3 * sec, Grain: sec}},
	},
	"Datadog": {
		[]string{"X-RateLimit-Limit: 100", "X-RateLimit-Remaining: 9", "X-RateLimit-Reset: 4", "X-RateLimit-Period: 10", "X-RateLimit-Name: logs"},
		readings{{Limit: 100, Remaining: 9, Period: 10 * sec, Reset: 4 * sec, Grain: sec}},
	},
	"Fastly": {
		[]string{"Fastly-RateLimit-Remaining: 999", "Fastly-RateLimit-Reset: 1735689630"},
		readings{{Remaining: 999, Reset: 30 * sec, Grain: sec, Clock: dateUnix}},
	},
	"Sentry": {
		[]string{
			"X-Sentry-Rate-Limit-Limit: 40", "X-Sentry-Rate-Limit-Remaining: 39", "X-Sentry-Rate-Limit-Reset: 1735689601",
			"X-Sentry-Rate-Limit-ConcurrentLimit: 25", "X-Sentry-Rate-Limit-ConcurrentRemaining: 24",
		},
		readings{{Limit: 40, Remaining: 39, Reset: sec, Grain: sec, Clock: dateUnix}},
	},
	"Linear": {
		[]string{
			"X-RateLimit-Requests-Limit: 1500", "X-RateLimit-Requests-Remaining: 7", "X-RateLimit-Requests-Reset: 1735689602123",
			"X-RateLimit-Complexity-Limit: 250000", "X-RateLimit-Complexity-Remaining: 900",
		},
		readings{{Limit: 250000, Remaining: 900}, {Limit: 1500, Remaining: 7, Reset: 2123 * ms, Grain: ms, Clock: dateUnix}},
	},
	"Xero": {
		[]string{"X-MinLimit-Remaining: 55", "X-DayLimit-Remaining: 990", "X-AppMinLimit-Remaining: 9994"},
		readings{{Remaining: 9994, Period: time.Minute}, {Remaining: 990, Period: day}, {Remaining: 55, Period: time.Minute}},
	},
	"Azure, by resource": {
		[]string{"x-ms-ratelimit-remaining-tenant-resource-entities-read: 12", "x-ms-ratelimit-remaining-resource: Microsoft.Compute/HighCostGet;159"},
		readings{{Remaining: 12, Refills: true}},
	},
	"Kong": {
		[]string{"X-RateLimit-Limit-Month: 100", "X-RateLimit-Remaining-Month: 9", "X-RateLimit-Remaining-Year: 90", "X-RateLimit-Remaining-Second: 1"},
		readings{
			{Limit: 100, Remaining: 9, Period: 31 * day, Reset: 31 * day, Grain: sec, Clock: dateUnix},
			{Remaining: 1, Period: sec, Reset: sec, Grain: sec, Clock: dateUnix},
			{Remaining: 90, Period: 366 * day, Reset: 365 * day, Grain: sec, Clock: dateUnix},
		},
	},
	"tokens by the minute": {
		[]string{"x-ratelimit-remaining-tokens-minute: 500", "x-ratelimit-reset-tokens-minute: 11"},
		readings{{Unit: "tokens", Remaining: 500, Period: time.Minute, Reset: 11 * sec, Grain: sec}},
	},
	"a vendor's name that holds a period's": {
		[]string{"X-Monday-RateLimit-Remaining: 5", "X-Admin-Limit-Remaining: 6"}, readings{{Remaining: 6}, {Remaining: 5}},
	},
	"counts of other things": {
		[]string{
			"X-Concurrency-Limit-Remaining: 0", "X-RateLimit-Remaining-In-Flight: 0", "X-RateLimit-Remaining-Bytes: 0",
			"X-RateLimit-Time-Remaining: 0", "X-Trial-Days-Remaining: 0", "X-HubSpot-RateLimit-Secondly-Remaining: 0",
		},
		nil,
	},
	"placeholder -1":       {[]string{"x-ratelimit-limit-tokens: -1", "x-ratelimit-remaining-tokens: -1", "x-ratelimit-reset-tokens: 0"}, nil},
	"placeholder 0":        {[]string{"X-RateLimit-Limit: 0", "X-RateLimit-Remaining: 0", "X-RateLimit-Reset: 60"}, nil},
	"placeholder -1 and 0": {[]string{"X-RateLimit-Limit: -1", "X-RateLimit-Remaining: 0", "X-RateLimit-Reset: 60"}, nil},
	"placeholder words":    {[]string{"X-RateLimit-Limit: unlimited", "X-RateLimit-Remaining: {remaining}"}, nil},
	"placeholder 0/0":      {[]string{"X-Shopify-Shop-Api-Call-Limit: 0/0", "RateLimit: limit=0, remaining=0, reset=9"}, nil},
	"placeholder policy":   {[]string{`RateLimit: "a";r=0;t=9`, `RateLimit-Policy: "a";q=0`}, nil},
	"cached":               {[]string{"X-RateLimit-Remaining: 0", "X-RateLimit-Reset: 60", "Age: 3"}, nil},
	"cached in the client": {[]string{"X-RateLimit-Remaining: 0", "X-From-Cache: 1"}, nil},
	"through a cache":      {[]string{"X-RateLimit-Remaining: 4", "Age: 0"}, readings{{Remaining: 4}}},
}

// answer adds the headers that most answers have.
func answer(lines ...string) http.Header {
	return headers(append(slices.Clone(lines), dateLine, "Content-Type: application/json", "Content-Length: 12", "Server: nginx")...)
}

func unnamed(rs readings) readings {
	for i := range rs {
		rs[i].Name = 0
	}
	return rs
}

func TestEverySpellingIsReadWithoutAllocating(t *testing.T) {
	for name, s := range samples {
		h := answer(s.lines...)
		assert.Equal(t, s.want, unnamed(Quotas(h, ourNow, nil)), name)
		assert.Zero(t, testing.AllocsPerRun(10, func() {
			var room [MaxQuotas]throttle.Quota
			Quotas(h, ourNow, room[:0])
		}), name)
	}
}

func TestNoAnswerWithAQuotaOrAHintIsSilent(t *testing.T) {
	names := []string{"Fastly-RateLimit-Remaining", "x-ratelimit-remaining-month"}
	for _, f := range fields[1:] {
		if f.use == forHint || f.use == forQuota && f.role == remaining {
			names = append(names, f.name, strings.ToLower(f.name), strings.ToUpper(f.name))
		}
	}
	for _, name := range names {
		assert.False(t, IsSilent(http.Header{name: {"1"}, "Server": {"nginx"}}), name)
	}
	assert.True(t, IsSilent(answer("Content-Type: text/plain", "Content-Encoding: gzip", "Age: 5", "X-RateLimit-Limit: 5")))
}

func TestNamesMayBeInAnyCase(t *testing.T) {
	h := http.Header{"x-ratelimit-remaining": {"4"}, "X-RateLimit-Limit": {"5"}, "": nil}
	assert.Equal(t, readings{{Limit: 5, Remaining: 4}}, unnamed(Quotas(h, ourNow, nil)))
}

func TestTheSameQuotasAreReadWhateverTheOrderOfTooManyHeaders(t *testing.T) {
	h := http.Header{}
	var want readings
	for i := range int64(26) {
		h.Set(fmt.Sprintf("Acme-%c-RateLimit-Remaining", 'A'+i), fmt.Sprint(i))
		want = append(want, throttle.Quota{Remaining: i})
	}
	assert.Equal(t, want[:MaxQuotas], unnamed(Quotas(h, ourNow, nil)))
}

func TestQuotasAreToldApartByName(t *testing.T) {
	name := func(lines ...string) uint64 { return Quotas(headers(lines...), ourNow, nil)[0].Name }
	core := name("X-RateLimit-Remaining: 9", "X-RateLimit-Resource: core")
	assert.Equal(t, core, name("X-RateLimit-Remaining: 8", "X-RateLimit-Resource: core"))
	assert.NotEqual(t, core, name("X-RateLimit-Remaining: 9", "X-RateLimit-Resource: search"))
	assert.NotEqual(t, name(`RateLimit: "a";r=1`), name(`RateLimit: "b";r=1`))
	assert.NotEqual(t, name("X-RateLimit-Remaining-Hour: 1"), name("X-RateLimit-Remaining-Day: 1"))
}

func TestKongsWindowsEndByTheCalendar(t *testing.T) {
	const today = 10*time.Hour + 30*time.Minute + 20*sec
	for period, want := range map[string]time.Duration{
		"Second": sec, "Minute": 20 * sec, "Hour": 30*time.Minute + 20*sec,
		"Day": today, "Month": 2*day + today, "Year": 33*day + today,
	} {
		h := headers("Date: Fri, 28 Nov 2025 13:29:40 GMT", "X-RateLimit-Remaining-"+period+": 0")
		assert.Equal(t, want, Quotas(h, ourNow, nil)[0].Reset, period)
	}
}

func TestOnlyASpentQuotaMeansAWait(t *testing.T) {
	for want, lines := range map[time.Duration][]string{
		7 * sec:  {"X-RateLimit-Remaining: 0", "X-RateLimit-Reset: 7, 7"},
		9 * sec:  {"X-RateLimit-Remaining: 0", "X-RateLimit-Reset: 7", "X-RateLimit-Reset: 9, 8"},
		30 * sec: {"X-RateLimit-Remaining: 0", "X-RateLimit-Reset: 1735689630"},
		sec:      {"X-RateLimit-Remaining: 0", "X-RateLimit-Reset: 1735689600"},
		2 * sec:  {`RateLimit: "second";r=0;t=2, "day";r=1;t=5000`},
		0:        {"X-RateLimit-Remaining: 4000", "X-RateLimit-Reset: 3600", "RateLimit-Remaining: 0", "RateLimit-Reset: 1136214245"},
	} {
		assert.Equal(t, want, quota.SpentFor(Quotas(answer(lines...), ourNow, nil)), lines)
	}
}

func FuzzQuotas(f *testing.F) {
	for _, s := range samples {
		f.Add(strings.Join(append(slices.Clone(s.lines), dateLine), "\n"))
	}
	f.Fuzz(func(t *testing.T, text string) {
		got := Quotas(headers(strings.Split(text, "\n")...), ourNow, nil)
		require.LessOrEqual(t, len(got), MaxQuotas)
		require.False(t, len(got) > 0 && IsSilent(headers(strings.Split(text, "\n")...)))
		for _, r := range got {
			require.True(t, r.Remaining >= 0 && r.Remaining <= meter.MaxAmount && (r.Limit == 0 || r.Limit >= r.Remaining), "%+v", r)
			for _, d := range []time.Duration{r.Wait(), r.Period, r.Grain} {
				require.True(t, d >= 0 && d <= longest, "%+v", r)
			}
		}
	})
}

// A well-formed list reads as it does to a full parser of structured fields.
func FuzzStructuredList(f *testing.F) {
	for _, seed := range []string{`"default";r=50;t=30`, `a;r=1;r=2, "b\",;r=9";t=1;r=0;pk=:YQ==:,c; r=3;x="r=4;"`} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		list, err := httpsfv.UnmarshalList([]string{text})
		if len(text) > maxBytes || len(list) > maxMembers {
			return
		}
		if err != nil || strings.Contains(text, `%"`) { // a display string has escapes of its own, and no use here
			return
		}
		var want, got []int64
		for _, member := range list {
			item, ok := member.(httpsfv.Item)
			if !ok {
				return
			}
			r, _ := item.Params.Get("r")
			n, ok := r.(int64)
			_, quoted := item.Value.(string)
			_, token := item.Value.(httpsfv.Token)
			if !ok || n < 0 || strings.Contains(text, "=-") || !quoted && !token {
				return
			}
			want = append(want, min(n, meter.MaxAmount))
		}
		for _, r := range Quotas(http.Header{"Ratelimit": {text}}, ourNow, nil) {
			got = append(got, r.Remaining)
		}
		require.Equal(t, want[:min(len(want), MaxQuotas)], got)
	})
}

func TestAPlainAnswerIsReadAsAListOfOne(t *testing.T) {
	values := []string{"", "0", "7", "007", "1735689660", "999999999999999", "1.5", "6ms", "-1", "core", "1, 2", "5;w=60", `"3"`, "2025-01-01T00:01:00Z"}
	n, plain := len(values), 0
	for i := range n * n * n * n {
		r := reader{clock: clock{now: ourNow}}
		for role, digits := remaining, i; digits > 0; role, digits = role+1, digits/n {
			if role == resetAfter {
				role = name
			}
			r.lines[role] = []string{values[digits%n]}
		}
		if q, ok := r.readPlain(); ok {
			plain++
			require.Equal(t, r.readLists(nil), r.append(nil, &q), r.lines)
		}
	}
	assert.Greater(t, plain, 1000)
}

func BenchmarkQuotas(b *testing.B) {
	for _, name := range []string{"none", "draft 6", "draft 7", "Cloudflare", "GitHub", "OpenAI", "Anthropic", "Sentry"} {
		b.Run(name, func(b *testing.B) {
			h := answer(samples[name].lines...)
			var room [MaxQuotas]throttle.Quota
			for b.Loop() {
				Quotas(h, ourNow, room[:0])
			}
		})
	}
}
