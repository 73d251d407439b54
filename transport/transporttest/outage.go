package transporttest

import (
	"context"
	"fmt"
	"net"
	"net/http"
	"syscall"
	"time"
)

// A Fault is the way in which calls fail during an outage.
type Fault int

const (
	// Unavailable answers each call with a 503, after the usual latency.
	Unavailable Fault = iota
	// Unreachable refuses connections, so calls never arrive. A handler cannot refuse a
	// connection, so on a loopback server the Provider drops it instead.
	Unreachable
	// Hanging answers nothing. It drops each call's connection when the outage ends.
	Hanging
)

type outage struct {
	fault    Fault
	until    time.Time
	replaced chan struct{} // closed when another outage takes its place
}

// Outage fails every call that comes in the next d. Those calls spend no allowance,
// and do not reach the Handler. It replaces an earlier outage, so a d of 0 ends one.
// It panics if fault is not one of the constants.
func (p *Provider) Outage(d time.Duration, fault Fault) {
	if fault < Unavailable || fault > Hanging {
		panic(fmt.Sprintf("transporttest: %d is no Fault; use Unavailable, Unreachable or Hanging", fault))
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.outage.replaced != nil {
		close(p.outage.replaced)
	}
	p.outage = outage{fault, time.Now().Add(d), make(chan struct{})}
}

// meetOutage returns the outage that is under way, if any, and then records the call.
func (p *Provider) meetOutage(r *http.Request) *outage {
	p.mu.Lock()
	defer p.mu.Unlock()
	now := time.Now()
	if !now.Before(p.outage.until) {
		return nil
	}
	if p.outage.fault != Unreachable {
		p.record(now, r).Failed = true
	}
	return new(p.outage)
}

// answer is Provider.answer during the outage.
func (o *outage) answer(ctx context.Context, w http.ResponseWriter, latency time.Duration) error {
	switch o.fault {
	case Unreachable:
		return &net.OpError{Op: "dial", Net: "tcp", Err: syscall.ECONNREFUSED}
	case Hanging:
		select {
		case <-time.After(time.Until(o.until)):
		case <-o.replaced:
		case <-ctx.Done():
		}
		return errLost
	default:
		sleep(ctx, latency)
		http.Error(w, http.StatusText(http.StatusServiceUnavailable), http.StatusServiceUnavailable)
		return nil
	}
}
