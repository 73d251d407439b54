package filestore_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"os"
	"path/filepath"
	"time"

	"github.com/sluice/sluice/queue"
	"github.com/sluice/sluice/throttle"
	"github.com/sluice/sluice/throttle/filestore"
)

// Each run of a job carries on from what the runs before it have spent.
func ExampleOpen() {
	dir, err := os.MkdirTemp("", "job")
	if err != nil {
		log.Fatal(err)
	}
	defer func() { _ = os.RemoveAll(dir) }()

	job := func() error {
		store, err := filestore.Open(filepath.Join(dir, "allowance"))
		if err != nil {
			return err
		}
		q, err := queue.New(queue.Config{Name: "geocoder", Limit: throttle.Window(2, time.Hour), Store: store})
		if err != nil {
			return err
		}
		return q.Do(context.Background(), func(context.Context) error { return nil })
	}
	for run := 1; run <= 3; run++ {
		fmt.Println("run", run, "refused:", errors.Is(job(), queue.ErrTooLate))
	}
	// Output:
	// run 1 refused: false
	// run 2 refused: false
	// run 3 refused: true
}
