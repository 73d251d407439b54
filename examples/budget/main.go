// Budget shows a cron job that may spend one dollar a month on text messages.
// What it has spent is kept in a file, so run it a few times:
//
//	go run ./examples/budget
//
// Each message is charged at its highest price before it leaves, and settled at
// its true price afterwards. The provider is embedded.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"log"
	"net/http"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"time"

	"github.com/sluice/sluice/queue"
	"github.com/sluice/sluice/throttle"
	"github.com/sluice/sluice/throttle/filestore"
	"github.com/sluice/sluice/transport"
	"github.com/sluice/sluice/transport/transporttest"
)

const budgetCents, highestPrice, messages = 100, 12, 5

func main() {
	path := flag.String("file", filepath.Join(os.TempDir(), "sluice-budget"), "where spending is kept; delete it to start afresh")
	flag.Parse()
	fmt.Println("spending is kept in", *path)
	if err := run(context.Background(), os.Stdout, *path); err != nil {
		log.Fatal(err)
	}
}

func run(ctx context.Context, out io.Writer, path string) error {
	base := transporttest.New(transporttest.Config{Handler: http.HandlerFunc(provider)})
	store, err := filestore.Open(path)
	if err != nil {
		return err
	}
	t, err := transport.New(transport.Config{
		Base:  base, // leave this out to use the network
		Store: store,
		Hosts: map[string]transport.Host{
			"sms.example.com": {Limit: throttle.Monthly(budgetCents, time.UTC).Of("cents"), Billed: true},
		},
	})
	if err != nil {
		return err
	}
	client := &http.Client{Transport: t}

	for range messages {
		price, err := send(ctx, client, "Your order has shipped.")
		refused, ok := errors.AsType[*queue.Error](err)
		if ok && errors.Is(refused, queue.ErrCapSpent) {
			reopens := time.Now().Add(refused.RetryAfter).Round(time.Minute).UTC()
			fmt.Fprintln(out, "not sent: the budget is spent until", reopens.Format(time.DateOnly))
			break
		}
		if err != nil {
			return err
		}
		fmt.Fprintf(out, "sent for %d cents\n", price)
	}
	return t.Shutdown(ctx)
}

// send sends one message and returns its price. If that is never learned, the estimate stands.
func send(ctx context.Context, client *http.Client, text string) (int, error) {
	ctx, receipt := queue.Track(queue.WithUnits(ctx, "cents", highestPrice))
	req, err := http.NewRequestWithContext(ctx, http.MethodPost, "https://sms.example.com/messages", strings.NewReader(text))
	if err != nil {
		return 0, err
	}
	resp, err := client.Do(req)
	if err != nil {
		return 0, err
	}
	defer resp.Body.Close()
	price, err := strconv.Atoi(resp.Header.Get("Price-Cents"))
	if err != nil {
		return 0, fmt.Errorf("%s with no price: %w", resp.Status, err)
	}
	receipt.Settle("cents", price)
	return price, nil
}

func provider(w http.ResponseWriter, _ *http.Request) { w.Header().Set("Price-Cents", "8") }
