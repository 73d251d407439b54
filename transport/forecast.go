package transport

import (
	"errors"
	"net/http"
	"time"

	"github.com/sluice/sluice/queue"
)

// Forecast returns how long req would wait to leave if it were sent now, or the
// [*queue.Error] that it would be refused with. Use it to pick the key, region or provider
// that has room. It sends nothing, charges nothing, reports no event, and keeps no queue.
//
// It counts the request's cost, units, priority, tenant and deadline; the limits, caps
// and pauses; what has been learned; and the calls that would go first. It reserves
// nothing, so a call that comes in between can make the wait longer. Some waits are estimates:
//
//   - The wait for a slot assumes that answers take their usual time.
//   - In an outage the wait is until the next test may go. If the request cannot wait that
//     long, the error matches [queue.ErrDown].
//   - A learned quota that has yet to prove itself gives its wait, and never a refusal. A
//     request that cannot wait that long is sent sooner, to test the quota.
//
// With a Store, Forecast reads what the whole fleet has spent. That takes a round trip, or
// two under an Overall limit, and ends early if the request's context does.
//
// Forecast neither reads nor closes req.Body. A Host's Key and Estimate see the body through
// req.GetBody, which [http.NewRequest] sets for a body in memory. Without that, they see
// a body that cannot be read.
func (t *Transport) Forecast(req *http.Request) (time.Duration, error) {
	if req == nil || req.URL == nil {
		return 0, errNoURL
	}
	return t.engine.Forecast(req.Context(), &queue.Call{To: queue.Destination{Scheme: req.URL.Scheme, Host: req.URL.Host}, Request: req})
}

var errNoURL = errors.New("sluice: the request has no URL")
