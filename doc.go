// Package sluice is the root of a library for outbound throttling: it spends a
// downstream's allowance fully, stays inside it, and never repeats a call that is
// not safe to repeat. This package holds no code. Start with one of these:
//
//   - [github.com/sluice/sluice/transport] is an http.RoundTripper with a
//     queue for each host. It honours 429s and retries what is safe.
//   - [github.com/sluice/sluice/transport/sluicegrpc] puts gRPC calls through the same queues.
//   - [github.com/sluice/sluice/queue] is one such queue, to wrap round any
//     call. It also has the per-call settings, the receipts and the errors.
//   - [github.com/sluice/sluice/throttle] describes the limits that they enforce.
//
// Most limiters reserve a future time when a call arrives, and then sleep. Sluice
// spends allowance when a call leaves. So a caller who hangs up costs nothing, a
// pause reaches calls that already wait, a stall causes no burst, and an urgent
// call can go first.
package sluice
