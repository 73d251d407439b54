//go:build unix

package soak

import (
	"errors"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sluice/sluice/queue"
	"github.com/sluice/sluice/throttle"
	"github.com/sluice/sluice/transport"
)

// A budget is a cap on one path of the paid host, and what was really spent under it.
type budget struct {
	path, unit string // a cap on calls has no unit
	limit      int
	spent      atomic.Int64 // by the origin's count
	refusals   atomic.Int64 // calls that Sluice refused because the cap was spent
}

// cents is the price of a call, which the caller and the origin both know.
func cents(id int) int { return 1 + id%5 }

func (b *budget) charge(id int) {
	if b.unit == "" {
		b.spent.Add(1)
	} else {
		b.spent.Add(int64(cents(id)))
	}
}

// A paidHost is a server with caps, which the Transports that share Redis call.
type paidHost struct {
	url     string
	zone    *time.Location // it is noon there, so that no day ends during the run
	budgets []*budget
	clients []*http.Client // one for each Transport

	// A cap is exact after a loss once each process has been to the store. Until then,
	// open is locked, and callers make other calls.
	open sync.RWMutex

	exactArrivals, exactSpent atomic.Int64
	outages                   atomic.Int64 // of the store, each of which may waste a grant or delay a refund
}

func newPaidHost() *paidHost {
	now := time.Now().UTC()
	calls := max(60, int(6*length.Seconds())) // few enough to run out well before the end
	return &paidHost{
		zone:    time.FixedZone("noon", (12-now.Hour())*3600),
		budgets: []*budget{{path: "/calls", limit: calls}, {path: "/cents", unit: "cents", limit: 3 * calls}},
	}
}

func (p *paidHost) host() string { return strings.TrimPrefix(p.url, "https://") }

// settings adds the caps to a host's settings.
func (p *paidHost) settings(h transport.Host) transport.Host {
	h.Routes = map[string]transport.Route{}
	for _, b := range p.budgets {
		limit := throttle.Daily(b.limit, p.zone)
		if b.unit != "" {
			limit = limit.Of(b.unit)
		}
		h.Routes[b.path] = transport.Route{Limit: limit}
	}
	h.Routes[exactPath] = transport.Route{Limit: throttle.Daily(exactCap, p.zone)}
	return h
}

// Calls that are cut short, and losses of the store, may leave some of a budget unused.
// So one more cap is spent with neither, and has to be used in full.
const exactPath, exactCap = "/exact", 20

// serveExact redirects two calls in three, and throttles a few. More would teach a slow pace.
func (p *paidHost) serveExact(w http.ResponseWriter, r *http.Request) {
	switch n := p.exactArrivals.Add(1); {
	case n%3 == 0:
		p.exactSpent.Add(1)
	case n == 1 || n == 10:
		fail(http.StatusTooManyRequests, 10, "Retry-After", "0.01")(w, r)
	default:
		redirect(http.StatusTemporaryRedirect, "")(w, r)
	}
}

// spendExactly has the processes take turns at the exact cap, while the other traffic goes on.
func (p *paidHost) spendExactly(t *testing.T) {
	t.Helper()
	ctx := queue.WithPriority(queue.WithMaxWait(t.Context(), patience), queue.High)
	outagesBefore := p.outages.Load()
	var doubtful int64 // on a loaded machine an attempt or a store's reply can time out, and may count
	for n, start := 0, time.Now(); p.exactSpent.Load() <= exactCap; n++ {
		require.Less(t, time.Since(start), 2*patience, "the cap on %s was not reached", exactPath)
		resp, err := p.clients[n%len(p.clients)].Do(kind{method: http.MethodPost, path: exactPath}.request(ctx, p.url, "exact"))
		if isSpentCap(err) {
			break
		}
		if err == nil {
			_ = resp.Body.Close()
			continue
		}
		if errors.Is(err, queue.ErrStore) || !errors.As(err, new(*queue.Error)) {
			doubtful++
		}
		time.Sleep(100 * ms)
	}
	t.Logf("%s: %d spent of %d, and %d in doubt", exactPath, p.exactSpent.Load(), exactCap, doubtful)
	assert.LessOrEqual(t, p.exactSpent.Load(), int64(exactCap), "the cap on %s was overspent", exactPath)
	assert.GreaterOrEqual(t, p.exactSpent.Load()+doubtful+p.outages.Load()-outagesBefore, int64(exactCap), "the cap on %s counted calls that were not acted on", exactPath)
}

// reopen has each process make a call under each cap, which restores its tally, and
// then lets the callers go on. The origin does not charge for these calls.
func (p *paidHost) reopen(t *testing.T) {
	t.Helper()
	defer p.open.Unlock()
	ctx := queue.WithUnits(t.Context(), "cents", 1)
	for _, client := range p.clients {
		for _, b := range p.budgets {
			require.Eventually(t, func() bool {
				resp, err := client.Do(kind{method: http.MethodGet, path: b.path}.request(ctx, p.url, "free"))
				if err == nil {
					_ = resp.Body.Close()
				}
				return err == nil || isSpentCap(err)
			}, patience, 5*ms)
		}
	}
}

func isSpentCap(err error) bool {
	refusal, ok := errors.AsType[*queue.Error](err)
	return ok && refusal.HeldBy == "spent cap"
}

// awaitRefusals waits until each cap has refused more calls.
func (p *paidHost) awaitRefusals(t *testing.T) {
	t.Helper()
	for _, b := range p.budgets {
		b.refusals.Store(0)
	}
	for _, b := range p.budgets {
		assert.Eventually(t, func() bool { return b.refusals.Load() >= 10 }, patience, 10*ms, "the cap on %s was not reached", b.path)
	}
}

func (p *paidHost) check(t *testing.T) {
	t.Helper()
	for _, b := range p.budgets {
		// A call that was cut short may count without having arrived, so a little is left over.
		t.Logf("%s: %d spent of %d", b.path, b.spent.Load(), b.limit)
		assert.Positive(t, b.spent.Load())
		assert.LessOrEqual(t, b.spent.Load(), int64(b.limit), "the cap on %s was overspent", b.path)
	}
}
