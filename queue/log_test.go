package queue_test

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sluice/sluice/queue"
	"github.com/sluice/sluice/throttle"
)

// A logbook is a logger's output, with times as offsets from its making.
type logbook struct {
	out  strings.Builder
	hook func(context.Context, queue.Event)
}

func newLogbook(level slog.Level) *logbook {
	b, start := &logbook{}, time.Now()
	b.hook = queue.Log(slog.New(slog.NewTextHandler(&b.out, &slog.HandlerOptions{
		Level: level,
		ReplaceAttr: func(_ []string, a slog.Attr) slog.Attr {
			if a.Value.Kind() == slog.KindTime {
				return slog.Duration(a.Key, a.Value.Time().Sub(start))
			}
			return a
		},
	})))
	return b
}

func (b *logbook) lines() []string { return strings.Split(strings.TrimSpace(b.out.String()), "\n") }

func (b *logbook) queue(t *testing.T, cfg queue.Config) (do func(result error)) {
	t.Helper()
	cfg.Name, cfg.OnEvent = "db", b.hook
	q, err := queue.New(cfg)
	require.NoError(t, err)
	return func(result error) { _ = q.Do(t.Context(), func(context.Context) error { return result }) }
}

func TestLogExplainsEachSlowCall(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := newLogbook(slog.LevelInfo)
		do := b.queue(t, queue.Config{Limit: throttle.Leaky(1, 2*time.Second), MaxWait: 6 * time.Second, NoLearning: true})
		do(nil)
		do(queue.Throttled(nil, 5*time.Second))
		do(queue.Throttled(nil, time.Minute))
		do(nil)
		assert.Equal(t, []string{
			`time=2s level=INFO msg="sluice: call waited" host=db attempt=1 wait=2s held_by=Limit`,
			`time=2s level=WARN msg="sluice: told to slow down" host=db attempt=1 pause=5s`,
			`time=7s level=INFO msg="sluice: call waited" host=db attempt=1 wait=5s held_by=pause`,
			`time=7s level=WARN msg="sluice: call refused" host=db held_by=pause setting=MaxWait ` +
				`error="sluice: db: not sent: cannot leave in time (MaxWait 6s); held by pause; try again in 1m0s"`,
		}, b.lines())
	})
}

func TestLogExplainsACallerWhoHungUp(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := newLogbook(slog.LevelInfo)
		q, err := queue.New(queue.Config{MaxInFlight: 1, OnEvent: b.hook})
		require.NoError(t, err)
		ctx, hangUp := context.WithCancel(t.Context())
		time.AfterFunc(3*time.Second, hangUp)
		require.ErrorIs(t, q.Do(t.Context(), func(context.Context) error { return q.Do(ctx, nil) }), context.Canceled)
		assert.Equal(t, []string{
			`time=3s level=INFO msg="sluice: caller hung up while waiting" host=queue wait=3s held_by=MaxInFlight`,
		}, b.lines())
	})
}

func TestLogCountsEveryRefusalOfAStorm(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := newLogbook(slog.LevelInfo)
		do := b.queue(t, queue.Config{Limit: throttle.Leaky(1, time.Hour), MaxWait: queue.NoWait})
		do(nil)
		for range 25 {
			var wg sync.WaitGroup
			for range 40 {
				wg.Go(func() { do(nil) })
			}
			wg.Wait()
			time.Sleep(time.Second)
		}
		time.Sleep(time.Hour)
		do(nil) // this one passes, and brings out the end of the storm

		lines := b.lines()
		require.Len(t, lines, 4)
		assert.NotContains(t, lines[0], "suppressed")
		assert.Regexp(t, `^time=10s .* at=9s suppressed=398$`, lines[1])
		assert.Regexp(t, `^time=20s .* at=19s suppressed=399$`, lines[2])
		assert.Regexp(t, `^time=1h0m25s .* at=24s suppressed=199$`, lines[3])

		do(nil)
		assert.Regexp(t, `^time=1h0m25s .*refused.*"$`, b.lines()[4], "a new storm is logged at once")
	})
}

func TestLogShowsTheLongestWaitThatItHeldBack(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := newLogbook(slog.LevelDebug)
		for i, wait := range []time.Duration{time.Millisecond, 2 * time.Second, 3 * time.Second, time.Minute, 4 * time.Second} {
			b.hook(t.Context(), queue.Event{Kind: queue.EventSent, Host: fmt.Sprint("h", i), Pattern: "*", Route: "/a", Wait: wait, HeldBy: "Limit"})
			time.Sleep(time.Second)
		}
		time.Sleep(6 * time.Second)
		b.hook(t.Context(), queue.Event{Kind: queue.EventSent})
		assert.Equal(t, []string{
			`time=0s level=DEBUG msg="sluice: call waited" host=h0 pattern=* route=/a wait=1ms held_by=Limit`,
			`time=1s level=INFO msg="sluice: call waited" host=h1 pattern=* route=/a wait=2s held_by=Limit`,
			`time=11s level=INFO msg="sluice: call waited" host=h3 pattern=* route=/a wait=1m0s held_by=Limit at=3s suppressed=2`,
		}, b.lines())
	})
}

func TestLogIsBoundedWhateverTheNames(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := newLogbook(slog.LevelInfo)
		for i := range 5000 {
			b.hook(t.Context(), queue.Event{Kind: queue.EventRetry, Pattern: fmt.Sprint(i), Status: 503})
		}
		assert.Len(t, b.lines(), 129)
		b.hook(t.Context(), queue.Event{Kind: queue.EventStoreDown})
		assert.Contains(t, b.lines()[129], "store is down")

		time.Sleep(10 * time.Second)
		b.hook(t.Context(), queue.Event{Kind: queue.EventRetry, Pattern: "new"})
		require.Len(t, b.lines(), 132)
		assert.Contains(t, b.lines()[130], "suppressed=4870")
		assert.Contains(t, b.lines()[131], "pattern=new")
	})
}

func TestLogEndsOnTheTrueStateOfAFlappingStore(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := newLogbook(slog.LevelInfo)
		for range 50 {
			b.hook(t.Context(), queue.Event{Kind: queue.EventStoreDown, Host: "db", Pattern: "db", Err: errors.New("no\nanswer")})
			b.hook(t.Context(), queue.Event{Kind: queue.EventStoreUp, Host: "db", Pattern: "db"})
		}
		time.Sleep(10 * time.Second)
		b.hook(t.Context(), queue.Event{Kind: queue.EventSent})
		assert.Equal(t, []string{
			`time=0s level=ERROR msg="sluice: store is down" host=db error="no\nanswer"`,
			`time=10s level=INFO msg="sluice: store is back" host=db at=0s suppressed=98`,
		}, b.lines())
	})
}

func TestLogAllocatesNothingForWhatItDoesNotWrite(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := newLogbook(slog.LevelInfo)
		for _, e := range []queue.Event{
			{Kind: queue.EventSent},
			{Kind: queue.EventSent, Wait: time.Millisecond},
			{Kind: queue.EventRefused, Err: &queue.Error{Reason: queue.ErrFull, Setting: "Capacity"}},
		} {
			assert.Zero(t, testing.AllocsPerRun(100, func() { b.hook(t.Context(), e) }), e)
		}
		assert.Len(t, b.lines(), 1)
	})
}
