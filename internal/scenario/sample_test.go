package scenario

import (
	"fmt"
	"net/http"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/sluice/sluice/throttle/memstore"
	"github.com/sluice/sluice/transport"
)

// The oldest calls in the line are then all bad, and look like a ban or an ever lower limit.
func TestARowOfBadItemsAtTheFrontOfTheLineCostsNoGoodOne(t *testing.T) {
	withStore := func(t *testing.T) Client { return sluiceWith(t, transport.Config{Store: memstore.New()}) }
	for name, tc := range map[string]struct {
		client              func(*testing.T) Client
		first               int
		interval, ban, hint time.Duration
	}{
		"in a stream":          {unconfigured, 100, 100 * time.Millisecond, 0, 0},
		"with a hint":          {unconfigured, 100, 100 * time.Millisecond, 0, 5 * time.Second},
		"at the start":         {unconfigured, 0, 100 * time.Millisecond, 0, 0},
		"all at once":          {unconfigured, 0, time.Millisecond, 0, 0},
		"behind a ban":         {unconfigured, 0, time.Millisecond, 20 * time.Second, 0},
		"with a store as well": {withStore, 100, 100 * time.Millisecond, 0, 0},
	} {
		inBubble(t, name, func(t *testing.T) {
			r := newRun(tc.client(t), Conditions{})
			r.provide(r.during(0, tc.ban, bare429), only(isDoomed, refuse(http.StatusTooManyRequests, tc.hint)))
			r.stream(400, tc.interval, func(i int) request {
				if i >= tc.first && i < tc.first+40 {
					return request{role: doomed, target: withID("GET /v1/orders", i)}
				}
				return request{role: limited, target: withID("GET /v1/orders", i)}
			})

			atMost(t, "good calls that failed", measured(t, r).Failed, 0)
			good := slices.DeleteFunc(slices.Clone(r.wait()), isDoomed)
			longest := slices.MaxFunc(good, func(a, b *call) int { return int(a.wait() - b.wait()) })
			assert.Less(t, longest.wait(), tc.ban+time.Minute, "%v", longest)
		})
	}
}

func TestASampleOvertakesNoWriteOfItsOwnResource(t *testing.T) {
	for _, writes := range []int{2, 12} {
		inBubble(t, fmt.Sprint(writes, " writes"), func(t *testing.T) {
			r := newRun(unconfigured(t), Conditions{})
			r.provide(only(isDoomed, bare429))
			r.stream(40, time.Millisecond, func(i int) request { return request{role: doomed, target: withID("PUT /v1/orders", i)} })
			r.sleepUntil(100 * time.Millisecond)
			r.stream(writes, time.Millisecond, same(request{role: limited, target: withID("PUT /v1/orders", 99)}))

			good := slices.DeleteFunc(slices.Clone(r.wait()), isDoomed)
			atMost(t, "writes that failed", measured(t, r).Failed, 0)
			assert.True(t, slices.IsSortedFunc(good, func(a, b *call) int { return int(a.attempts[0].sent - b.attempts[0].sent) }))
		})
	}
}
