package queue_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"time"

	"github.com/sluice/sluice/queue"
	"github.com/sluice/sluice/throttle"
)

// Pace any call, HTTP or not.
func ExampleQueue_Do() {
	q, err := queue.New(queue.Config{Limit: throttle.Leaky(100, time.Second)})
	if err != nil {
		log.Fatal(err)
	}
	for _, to := range []string{"ops", "billing"} {
		err := q.Do(context.Background(), func(context.Context) error {
			fmt.Println("mail to", to)
			return nil
		})
		if err != nil {
			log.Fatal(err)
		}
	}
	// Output:
	// mail to ops
	// mail to billing
}

// Pass on a downstream's "slow down", and handle the refusals that follow.
func ExampleThrottled() {
	q, err := queue.New(queue.Config{Name: "smtp", MaxWait: time.Second})
	if err != nil {
		log.Fatal(err)
	}
	send := func(context.Context) error { return queue.Throttled(errors.New("421 try later"), time.Minute) }
	fmt.Println(q.Do(context.Background(), send))

	if refusal, ok := errors.AsType[*queue.Error](q.Do(context.Background(), send)); ok {
		fmt.Println(refusal.Reason, "for a", refusal.HeldBy, "of", refusal.RetryAfter.Round(time.Minute))
	}
	// Output:
	// 421 try later
	// cannot leave in time for a pause of 1m0s
}

// Charge an estimate before the call, and the true figure after it.
func ExampleReceipt_Settle() {
	q, err := queue.New(queue.Config{Limit: throttle.Window(1000, time.Minute).Of("tokens"), MaxWait: queue.NoWait})
	if err != nil {
		log.Fatal(err)
	}
	complete := func(context.Context) error { return nil }
	estimate := queue.WithUnits(context.Background(), "tokens", 800)

	ctx, receipt := queue.Track(estimate)
	fmt.Println(q.Do(ctx, complete))
	fmt.Println(errors.Is(q.Do(estimate, complete), queue.ErrTooLate))
	receipt.Settle("tokens", 150)
	fmt.Println(q.Do(estimate, complete))
	// Output:
	// <nil>
	// true
	// <nil>
}
