// Package redisstore shares allowances and pauses among processes through Redis.
//
//	store := redisstore.New(redis.NewClient(&redis.Options{Addr: addr}), redisstore.Options{})
//	t, err := transport.New(transport.Config{Store: store, Hosts: hosts})
//
// It needs Redis 6.2 or later, standalone or in a cluster. It goes by Redis's
// clock, so the processes' clocks need not agree, and every key that it writes
// expires. Running processes restore a Daily or Monthly cap that the server has lost,
// but a new process cannot: give the server persistence and the noeviction policy.
package redisstore

import (
	"cmp"
	"context"
	_ "embed"
	"errors"
	"fmt"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/sluice/sluice/throttle"
)

// Options adjusts a [Store]. The zero value is useful.
type Options struct {
	// Prefix starts every key. Processes share an allowance when they have the
	// same Prefix and call the same host. Empty means "sluice".
	Prefix string
	// Timeout is how long Redis may take to answer before that is an outage.
	// Zero means 500 ms.
	Timeout time.Duration
	// Processes is how many processes divide a rate among them in an outage.
	// Zero means the number that Redis reported in the ten seconds before the outage.
	// If it reported none, limited calls are refused.
	Processes int
	// Strict refuses every limited call in an outage.
	Strict bool
}

// A Store is a [throttle.Store] in Redis. It is safe for concurrent use.
type Store struct {
	client redis.UniversalClient
	prefix string
	policy throttle.Policy
	script *redis.Script
}

var (
	//go:embed counters.lua
	countersLua string
	//go:embed cap.lua
	capLua string
	//go:embed scope.lua
	scopeLua string
	//go:embed slots.lua
	slotsLua string
	//go:embed notes.lua
	notesLua string
	//go:embed spend.lua
	spendLua string

	source = countersLua + capLua + scopeLua + slotsLua + notesLua + spendLua
)

// New returns a Store that uses client, which the caller must still close. New
// does not contact Redis.
func New(client redis.UniversalClient, opts Options) *Store {
	return &Store{
		client: client,
		prefix: escape(cmp.Or(opts.Prefix, "sluice")),
		policy: throttle.Policy{Timeout: opts.Timeout, Processes: opts.Processes, Strict: opts.Strict},
		script: redis.NewScript(source),
	}
}

// Policy implements [throttle.Store].
func (s *Store) Policy() throttle.Policy { return s.policy }

// Spend implements [throttle.Store], in one run of a script.
func (s *Store) Spend(ctx context.Context, req throttle.Request) (throttle.Reply, error) {
	if s.client == nil {
		return throttle.Reply{}, errors.New("redisstore: the client is nil")
	}
	keys := s.keys(req)
	now := time.Now()
	// The script changes nothing if Redis's clock is in another period than the one that
	// was worked out here, or if a cap is counted under another spelling of its route.
	// It then returns Redis's time and the right keys, for another try. More than one
	// retry may be needed, since the period can end between two tries.
	for range 4 {
		parts, err := s.script.Run(ctx, s.client, keys, encode(now, req)...).Slice()
		if err != nil {
			return throttle.Reply{}, fmt.Errorf("redisstore: %w", err)
		}
		numbers := listOf[int64](parts[0])
		if len(numbers) > 1 {
			reply := decode(numbers, listOf[[]any](parts[1]), req)
			decodeWindows(&reply, parts[3].([]any))
			decodeCounts(&reply, parts[4].([]any), req)
			reply.Usage = decodeUsage(listOf[[]any](parts[5]), req)
			reply.NotesVersion, reply.Notes = decodeNotes(parts[2].([]any))
			return reply, nil
		}
		now = time.UnixMicro(numbers[0])
		copy(keys[firstScopeKey:], listOf[string](parts[1]))
	}
	return throttle.Reply{}, errors.New("redisstore: the server's clock keeps jumping between days")
}
