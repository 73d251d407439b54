// Mailer puts a queue round a client that is not HTTP. It sends a newsletter over
// SMTP within the relay's limits, lets a password reset go first, and rests when
// the relay says to try later. It needs no network and takes about three seconds.
//
//	go run ./examples/mailer
package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log"
	"net"
	"net/smtp"
	"net/textproto"
	"os"
	"sync"
	"time"

	"github.com/sluice/sluice/queue"
	"github.com/sluice/sluice/throttle"
)

const (
	readers  = 30
	attempts = 3
	rest     = time.Second // SMTP has no Retry-After
)

func main() {
	if err := run(os.Stdout, new(relay).dial); err != nil {
		log.Fatal(err)
	}
}

func run(out io.Writer, dial func() net.Conn) error {
	q, err := queue.New(queue.Config{Name: "relay", Limit: throttle.Leaky(20, time.Second), MaxInFlight: 2, MaxAttempts: attempts})
	if err != nil {
		return err
	}
	m := &mailer{queue: q, dial: dial}
	logger, start := log.New(out, "", 0), time.Now()

	var wg sync.WaitGroup
	post := func(priority queue.Priority, to, subject string) {
		wg.Go(func() {
			if err := m.send(queue.WithPriority(context.Background(), priority), to, subject); err != nil {
				logger.Printf("failed: %s to %s: %v", subject, to, err)
				return
			}
			logger.Printf("%.2fs %s to %s", time.Since(start).Seconds(), subject, to)
		})
	}
	for i := range readers {
		post(queue.Low, fmt.Sprintf("reader%d@example.com", i), "Newsletter")
	}
	time.Sleep(220 * time.Millisecond)
	post(queue.High, "user@example.com", "Password reset")
	wg.Wait()

	stats := q.Stats()
	logger.Printf("%d attempts, %d put off by the relay", stats.Sent, stats.Throttled)
	return nil
}

type mailer struct {
	queue *queue.Queue
	dial  func() net.Conn
}

// send tries again only if the relay has said to try later. Do repeats no other
// error, since only its caller knows what is safe to repeat.
func (m *mailer) send(ctx context.Context, to, subject string) error {
	return m.queue.Do(ctx, func(context.Context) error {
		err := m.deliver(to, subject)
		if putOff(err) {
			return queue.Throttled(err, rest) // which holds back every other mail too
		}
		return err
	})
}

// putOff reports whether err is a 4xx reply, which says that the mail was not
// taken and may be sent later.
func putOff(err error) bool {
	reply, ok := errors.AsType[*textproto.Error](err)
	return ok && reply.Code/100 == 4
}

// deliver is plain net/smtp, and knows nothing of the queue.
func (m *mailer) deliver(to, subject string) error {
	c, err := smtp.NewClient(m.dial(), "relay.example.com")
	if err != nil {
		return err
	}
	defer c.Close() //nolint:errcheck // the relay has said by then whether it took the mail
	if err := c.Mail("news@example.com"); err != nil {
		return err
	}
	if err := c.Rcpt(to); err != nil {
		return err
	}
	w, err := c.Data()
	if err != nil {
		return err
	}
	if _, err := fmt.Fprintf(w, "Subject: %s\r\n\r\nHello.\r\n", subject); err != nil {
		return err
	}
	return w.Close()
}
