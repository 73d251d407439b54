package scenario

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/sluice/sluice/queue"
	"github.com/sluice/sluice/throttle"
	"github.com/sluice/sluice/transport"
)

// silent is a latency that outlasts any ramp here, so that nothing is heard from the host.
var silent = Conditions{Latency: 5 * time.Second}

// sentBy counts the calls that had left by a time.
func sentBy(calls []*call, t time.Duration) (n int) {
	for _, c := range calls {
		if c.wait() <= t {
			n++
		}
	}
	return n
}

func TestAColdStartSends32CallsAndDoublesEvery100Milliseconds(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRun(unconfigured(t), silent)
		calls := r.allAtOnce(1100)

		for step := range 5 {
			// The total has doubled at least, and no step has sent more than twice the one before.
			at, least := time.Duration(step)*100*time.Millisecond, 32<<step
			atLeast(t, "calls sent by "+at.String(), sentBy(calls, at), least)
			atMost(t, "calls sent by "+at.String(), sentBy(calls, at), 2*least-32)
		}
		allServed(t, r)
	})
}

func TestACallThatCannotWaitSkipsTheRamp(t *testing.T) {
	for name, sign := range map[string]func(*testing.T) credential{
		"NoWait":                          func(*testing.T) credential { return withMaxWait(queue.NoWait) },
		"a short MaxWait":                 func(*testing.T) credential { return withMaxWait(10 * time.Millisecond) },
		"a MaxWait that ends part way up": func(*testing.T) credential { return withMaxWait(150 * time.Millisecond) },
		"a near deadline":                 func(t *testing.T) credential { return dueIn(t, 90*time.Millisecond, bearer) },
	} {
		inBubble(t, name, func(t *testing.T) {
			r := newRun(unconfigured(t), Conditions{})
			r.credential = sign(t)
			r.allAtOnce(500)
			allServed(t, r)
		})
	}
}

func TestTheRampTakesLittleOfADeadlineWhileLatencyIsUnknown(t *testing.T) {
	for deadline, atOnce := range map[time.Duration]int{3 * time.Second: 500, 9 * time.Second: 500, 10 * time.Second: 32} {
		inBubble(t, deadline.String(), func(t *testing.T) {
			r := newRun(unconfigured(t), Conditions{Latency: deadline * 79 / 100})
			r.credential = dueIn(t, deadline, bearer)
			assert.Equal(t, atOnce, sentBy(r.allAtOnce(500), 0))
			allServed(t, r)
		})
	}
}

func TestCallsThatTheRampHoldsDoNotCountAgainstCapacity(t *testing.T) {
	for name, cfg := range map[string]transport.Config{
		"the host's": {Hosts: map[string]transport.Host{"*": {Capacity: 10}}},
		"the total":  {Total: transport.Total{Capacity: 10}},
	} {
		inBubble(t, name, func(t *testing.T) {
			r := newRun(sluiceWith(t, cfg), silent)
			assert.Equal(t, 32, sentBy(r.allAtOnce(500), 0))
			allServed(t, r)
		})
	}
}

func TestThereIsNoRampWithALimitOrWithoutLearning(t *testing.T) {
	for name, host := range map[string]transport.Host{
		"NoLearning": {NoLearning: true},
		"a limit":    {Limit: throttle.Token(500, time.Second, 500)},
	} {
		inBubble(t, name, func(t *testing.T) {
			r := newRun(sluice(t, host), silent)
			assert.Equal(t, 500, sentBy(r.allAtOnce(500), 0))
		})
	}
}
