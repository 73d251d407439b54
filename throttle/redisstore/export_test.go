package redisstore

import (
	"context"
	"slices"
	"time"

	"github.com/redis/go-redis/v9"
)

// UseClock makes s take the time from a test, and expire keys by it. The script is
// unchanged: only its view of Redis is.
func (s *Store) UseClock(clock *time.Time) {
	s.client = clockedClient{s.client, clock}
	s.script = redis.NewScript(`
local real = redis
local clock, expiries = tonumber(table.remove(ARGV)), 'expiries:' .. KEYS[1]
local all = real.call('HGETALL', expiries)
for i = 1, #all, 2 do
  if tonumber(all[i + 1]) < clock then
    real.call('DEL', all[i])
    real.call('HDEL', expiries, all[i])
  end
end
local redis = {call = function(command, ...)
  if command == 'TIME' then return {math.floor(clock / 1e6), clock % 1e6} end
  if command ~= 'PEXPIRE' then return real.call(command, ...) end
  local key, ms = ...
  return real.call('HSET', expiries, key, clock + ms * 1000)
end}
` + source)
}

// A clockedClient adds the time to each script's arguments.
type clockedClient struct {
	redis.UniversalClient
	clock *time.Time
}

func (c clockedClient) Eval(ctx context.Context, script string, keys []string, args ...any) *redis.Cmd {
	return c.UniversalClient.Eval(ctx, script, keys, append(slices.Clip(args), c.clock.UnixMicro())...)
}

func (c clockedClient) EvalSha(ctx context.Context, sha string, keys []string, args ...any) *redis.Cmd {
	return c.UniversalClient.EvalSha(ctx, sha, keys, append(slices.Clip(args), c.clock.UnixMicro())...)
}
