package throttle

import (
	"context"
	"time"
)

// A Store keeps allowances and pauses where several processes can share them.
// Packages redisstore and filestore implement it. To write your own, keep a
// [Ledger] for each Request.Key, and in Spend lock it, apply the request, and
// save it before you return.
//
// A Store must be safe for concurrent use.
type Store interface {
	// Spend applies one request atomically. What it grants must be stored before
	// it returns. Any error counts as an outage.
	Spend(ctx context.Context, req Request) (Reply, error)
	// Policy says how to treat this store's outages. It is read once.
	Policy() Policy
}

// A Policy says how long to wait for a [Store] and what to do without it.
type Policy struct {
	// Timeout bounds each Spend, even one that ignores its context.
	// Zero means 500 ms.
	Timeout time.Duration
	// Processes is how many processes divide a rate among them in an outage.
	// Zero means the number that the store reported in the ten seconds before the
	// outage. If it reported none, limited calls are refused.
	Processes int
	// Strict refuses every limited call in an outage.
	Strict bool
}

// A Request is one round trip to a [Store], for one queue of one process.
// Tallies, pauses and settlements apply first, then the calls in order.
type Request struct {
	// Key names the allowance: a host, and a hash of the caller's key if there is one.
	Key string
	// Member names the process, and Seq rises with its requests. The settlements
	// of a failed request are sent again under the same Seq. A store must therefore
	// apply settlements only if Seq is higher than it was when the store last applied
	// settlements for this Member and Key.
	// A request with no Member only reads, and counts no process as a member.
	Member string
	Seq    uint64
	// Scopes holds the whole queue first, and then any of its routes and learned limits.
	Scopes []Scope
	// Calls may be empty.
	Calls []Call
	// RoundTrip is how long the process's requests take, or 0 if the store is near. The store
	// grants that much further ahead, so that distance costs no allowance.
	RoundTrip time.Duration
	// Notes are written for the other processes. NotesVersion is the last Reply's, or 0.
	Notes        []Note
	NotesVersion int64
}

// A Note is something that one process has found out and the others should know, such as
// a ban on one credential. A store keeps the latest Value for each Name, and reads no
// meaning into either. A Note with the same Value as the one in the store can only extend it.
type Note struct {
	Name, Value string
	Life        time.Duration // how much longer it holds
	Age         time.Duration // in a Reply, how long ago it was written
}

// A Scope is a queue, one of its routes or a learned limit, with what a process has to report on it.
type Scope struct {
	Route       string        // the route's pattern; empty for the whole queue
	Limit       Limit         // may be zero, to share only pauses
	Pause       time.Duration // pause for at least this much longer
	Slots       int64         // how many of the limit's slots the process holds; this renews its lease
	Counted     bool          // the store is to count the cost that it grants here, for Reply.Counts
	Settlements []Settlement
	Sent        []Sent  // applied once, as Settlements are
	Leave       bool    // no call of this process waits here any more, so it gives up its turn
	Seen        []Tally // what the process knows of the scope's caps; the store adds any of it that it lacks
}

// A Tally is what one cap has counted in one period. Each process sends back the
// last Tally that it was given, so that a store which has lost data can restore the count.
type Tally struct {
	Rule  string    // which of the scope's caps it is
	Start time.Time // when the period began
	Used  int64
	// Record identifies the store's record, and Charged sums all that was ever added
	// to it. If the store has lost the record, its Record differs from the process's.
	// If the store has gone back to an older copy, its Charged is lower.
	Record  string
	Charged int64
	// Inherited holds the parts of Used that were counted under other values of
	// Request.Key, such as a host's name with its default port, or in records that the
	// store has lost.
	Inherited map[string]int64
}

// A Settlement corrects an earlier grant.
type Settlement struct {
	At       time.Time // the moment of the grant: its Reply.Now plus its Decision.Wait
	Unit     string    // empty for calls
	Delta    int64     // negative for a refund, positive for a debt
	CapsOnly bool      // correct only the caps: the call was sent, so rates still count it
	// Late and Cost say that a call of that cost left so long after At. Each window of calls
	// then counts it from when it left, and so does not give out its place again too soon.
	Late time.Duration
	Cost int64
}

// A Sent is an amount that a process sent without a grant, in an outage.
type Sent struct {
	Ago    time.Duration
	Unit   string // empty for calls
	Amount int64
}

// A Usage is how much of a rate, or of an InFlight limit, is in use.
type Usage struct {
	Rule string // which of the scope's rules it is
	Used int64
	Rest time.Duration // until all of that has come back; 0 for an InFlight limit
}

// A Call asks for allowance from Scopes[0], Scopes[Scope] and Scopes[Learned] together.
type Call struct {
	Scope   int
	Learned int
	Cost    int64
	Units   map[string]int64
	Within  time.Duration // the longest that it can wait
	// Stall, if it is not 0, refuses the call if no call of its priority can have a grant for so
	// long. It then takes no turn that it would only give up.
	Stall time.Duration
	// Priority is 0 for an ordinary call. No call is granted while one of a higher
	// priority, in any process, has a turn in the same scope.
	Priority int
}

// A Reply answers a [Request].
type Reply struct {
	// Now is the store's own time.
	Now time.Time
	// Decisions answers the first of Request.Calls, in order. Any calls beyond them
	// are undecided, and have not been charged.
	Decisions []Decision
	// If calls are undecided, Turn says how long this process should wait before it
	// asks again for calls that spend Scopes[TurnScope]. Each waiting process has a
	// turn, which is its place in the store's line, so no process polls or starves.
	// A process that asks sooner keeps its place.
	Turn      time.Duration
	TurnScope int
	// NoSlot means that the turn is only a time to see whether a slot has been freed.
	NoSlot bool
	// Moved and NextMove come with a turn, and tell a line that is long from one that has stalled.
	// Moved is when a call of the first undecided one's priority last had a grant in
	// Scopes[TurnScope], in any process. It is zero if that is not known. NextMove is how long
	// it will be, at least, until the next has one.
	Moved    time.Time
	NextMove time.Duration
	// Paused says, for each scope, how much longer it is paused.
	Paused []time.Duration
	// Members is how many processes have lately used this key, or 0 if unknown.
	Members int
	// NoShare means that this process must not divide by Members in an outage. It is new
	// to the key, and the others do not know of it yet.
	NoShare bool
	// Counts holds the cost that has been granted in each counted scope, less refunds, by its
	// index in Request.Scopes. A count starts again from zero after a minute with no grant.
	Counts map[int]int64
	// Windows holds the usage of each scope that has windows, by its index in Request.Scopes.
	// A process needs it to keep to those windows in an outage.
	Windows map[int][]Usage
	// Usage answers a request with no Member. For each scope it holds the usage of every rule
	// that is not a cap, in the limit's order.
	Usage [][]Usage
	// Tallies holds the tallies of each scope that has caps, by its index in Request.Scopes.
	Tallies map[int][]Tally
	// Restored means that the store had lost part of a tally, and took it from Scope.Seen.
	Restored bool
	// Notes holds the notes that have been written since Request.NotesVersion, oldest first,
	// except for the request's own. NotesVersion covers those too.
	Notes        []Note
	NotesVersion int64
}

// A Decision grants a call or refuses it.
type Decision struct {
	// Granted means that the call is charged, and may go after Wait, which is at most
	// 30 ms, plus one and a half times Request.RoundTrip. Otherwise the call is refused, and
	// Wait is how long it would have had to wait: longer than its Call.Within or
	// Call.Stall, or until a spent cap reopens.
	Granted bool
	Wait    time.Duration
	Scope   int  // for a refusal, the scope that caused it
	Capped  bool // for a refusal, whether that was a spent cap
	NoSlot  bool // or that no slot was free for a call that could not wait
}
