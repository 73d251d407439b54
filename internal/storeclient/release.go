package storeclient

import (
	"slices"

	"github.com/sluice/sluice/internal/meter"
	"github.com/sluice/sluice/throttle"
)

// A cap is stored under a key that leaves out a default port, so that processes share it however
// they spell the host. The first release keeps the port in. So once a process finds that a cap has
// counted anything under that key, it joins that release there until the cap's period ends.

// joined returns the keys of a process that has joined the first release.
func (k Keys) joined() Keys {
	k.Former = append(slices.DeleteFunc(slices.Clone(k.Former), func(key string) bool { return key == k.Released }), k.Own)
	k.Own, k.Released = k.Released, ""
	return k
}

// chooseKeys sets the keys that the Client uses.
func (c *Client) chooseKeys() {
	keys := c.given
	if c.joinedKey != "" && keys.Released == c.joinedKey {
		keys = keys.joined()
	}
	if keys.Own != c.keys.Own {
		c.notesVersion = 0
		clear(c.turns)
	}
	c.keys = keys
}

// findRelease returns the read that has found a count under the first release's key, or nil.
func (r *Request) findRelease() *formerRead {
	for i, read := range r.reads {
		if read.key == r.released && slices.ContainsFunc(read.found, hasCount) {
			return &r.reads[i]
		}
	}
	return nil
}

// joinRelease changes the Client's keys, if a request that has been answered found the first release.
func (c *Client) joinRelease(now meter.Time, req *Request, reply throttle.Reply) {
	if read := req.findRelease(); read != nil {
		c.joinedKey, c.joinedUntil = read.key, now+untilNextPeriod(req.body.Scopes[read.scope].Limit, reply.Now)
		c.chooseKeys()
	}
}

// leaveRelease undoes joinRelease, if the period is over.
func (c *Client) leaveRelease(now meter.Time) {
	if c.joinedKey != "" && now >= c.joinedUntil {
		c.joinedKey = ""
		c.chooseKeys()
	}
}

func anyCount(tallies map[int][]throttle.Tally) bool {
	for _, scope := range tallies {
		if slices.ContainsFunc(scope, hasCount) {
			return true
		}
	}
	return false
}
