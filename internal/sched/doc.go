// Package sched is the one scheduler behind packages queue and transport. It
// decides who waits, who goes next and who is refused.
//
// Allowance is spent when a call leaves, not when it arrives. A call has to pass
// up to four gates at once: a learned quota, its route, its queue, and the total
// over all queues. If all are open and nobody waits at them, it leaves without a
// timer or an allocation. Otherwise it joins the line of its widest gate, the
// root, and dispatchLocked releases that line from the front. A call at the front
// that a narrower gate holds is parked in that gate's own line, out of the others'
// way. When that gate opens it offers its first call back to the root, one at a time.
//
// A group is what one mutex and one timer cover: a queue, or all the queues
// under a total. The clock is read under the mutex, and users' callbacks never
// run under it.
package sched
