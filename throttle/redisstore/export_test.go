package redisstore

import "github.com/redis/go-redis/v9"

// UseClock makes s take the time, in microseconds, from the Redis key "clock",
// and expire keys by it. The script is unchanged: only its view of Redis is.
func (s *Store) UseClock() {
	s.script = redis.NewScript(`
local real = redis
local clock = tonumber(real.call('GET', 'clock'))
for _, key in ipairs(KEYS) do
  if tonumber(real.call('HGET', 'expiries', key) or clock) < clock then
    real.call('DEL', key)
    real.call('HDEL', 'expiries', key)
  end
end
local redis = {call = function(command, ...)
  if command == 'TIME' then return {math.floor(clock / 1e6), clock % 1e6} end
  if command ~= 'PEXPIRE' then return real.call(command, ...) end
  local key, ms = ...
  return real.call('HSET', 'expiries', key, clock + ms * 1000)
end}
` + source)
}
