// Checkout lets customers' charges go ahead of a batch of refunds that spends the
// same allowance. Part way through, the provider goes down: refunds wait for it, and
// charges fail over to a second provider, so long as that cannot charge anyone twice.
// It needs no network and takes about seven seconds. Stop it sooner, with Ctrl-C or
// SIGTERM, to see it drain: no call is cut off, and each refund is either made or
// known not to have been sent.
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
)

const (
	primary = "pay.example.com"
	backup  = "backup.example.com"

	refunds       = 150
	checkoutEvery = 310 * time.Millisecond
	grace         = 500 * time.Millisecond // for calls that still wait at a signal
)

func main() {
	n := newNetwork()
	n.fail(1500*time.Millisecond, 4*time.Second)
	if _, err := untilSignal(os.Stdout, n); err != nil {
		log.Fatal(err)
	}
}

func untilSignal(out io.Writer, base http.RoundTripper) (tally, error) {
	stop, release := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer release()
	return run(stop, out, base)
}

// run takes checkouts until the batch is done or stop ends, and then drains.
func run(stop context.Context, out io.Writer, base http.RoundTripper) (tally, error) {
	t, err := transport.New(transport.Config{Base: base, Hosts: map[string]transport.Host{
		primary: {Limit: throttle.Leaky(45, time.Second), Billed: true},
		backup:  {Billed: true},
	}})
	if err != nil {
		return tally{}, err
	}
	s := &shop{client: &http.Client{Transport: t}, out: out}
	fmt.Fprintf(out, "Refunding %d orders while customers check out. Ctrl-C drains.\n", refunds)

	// Calls do not take their context from stop: that would cut them off in flight.
	var batch, checkouts sync.WaitGroup
	for order := range refunds {
		batch.Go(func() { s.refund(order) })
	}
	stop, finish := context.WithCancel(stop)
	go func() { batch.Wait(); finish() }()
	tick := time.Tick(checkoutEvery)
	for order := refunds; stop.Err() == nil; order++ {
		select {
		case <-tick:
			checkouts.Go(func() { s.checkOut(order) })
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
	fmt.Fprintf(out, "%d checkouts (%d by the backup), %d refunds made, %d left for the next run, %d in doubt.\n",
		s.checkouts, s.failedOver, s.refunded, s.left, s.inDoubt)
	return s.tally, nil
}

type shop struct {
	client *http.Client

	mu  sync.Mutex
	out io.Writer
	tally
}

type tally struct {
	checkouts, failedOver, refunded, left, inDoubt int
	longestCheckoutWait                            time.Duration
}

func (s *shop) checkOut(order int) {
	// A customer is waiting: go first, and wait a second at most, even for an outage to end.
	ctx := queue.WithMaxWait(queue.WithPriority(context.Background(), queue.High), time.Second)
	receipt, err := s.post(ctx, primary, "charges", order)
	// The receipt knows if nothing can have been charged. After a 503 or a timeout the
	// customer may have been, so that is no reason to fail over.
	failOver := err != nil && !receipt.MaybeSent()
	if failOver {
		receipt, err = s.post(ctx, backup, "charges", order)
	}

	s.mu.Lock()
	defer s.mu.Unlock()
	switch {
	case err != nil && receipt.MaybeSent():
		s.inDoubt++
		fmt.Fprintf(s.out, "order %d may have been charged, so look it up: %v\n", order, err)
	case err != nil:
		fmt.Fprintf(s.out, "order %d was not charged: %v\n", order, err)
	case failOver:
		s.checkouts++
		s.failedOver++
		fmt.Fprintf(s.out, "checkout went to %s, since %s could not take it\n", backup, primary)
	default:
		s.checkouts++
		s.longestCheckoutWait = max(s.longestCheckoutWait, receipt.Wait())
		fmt.Fprintf(s.out, "checkout waited %4v, with %3d refunds still to make\n", receipt.Wait().Round(time.Millisecond), refunds-s.refunded)
	}
}

// refund has no second provider to turn to, and so waits out an outage.
func (s *shop) refund(order int) {
	receipt, err := s.post(queue.WithPriority(context.Background(), queue.Low), primary, "refunds", order)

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

func (s *shop) post(ctx context.Context, host, action string, order int) (*queue.Receipt, error) {
	ctx, receipt := queue.Track(ctx)
	url := fmt.Sprintf("https://%s/v1/orders/%d/%s", host, order, action)
	req, err := http.NewRequestWithContext(ctx, http.MethodPost, url, strings.NewReader("amount=500"))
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
