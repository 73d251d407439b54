package queue

import "time"

// latency follows how long a downstream takes to answer.
type latency struct {
	mean, dev time.Duration
	samples   int8
}

// room returns the time that a call should have left when it leaves.
func (l *latency) room() time.Duration { return l.mean + 4*l.dev }

func (l *latency) add(d time.Duration) {
	const memory = 16 // samples
	if l.samples == 0 {
		l.mean, l.dev, l.samples = d, d/8, 1
		return
	}
	// One stalled call must not make every deadline look too short. A real change
	// raises this ceiling within a few samples.
	d = min(d, 2*l.room()+100*time.Millisecond)
	l.samples = min(l.samples+1, memory)
	l.dev += ((d - l.mean).Abs() - l.dev) / time.Duration(l.samples)
	l.mean += (d - l.mean) / time.Duration(l.samples)
}
