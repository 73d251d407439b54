package header

import (
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const (
	sec = time.Second
	ms  = time.Millisecond

	dateLine = "Date: Wed, 01 Jan 2025 00:00:00 GMT"
	dateUnix = 1735689600 * sec
)

// ourNow is 90 s ahead of dateLine.
func ourNow() time.Time { return time.Unix(0, 0).Add(dateUnix + 90*sec) }

func headers(lines ...string) http.Header {
	h := http.Header{}
	for _, line := range lines {
		name, value, _ := strings.Cut(line, ":")
		h.Add(name, strings.TrimPrefix(value, " "))
	}
	return h
}

func TestRetryAfterReadsWhatWasMeant(t *testing.T) {
	for value, want := range map[string]time.Duration{
		"0": 0, "120": 120 * sec, "59.997": 59997 * ms, "2.0": 2 * sec, ".5": 500 * ms, " 7\t": 7 * sec,
		`"7"`: 7 * sec, "1e3": 1000 * sec, "7, 9, 8": 9 * sec, "soon, 3": 3 * sec, "5;w=60": 5 * sec,

		"2s": 2 * sec, "500ms": 500 * ms, "1m30s": 90 * sec, "1.5h": 90 * time.Minute, "250µs": 250 * time.Microsecond,
		"30 seconds": 30 * sec, "1 Second": sec, "2 min": 2 * time.Minute, "5 mins": 5 * time.Minute, "1 hr": time.Hour,
		"1 day": day, "20 milliseconds": 20 * ms, "1 minute 5 secs": 65 * sec,

		"1735689607": 7 * sec, "1735689607.25": 7250 * ms, "1735689607250": 7250 * ms, "1735689607250000": 7250 * ms,

		"Wed, 01 Jan 2025 00:00:07 GMT": 7 * sec, "Wednesday, 01-Jan-25 00:00:07 GMT": 7 * sec, "Wed Jan  1 00:00:07 2025": 7 * sec,
		"Wed, 01 Jan 2025 00:00:07 UTC": 7 * sec, "Wed, 01 Jan 2025 00:00:07 +0000": 7 * sec, "Wed, 1 Jan 2025 01:00:07 +0100": 7 * sec,
		"Wed, 01 Jan 2025 00:00:07 GMT, Wed, 01 Jan 2025 00:00:09 GMT": 9 * sec, "Wed, 01 Jan 2025 00:00:00 GMT": 0,
		"2025-01-01T00:00:07Z": 7 * sec, "2025-01-01T00:00:07.5Z": 7500 * ms, "2024-12-31T19:00:07-05:00": 7 * sec,
		"2025-01-01T00:01Z": time.Minute, "2025-01-01 00:00:07": 7 * sec,
	} {
		got, ok := RetryAfter(headers(dateLine, "Retry-After: "+value), ourNow)
		assert.True(t, ok, value)
		assert.Equal(t, want, got, value)
	}
}

func TestUnreadableHintIsNoHint(t *testing.T) {
	for _, value := range []string{
		"", "soon", "NaN", "Inf", "-1", "-0.5s", ".", "0x10", "5 parsecs", "1s 2", ",", "Wed,",
		"Tue, 31 Dec 2024 23:59:59 GMT", "1735689599", "Wed, 01 Jan 2025 25:00:00 GMT",
	} {
		got, ok := RetryAfter(headers(dateLine, "Retry-After: "+value), ourNow)
		assert.False(t, ok, value)
		assert.Zero(t, got, value)
	}
}

func TestAbsurdHintIsVeryLong(t *testing.T) {
	values := []string{"1e99", "Fri, 31 Dec 9999 23:59:59 GMT", "999999999999 weeks"}
	for _, n := range []int{8, 9, 10, 11, 12, 13, 15, 18, 19, 20, 400} {
		values = append(values, strings.Repeat("9", n))
	}
	for _, value := range values {
		got, _ := RetryAfter(headers(dateLine, "Retry-After: "+value), ourNow)
		assert.True(t, got > year && got <= longest, "%.20s gave %v", value, got)
	}
}

func TestFinestReadableHintWins(t *testing.T) {
	for want, h := range map[time.Duration]http.Header{
		1500 * ms:               headers("Retry-After: 2", "retry-after-ms: 1500"),
		1250 * time.Microsecond: headers("Retry-After: 2", "x-ms-retry-after-ms: 1.25"),
		7 * time.Second:         headers("X-Rate-Limit-Retry-After-Seconds: 7"),
		300 * ms:                headers("X-Amz-Retry-After: 300"),
		2 * sec:                 headers("Retry-After: 2", "retry-after-ms: soon"),
		9 * sec:                 headers("Retry-After: 9", "Retry-After: 3"),
		4 * sec:                 {"retry-after": {"4"}},
		10 * sec:                headers("Retry-After: 1735689700"), // with no Date, by our clock
		11 * sec:                headers("Retry-After: 1735689701", "Date: today"),
	} {
		got, _ := RetryAfter(h, ourNow)
		assert.Equal(t, want, got, h)
	}
}

func TestReadNoticesEveryHintAndNothingElse(t *testing.T) {
	for _, hint := range hints {
		for _, name := range []string{hint.name, strings.ToLower(hint.name)} {
			_, _, hasHint := Read(http.Header{name: {"1"}, "Age": {"5"}}, ourNow, nil)
			assert.True(t, hasHint, name)
		}
	}
	_, _, hasHint := Read(answer(samples["GitHub"].lines...), ourNow, nil)
	assert.False(t, hasHint)
}

func FuzzRetryAfter(f *testing.F) {
	for _, seed := range []string{"7", "1m30.5s", "1735689607", "Wed, 01 Jan 2025 00:00:07 GMT", "2025-01-01T00:01+01:00", "Sunday, 06-Nov-94 08:49:37 GMT", "0e99"} {
		f.Add(seed, dateLine[len("Date: "):])
	}
	f.Fuzz(func(t *testing.T, value, sent string) {
		got, ok := RetryAfter(http.Header{"Retry-After": {value}, "Date": {sent}}, ourNow)
		require.True(t, got >= 0 && got <= longest, "a wait of %v", got)
		if want, err := time.ParseDuration(value); err == nil && isDigit(value[0]) && want < year {
			require.True(t, ok)
			require.InDelta(t, want, got, float64(time.Microsecond))
		}
		if want, err := time.Parse(http.TimeFormat, value); err == nil && want.Format(http.TimeFormat) == value {
			parsed, ok := date(value)
			require.True(t, ok)
			require.True(t, want.Equal(parsed))
		}
	})
}
