package queue_test

import (
	"context"
	"log"
	"log/slog"
	"os"
	"time"

	"github.com/sluice/sluice/queue"
	"github.com/sluice/sluice/throttle"
)

func ExampleLog() {
	logger := slog.New(slog.NewTextHandler(os.Stdout, &slog.HandlerOptions{
		ReplaceAttr: func(_ []string, a slog.Attr) slog.Attr {
			if a.Key == slog.TimeKey || a.Key == "error" {
				return slog.Attr{} // these vary from run to run
			}
			return a
		},
	}))
	q, err := queue.New(queue.Config{
		Name:    "mail",
		Limit:   throttle.Leaky(1, time.Hour),
		OnEvent: queue.Log(logger),
	})
	if err != nil {
		log.Fatal(err)
	}
	// All but the first of these are refused, and that makes one line.
	for range 1000 {
		_ = q.Do(context.Background(), func(context.Context) error { return nil })
	}
	// Output: level=WARN msg="sluice: call refused" host=mail held_by=Limit setting=MaxWait
}
