package scenario

import (
	"context"
	"fmt"
	"net/http"
	"time"
)

// A Slowdown has a checkout with 3 s deadlines share a limit with a batch. For two seconds
// the provider takes 6 s over a call, and not its usual latency.
type Slowdown struct {
	Workers   int // of the batch
	PerSecond int // checkouts
	// Batch and Checkout are their targets. Mark, which may be nil, marks a checkout's context, as with a priority.
	Batch, Checkout string
	Mark            func(context.Context) context.Context
}

// Recovery plays the slowdown as Scenario.Run does. It returns how long after its start the
// last checkout began that was not served. The run goes on for a minute after that start.
func (s Slowdown) Recovery(client Client, conditions Conditions) time.Duration {
	const from, span = 20 * time.Second, 80 * time.Second
	r := newRun(client, conditions)
	r.provide(r.during(from, from+2*time.Second, func(_ *call, a *answer) { a.latency = 6 * time.Second }))
	isCheckout := func(c *call) bool { return c.role == healthy }
	r.client = bounded{r.client, func(ctx context.Context, c *call) (context.Context, context.CancelFunc) {
		if isCheckout(c) && s.Mark != nil {
			ctx = s.Mark(ctx)
		}
		return ctx, func() {}
	}}
	r.timeOut(isCheckout, 3*time.Second)
	r.pool(s.Workers, span, same(request{role: limited, target: s.Batch}))
	r.steady(s.PerSecond, span, same(request{role: healthy, target: s.Checkout}))

	var last time.Duration
	for _, c := range r.wait() {
		if isCheckout(c) && c.status != http.StatusOK {
			last = max(last, c.start-from)
		}
	}
	return last
}

func (s Slowdown) String() string {
	return fmt.Sprintf("%d workers on %s, %d a second on %s, marked %t", s.Workers, s.Batch, s.PerSecond, s.Checkout, s.Mark != nil)
}
