// Package storeclient is one queue's side of an allowance that a store shares among
// processes. It works out what to ask the store next, and what a reply grants.
//
// A call needs a grant from the store before it leaves. Any call with the same route
// and charge may use a grant, so a caller who hangs up leaves it to the next. When the
// store cannot grant a call yet, it gives this process a turn: a time to ask again.
// Pauses, notes and settlements wait in an outbox, and go with the next request. In an
// outage the process keeps to its share of each rate.
//
// A [Link] bounds the requests of all of a process's queues together.
// A [Client] has no lock, timer or goroutine, and is handed the time. Only
// [Request.Send] does I/O, and it touches nothing of the Client's.
package storeclient

import (
	"crypto/sha256"
	"encoding/hex"
	"iter"
	"slices"
	"time"

	"github.com/sluice/sluice/internal/meter"
)

// Key names an allowance in a store, without giving away the caller's key.
func Key(name, callersKey string) string {
	if callersKey == "" {
		return name
	}
	sum := sha256.Sum256([]byte(callersKey))
	return name + "#" + hex.EncodeToString(sum[:16])
}

// OverallKey names the allowance of all of a host's keys together. No hash spells its suffix.
func OverallKey(name string) string { return name + "#overall" }

// A Scope is the whole queue, one of its routes, or a learned limit. The queue keeps its exported
// fields up to date.
type Scope struct {
	Route      string
	Limit      meter.Limit
	Counted    bool       // the store is to count what the whole fleet sends
	CapAddedAt meter.Time // calls that left before then were not charged to all of Limit's caps
	HasWaiters bool
	InFlight   func() int64 // needed only if Limit has slots

	capsAdded int // Client.capsAdded when Limit last gained a cap
	isLearned bool
	moves     map[int]meter.Time // see MovedAt
	windows   windows
	caps      *tallies // nil until a request has had a cap of this scope
}

// A Call is what a call needs from the store.
type Call struct {
	Route *Scope // nil if it has none
	// Learned is the learned limit that holds it, or nil. In an outage such a limit is left to the queue.
	Learned  *Scope
	Charge   meter.Charge
	Priority int // 0 for an ordinary call

	// These matter only in a request.
	Within    time.Duration // the longest that it can wait
	Stall     time.Duration // the longest that it waits while its line stands still; 0 for no such bound
	FormerKey string        // another key under which its caps may have been counted
	// NarrowerKey is the key that would count the call if its part of the allowance had a cap of its own.
	NarrowerKey string

	inAdvance bool // no call waits for it yet
}

// A Stamp is the store's time of a grant, in Unix nanoseconds. Zero means that the
// store never charged the call.
type Stamp int64

type grant struct {
	call  Call
	at    meter.Time // when it may be used
	stamp Stamp
	caps  int // Client.capsAdded as it was asked for
}

// missedCapOf reports whether s, which may be nil, has gained a cap since g was asked for.
func (g *grant) missedCapOf(s *Scope) bool { return s != nil && g.caps < s.capsAdded }

// A Client is what one queue knows of its allowance in a store.
type Client struct {
	// KeepsTurns is set while the waiters have been taken out, and are about to be put back.
	KeepsTurns bool

	Queue Scope

	link   *Link
	member string
	keys   Keys // those in use; see chooseKeys
	grants []grant
	turns  map[*Scope]turn
	outbox outbox
	outage outage

	given       Keys   // by SetKeys
	joinedKey   string // the first release's, while the Client uses it
	joinedUntil meter.Time

	capsAdded    int // how often a scope has gained a cap
	used         usage
	notesVersion int64 // of the last reply
}

// New returns a Client that must be given its keys by SetKeys. The name tells it from any other
// of the Link's that has the same key, as two spellings of a capped host do. Each is a member
// of its own, or one's requests would replace the other's lease and hide its settlements.
func New(link *Link, name string) *Client {
	sum := sha256.Sum256([]byte(name))
	return &Client{link: link, member: link.member + hex.EncodeToString(sum[:4]), turns: map[*Scope]turn{}}
}

// Member returns the name under which the store knows this queue of this process.
func (c *Client) Member() string { return c.member }

// SetKeys names the allowance, and the other keys under which its caps may have been counted.
func (c *Client) SetKeys(keys Keys) {
	c.given = keys
	c.chooseKeys()
}

// AddCap notes that the limit of s has gained a cap.
func (c *Client) AddCap(now meter.Time, s *Scope) {
	c.capsAdded++
	s.CapAddedAt, s.capsAdded = now, c.capsAdded
}

// Keys returns what SetKeys was last given.
func (c *Client) Keys() Keys { return c.given }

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
		return g.call.Route == call.Route && g.call.Learned == call.Learned && g.call.Charge.Equal(call.Charge)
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

// NthGrant returns from when an unused grant may be used. The oldest is number 0.
func (c *Client) NthGrant(n int) meter.Time { return c.grants[n].at }

// Granted yields the charges of the unused grants that may be used by the given time.
func (c *Client) Granted(by meter.Time) iter.Seq[meter.Charge] {
	return func(yield func(meter.Charge) bool) {
		for _, g := range c.grants {
			if g.at <= by && !yield(g.call.Charge) {
				return
			}
		}
	}
}

// Expired reports whether a grant that was good from the given time is too old to use.
func (c *Client) Expired(now, from meter.Time) bool { return now > from+c.grantLife() }

// grantLife returns how long a grant stays good. A call that used it later could bunch
// with the calls of other processes. A far store's grants arrive in batches, which the
// queue's own limits may spread out again.
func (c *Client) grantLife() time.Duration { return 20*time.Millisecond + c.link.RoundTrip() }

// Spend records that a call leaves, and uses up its grant if it has one. since is as
// for meter.Meter.Spend.
func (c *Client) Spend(now, since meter.Time, call Call) Stamp {
	i := c.findGrant(call)
	for _, s := range c.scopes(call) {
		if share := c.share(now, s, call.Charge); share != nil {
			share.spend(now, since, call.Charge)
		}
		if s != nil && i < 0 {
			c.noteDeparture(now, s, call.Charge)
		}
		if i >= 0 && c.grants[i].missedCapOf(s) {
			s.CapAddedAt = now + 1
		}
	}
	if i < 0 {
		return 0
	}
	stamp := c.grants[i].stamp
	if i == 0 {
		c.grants = c.grants[1:] // the usual case, which must not move all the rest
	} else {
		c.grants = slices.Delete(c.grants, i, i+1)
	}
	return stamp
}

// GiveBack puts in the outbox the grants that have expired, and the grants and turns
// that nobody waits for. It leaves so many grants, however old, for the calls that have
// claimed them. It returns when to call it again, or meter.Never.
func (c *Client) GiveBack(now meter.Time, claimed int) meter.Time {
	next, spare := meter.Never, len(c.grants)-claimed
	c.grants = slices.DeleteFunc(c.grants, func(g grant) bool {
		switch {
		case (c.Queue.HasWaiters || g.call.inAdvance) && !c.Expired(now, g.at):
			next = min(next, g.at+c.grantLife()+1)
			return false
		case c.Queue.HasWaiters && spare <= 0:
			next = min(next, now+c.grantLife())
			return false
		}
		spare--
		c.handBack(g)
		return true
	})
	c.leaveTurns(now)
	return next
}

// handBack returns a grant that no call has used. Its charge stands if a cap has been added that it did not pay.
func (c *Client) handBack(g grant) {
	if !g.missedCapOf(&c.Queue) && !g.missedCapOf(g.call.Route) {
		c.settleGrant(g.call.Route, g.stamp, g.call.Charge.Negated())
	}
	c.settleScope(g.call.Learned, g.stamp, "", -g.call.Charge.Cost, false)
	c.Free(g.call.Route)
}

// Forecast returns the earliest that a call can pass a scope once ahead has, by what
// the store has said. It may be in the past.
func (c *Client) Forecast(now meter.Time, s *Scope, ahead meter.Charge, call Call) meter.Time {
	byShare, byTurn := c.ShareAt(now, s, ahead, call.Charge), c.TurnFor(s, ahead, call)
	if byTurn <= byShare || c.WaitsForSlot(s) { // a slot may be freed at any time
		return byShare
	}
	var granted int64
	for _, g := range c.grants {
		if s == g.call.Route || s == g.call.Learned || s == &c.Queue {
			granted += max(g.call.Charge.Cost, 1)
		}
	}
	if ahead.Cost < granted {
		return byShare // a grant is left for the call, so it needs no turn
	}
	return byTurn
}
