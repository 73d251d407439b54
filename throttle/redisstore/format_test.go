package redisstore_test

import (
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/require"

	"github.com/sluice/sluice/internal/storetest"
	"github.com/sluice/sluice/internal/testserver"
)

// dump prints each stored value as a line: its key, its field, and the value as
// Lua. MessagePack's own bytes will not do, since a map's order may vary.
const dump = `
local function show(v)
  if type(v) == 'number' then return string.format('%.17g', v) end
  if type(v) == 'boolean' then return tostring(v) end
  if type(v) == 'string' then return string.format('%q', v) end
  local parts = {}
  for k, x in pairs(v) do parts[#parts + 1] = (type(k) == 'number' and '' or '[' .. show(k) .. ']=') .. show(x) end
  if not v[1] then table.sort(parts) end
  return '{' .. table.concat(parts, ', ') .. '}'
end
local lines = {}
for _, key in ipairs(redis.call('KEYS', 'sluice:*')) do
  local kind = redis.call('TYPE', key).ok
  local items = kind == 'hash' and redis.call('HGETALL', key)
    or kind == 'zset' and redis.call('ZRANGE', key, 0, -1, 'WITHSCORES')
    or {'', redis.call('GET', key)}
  for i = 1, #items, 2 do
    local value = kind == 'hash' and not tonumber(items[i + 1]) and show(cmsgpack.unpack(items[i + 1])) or items[i + 1]
    lines[#lines + 1] = table.concat({kind, key, items[i], value}, '\t')
  end
end
return lines`

func TestFormat(t *testing.T) {
	client := connect(t, testserver.StartRedis(t).Addr)
	storetest.WriteSample(t, clocked(t, client))
	lines, err := client.Eval(t.Context(), dump, nil).StringSlice()
	require.NoError(t, err)
	slices.Sort(lines)
	storetest.Pinned(t, "testdata/current.golden", strings.Join(lines, "\n")+"\n")

	for _, name := range []string{"v1.golden", "current.golden"} {
		storetest.ReadSample(t, load(t, client, name))
	}
}

// load returns a store that holds what a golden file lists, and goes by the test's clock.
func load(t *testing.T, client *redis.Client, name string) storetest.Spend {
	t.Helper()
	golden, err := os.ReadFile("testdata/" + name)
	require.NoError(t, err)
	spend := clocked(t, client)
	for line := range strings.Lines(string(golden)) {
		f := strings.Split(strings.TrimSpace(line), "\t")
		switch kind, key, field, value := f[0], f[1], f[2], f[3]; {
		case kind == "hash" && value[0] != '{':
			err = client.HSet(t.Context(), key, field, value).Err()
		case kind == "hash":
			err = client.Eval(t.Context(), "return redis.call('HSET', KEYS[1], ARGV[1], cmsgpack.pack("+value+"))", []string{key}, field).Err()
		case kind == "zset":
			err = client.Do(t.Context(), "ZADD", key, value, field).Err()
		default:
			err = client.Set(t.Context(), key, value, 0).Err()
		}
		require.NoError(t, err)
	}
	return spend
}
