package storeclient

import (
	"context"
	"slices"

	"github.com/sluice/sluice/internal/meter"
	"github.com/sluice/sluice/throttle"
)

// A Check reads a queue's tallies, to learn whether the store still has them. It changes
// nothing in the store, and its failure is no outage. It may run beside a Request.
type Check struct {
	link    *Link
	body    throttle.Request
	scopes  []*Scope // one for each of body.Scopes
	replies []int    // how many replies each scope had had
}

// NewCheck returns a Check of the whole queue and the given routes, or nil if none of
// them has a count to lose.
func (c *Client) NewCheck(routes []*Scope) *Check {
	routes = slices.DeleteFunc(routes, func(s *Scope) bool { return !c.counts(s) })
	if len(routes) == 0 && !c.counts(&c.Queue) {
		return nil
	}
	check := &Check{link: c.link, body: throttle.Request{Key: c.keys.Own}, scopes: append([]*Scope{&c.Queue}, routes...)}
	for _, s := range check.scopes {
		check.body.Scopes = append(check.body.Scopes, throttle.Scope{Route: s.Route, Limit: meter.Box[throttle.Limit](s.Limit)})
		replies := 0
		if s.caps != nil {
			replies = s.caps.replies
		}
		check.replies = append(check.replies, replies)
	}
	return check
}

// counts reports whether s knows of anything that its present caps have counted.
func (c *Client) counts(s *Scope) bool {
	return s.caps != nil && s.caps.key == c.keys.Own && s.Limit.HasCap() && slices.ContainsFunc(s.caps.seen, hasCount)
}

// Send makes the round trip.
func (k *Check) Send() (throttle.Reply, error) { return k.link.askAtOnce(context.Background(), k.body) }

// ReceiveCheck takes the reply to a Check, and reports whether the store has lost a
// tally. If so, the outbox now holds that scope, so that the next request restores it.
func (c *Client) ReceiveCheck(check *Check, reply throttle.Reply) (lost bool) {
	for i, s := range check.scopes {
		switch {
		case !c.counts(s) || c.keys.Own != check.body.Key || s.caps.replies != check.replies[i]: // the reply is out of date
		case slices.ContainsFunc(s.caps.seen, func(seen throttle.Tally) bool { return lacks(reply.Tallies[i], seen) }):
			c.outbox.reportOn(s)
			lost = true
		default:
			s.caps.seen, s.caps.seenAt = reply.Tallies[i], reply.Now // so that the count outlives the process that spent it
		}
	}
	return lost
}

// lacks reports whether the stored tally of seen's cap and period may be missing some of seen.
func lacks(stored []throttle.Tally, seen throttle.Tally) bool {
	return hasCount(seen) && slices.ContainsFunc(stored, func(t throttle.Tally) bool {
		return t.Rule == seen.Rule && t.Start.Equal(seen.Start) && (t.Record != seen.Record || t.Charged < seen.Charged)
	})
}
