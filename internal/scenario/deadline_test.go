package scenario

import (
	"errors"
	"fmt"
	"net/http"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/sluice/sluice/internal/quotatest"
	"github.com/sluice/sluice/queue"
)

// These tests are about guesses that hold calls with deadlines.

// servedFrom counts the calls that began at the given time or later, and succeeded.
func servedFrom(calls []*call, from time.Duration) (served int) {
	for _, c := range calls {
		if c.served() && c.start >= from {
			served++
		}
	}
	return served
}

func TestALearnedAllowanceGoesToCallsWithTimeForTheirAnswers(t *testing.T) {
	for _, published := range []named[headers]{{"bare", nil}, {"published", gitHubHeaders}} {
		for _, deadline := range []time.Duration{time.Second, 3 * time.Second} {
			inBubble(t, fmt.Sprint(published.name, ", ", deadline), func(t *testing.T) {
				r := newRun(unconfigured(t), Conditions{})
				r.provide(limit{algorithm: fixedWindow, size: 20, period: time.Second, headers: published.value}.rule())
				r.credential = dueIn(t, deadline, bearer)
				r.steady(40, 30*time.Second, mixed(limited, 1, 1))

				atLeast(t, "share of the allowance answered in time", float64(servedFrom(r.wait(), 0))/(20*30), 0.85)
			})
		}
	}
}

func TestARefusalForRoomNamesTheGuessThatMadeTheCallWait(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRun(unconfigured(t), Conditions{Latency: 300 * time.Millisecond})
		r.provide(limit{algorithm: bucket, size: 10, period: time.Second}.rule())
		r.credential = dueIn(t, 2*time.Second, bearer)
		r.steady(30, 20*time.Second, mixed(limited, 1, 1))

		refused := 0
		for _, c := range r.wait() {
			if why, ok := errors.AsType[*queue.Error](c.err); ok && why.HeldBy == queue.HeldByRoom {
				refused++
				require.Regexp(t, "it had to wait for (learned rate|pause) on this ", why.Error())
			}
		}
		atLeast(t, "calls refused for room", refused, 1)
	})
}

func TestCallsThatTimeOutDoNotEndABan(t *testing.T) {
	const from, until = 5 * time.Second, 55 * time.Second
	for _, withReset := range []bool{false, true} {
		inBubble(t, fmt.Sprint("a reset in its headers: ", withReset), func(t *testing.T) {
			r := newRun(unconfigured(t), Conditions{})
			r.provide(r.during(from, until, func(_ *call, a *answer) {
				a.status = http.StatusTooManyRequests
				if withReset {
					draft6Headers(a.header, quotatest.State{Now: time.Now(), Size: 100, Period: time.Minute, Reset: until - r.now()})
				}
			}))
			r.credential = dueIn(t, 5*time.Second, bearer)
			r.steady(8, until, mixed(limited, 23, 4))

			throttles := 0
			for _, c := range r.wait() {
				for _, a := range c.attempts {
					if a.throttled() {
						throttles++
					}
				}
			}
			atMost(t, "calls sent into the ban, those in flight and the four that show it included", throttles, 14)
		})
	}
}

func TestAPaceThatRefusesCallsSoonFindsThatItsLimitHasGone(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRun(unconfigured(t), Conditions{})
		r.provide(r.during(0, time.Minute, limit{algorithm: bucket, size: 2, period: time.Second}.rule()))
		r.credential = dueIn(t, 3*time.Second, bearer)
		r.steady(10, 2*time.Minute, mixed(limited, 1, 1))

		atLeast(t, "calls served in the last 40 s", servedFrom(r.wait(), 80*time.Second), 400)
	})
}
