package storeclient

import (
	"context"
	"errors"
	"fmt"

	"github.com/sluice/sluice/throttle"
)

// exchange makes one round trip, and is the only place where the store's timeout applies. It
// releases the Permit and calls done as soon as the reply comes or the time is up. A store may
// ignore its context, so exchange itself may return much later, with a reply that came too late.
func (l *Link) exchange(ctx context.Context, permit Permit, req throttle.Request, done func(throttle.Reply, error)) (late throttle.Reply, isLate bool) {
	ctx, cancel := context.WithTimeout(ctx, l.policy.Timeout)
	defer cancel()
	stopTimeout := context.AfterFunc(ctx, func() {
		permit.release(true)
		done(throttle.Reply{}, l.errTimeout)
	})
	reply, err := spend(ctx, l.store, req)
	inTime := stopTimeout()
	if !inTime {
		return reply, err == nil
	}
	permit.release(false)
	done(reply, err)
	return throttle.Reply{}, false
}

// spend calls the store. A store that panics, or whose reply does not fit, gives an error.
func spend(ctx context.Context, store throttle.Store, req throttle.Request) (reply throttle.Reply, err error) {
	defer func() {
		if p := recover(); p != nil {
			err = fmt.Errorf("panic: %v", p)
		}
	}()
	reply, err = store.Spend(ctx, req)
	if err == nil && (len(reply.Decisions) > len(req.Calls) || len(reply.Paused) > len(req.Scopes) ||
		reply.TurnScope < 0 || reply.TurnScope >= len(req.Scopes)) {
		err = errors.New("the reply does not match the request")
	}
	return reply, err
}

// ask makes one request within the Link's bounds. It returns as soon as ctx ends.
func (l *Link) ask(ctx context.Context, req throttle.Request) (throttle.Reply, error) {
	return l.askWith(ctx, req, l.Acquire)
}

// askAtOnce is ask for the few requests that a process makes one at a time, or under another's
// Permit. They go ahead of those that wait for one, since granted calls may be waiting for their reply.
func (l *Link) askAtOnce(ctx context.Context, req throttle.Request) (throttle.Reply, error) {
	return l.askWith(ctx, req, func() (Permit, error) { return Permit{}, nil })
}

func (l *Link) askWith(ctx context.Context, req throttle.Request, acquire func() (Permit, error)) (throttle.Reply, error) {
	type result struct {
		reply throttle.Reply
		err   error
	}
	done := make(chan result, 1)
	go func() {
		permit, err := acquire()
		if err != nil {
			done <- result{err: err}
			return
		}
		l.exchange(context.WithoutCancel(ctx), permit, req, func(reply throttle.Reply, err error) { done <- result{reply, err} })
	}()
	select {
	case r := <-done:
		if r.err == nil {
			l.health.successes.Add(1)
		}
		return r.reply, r.err
	case <-ctx.Done():
		return throttle.Reply{}, ctx.Err()
	}
}
