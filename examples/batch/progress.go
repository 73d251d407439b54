package main

import (
	"fmt"
	"io"
	"strings"
	"sync"
	"sync/atomic"
	"time"
)

const (
	barWidth    = 30
	redrawEvery = 250 * time.Millisecond

	// The time left comes from the rate over the latest redraws. An average
	// over the whole job would be misled by the burst that a provider allows at first.
	recentRedraws = 12
)

// A progress draws a bar and the time left, on one line of a terminal.
type progress struct {
	out      io.Writer
	total    int
	start    time.Time
	done     atomic.Int64
	stopping chan struct{}
	drawing  sync.WaitGroup
}

func startProgress(out io.Writer, total int) *progress {
	p := &progress{out: out, total: total, start: time.Now(), stopping: make(chan struct{})}
	p.drawing.Go(p.redraw)
	return p
}

// advance counts one item as done. Goroutines may call it at once.
func (p *progress) advance() { p.done.Add(1) }

// stop draws the bar for the last time, and ends its line.
func (p *progress) stop() {
	close(p.stopping)
	p.drawing.Wait()
	p.draw(int(p.done.Load()), "in "+time.Since(p.start).Round(time.Second/10).String())
	fmt.Fprintln(p.out)
}

func (p *progress) redraw() {
	ticker := time.NewTicker(redrawEvery)
	defer ticker.Stop()
	counts := []int{0} // the items done at each recent redraw, oldest first
	for {
		select {
		case <-p.stopping:
			return
		case <-ticker.C:
		}
		done := int(p.done.Load())
		gained, span := done-counts[0], time.Duration(len(counts))*redrawEvery
		counts = append(counts, done)
		if len(counts) > recentRedraws {
			counts = counts[1:]
		}

		note := "waiting"
		if gained > 0 {
			left := span * time.Duration(p.total-done) / time.Duration(gained)
			note = left.Round(time.Second).String() + " left"
		}
		p.draw(done, note)
	}
}

func (p *progress) draw(done int, note string) {
	fmt.Fprintf(p.out, "\r[%-*s] %d/%d, %-14s", barWidth, strings.Repeat("#", barWidth*done/p.total), done, p.total, note)
}
