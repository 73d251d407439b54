// Package storeclient is one queue's side of an allowance that a store shares among
// processes. It works out what to ask the store next, and what a reply grants.
//
// A call needs a grant from the store before it leaves. Any call with the same route
// and charge may use a grant, so a caller who hangs up leaves it to the next. When the
// store cannot grant a call yet, it gives this process a turn: a time to ask again.
// Pauses, notes and settlements wait in an outbox, and go with the next request. In an
// outage the process keeps to its share of each rate.
//
// A [Client] has no lock, timer or goroutine, and is handed the time. Only
// [Request.Send] does I/O, and it touches nothing of the Client's.
package storeclient

import (
	"cmp"
	"crypto/rand"
	"crypto/sha256"
	"encoding/hex"
	"slices"
	"sync/atomic"
	"time"

	"github.com/sluice/sluice/internal/meter"
	"github.com/sluice/sluice/throttle"
)

const (
	defaultTimeout = 500 * time.Millisecond
	// grantLife is how long a grant stays good. A call that used it later could bunch
	// with the calls of other processes.
	grantLife = 20 * time.Millisecond
)

// A Link is a process's connection to a store. It is safe for concurrent use.
type Link struct {
	store     throttle.Store
	policy    throttle.Policy
	member    string
	seq       atomic.Uint64
	processes atomic.Int64 // as last seen, on any key
}

// NewLink returns a Link that counts as one process.
func NewLink(store throttle.Store) *Link {
	l := &Link{store: store, policy: store.Policy(), member: rand.Text()}
	l.policy.Timeout = cmp.Or(max(l.policy.Timeout, 0), defaultTimeout)
	return l
}

// Timeout returns how long a request may take before that is an outage.
func (l *Link) Timeout() time.Duration { return l.policy.Timeout }

// Key names an allowance in a store, without giving away the caller's key.
func Key(name, callersKey string) string {
	if callersKey == "" {
		return name
	}
	sum := sha256.Sum256([]byte(callersKey))
	return name + "#" + hex.EncodeToString(sum[:16])
}

// A Scope is the whole queue, or one of its routes. The queue keeps its exported
// fields up to date.
type Scope struct {
	Route      string
	Limit      meter.Limit
	HasWaiters bool

	caps *tallies // nil until a request has had a cap of this scope
}

// A Call is what a call needs from the store.
type Call struct {
	Route  *Scope // nil if it has none
	Charge meter.Charge

	// These matter only in a request.
	Within    time.Duration // the longest that it can wait
	FormerKey string        // another key under which its caps may have been counted
	// NarrowerKey is the key that would count the call if its part of the allowance had a cap of its own.
	NarrowerKey string
}

// A Stamp is the store's time of a grant, in Unix nanoseconds. Zero means that the
// store never charged the call.
type Stamp int64

type grant struct {
	call  Call
	at    meter.Time // when it may be used
	stamp Stamp
}

// A Client is what one queue knows of its allowance in a store.
type Client struct {
	Queue Scope

	link       *Link
	key        string
	formerKeys []string
	widerKey   string
	grants     []grant
	turns      map[*Scope]turn
	outbox     outbox
	outage     outage

	notesVersion int64 // of the last reply
}

// New returns a Client that must be given its key by SetKey.
func New(link *Link) *Client { return &Client{link: link, turns: map[*Scope]turn{}} }

// SetKey names the allowance, and the other keys under which its caps may have been counted.
func (c *Client) SetKey(key string, formerKeys []string) {
	if key != c.key {
		c.notesVersion = 0
	}
	c.key, c.formerKeys = key, formerKeys
}

// scopes returns the scopes that a call spends. The first is nil if it has no route.
func (c *Client) scopes(call Call) [2]*Scope { return [2]*Scope{call.Route, &c.Queue} }

// Limited reports whether the store has any limit to apply to a call.
func (c *Client) Limited(call Call) bool {
	return !c.Queue.Limit.IsZero() || call.Route != nil && !call.Route.Limit.IsZero()
}

// Capped reports whether a call counts against a cap.
func (c *Client) Capped(call Call) bool {
	return c.Queue.Limit.HasCap() || call.Route != nil && call.Route.Limit.HasCap()
}

func (c *Client) findGrant(call Call) int {
	return slices.IndexFunc(c.grants, func(g grant) bool {
		return g.call.Route == call.Route && g.call.Charge.Equal(call.Charge)
	})
}

// Grant returns from when a call may use a grant, and false if there is none for it.
func (c *Client) Grant(call Call) (meter.Time, bool) {
	i := c.findGrant(call)
	if i < 0 {
		return 0, false
	}
	return c.grants[i].at, true
}

// Grants returns how many grants are unused, and from when the newest may be used.
func (c *Client) Grants() (n int, newest meter.Time) {
	if len(c.grants) == 0 {
		return 0, 0
	}
	return len(c.grants), c.grants[len(c.grants)-1].at
}

// Expired reports whether a grant that was good from the given time is too old to use.
func Expired(now, from meter.Time) bool { return now > from+grantLife }

// Spend records that a call leaves, and uses up its grant if it has one. since is as
// for meter.Meter.Spend.
func (c *Client) Spend(now, since meter.Time, call Call) Stamp {
	for _, s := range c.scopes(call) {
		if share := c.share(now, s, call.Charge); share != nil {
			share.Spend(now, since, call.Charge)
		}
	}
	i := c.findGrant(call)
	if i < 0 {
		return 0
	}
	stamp := c.grants[i].stamp
	c.grants = slices.Delete(c.grants, i, i+1)
	return stamp
}

// GiveBack puts in the outbox the grants that have expired, and the grants and turns
// that nobody waits for. It returns when the next grant expires, or meter.Never.
func (c *Client) GiveBack(now meter.Time) meter.Time {
	next := meter.Never
	c.grants = slices.DeleteFunc(c.grants, func(g grant) bool {
		if c.Queue.HasWaiters && !Expired(now, g.at) {
			next = min(next, g.at+grantLife+1)
			return false
		}
		c.Settle(g.call.Route, g.stamp, g.call.Charge.Negated())
		return true
	})
	c.leaveTurns(now)
	return next
}

// Forecast returns the earliest that own can pass a scope once ahead has, by what
// the store has said. It may be in the past.
func (c *Client) Forecast(now meter.Time, s *Scope, ahead, own meter.Charge) meter.Time {
	byShare, byTurn := c.ShareAt(now, s, ahead, own), c.TurnFor(s, ahead, own)
	if byTurn <= byShare {
		return byShare
	}
	var granted int64
	for _, g := range c.grants {
		if s == g.call.Route || s == &c.Queue {
			granted += max(g.call.Charge.Cost, 1)
		}
	}
	if ahead.Cost < granted {
		return byShare // a grant is left for the call, so it needs no turn
	}
	return byTurn
}
