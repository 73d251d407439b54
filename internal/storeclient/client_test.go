package storeclient_test

import (
	"context"
	"errors"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sluice/sluice/internal/meter"
	"github.com/sluice/sluice/internal/storeclient"
	"github.com/sluice/sluice/throttle"
)

const ms = time.Millisecond

var (
	tenASecond = throttle.Leaky(10, time.Second)
	dailyCap   = throttle.Daily(100, time.UTC)
	storeNow   = time.Unix(1000, 0)
	errDown    = errors.New("down")

	none meter.Charge
	one  = costing(1)
)

func costing(n int64) storeclient.Call { return storeclient.Call{Charge: meter.Charge{Cost: n}} }

// granting returns a reply that grants one call for each of the waits.
func granting(waits ...time.Duration) throttle.Reply {
	reply := throttle.Reply{Now: storeNow}
	for _, wait := range waits {
		reply.Decisions = append(reply.Decisions, throttle.Decision{Granted: true, Wait: wait})
	}
	return reply
}

// A rig is a Client whose store gives the answers that a test dictates.
type rig struct {
	*storeclient.Client
	policy throttle.Policy
	answer func(throttle.Request) (throttle.Reply, error)
}

func newRig(limit throttle.Limit, policy throttle.Policy) *rig {
	r := &rig{policy: policy}
	r.Client = storeclient.New(storeclient.NewLink(rigStore{r}), "host")
	r.SetKeys(storeclient.Keys{Own: "host"})
	r.Queue.Limit, r.Queue.HasWaiters = meter.Unbox(limit), true
	return r
}

type rigStore struct{ rig *rig }

func (s rigStore) Policy() throttle.Policy { return s.rig.policy }

func (s rigStore) Spend(_ context.Context, req throttle.Request) (throttle.Reply, error) {
	return s.rig.answer(req)
}

// trip makes a round trip that takes no time.
func (r *rig) trip(now meter.Time, calls ...storeclient.Call) storeclient.Result {
	req := r.NewRequest(now, calls)
	var reply throttle.Reply
	var err error
	req.Send(storeclient.Permit{}, func(r throttle.Reply, e error) { reply, err = r, e })
	return r.Receive(now, req, reply, err)
}

// exchange makes a round trip with the given answer, and returns what the store was sent.
func (r *rig) exchange(now meter.Time, reply throttle.Reply, err error, calls ...storeclient.Call) (sent throttle.Request, result storeclient.Result) {
	r.answer = func(req throttle.Request) (throttle.Reply, error) {
		sent = req
		return reply, err
	}
	result = r.trip(now, calls...)
	return sent, result
}

func (r *rig) succeed(now meter.Time, reply throttle.Reply, calls ...storeclient.Call) throttle.Request {
	sent, _ := r.exchange(now, reply, nil, calls...)
	return sent
}

func (r *rig) fail(now meter.Time) throttle.Request {
	sent, _ := r.exchange(now, throttle.Reply{}, errDown)
	return sent
}

func deltas(s throttle.Scope) (all []int64) {
	for _, settlement := range s.Settlements {
		all = append(all, settlement.Delta)
	}
	return all
}

func TestGrantServesOneCallOfTheSameRouteAndCharge(t *testing.T) {
	r := newRig(tenASecond, throttle.Policy{})
	r.succeed(100*ms, granting(5*ms), one)

	for name, other := range map[string]storeclient.Call{
		"another cost":  costing(2),
		"other units":   {Charge: one.Charge.With("tokens", 1)},
		"another route": {Charge: one.Charge, Route: &storeclient.Scope{Route: "/r"}},
	} {
		_, ok := r.Grant(other)
		assert.False(t, ok, name)
	}
	at, ok := r.Grant(one)
	require.True(t, ok)
	assert.Equal(t, 105*ms, at)
	assert.EqualValues(t, storeNow.Add(5*ms).UnixNano(), r.Spend(at, at, one), "the stamp is in the store's time")
	assert.Zero(t, r.Spend(at, at, one), "a second call has no grant")
}

func TestUnusedGrantIsRefunded(t *testing.T) {
	for name, tc := range map[string]struct {
		now        meter.Time
		hasWaiters bool
		expires    meter.Time
		refunds    []int64
	}{
		"not while it is good":   {20 * ms, true, 20*ms + 1, nil},
		"once it has expired":    {20*ms + 1, true, meter.Never, []int64{-3}},
		"once no call is queued": {0, false, meter.Never, []int64{-3}},
	} {
		r := newRig(tenASecond, throttle.Policy{})
		r.succeed(0, granting(0), costing(3))
		r.Queue.HasWaiters = tc.hasWaiters
		assert.Equal(t, tc.expires, r.GiveBack(tc.now, 0), name)
		assert.Equal(t, tc.refunds, deltas(r.succeed(tc.now, granting()).Scopes[0]), name)
	}
}

func TestGrantThatComesAfterTheTimeoutIsRefunded(t *testing.T) {
	r := newRig(tenASecond, throttle.Policy{})
	req := r.NewRequest(0, []storeclient.Call{one})
	r.Receive(500*ms, req, throttle.Reply{}, errDown)
	r.ReceiveLate(req, granting(0))

	unused, _ := r.Grants()
	assert.Zero(t, unused)
	assert.Equal(t, []throttle.Settlement{{At: storeNow, Delta: -1}}, r.succeed(time.Second, granting()).Scopes[0].Settlements)
}

func TestTurnHoldsUntilSomethingCouldBringItForward(t *testing.T) {
	for name, tc := range map[string]struct {
		then func(*rig)
		want meter.Time
	}{
		"nothing happens": {func(*rig) {}, 400 * ms},
		"a debt":          {func(r *rig) { r.Settle(0, nil, 1, one.Charge) }, 400 * ms},
		"a refund":        {func(r *rig) { r.Settle(0, nil, 1, one.Charge.Negated()) }, 0},
		"a new limit":     {func(r *rig) { r.Queue.Limit = meter.Unbox(throttle.Leaky(20, time.Second)) }, 0},
		"a grant":         {func(r *rig) { r.succeed(200*ms, granting(0), one) }, 0},
		"an outage":       {func(r *rig) { r.fail(200 * ms) }, 0},
	} {
		r := newRig(tenASecond, throttle.Policy{})
		r.succeed(100*ms, throttle.Reply{Turn: 300 * ms}, one)
		tc.then(r)
		assert.Equal(t, tc.want, r.Turn(&r.Queue, 0), name)
	}
}

func TestTurnDoesNotHoldALighterCall(t *testing.T) {
	r := newRig(tenASecond, throttle.Policy{})
	r.succeed(0, throttle.Reply{Turn: 300 * ms}, costing(2))
	assert.Zero(t, r.TurnFor(&r.Queue, none, one))
	assert.Equal(t, 300*ms, r.TurnFor(&r.Queue, one.Charge, one), "with the call ahead it is as heavy")
}

func TestReplyThatDecidesNothingDelaysTheNextRequest(t *testing.T) {
	_, result := newRig(tenASecond, throttle.Policy{}).exchange(100*ms, throttle.Reply{}, nil, one)
	assert.Equal(t, 101*ms, result.Turn)
}

func TestTurnThatNoCallWaitsForIsGivenUp(t *testing.T) {
	for name, tc := range map[string]struct {
		now               meter.Time
		hasWaiters, leave bool
	}{
		"a call still waits":  {100 * ms, true, false},
		"no call waits":       {100 * ms, false, true},
		"the turn has passed": {300 * ms, false, false},
	} {
		r := newRig(tenASecond, throttle.Policy{})
		r.succeed(0, throttle.Reply{Turn: 300 * ms}, one)
		r.Queue.HasWaiters = tc.hasWaiters
		r.GiveBack(tc.now, 0)
		assert.Equal(t, tc.leave, r.succeed(tc.now, granting()).Scopes[0].Leave, name)
	}
}

func TestOutboxTakesOnlyWhatTheStoreCounts(t *testing.T) {
	tokens := none.With("tokens", 7)
	for name, tc := range map[string]struct {
		limit  throttle.Limit
		report func(*rig)
		want   []int64
	}{
		"a unit with a limit":         {tenASecond.Of("tokens"), func(r *rig) { r.Settle(0, nil, 1, tokens) }, []int64{7}},
		"a unit with no limit":        {tenASecond, func(r *rig) { r.Settle(0, nil, 1, tokens) }, nil},
		"a call that had no grant":    {tenASecond, func(r *rig) { r.Settle(0, nil, 0, one.Charge) }, nil},
		"an unbilled call, on a cap":  {dailyCap, func(r *rig) { r.Unbill(nil, 1, 2) }, []int64{-2}},
		"an unbilled call, on a rate": {tenASecond, func(r *rig) { r.Unbill(nil, 1, 2) }, nil},
	} {
		r := newRig(tc.limit, throttle.Policy{})
		tc.report(r)
		assert.Equal(t, tc.want, deltas(r.succeed(0, granting()).Scopes[0]), name)
		assert.False(t, r.HasReports(), name)
	}
}

func TestPausesTravelAsLengths(t *testing.T) {
	r := newRig(tenASecond, throttle.Policy{})
	r.Pause(&r.Queue, 900*ms)
	sent, result := r.exchange(200*ms, throttle.Reply{Paused: []time.Duration{time.Minute}}, nil)
	assert.Equal(t, 700*ms, sent.Scopes[0].Pause)
	assert.Equal(t, []storeclient.Pause{{Scope: &r.Queue, From: 200 * ms, Length: time.Minute}}, result.Pauses)
}

func TestFailedReportsAreResentAloneUnderTheSameNumber(t *testing.T) {
	r := newRig(tenASecond, throttle.Policy{})
	r.Settle(0, nil, 1, costing(-1).Charge)
	failed := r.fail(0)
	r.Settle(0, nil, 1, costing(2).Charge)
	require.True(t, r.Resending())

	assert.Equal(t, failed, r.succeed(time.Second, granting()))
	next := r.succeed(time.Second, granting())
	assert.Greater(t, next.Seq, failed.Seq)
	assert.Equal(t, []int64{2}, deltas(next.Scopes[0]))
}

func TestResendingSlowsDownAndAtLastDropsRefunds(t *testing.T) {
	for _, tc := range []struct {
		now, resendAt meter.Time
		want          []int64
	}{
		{0, 250 * ms, []int64{-1, 2}},
		{time.Minute, 75 * time.Second, []int64{-1, 2}},
		{4 * time.Minute, meter.Never, []int64{2}},
	} {
		r := newRig(tenASecond, throttle.Policy{})
		r.Settle(0, nil, 1, costing(-1).Charge)
		r.Settle(0, nil, 1, costing(2).Charge)
		r.fail(0)
		assert.Equal(t, tc.resendAt, r.ResendAt(tc.now), tc.now)
		assert.Equal(t, tc.want, deltas(r.succeed(tc.now, granting()).Scopes[0]), tc.now)
	}
}

func TestOutageBeginsAndEndsOnce(t *testing.T) {
	r := newRig(tenASecond, throttle.Policy{})
	for i, step := range []struct {
		err     error
		want    storeclient.Result
		retryAt meter.Time
	}{
		{errDown, storeclient.Result{Failed: true}, 250 * ms},
		{errDown, storeclient.Result{}, 1250 * ms},
		{nil, storeclient.Result{Recovered: true}, 0},
		{nil, storeclient.Result{}, 0},
	} {
		_, result := r.exchange(time.Duration(i)*time.Second, throttle.Reply{}, step.err)
		assert.Equal(t, step.want, result, i)
		assert.Equal(t, step.err, r.Down(), i)
		assert.Equal(t, step.retryAt, r.RetryAt(), i)
	}
}

func TestBrokenStoreIsAnOutage(t *testing.T) {
	for name, reply := range map[string]throttle.Reply{
		"too many decisions":      granting(0, 0),
		"too many pauses":         {Paused: []time.Duration{0, 0}},
		"a turn in no scope":      {TurnScope: 1},
		"a negative turn's scope": {TurnScope: -1},
	} {
		r := newRig(tenASecond, throttle.Policy{})
		r.succeed(0, reply, one)
		assert.ErrorContains(t, r.Down(), "does not match", name)
	}
	r := newRig(tenASecond, throttle.Policy{})
	r.answer = func(throttle.Request) (throttle.Reply, error) { panic("boom") }
	r.trip(0, one)
	assert.EqualError(t, r.Down(), "panic: boom")
}

func TestWhichCallsGoInAnOutage(t *testing.T) {
	for name, tc := range map[string]struct {
		limit   throttle.Limit
		policy  throttle.Policy
		members int
		goes    bool
	}{
		"no limit, even if strict":      {throttle.Limit{}, throttle.Policy{Strict: true}, 0, true},
		"a rate, with members seen":     {tenASecond, throttle.Policy{}, 4, true},
		"a rate, with Processes set":    {tenASecond, throttle.Policy{Processes: 2}, 0, true},
		"a rate, with no number known":  {tenASecond, throttle.Policy{}, 0, false},
		"a rate, under a strict policy": {tenASecond, throttle.Policy{Strict: true}, 4, false},
		"a cap":                         {dailyCap, throttle.Policy{}, 4, false},
	} {
		r := newRig(tc.limit, tc.policy)
		r.succeed(0, throttle.Reply{Members: tc.members})
		assert.False(t, r.Bypasses(one), name)
		r.fail(0)
		assert.Equal(t, tc.goes, r.Bypasses(one), name)
	}
}

func TestShareStartsEmptyAndOutlastsTheOutage(t *testing.T) {
	r := newRig(tenASecond, throttle.Policy{})
	next := func(now meter.Time) meter.Time { return r.ShareAt(now, &r.Queue, none, one.Charge) }
	r.succeed(0, throttle.Reply{Members: 4})
	assert.Zero(t, next(0), "there is no share before an outage")

	r.fail(0)
	assert.Equal(t, 400*ms, next(0), "a quarter of the rate")
	r.Spend(400*ms, 400*ms, one)
	assert.Equal(t, 800*ms, next(400*ms))

	r.succeed(500*ms, throttle.Reply{Members: 1})
	assert.Equal(t, 800*ms, next(500*ms))
	r.Spend(3400*ms, 3400*ms, one)
	assert.Equal(t, 3500*ms, next(3400*ms), "the share ends three seconds after the outage")
	assert.Zero(t, next(3500*ms))
}

func tallying(t throttle.Tally) throttle.Reply {
	return throttle.Reply{Tallies: map[int][]throttle.Tally{0: {t}}}
}

func TestLastTallyIsSentBackUnderItsOwnKey(t *testing.T) {
	r := newRig(dailyCap, throttle.Policy{})
	tally := throttle.Tally{Rule: "daily", Used: 7}
	assert.Empty(t, r.succeed(0, tallying(tally)).Scopes[0].Seen)
	assert.Equal(t, []throttle.Tally{tally}, r.fail(0).Scopes[0].Seen)
	assert.Equal(t, []throttle.Tally{tally}, r.succeed(time.Second, tallying(tally)).Scopes[0].Seen, "it survives an outage")
	r.SetKeys(storeclient.Keys{Own: "other"})
	assert.Empty(t, r.succeed(time.Second, granting()).Scopes[0].Seen)
}

func TestCountUnderAFormerKeyIsInherited(t *testing.T) {
	for name, tc := range map[string]struct {
		former  throttle.Tally
		want    []throttle.Tally
		readsAt []meter.Time
	}{
		"nothing counted": {throttle.Tally{}, nil, []meter.Time{0}},
		"a count": {
			throttle.Tally{Used: 7},
			[]throttle.Tally{{Used: 7, Inherited: map[string]int64{"old": 7}}},
			[]meter.Time{0, 10 * time.Second},
		},
		"less what came from this key": {
			throttle.Tally{Used: 7, Inherited: map[string]int64{"host": 2, "older": 1}},
			[]throttle.Tally{{Used: 5, Inherited: map[string]int64{"old": 4, "older": 1}}},
			[]meter.Time{0, 10 * time.Second},
		},
	} {
		r := newRig(dailyCap, throttle.Policy{})
		r.SetKeys(storeclient.Keys{Own: "host", Former: []string{"old"}})
		var readsAt []meter.Time
		var seen [][]throttle.Tally
		for _, now := range []meter.Time{0, 9 * time.Second, 10 * time.Second} {
			r.answer = func(req throttle.Request) (throttle.Reply, error) {
				if req.Key == "old" {
					readsAt = append(readsAt, now)
					return tallying(tc.former), nil
				}
				seen = append(seen, req.Scopes[0].Seen)
				return throttle.Reply{}, nil
			}
			r.trip(now)
		}
		assert.Equal(t, tc.want, seen[0], name)
		assert.Equal(t, tc.readsAt, readsAt, name)
	}
}

func TestKeyHidesTheCallersKey(t *testing.T) {
	assert.Equal(t, "host", storeclient.Key("host", ""))
	assert.Equal(t, "host#ba7816bf8f01cfea414140de5dae2223", storeclient.Key("host", "abc"), "the first half of its SHA-256")
}

func TestALighterCallOfLowerPriorityDoesNotUndoATurn(t *testing.T) {
	r := newRig(tenASecond, throttle.Policy{})
	heavy, light := costing(2), costing(1)
	light.Priority = -1
	r.exchange(0, throttle.Reply{Now: storeNow, Turn: 200 * ms}, nil, heavy)
	require.Zero(t, r.TurnFor(&r.Queue, none, light))
	r.exchange(ms, throttle.Reply{Now: storeNow, Turn: 99 * ms}, nil, light)
	assert.Equal(t, 100*ms, r.TurnFor(&r.Queue, none, light))
	assert.Equal(t, 200*ms, r.TurnFor(&r.Queue, none, heavy), "Otherwise the two would ask by turns without end.")
}
