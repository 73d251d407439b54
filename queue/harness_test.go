package queue_test

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/sluice/sluice/queue"
)

const (
	ms  = time.Millisecond
	sec = time.Second
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// A timeline plays calls against a queue in virtual time, and writes down what
// becomes of each: "a 100ms" left then, and "a 100ms queue full" was refused then.
type timeline struct {
	*queue.Queue
	ctx     context.Context
	start   time.Time
	latency time.Duration
	calls   sync.WaitGroup

	mu  sync.Mutex
	log []string
}

func play(t *testing.T, cfg queue.Config, script func(*testing.T, *timeline)) {
	t.Helper()
	synctest.Test(t, func(t *testing.T) {
		q, err := queue.New(cfg)
		require.NoError(t, err)
		ctx, cancel := context.WithCancel(t.Context())
		l := &timeline{Queue: q, ctx: ctx, start: time.Now()}
		defer l.calls.Wait()
		defer cancel()
		script(t, l)
	})
}

// call starts a call, and returns once it has left, been refused, or is waiting.
func (l *timeline) call(ctx context.Context, name string) {
	latency := l.latency
	l.calls.Go(func() {
		err := l.Do(ctx, func(context.Context) error {
			l.note(name, "")
			time.Sleep(latency)
			return nil
		})
		if refusal, ok := errors.AsType[*queue.Error](err); ok {
			err = refusal.Reason
		}
		if err != nil {
			l.note(name, " "+err.Error())
		}
	})
	synctest.Wait()
}

func (l *timeline) many(ctx context.Context, name string, n int) {
	for range n {
		l.call(ctx, name)
	}
}

func (l *timeline) note(name, what string) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.log = append(l.log, fmt.Sprint(name, " ", time.Since(l.start), what))
}

// at sleeps until the given time, and returns what has happened since it was last asked.
func (l *timeline) at(d time.Duration) []string {
	time.Sleep(d - time.Since(l.start))
	synctest.Wait()
	l.mu.Lock()
	defer l.mu.Unlock()
	log := l.log
	l.log = nil
	return log
}

// refusal makes a call that must be refused.
func (l *timeline) refusal(ctx context.Context, t *testing.T) *queue.Error {
	t.Helper()
	var refusal *queue.Error
	require.ErrorAs(t, l.Do(ctx, func(context.Context) error { return errors.New("it was sent") }), &refusal)
	return refusal
}

func (l *timeline) tenant(name string) context.Context { return queue.WithTenant(l.ctx, name) }

func (l *timeline) priority(p queue.Priority) context.Context { return queue.WithPriority(l.ctx, p) }

func within(ctx context.Context, t *testing.T, d time.Duration) context.Context {
	ctx, cancel := context.WithTimeout(ctx, d)
	t.Cleanup(cancel)
	return ctx
}

func succeed(context.Context) error { return nil }
