package queue

import (
	"context"
	"time"

	"github.com/sluice/sluice/internal/sched"
)

// A Receipt records what became of the calls made with a context from [Track].
// It is safe for concurrent use.
type Receipt sched.Receipt

// Track returns a context whose calls the Receipt records: every attempt, every
// redirect, and every retry that an SDK makes by itself. Use one per operation.
func Track(ctx context.Context) (context.Context, *Receipt) {
	ctx, r := sched.Track(ctx)
	return ctx, (*Receipt)(r)
}

// MaybeSent is false only if nothing can have been acted on: every attempt was
// refused here, turned away with a 429, or provably never left. Then it is safe
// to tell a customer that they were not charged, or to try another provider.
func (r *Receipt) MaybeSent() bool {
	sent, _, _ := (*sched.Receipt)(r).Read()
	return sent
}

// Attempts returns how many attempts have left a queue.
func (r *Receipt) Attempts() int {
	_, n, _ := (*sched.Receipt)(r).Read()
	return n
}

// Wait returns the time spent in queues, backoff included.
func (r *Receipt) Wait() time.Duration {
	_, _, d := (*sched.Receipt)(r).Read()
	return d
}

// Settle gives the true amount of a unit for the last attempt, at any time after
// it has left. The difference from its estimate is refunded, or becomes a debt
// that later calls wait out. After redirects it goes to the hop that was charged
// the unit. A negative amount is ignored. With a Store, Settle returns once the
// store has the figure or has failed.
func (r *Receipt) Settle(unit string, actual int) {
	(*sched.Receipt)(r).Settle(unit, int64(actual))
}
