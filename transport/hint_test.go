package transport_test

import (
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sluice/sluice/queue"
	"github.com/sluice/sluice/transport"
)

// newYear is Unix time 1735689600.
const newYear = "Wed, 01 Jan 2025 00:00:00 GMT"

// setClock moves the bubble's clock to newYear plus skew.
func setClock(skew time.Duration) { time.Sleep(time.Until(time.Unix(1735689600, 0).Add(skew))) }

func TestHintIsReadAsTheServerMeantIt(t *testing.T) {
	const remaining, reset = "X-RateLimit-Remaining", "X-RateLimit-Reset"
	for _, tc := range []struct {
		name   string
		header []string
		again  time.Duration
	}{
		{"seconds", []string{"Retry-After", "7"}, 7 * sec},
		{"a fraction", []string{"Retry-After", "59.997"}, 59997 * ms},
		{"a whole number as a float", []string{"Retry-After", "2.0"}, 2 * sec},
		{"a unit", []string{"Retry-After", "1500ms"}, 1500 * ms},
		{"two units", []string{"Retry-After", "1m5s"}, 65 * sec},
		{"a unit in words", []string{"Retry-After", "3 seconds"}, 3 * sec},
		{"milliseconds", []string{"Retry-After-Ms", "2500"}, 2500 * ms},
		{"two lines", []string{"Retry-After", "3", "Retry-After", "9"}, 9 * sec},
		{"a list", []string{"Retry-After", "9, 3"}, 9 * sec},
		{"a Unix time", []string{"Date", newYear, "Retry-After", "1735689607"}, 7 * sec},
		{"a date, whose comma makes no list", []string{"Date", newYear, "Retry-After", "Wed, 01 Jan 2025 00:00:07 GMT"}, 7 * sec},
		{"an RFC 850 date", []string{"Date", newYear, "Retry-After", "Wednesday, 01-Jan-25 00:00:07 GMT"}, 7 * sec},
		{"an asctime date", []string{"Date", newYear, "Retry-After", "Wed Jan  1 00:00:07 2025"}, 7 * sec},
		{"a repeated reset", []string{remaining, "0", reset, "7, 7"}, 7 * sec},
		{"the longest reset", []string{remaining, "0", reset, "3, 7"}, 7 * sec},
		{"a reset as a Unix time", []string{"Date", newYear, remaining, "0", reset, "1735689630"}, 30 * sec},
		{"a reset in this very second", []string{"Date", newYear, remaining, "0", reset, "1735689600"}, sec},
	} {
		for name, h := range map[string]transport.Host{"learning": {}, "not learning": {NoLearning: true}} {
			for _, skew := range []time.Duration{0, 90 * sec, -90 * sec} {
				bubble(t, tc.name+"/"+name+"/"+skew.String(), func(t *testing.T) {
					setClock(skew)
					r := hostRig(t, h, status(429, tc.header...), ok200)
					r.get().answered(t, 200, tc.again)
					assert.Len(t, r.sent(), 2)
				})
			}
		}
	}
}

func TestUnreadableHintIsNoHint(t *testing.T) {
	for _, hint := range []string{"soon", "NaN", "", "-1", "Tue, 31 Dec 2024 23:00:00 GMT"} {
		bad := status(429, "Date", newYear, "Retry-After", hint)
		bubble(t, "backoff applies/"+hint, func(t *testing.T) {
			setClock(0)
			hostRig(t, transport.Host{Backoff: every(5 * sec)}, bad, ok200).get().answered(t, 200, 5*sec)
		})
		bubble(t, "a pause is not shortened/"+hint, func(t *testing.T) {
			setClock(0)
			r := hostRig(t, transport.Host{}, bad.after(sec), retryAfter("30"), ok200)
			for _, res := range r.crowd(t.Context(), 2, "GET /")() {
				assert.Equal(t, 200, res.status)
			}
			require.Len(t, r.sent(), 4)
			assert.Equal(t, 30*sec, r.sent()[2])
		})
	}
}

func TestAbsurdHintPausesForTenMinutes(t *testing.T) {
	for name, hint := range map[string]string{"ten nines": "9999999999", "400 nines": strings.Repeat("9", 400)} {
		bubble(t, name, func(t *testing.T) {
			r := hostRig(t, transport.Host{}, retryAfter(hint), ok200.after(500*ms))
			r.get().answered(t, 429, 0)
			r.until(sec)
			assert.Equal(t, 599*sec, r.get().refused(t, queue.ErrTooLate, sec).RetryAfter)

			r.until(599 * sec)
			r.crowd(t.Context(), 2, "GET /")()
			require.Len(t, r.sent(), 3)
			assert.Equal(t, 600*sec, r.sent()[1])
			assert.GreaterOrEqual(t, r.sent()[2], 600*sec+500*ms, "one call tests the host alone")
		})
		bubble(t, name+", and a caller who would wait for ever", func(t *testing.T) {
			hostRig(t, transport.Host{MaxWait: queue.Forever}, retryAfter(hint)).get().answered(t, 429, 0)
		})
	}
}

func TestCallIsNeverRetriedBeforeItsHint(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := hostRig(t, transport.Host{MaxPause: 10 * sec}, retryAfter("60"), ok200)
		told := r.begin(t.Context(), "GET /")
		r.get().answered(t, 200, 10*sec)
		told().answered(t, 200, 60*sec)
	})
}

func TestHintThatIsTooLongReturnsThe429AtOnce(t *testing.T) {
	check := func(t *testing.T, r *rig, res result) {
		res.answered(t, 429, 0)
		assert.Equal(t, "answer 429", res.body)
		r.do(queue.WithMaxWait(t.Context(), time.Hour), "GET /").answered(t, 200, 60*sec)
	}
	bubble(t, "for the deadline", func(t *testing.T) {
		r := hostRig(t, transport.Host{}, retryAfter("60"), ok200)
		check(t, r, r.do(within(t, 30*sec), "GET /"))
	})
	for _, wait := range []time.Duration{queue.NoWait, 30 * sec, 60 * sec} {
		bubble(t, "for MaxWait "+wait.String(), func(t *testing.T) {
			r := hostRig(t, transport.Host{MaxWait: wait}, retryAfter("60"), ok200)
			check(t, r, r.get())
		})
	}
}

func TestSpentQuotaHoldsOnlyTheCallsThatSpendIt(t *testing.T) {
	quota := func(resource, limit, remaining, reset string) reply {
		return status(200, "X-RateLimit-Resource", resource, "X-RateLimit-Limit", limit,
			"X-RateLimit-Remaining", remaining, "X-RateLimit-Reset", reset)
	}
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t, transport.Config{}, quota("core", "5000", "4999", "3600"), quota("search", "30", "0", "60"), ok200)
		r.do(t.Context(), "GET /repos/a").answered(t, 200, 0)
		r.do(t.Context(), "GET /search/code").answered(t, 200, 0)
		search := r.begin(t.Context(), "GET /search/code")
		r.do(t.Context(), "GET /repos/b").answered(t, 200, 0)
		search().answered(t, 200, 60*sec)
	})
}

func TestQuotaThatIsNoLiveCountSlowsNobody(t *testing.T) {
	quota := func(limit, remaining, reset string, more ...string) []string {
		return append(more, "X-RateLimit-Limit", limit, "X-RateLimit-Remaining", remaining, "X-RateLimit-Reset", reset)
	}
	for name, header := range map[string][]string{
		"minus one":       quota("-1", "-1", "60"),
		"all zeros":       quota("0", "0", "0"),
		"a template":      quota("{{limit}}", "{{remaining}}", "60"),
		"from a cache":    quota("60", "0", "60", "Age", "120"),
		"a local cache":   quota("60", "0", "60", "X-From-Cache", "1"),
		"reset long past": quota("60", "0", "1735680000", "Date", newYear),
	} {
		bubble(t, name, func(t *testing.T) {
			setClock(0)
			r := newRig(t, transport.Config{}, status(200, header...))
			for range 5 {
				r.get().answered(t, 200, 0)
			}
		})
	}
}
