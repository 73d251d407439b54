// Package sluice is the root of a library for outbound throttling: it spends a
// downstream's allowance fully, stays inside it, and never repeats a call that is
// not safe to repeat. This package holds no code.
//
// # Tasks
//
// Most programs make one Transport with transport.New, and set it as an
// http.Client's. Each task has a page in the module's docs directory.
//
//   - To run a batch job, give that client to a pool of workers. The limit is
//     learned if you set none. See docs/batch.md.
//   - To keep checkout ahead of a batch, use queue.WithPriority. Across a fleet,
//     share the limit through a throttle.Store. See docs/priority.md.
//   - To stay inside a budget, set a throttle.Daily or throttle.Monthly cap, and
//     keep its count in a store. transport.Transport.Allowances says what is left.
//     See docs/budget.md.
//   - To fail over, ask transport.Transport.Forecast who has room, or look for
//     queue.ErrDown. See docs/failover.md.
//   - To call an LLM provider, use preset.OpenAI or preset.Anthropic, and correct
//     each estimate with queue.Receipt.Settle. See docs/llm.md.
//   - To use gRPC, add sluicegrpc.DialOptions to the connection. See docs/grpc.md.
//   - To test your own code, call the fake provider of transporttest.New.
//     See docs/testing.md.
//
// # Packages
//
//   - [github.com/sluice/sluice/transport] is an http.RoundTripper with a
//     queue for each host. It honours 429s and retries what is safe.
//   - [github.com/sluice/sluice/transport/preset] has the settings for known providers.
//   - [github.com/sluice/sluice/transport/sluicegrpc] puts gRPC calls through the same queues.
//   - [github.com/sluice/sluice/queue] is one such queue, to wrap round any
//     call. It also has the per-call settings, the receipts and the errors.
//   - [github.com/sluice/sluice/throttle] describes the limits that they enforce.
//   - [github.com/sluice/sluice/throttle/filestore] keeps what was spent across restarts, and
//     [github.com/sluice/sluice/throttle/redisstore] shares it across machines.
//   - [github.com/sluice/sluice/transport/transporttest] is a fake provider for tests.
//
// Most limiters reserve a future time when a call arrives, and then sleep. Sluice
// spends allowance when a call leaves. So a caller who hangs up costs nothing, a
// pause reaches calls that already wait, a stall causes no burst, and an urgent
// call can go first.
package sluice
