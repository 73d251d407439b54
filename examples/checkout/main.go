// Checkout lets customers' charges go ahead of a batch of refunds that spends the
// same allowance. It needs no network and takes about four seconds. Stop it
// sooner, with Ctrl-C or SIGTERM, to see it drain: no call is cut off, and each
// refund is either made or known not to have been sent.
//
//	go run ./examples/checkout
package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log"
	"net/http"
	"os"
	"os/signal"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/sluice/sluice/queue"
	"github.com/sluice/sluice/throttle"
	"github.com/sluice/sluice/transport"
	"github.com/sluice/sluice/transport/transporttest"
)

const (
	refunds       = 150
	checkoutEvery = 310 * time.Millisecond
	grace         = 500 * time.Millisecond // for calls that still wait at a signal
)

func main() {
	if _, err := untilSignal(os.Stdout, newProvider()); err != nil {
		log.Fatal(err)
	}
}

func newProvider() *transporttest.Provider {
	return transporttest.New(transporttest.Config{
		Limit:   transporttest.Bucket(50, time.Second, 5),
		Latency: func() time.Duration { return 80 * time.Millisecond },
	})
}

func untilSignal(out io.Writer, base http.RoundTripper) (tally, error) {
	stop, release := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer release()
	return run(stop, out, base)
}

// run takes checkouts until the batch is done or stop ends, and then drains.
func run(stop context.Context, out io.Writer, base http.RoundTripper) (tally, error) {
	t, err := transport.New(transport.Config{Base: base, Hosts: map[string]transport.Host{
		"pay.example.com": {Limit: throttle.Leaky(45, time.Second), Billed: true},
	}})
	if err != nil {
		return tally{}, err
	}
	s := &shop{client: &http.Client{Transport: t}, out: out}
	fmt.Fprintf(out, "Refunding %d orders while customers check out. Ctrl-C drains.\n", refunds)

	// Calls do not take their context from stop: that would cut them off in flight.
	var batch, checkouts sync.WaitGroup
	for range refunds {
		batch.Go(s.refund)
	}
	stop, finish := context.WithCancel(stop)
	go func() { batch.Wait(); finish() }()
	for tick := time.Tick(checkoutEvery); stop.Err() == nil; {
		select {
		case <-tick:
			checkouts.Go(s.checkOut)
		case <-stop.Done():
		}
	}

	// Shutdown waits only for queued calls, so the program waits for those in flight.
	ctx, cancel := context.WithTimeout(context.Background(), grace)
	defer cancel()
	err = t.Shutdown(ctx)
	batch.Wait()
	checkouts.Wait()
	if err != nil {
		fmt.Fprintf(out, "The queue was not empty after %v, so the rest were refused.\n", grace)
	}
	fmt.Fprintf(out, "%d checkouts, %d refunds made, %d left for the next run, %d in doubt.\n", s.checkouts, s.refunded, s.left, s.inDoubt)
	return s.tally, nil
}

type shop struct {
	client *http.Client

	mu  sync.Mutex
	out io.Writer
	tally
}

type tally struct {
	checkouts, refunded, left, inDoubt int
	longestCheckoutWait                time.Duration
}

func (s *shop) checkOut() {
	// A customer is waiting: go first, or hear at once that it will take too long.
	ctx := queue.WithMaxWait(queue.WithPriority(context.Background(), queue.High), time.Second)
	receipt, err := s.post(ctx, "/v1/charges")

	s.mu.Lock()
	defer s.mu.Unlock()
	if err != nil {
		fmt.Fprintln(s.out, "checkout failed:", err)
		return
	}
	s.checkouts++
	s.longestCheckoutWait = max(s.longestCheckoutWait, receipt.Wait())
	fmt.Fprintf(s.out, "checkout waited %4v, with %3d refunds still to make\n", receipt.Wait().Round(time.Millisecond), refunds-s.refunded)
}

func (s *shop) refund() {
	receipt, err := s.post(queue.WithPriority(context.Background(), queue.Low), "/v1/refunds")

	s.mu.Lock()
	defer s.mu.Unlock()
	switch {
	case err == nil:
		s.refunded++
	case receipt.MaybeSent():
		s.inDoubt++
	default:
		s.left++
	}
}

func (s *shop) post(ctx context.Context, path string) (*queue.Receipt, error) {
	ctx, receipt := queue.Track(ctx)
	req, err := http.NewRequestWithContext(ctx, http.MethodPost, "https://pay.example.com"+path, strings.NewReader("amount=500"))
	if err != nil {
		return receipt, err
	}
	resp, err := s.client.Do(req)
	if err != nil {
		return receipt, err
	}
	defer resp.Body.Close()
	if resp.StatusCode != http.StatusOK {
		return receipt, errors.New(resp.Status)
	}
	return receipt, nil
}
