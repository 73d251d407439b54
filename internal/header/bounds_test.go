package header

import (
	"fmt"
	"net/http"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestAHeaderIsReadUpToTheBoundsAndNoFurther(t *testing.T) {
	// Each shape repeats or pads a value until it is just within a bound, or one past it.
	shapes := map[string]func(value string, past int) []string{
		"bytes": func(value string, past int) []string {
			return []string{value + strings.Repeat(" ", maxBytes+past-len(value))}
		},
		"members": func(value string, past int) []string {
			return []string{strings.Repeat(value+",", maxMembers+past)}
		},
		"lines": func(value string, past int) []string { return slices.Repeat([]string{value}, maxMembers+past) },
		"empty lines": func(value string, past int) []string {
			return append(make([]string, maxBytes+past-len(value)), value)
		},
	}
	for shape, grow := range shapes {
		for past, read := range []bool{true, false} {
			_, hinted := RetryAfter(http.Header{"Retry-After": grow("7", past)}, ourNow)
			assert.Equal(t, read, hinted, "a hint, by %s", shape)

			for _, quota := range []http.Header{
				{"Ratelimit": {`"a";r=1`}, "Ratelimit-Policy": {`"a";q=5`}},
				{"X-Ratelimit-Remaining": {"1"}, "X-Ratelimit-Limit": {"5"}, "X-Ratelimit-Reset": {"7"}},
				{"Acme-Ratelimit-Remaining": {"1"}, "Acme-Ratelimit-Limit": {"5"}, "Acme-Ratelimit-Reset": {"7"}},
			} {
				for name, lines := range quota {
					h := quota.Clone()
					h[name] = grow(lines[0], past)
					assert.Equal(t, read, len(Quotas(h, ourNow, nil)) > 0, "%s, by %s", name, shape)
				}
			}
		}
	}
}

func TestAnOversizedQuotaLeavesTheOthersToBeRead(t *testing.T) {
	h := oversized()
	h.Set("X-RateLimit-Remaining", "4")
	assert.Equal(t, readings{{Remaining: 4}}, unnamed(Quotas(h, ourNow, nil)))
}

func TestACredentialIsReadUpToTheBoundsAndNoFurther(t *testing.T) {
	for _, name := range []string{"Authorization", "X-Api-Key"} {
		assert.NotZero(t, Credential(http.Header{name: {strings.Repeat("x", maxCredentialBytes)}}, ""), name)
		assert.Zero(t, Credential(http.Header{name: {strings.Repeat("x", maxCredentialBytes+1)}}, ""), name)
	}
	signed := func(others int, keyID string) uint64 {
		return Credential(headers("Authorization: Signature id=a,"+strings.Repeat("x=1,", others)+"keyId="+keyID), "")
	}
	assert.NotEqual(t, signed(maxMembers-2, "1"), signed(maxMembers-2, "2"))
	assert.Equal(t, signed(maxMembers-1, "1"), signed(maxMembers-1, "2"))
}

// FuzzLongHeaders looks for slow inputs without reading a clock. It repeats each
// value to a megabyte, at which work that grows faster than the input takes hours,
// and the fuzzer or the test's timeout reports a hang.
func FuzzLongHeaders(f *testing.F) {
	f.Add("RateLimit: \"a\";r=0,\nRateLimit-Policy: \"b\";q=1,\nRetry-After: 1,")
	for _, s := range samples {
		f.Add(strings.Join(append(slices.Clone(s.lines), dateLine), ",\n"))
	}
	f.Fuzz(func(t *testing.T, text string) {
		lines := strings.Split(text, "\n")
		h := headers(lines[:min(len(lines), 16)]...)
		for name, values := range h {
			value := strings.Join(values, ",") + " "
			h[name] = []string{strings.Repeat(value, 1<<20/len(value)+1)}
		}
		require.Empty(t, Quotas(h, ourNow, nil))
		require.Zero(t, Credential(h, ""))
		_, hinted := RetryAfter(h, ourNow)
		require.False(t, hinted)
	})
}

// lists returns n spent quotas, and n policies that match none of them.
func lists(n int, padding string) http.Header {
	return headers("RateLimit: "+strings.Repeat(`"a";r=0,`, n), "RateLimit-Policy: "+strings.Repeat(`"b`+padding+`";q=1,`, n))
}

func oversized() http.Header { return lists(8<<10, "") }

func BenchmarkLongQuotas(b *testing.B) {
	for _, h := range []http.Header{lists(maxMembers, strings.Repeat("b", maxBytes/maxMembers-len(`"b";q=1,`))), oversized()} {
		b.Run(fmt.Sprint(len(h.Get("RateLimit-Policy")), " bytes"), func(b *testing.B) {
			for b.Loop() {
				Quotas(h, ourNow, nil)
			}
		})
	}
}
