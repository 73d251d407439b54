package scenario

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"
)

// PromptWait is the wait that a healthy call should stay under.
const PromptWait = 300 * time.Millisecond

// Figures are what a run measured.
type Figures struct {
	// Healthy counts the healthy calls. Succeeded is the share of them that ended
	// in a 200, and Prompt the share that waited under PromptWait.
	Healthy           int
	Succeeded, Prompt float64
	// Unhindered is the share of healthy calls that waited only for their own
	// retries: they were prompt, and no retry left later than go-retryablehttp's would.
	Unhindered float64

	// Calls counts all calls, and Throttled the attempts that the provider refused.
	Calls, Throttled int
	// Failed counts the calls that did not end in a 200, other than those that the
	// provider would never accept.
	Failed int
	// IntoBan counts the first attempt that the provider refused, and those it
	// refused that left after that answer had come back. The rest were in flight.
	IntoBan int
	// Used is the share of the provider's allowance that became 200s, where the scenario states one.
	Used float64

	waits             []time.Duration // of the healthy calls, shortest first
	firstFailed, slow *call
}

// figures waits for all calls to end, and measures them.
func (r *run) figures() Figures {
	calls := r.wait()
	f := Figures{Calls: len(calls)}
	var succeeded, prompt, unhindered, inSpan float64
	for _, c := range calls {
		if c.role != doomed && !c.served() {
			f.Failed++
			f.firstFailed = cmp.Or(f.firstFailed, c)
		}
		if c.served() && c.end <= r.span {
			inSpan++
		}
		if c.role != healthy {
			continue
		}
		f.waits = append(f.waits, c.wait())
		if c.served() {
			succeeded++
		}
		if c.wait() >= PromptWait {
			f.slow = cmp.Or(f.slow, c)
			continue
		}
		prompt++
		if c.retriedOnTime() {
			unhindered++
		}
	}
	slices.Sort(f.waits)

	// A share of nothing is NaN, which meets no target.
	f.Healthy = len(f.waits)
	n := float64(f.Healthy)
	f.Succeeded, f.Prompt, f.Unhindered = succeeded/n, prompt/n, unhindered/n
	if r.allowance > 0 {
		f.Used = inSpan / r.allowance
	}
	f.Throttled = len(rejections(calls))
	if f.Throttled > 0 {
		f.IntoBan = 1 + len(informed(calls))
	}
	return f
}

// retriedOnTime reports whether each retry left within go-retryablehttp's backoff: a second, doubling.
func (c *call) retriedOnTime() bool {
	for i, retry := range c.attempts[1:] {
		if retry.sent-c.attempts[i].answered > time.Second<<i {
			return false
		}
	}
	return true
}

// A rejection is an attempt that the provider refused.
type rejection struct {
	attempt
	call *call
}

// rejections returns the refused attempts of calls, in the order they left.
func rejections(calls []*call) []rejection {
	var all []rejection
	for _, c := range calls {
		for _, a := range c.attempts {
			if a.throttled() {
				all = append(all, rejection{a, c})
			}
		}
	}
	slices.SortStableFunc(all, func(a, b rejection) int { return cmp.Compare(a.sent, b.sent) })
	return all
}

// informed returns the rejections that left once the client had heard of one.
func informed(calls []*call) []rejection {
	all, heard := rejections(calls), forever
	for _, t := range all {
		heard = min(heard, t.answered)
	}
	return slices.DeleteFunc(all, func(t rejection) bool { return t.sent < heard })
}

// String gives the figures, and the first call that failed and the first that was slow.
func (f Figures) String() string {
	var b strings.Builder
	fmt.Fprintf(&b, "%d calls, %d failed, %d throttles (%d not in flight)", f.Calls, f.Failed, f.Throttled, f.IntoBan)
	if f.Used > 0 {
		fmt.Fprintf(&b, ", %.1f%% of the allowance used", 100*f.Used)
	}
	if f.Healthy > 0 {
		fmt.Fprintf(&b, "\n%d healthy: %.2f%% succeeded, %.2f%% prompt, %.2f%% unhindered; wait p50 %s, p95 %s, p99 %s, longest %s",
			f.Healthy, 100*f.Succeeded, 100*f.Prompt, 100*f.Unhindered, f.wait(50), f.wait(95), f.wait(99), f.wait(100))
	}
	if f.firstFailed != nil {
		fmt.Fprintf(&b, "\nfirst to fail: %v", f.firstFailed)
	}
	if f.slow != nil && f.slow != f.firstFailed {
		fmt.Fprintf(&b, "\nfirst to wait: %v", f.slow)
	}
	return b.String()
}

func (f Figures) wait(percentile int) string {
	wait := f.waits[(len(f.waits)*percentile+99)/100-1]
	if wait == forever {
		return "never sent"
	}
	return wait.Round(time.Millisecond).String()
}
