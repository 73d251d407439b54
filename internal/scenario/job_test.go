package scenario

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/sluice/sluice/queue"
	"github.com/sluice/sluice/transport"
	"github.com/sluice/sluice/transport/preset"
	"github.com/sluice/sluice/transport/transporttest"
)

// A job is a list of calls, the pool that works through it, and the limit that it meets.
type job struct {
	name           string
	limit          limit // Only its arithmetic is used. The dialect words the answers.
	dialect        dialect
	target         string // A final "/" is followed by an id.
	workers, calls int
	latency        time.Duration // Zero means 50 ms.
	begins         time.Duration // after midnight, which is when fixed windows open
}

func perSecondOf(a algorithm, size int) limit {
	return limit{algorithm: a, size: size, period: time.Second}
}
func perMinuteOf(a algorithm, size int) limit {
	return limit{algorithm: a, size: size, period: time.Minute}
}

// bursting is a bucket that holds only so many calls.
func bursting(burst int) algorithm {
	return func(size int, period time.Duration) transporttest.Limit {
		return transporttest.Bucket(size, period, burst)
	}
}

// jobPatience is how long a job's callers wait before they hang up. It is several times the longest job.
const jobPatience = 3 * time.Hour

// A jobResult is what became of a job.
type jobResult struct {
	calls, failed  []*call
	throttled      int
	took, shortest time.Duration
}

func (f jobResult) String() string {
	text := fmt.Sprintf("%d calls, %d failed, %d throttles; took %v, and the shortest time is %v",
		len(f.calls), len(f.failed), f.throttled, f.took.Round(time.Millisecond), f.shortest.Round(time.Millisecond))
	if len(f.failed) > 0 {
		text += fmt.Sprintf("\nfirst to fail: %v", f.failed[0])
	}
	return text
}

// play runs the job through a client, and logs its figures.
func (j job) play(t *testing.T, client Client) (f jobResult) {
	t.Helper()
	j.latency = cmp.Or(j.latency, 50*time.Millisecond)
	synctest.Test(t, func(*testing.T) { f.shortest = j.shortest() })
	synctest.Test(t, func(t *testing.T) {
		time.Sleep(j.begins)
		r, allowance := newRun(worded(client), Conditions{Latency: j.latency}), newCounter(j.limit)
		r.provide(func(_ *call, a *answer) { j.dialect.say(allowance.take(), a) })

		ctx, hangUp := context.WithCancel(t.Context())
		defer time.AfterFunc(jobPatience, hangUp).Stop()
		r.credential = withContext(func(_ context.Context, c *call) context.Context { return context.WithValue(ctx, callKey{}, c) })

		var taken atomic.Int64
		for range j.workers {
			r.wg.Go(func() {
				for i := int(taken.Add(1)); i <= j.calls; i = int(taken.Add(1)) {
					r.do(j.request(i))
				}
			})
		}
		f.calls = r.wait()
		f.took, f.throttled = r.now(), len(rejections(f.calls))
	})
	for _, c := range f.calls {
		if !c.served() || c.attempts[len(c.attempts)-1].throttled() {
			f.failed = append(f.failed, c)
		}
	}
	t.Log(f)
	return f
}

// withContext signs as usual, and changes the context of each request.
func withContext(change func(context.Context, *call) context.Context) credential {
	return func(req *http.Request, c *call) {
		bearer(req, c)
		*req = *req.WithContext(change(req.Context(), c))
	}
}

func (j job) request(i int) request {
	collection, hasID := strings.CutSuffix(j.target, "/")
	if hasID {
		return request{role: limited, target: withID(collection, i)}
	}
	return request{role: limited, target: j.target}
}

// shortest is the time that the pool takes if each call leaves as soon as the limit has room for it.
func (j job) shortest() time.Duration {
	time.Sleep(j.begins)
	start, allowance := time.Now(), newCounter(j.limit)
	free := make([]time.Time, j.workers) // when each worker's last call is answered
	for i := range j.calls {
		time.Sleep(time.Until(free[i%j.workers]))
		for wait := allowance.take().RetryAfter; wait > 0; wait = allowance.take().RetryAfter {
			time.Sleep(wait)
		}
		free[i%j.workers] = time.Now().Add(j.latency)
	}
	return time.Since(start) + j.latency
}

// finish plays each job as a subtest. No call may fail, and the job may take 1.3 times the shortest time.
func finish(t *testing.T, client func(*testing.T) Client, also func(*testing.T, jobResult), jobs ...job) {
	t.Helper()
	for _, j := range jobs {
		t.Run(j.name, func(t *testing.T) {
			t.Parallel()
			f := j.play(t, client(t))
			atMost(t, "calls that failed", len(f.failed), 0)
			atMost(t, "time over the shortest", f.took.Seconds()/f.shortest.Seconds(), 1.3)
			also(t, f)
		})
	}
}

// metTheLimit checks that a job whose provider gives no warning was throttled, or it would test nothing.
func metTheLimit(t *testing.T, f jobResult) {
	t.Helper()
	atLeast(t, "throttles", f.throttled, 1)
}

func throttledAtMost(n int) func(*testing.T, jobResult) {
	return func(t *testing.T, f jobResult) {
		t.Helper()
		atMost(t, "throttles", f.throttled, n)
	}
}

func TestTheShortestTimeIsThatOfTheLimitOrOfThePool(t *testing.T) {
	for want, j := range map[time.Duration]job{
		4*time.Minute + 3*time.Second:   {limit: perMinuteOf(fixedWindow, 600), workers: 20, calls: 3000},
		19*time.Second + time.Second/10: {limit: perSecondOf(bucket, 50), workers: 20, calls: 1000},
		100 * time.Second:               {limit: perSecondOf(bucket, 50), workers: 1, calls: 1000},
	} {
		j.latency = 100 * time.Millisecond
		synctest.Test(t, func(t *testing.T) { assert.InDelta(t, want, j.shortest(), float64(time.Millisecond)) })
	}
}

func TestAJobFinishesAgainstGoogles403(t *testing.T) {
	user, project := google403("userRateLimitExceeded"), google403("rateLimitExceeded")
	finish(t, unconfigured, metTheLimit,
		job{name: "600 a minute", limit: perMinuteOf(fixedWindow, 600), dialect: user, target: "GET /drive/v3/files/", workers: 20, calls: 3000},
		job{name: "POSTs, in a sliding minute", limit: perMinuteOf(slidingWindow, 100), dialect: project, target: "POST /drive/v3/files", workers: 10, calls: 1050},
		job{name: "compressed", limit: perSecondOf(bucket, 10), dialect: gzipped(user), target: "GET /drive/v3/files/", workers: 20, calls: 600},
	)
}

func TestAJobFinishesAgainstAWS(t *testing.T) {
	const dynamoDB = "com.amazonaws.dynamodb.v20120810#ProvisionedThroughputExceededException"
	finish(t, unconfigured, metTheLimit,
		job{name: "400 ThrottlingException", limit: perSecondOf(bucket, 50), dialect: awsJSON("ThrottlingException"), target: "POST /rpc", workers: 20, calls: 3000},
		job{name: "400 with a namespace, compressed", limit: perSecondOf(bucket, 10), dialect: gzipped(awsJSON(dynamoDB)), target: "POST /rpc", workers: 10, calls: 600},
		job{name: "400 in XML", limit: perSecondOf(fixedWindow, 10), dialect: awsXML, target: "POST /rpc", workers: 50, calls: 600},
		job{name: "400 in a header", limit: perSecondOf(slidingWindow, 10), dialect: awsHeader, target: "POST /functions/", workers: 5, calls: 600},
		job{name: "503 SlowDown", limit: perSecondOf(bucket, 100), dialect: s3SlowDown, target: "GET /bucket/", workers: 20, calls: 3000},
		job{name: "503 SlowDown to PUTs", limit: perSecondOf(fixedWindow, 20), dialect: s3SlowDown, target: "PUT /bucket/", workers: 64, calls: 1000},
	)
}

// The benchmarks run these against a real nginx.
func TestAJobFinishesAgainstA503ThatComesWithTheRate(t *testing.T) {
	finish(t, unconfigured, metTheLimit,
		job{name: "a burst of 20", limit: perSecondOf(bursting(20), 50), dialect: nginx503, target: "GET /items/", workers: 64, calls: 2000, latency: 2 * time.Millisecond},
		job{name: "no burst", limit: perSecondOf(bursting(1), 20), dialect: nginx503, target: "GET /items/", workers: 64, calls: 800},
		job{name: "one URL", limit: perSecondOf(bursting(5), 10), dialect: nginx503, target: "GET /search", workers: 8, calls: 400},
	)
}

func TestACallerWaitsAsLongAsTheBodySays(t *testing.T) {
	spent := perMinuteOf(fixedWindow, 20)
	spent.spent = spent.size
	for name, d := range map[string]dialect{"retryDelay": googleRetryInfo, "retryDelay, compressed": gzipped(googleRetryInfo), "retry_after": telegramRetryAfter} {
		finish(t, unconfigured, throttledAtMost(1),
			job{name: name + ", one call told 45.8 s", limit: spent, dialect: d, target: "POST /v1/messages", workers: 1, calls: 1, begins: 14200 * time.Millisecond})
		finish(t, unconfigured, throttledAtMost(10),
			job{name: name + ", ten windows", limit: perMinuteOf(fixedWindow, 20), dialect: d, target: "POST /v1/messages", workers: 1, calls: 210})
	}
}

func TestOneCallerFinishesWhenTheWaitIsNowhereAndTheWindowIsAMinute(t *testing.T) {
	finish(t, unconfigured, metTheLimit,
		job{name: "60 in a fixed window", limit: perMinuteOf(fixedWindow, 60), dialect: only429, target: "GET /v1/items/", workers: 1, calls: 630},
		job{name: "60 in a sliding window", limit: perMinuteOf(slidingWindow, 60), dialect: only429, target: "POST /v1/items", workers: 1, calls: 630},
		job{name: "10, from the middle of a window", limit: perMinuteOf(fixedWindow, 10), dialect: only429, target: "GET /v1/items/", workers: 1, calls: 205, begins: 25 * time.Second},
		job{name: "100, then a 403", limit: perMinuteOf(fixedWindow, 100), dialect: google403("rateLimitExceeded"), target: "GET /v1/items/", workers: 1, calls: 1050},
	)
}

func TestAJobKeepsToAQuotaWhateverItsHeadersAreCalled(t *testing.T) {
	for name, d := range map[string]dialect{
		"Fastly":            prefixed("Fastly-RateLimit-"),
		"Sentry":            prefixed("X-Sentry-Rate-Limit-"),
		"an unknown vendor": prefixed("X-Acme-RateLimit-"),
		"IETF draft 12":     draft12,
	} {
		window := limit{algorithm: fixedWindow, size: 50, period: 30 * time.Second}
		finish(t, unconfigured, throttledAtMost(0), job{name: name, limit: window, dialect: d, target: "POST /v1/items/", workers: 10, calls: 175})
		finish(t, unconfigured, throttledAtMost(1), job{name: name + ", a backlog of minutes", limit: window, dialect: d, target: "POST /v1/items/", workers: 10, calls: 425})
	}
}

// If calls that would wait long were refused, each refusal would free a worker to fail the next.
func TestALargePoolFinishesUnderAQuotaOfTokens(t *testing.T) {
	const callsAMinute = 30_000 / tokensPerCall
	finish(t, unconfigured, func(*testing.T, jobResult) {},
		job{name: "200 workers", limit: perMinuteOf(bucket, callsAMinute), dialect: openAITokens, target: "POST /v1/responses", workers: 200, calls: 2000},
		job{name: "50 workers", limit: perMinuteOf(bucket, callsAMinute), dialect: openAITokens, target: "POST /v1/responses", workers: 50, calls: 500},
		job{name: "slow answers", limit: perMinuteOf(bucket, callsAMinute), dialect: anthropicTokens, target: "POST /v1/messages", workers: 200, calls: 600, latency: 3 * time.Second},
		job{name: "a window", limit: perMinuteOf(fixedWindow, callsAMinute), dialect: openAITokens, target: "POST /v1/responses", workers: 400, calls: 630},
	)
}

func TestAJobFinishesAgainstShopifysGraphQLBucket(t *testing.T) {
	queries := func(workers, calls, cost int) job {
		return job{
			name:    fmt.Sprintf("%d workers, %d queries of %d", workers, calls, cost),
			limit:   limit{algorithm: bucket, size: shopifyPoints / cost, period: shopifyPoints / shopifyRestoreRate * time.Second},
			dialect: shopifyGraphQL, target: "POST /admin/api/2025-01/graphql.json", workers: workers, calls: calls,
		}
	}
	finish(t, func(t *testing.T) Client { return sluice(t, preset.Shopify()) }, func(*testing.T, jobResult) {},
		queries(50, 300, 250), queries(1, 50, 1000), queries(200, 600, 50))
}

// crowd is a goroutine for each of 3,000 calls, against 33 a second.
func crowd(name string, a algorithm, d dialect, latency time.Duration) job {
	return job{name: name, limit: perSecondOf(a, 33), dialect: d, target: "GET /v1/items/", workers: 3000, calls: 3000, latency: latency}
}

func TestThousandsOfGoroutinesFinishWithFewThrottles(t *testing.T) {
	finish(t, unconfigured, throttledAtMost(2*3000/100),
		crowd("a window, in headers", fixedWindow, prefixed("X-RateLimit-"), 80*time.Millisecond),
		crowd("a bucket, bare", bucket, only429, 20*time.Millisecond),
	)
}

func TestGoroutinesPastCapacityAreRefusedUnsent(t *testing.T) {
	const capacity = 1000
	f := crowd("", fixedWindow, prefixed("X-RateLimit-"), 50*time.Millisecond).play(t, sluice(t, transport.Host{Capacity: capacity}))

	atLeast(t, "calls that succeeded", len(f.calls)-len(f.failed), capacity)
	atMost(t, "429s in 100 calls", 100*float64(f.throttled)/float64(len(f.calls)), 2)
	for _, c := range f.failed {
		if len(c.attempts) > 0 || !errors.Is(c.err, queue.ErrFull) {
			t.Fatalf("want a call that fails to be refused unsent with ErrFull: %v", c)
		}
	}
}
