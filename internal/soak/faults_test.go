//go:build unix

package soak

import (
	"context"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sluice/sluice/queue"
)

// A fault breaks something for about d, and mends it.
type fault struct {
	name string
	run  func(w *world, d time.Duration)
}

var schedule = []fault{
	{"providers answer 503", func(w *world, d time.Duration) { w.afflict(failing, d) }},
	{"Redis freezes", func(w *world, d time.Duration) {
		w.redis.Freeze()
		w.pass(d)
		w.redis.Thaw()
	}},
	{"providers are overloaded", func(w *world, d time.Duration) { w.afflict(overloaded, d) }},
	{"Pause, and Redis is emptied before Resume", func(w *world, d time.Duration) {
		w.pause(d)
		if timed() { // to restore the caps takes seconds
			w.emptyStore()
		}
		w.resume()
	}},
	{"providers drop connections", func(w *world, d time.Duration) {
		w.direct.CloseClientConnections()
		w.afflict(mute, d)
	}},
	{"Redis is killed, and restarts empty", func(w *world, d time.Duration) {
		w.redis.Kill()
		w.pass(d)
		w.loseData(w.redis.Restart)
	}},
	{"Update cuts every limit", func(w *world, d time.Duration) {
		w.cut = true
		w.pass(d)
		w.cut = false
	}},
	{"providers ban the fleet", func(w *world, d time.Duration) { w.afflict(banning, d) }},
	{"providers hang", func(w *world, d time.Duration) { w.afflict(hanging, d) }},
	{"Pause, and Resume in another process", func(w *world, d time.Duration) {
		w.pause(d)
		w.resume()
	}},
	{"providers answer 503 while Redis is frozen", func(w *world, d time.Duration) {
		w.redis.Freeze()
		w.afflict(failing, d)
		w.redis.Thaw()
	}},
}

// disturb runs the faults in turn until the time is up. A quick run meets each of them.
func (w *world) disturb() {
	chosen := regexp.MustCompile(*only)
	faults := slices.DeleteFunc(slices.Clone(schedule), func(f fault) bool { return !chosen.MatchString(f.name) })
	require.NotEmpty(w.t, faults, "-faults matches no fault")

	w.passUntil("a job never began", func() bool {
		return !slices.ContainsFunc(w.pools, func(p *pool) bool { return p.successes.Load() == 0 })
	})
	w.pass(*length / 20)
	for n := 0; time.Since(w.start) < *length || !timed() && n < len(faults); n++ {
		f := faults[n%len(faults)]
		f.run(w, max(250*ms, *length/50))
		if timed() {
			w.checkRecovery(f.name)
		} else {
			w.pass(step)
		}
		w.checkKeysExpire()
	}
	w.passUntil("traffic came to a halt", func() bool {
		return w.origin.arrivals.Load() >= leastArrivals && w.resets.sentEveryCode()
	})
}

// step is the time between two calls of Update.
const step = 125 * ms

// pass lets d go by. Meanwhile it updates the Transports in turn, and samples what the process uses.
func (w *world) pass(d time.Duration) {
	for end := time.Now().Add(d); time.Now().Before(end); w.updates++ {
		i := w.updates % len(w.sluices)
		require.NoError(w.t, w.sluices[i].Update(w.settings(i, w.updates/len(w.sluices))))
		if time.Since(w.start) > time.Duration(len(w.samples))**length/20 {
			w.samples = append(w.samples, measure(w.t))
		}
		time.Sleep(min(step, time.Until(end)))
	}
}

func (w *world) passUntil(complaint string, done func() bool) {
	for start := time.Now(); !done(); w.pass(step) {
		require.Less(w.t, time.Since(start), 2*patience, complaint)
	}
}

// afflict puts the providers in a condition for d.
func (w *world) afflict(c condition, d time.Duration) {
	ctx, cancel := context.WithTimeout(w.t.Context(), d)
	defer cancel()
	before := w.spell.Swap(&spell{c, ctx})
	w.pass(d)
	w.spell.Store(before)
}

// emptyStore makes a running Redis lose its data.
func (w *world) emptyStore() {
	w.loseData(func() {
		require.Eventually(w.t, func() bool { return w.admin.FlushAll(w.t.Context()).Err() == nil }, patience, 10*ms)
	})
}

// loseData calls lose, which empties Redis. The fleet then has three seconds to restore its caps.
// A quick run must pass on a machine that stalls for longer, so it holds capped calls back meanwhile.
func (w *world) loseData(lose func()) {
	if timed() {
		lose()
		return
	}
	w.origin.paid.open.Lock()
	lose()
	w.origin.paid.reopen(w.t)
}

// pause has one process pause every provider for longer than the run, and lets d go by.
func (w *world) pause(d time.Duration) {
	for _, p := range w.providers {
		w.requireOrdered(w.sluices[1].Pause(w.t.Context(), p.addr, *length+time.Hour))
	}
	const obeyedWithin = 3 * time.Second // two are promised, and calls that have left have yet to arrive
	w.pass(min(d, obeyedWithin))
	if d <= obeyedWithin {
		return
	}
	w.resetCounts()
	w.pass(d - obeyedWithin)
	for _, p := range w.providers {
		arrivals, _ := p.takeCounts()
		assert.Zero(w.t, arrivals, "calls of %q were sent during a Pause", p.job.name)
	}
}

func (w *world) resume() {
	for _, p := range w.providers {
		w.requireOrdered(w.sluices[2].Resume(w.t.Context(), p.addr))
	}
}

// requireOrdered accepts a Pause or Resume that a slow store has yet to hear of.
func (w *world) requireOrdered(err error) {
	if !errors.Is(err, queue.ErrStore) {
		require.NoError(w.t, err)
	}
}

func (w *world) resetCounts() {
	for _, p := range w.providers {
		p.takeCounts()
	}
}

// After a fault, each job has recoverySeconds to get back to full speed, and is then judged for judgedSeconds.
const recoverySeconds, judgedSeconds = 30, 10

// checkRecovery watches the calm after a fault. Each job must get back to full speed, and no further.
func (w *world) checkRecovery(fault string) {
	const last = recoverySeconds + judgedSeconds
	var outagesBefore int64
	for second, start := 0, time.Now(); second <= last; second++ {
		w.pass(time.Until(start.Add(time.Duration(second) * time.Second)))
		for _, p := range w.pools {
			p.history = append(p.history[:second], p.successes.Load())
		}
		if second == recoverySeconds {
			w.resetCounts()
			outagesBefore = w.storeOutages.Load()
		}
	}

	var report strings.Builder
	for pools := range slices.Chunk(w.pools, processes) {
		// The time that is reported is the start of the first four seconds at full speed.
		back := 0
		for back < recoverySeconds && !speedOf(pools, back, back+4).isFull {
			back++
		}
		speed := speedOf(pools, recoverySeconds, last)
		fmt.Fprintf(&report, "\n%-16s %2d s, then %3.0f%%; slowest process %3.0f%%", pools[0].name, back, 100*speed.fleet, 100*speed.slowest)
		if speed.isFull {
			continue
		}
		w.t.Errorf("%s: %q is still slow", fault, pools[0].name)
		for _, p := range pools {
			w.t.Logf("process %d: successes %v\n%+v", p.process, p.history, w.sluices[p.process].Stats()[p.provider.addr])
		}
	}
	w.t.Logf("%s: back at full speed after%s", fault, &report)

	if w.storeOutages.Load() > outagesBefore {
		w.t.Log("Redis was late meanwhile, so the fleet may have been over its limits")
		return
	}
	for _, p := range w.providers {
		arrivals, mostBusy := p.takeCounts()
		if p.job.slots > 0 {
			assert.LessOrEqual(w.t, mostBusy, p.job.slots, "%s: %q has too many calls in flight", fault, p.job.name)
		}
		assert.LessOrEqual(w.t, arrivals, p.job.speed*judgedSeconds*5/4, "%s: %q sends too many calls", fault, p.job.name)
	}
}
