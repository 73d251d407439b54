package transporttest

import (
	"net/http"
	"strconv"
	"time"
)

// QuotaHeaders returns a func for the Headers of a [Config] or a [Rule]. With no unit it
// writes X-RateLimit-Limit, X-RateLimit-Remaining, and X-RateLimit-Reset in seconds from
// now. With a unit such as "tokens" it writes them as OpenAI does: the unit ends each name,
// and the reset is a duration such as "1m30s". For no limit it writes nothing.
func QuotaHeaders(unit string) func(http.Header, Quota) {
	return func(h http.Header, q Quota) {
		if q.Limit == 0 {
			return
		}
		suffix, reset := "", wholeSeconds(q.Reset)
		if unit != "" {
			suffix, reset = "-"+unit, (q.Reset + time.Millisecond - 1).Truncate(time.Millisecond).String()
		}
		h.Set("X-RateLimit-Limit"+suffix, strconv.Itoa(q.Limit))
		h.Set("X-RateLimit-Remaining"+suffix, strconv.Itoa(q.Remaining))
		h.Set("X-RateLimit-Reset"+suffix, reset)
	}
}

// wholeSeconds rounds up, so that a client that waits that long is not early.
func wholeSeconds(d time.Duration) string {
	return strconv.FormatInt(int64((d+time.Second-1)/time.Second), 10)
}
