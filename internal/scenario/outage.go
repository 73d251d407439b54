package scenario

import (
	"context"
	"fmt"
	"net"
	"net/http"
	"sync/atomic"
	"syscall"
	"time"
)

// The scenarios in this file have providers that fail, and never say 429.

// A Fault is a way in which a provider fails.
type Fault struct {
	Name string
	rule rule
}

// The faults. A provider that hangs answers nobody who has a deadline.
var (
	Unavailable = Fault{"503s", refuse(http.StatusServiceUnavailable, 0)}
	FailsFast   = Fault{"502s at once", func(_ *call, a *answer) { a.status, a.latency = http.StatusBadGateway, a.latency/20 }}
	Resets      = Fault{"lost connections", func(_ *call, a *answer) {
		a.status, a.err = 0, &net.OpError{Op: "read", Net: "tcp", Err: syscall.ECONNRESET}
	}}
	Hangs = Fault{"hangs", func(_ *call, a *answer) { a.status, a.latency = http.StatusGatewayTimeout, time.Hour }}
)

// An Outage is a fault that lasts for a while, and begins once calls have been passing.
type Outage struct {
	Fault
	Length time.Duration
}

// outageBegins is late enough for a cold start to be over.
const outageBegins = 2 * time.Second

func (o Outage) ends() time.Duration { return outageBegins + o.Length }

func (o Outage) on(r *run) rule { return r.during(outageBegins, o.ends(), o.rule) }

// OutageFigures are what a run with failures measured.
type OutageFigures struct {
	Figures
	// Reached counts the attempts that met the fault. Repeated counts the calls that arrived more than once.
	Reached, Repeated int
	// Recovery is the time from the end of the outage until a call that then passed was sent.
	Recovery time.Duration
	// Unsent holds the errors of the calls that never reached the provider.
	Unsent []error
}

func (f OutageFigures) String() string {
	return fmt.Sprintf("%d attempts met the fault, %d calls were not sent, and recovery took %v\n%v",
		f.Reached, len(f.Unsent), f.Recovery.Round(time.Millisecond), f.Figures)
}

func (r *run) outageFigures(ends time.Duration) OutageFigures {
	f := OutageFigures{Figures: r.figures(), Recovery: forever}
	f.Reached = f.Throttled
	for _, c := range r.calls {
		switch n := len(c.attempts); {
		case n == 0:
			f.Unsent = append(f.Unsent, c.err)
			continue
		case n > 1:
			f.Repeated++
		}
		if sent := c.attempts[len(c.attempts)-1].sent; c.served() && sent >= ends {
			f.Recovery = min(f.Recovery, sent-ends)
		}
	}
	return f
}

// Batch has a pool work until a little after the outage. Its calls use one method, on so many endpoints.
func (o Outage) Batch(client Client, c Conditions, method string, workers, endpoints int) OutageFigures {
	r := newRun(client, c)
	r.provide(o.on(r))
	// Without an outage the list would take twice as long as the time before one.
	calls := int64(workers) * int64(2*outageBegins/r.Latency+8)
	var taken atomic.Int64
	for range workers {
		r.wg.Go(func() {
			for i := int(taken.Add(1)); int64(i) <= calls; i = int(taken.Add(1)) {
				r.do(request{role: limited, target: withID(method+" /v1/"+collections[i%endpoints], i)})
			}
		})
	}
	return r.outageFigures(o.ends())
}

// Charges offers POSTs with no idempotency key, each with a deadline, until ten seconds after the outage.
func (o Outage) Charges(client Client, c Conditions, perSecond int, deadline time.Duration) OutageFigures {
	r := newRun(client, c)
	r.client = deadlines{r.client, deadline}
	r.provide(o.on(r))
	r.steady(perSecond, o.ends()+10*time.Second, same(request{role: limited, target: "POST /v1/charges"}))
	return r.outageFigures(o.ends())
}

// EndpointDown has one endpoint fail for a minute, while another stays well. Each is
// offered so many calls a second, with 5 s deadlines.
func (f Fault) EndpointDown(client Client, c Conditions, toDead, toWell int) OutageFigures {
	o, r := Outage{f, time.Minute}, newRun(client, c)
	r.client = deadlines{r.client, 5 * time.Second}
	r.provide(only(isDoomed, o.on(r)))
	r.steady(toDead, o.ends(), func(i int) request { return request{role: doomed, target: withID("GET /v1/reports", i)} })
	r.steady(toWell, o.ends(), func(i int) request { return request{target: withID("GET /v1/orders", i)} })
	return r.outageFigures(o.ends())
}

// Scattered has a share of attempts fail at random for a minute, while so many calls come a second.
func (f Fault) Scattered(client Client, c Conditions, share float64, method string, perSecond int) OutageFigures {
	o, r := Outage{f, time.Minute}, newRun(client, c)
	r.client = deadlines{r.client, 3*time.Second + 2*r.Latency}
	r.provide(only(func(c *call) bool { return r.unlucky(c, len(c.attempts), share) }, o.on(r)))
	r.steady(perSecond, o.ends(), func(i int) request { return request{target: withID(method+" /v1/orders", i)} })
	return r.outageFigures(o.ends())
}

// deadlines gives each call a deadline. The provider's answers have no body that this could cut short.
type deadlines struct {
	client http.RoundTripper
	after  time.Duration
}

func (d deadlines) RoundTrip(req *http.Request) (*http.Response, error) {
	ctx, cancel := context.WithTimeout(req.Context(), d.after)
	defer cancel()
	return d.client.RoundTrip(req.WithContext(ctx))
}
