package hold

import (
	"github.com/sluice/sluice/internal/meter"
	"github.com/sluice/sluice/internal/scope"
)

// A path is a call's breakers, by width. Any may be nil.
type path [scope.Widths]*breaker

// explains reports whether a confirmed breaker inside the scope of width w accounts for the call's trouble.
func (p *path) explains(w scope.Width) bool {
	for v, b := range p[:w] {
		if b != nil && b.state == confirmed && w.Covers(scope.Width(v)) {
			return true
		}
	}
	return false
}

// isStranger reports whether a call is the best test of its scope of width w: nothing
// narrower explains its trouble, and no call like it has been throttled.
func (p *path) isStranger(c scope.Call, w scope.Width) bool {
	own := p[scope.OwnResource]
	switch {
	case p.explains(w) || own != nil && own.lead > 0:
		return false
	case w == scope.OwnEndpoint:
		return true
	}
	return p[w] == nil || !p[w].members.Has(c, w)
}

// isRetry reports whether a call left after a throttle of its own credential and resource had come back.
func (p *path) isRetry(sentAt meter.Time) bool {
	own := p[scope.OwnResource]
	return own != nil && own.lead >= 1 && sentAt > own.until+own.latency
}

// A bearing is what one throttle has to do with one of the call's scopes.
type bearing struct {
	isExplained bool // something narrower accounts for it
	isStranger  bool
	// isAgain means that it is a retry's, and that another call of the scope has passed since the last.
	isAgain bool
}

// bearing is for a throttle that the breakers have yet to count.
func (p *path) bearing(o Outcome, w scope.Width, isRetry bool) bearing {
	return bearing{
		isExplained: p.explains(w) || !o.Widest.Covers(w),
		isStranger:  p.isStranger(o.Call, w),
		isAgain:     isRetry && w != scope.OwnResource && p[w] != nil && p[w].passedAt > p[scope.OwnResource].until,
	}
}

// ranks is one more than the highest rank of a stranger.
const ranks = 4 * int(scope.Widths)

// rank says how poor a test a call is of its scope of width w. The best is safe, and the narrower
// scopes that it is in have had the least trouble. One whose own resource has had any counts as unsafe.
// The worst is one that a narrower hint will still cover when the test is due, since it is bound to fail.
func (p *path) rank(c Call, w scope.Width) (rank int) {
	isTried, isBanned := false, false
	for v, b := range p[:w] {
		if b == nil || b.lead == 0 || !w.Covers(scope.Width(v)) {
			continue
		}
		rank++
		if b.state == confirmed {
			rank++
		}
		isBanned = isBanned || b.state == confirmed && b.hintEnds > p[w].nextRetest
		isTried = isTried || b.width == scope.OwnResource
	}
	if c.HasThrottledParent {
		rank++
	}
	if !c.Safe || isTried {
		rank += ranks / 2
	}
	if isBanned {
		rank += ranks
	}
	return rank
}
