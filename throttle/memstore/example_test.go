package memstore_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"time"

	"github.com/sluice/sluice/queue"
	"github.com/sluice/sluice/throttle"
	"github.com/sluice/sluice/throttle/memstore"
)

// Each queue stands for a process. The third finds that the other two have spent the hour's calls.
func Example() {
	store := memstore.New()
	for range 3 {
		q, err := queue.New(queue.Config{Name: "sms", Limit: throttle.Window(2, time.Hour), Store: store})
		if err != nil {
			log.Fatal(err)
		}
		err = q.Do(context.Background(), func(context.Context) error { return nil })
		fmt.Println("refused:", errors.Is(err, queue.ErrTooLate))
	}
	// Output:
	// refused: false
	// refused: false
	// refused: true
}
