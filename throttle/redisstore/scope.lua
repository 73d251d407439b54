-- One scope, as in throttle/ledger_scope.go: reading it, and writing it back.
-- Nothing is written until the whole request has been worked out.

local TURN_LIFE, HORIZON, COUNT_LIFE = 1e6, 25000, 60e6
local NONE = {}

local time = redis.call('TIME')
local now = time[1] * 1e6 + time[2]
local member, seq = ARGV[1], ARGV[2]

local cursor = 2
local function text()
  cursor = cursor + 1
  return ARGV[cursor]
end
local function number()
  cursor = cursor + 1
  return tonumber(ARGV[cursor])
end

local function expireAt(key, at) redis.call('PEXPIRE', key, floor((at - now) / 1000) + 1) end

local function forget(s, id)
  local c = s.rates[id]
  for i = c.head or 1, c.tail or 0 do s.changed[id .. '#' .. i] = false end
  s.rates[id] = nil
end

local priority = 0 -- of the call that is being decided

local function priorityOf(turn) return turn.priority or 0 end

local function isMine(turn) return turn.member == member and priorityOf(turn) == priority end

local function isLive(s, turn) return turn.at + HORIZON > s.clock end

local function dropTurns(s, unwanted)
  for i = #s.line, 1, -1 do
    if unwanted(s.line[i]) then table.remove(s.line, i) end
  end
end

-- The first release reads no notes, so a ban on the whole host is also stored as a pause,
-- for its processes to obey. Later releases test a ban and may lift it, so loadBan takes it
-- off the pause again. It has a field of its own, which the first release leaves alone.
local function loadBan(s, stored)
  local ban = stored and cmsgpack.unpack(stored)
  s.ban, s.hadBan = ban and ban.stop or 0, stored
  if ban and s.paused == ban.stop then s.paused = ban.paused end
end

local function saveBan(s)
  if s.ban > max(s.clock, s.paused) then
    s.changed.ban, s.paused = {stop = s.ban, paused = s.paused}, s.ban
  elseif s.hadBan then
    s.changed.ban = false
  end
end

-- expiryOf returns when the last of a scope's state runs out, in the store's time.
local function expiryOf(s)
  local expires = max(s.paused, s.countedTo or 0)
  for _, turn in ipairs(s.line) do expires = max(expires, turn.at + TURN_LIFE) end
  for _, at in pairs(s.moved or NONE) do expires = max(expires, at + TURN_LIFE) end
  for _, c in pairs(s.rates) do expires = max(expires, c.rest) end
  expires = expires - s.shift
  for _, tally in pairs(s.caps) do expires = max(expires, tally.stop) end
  return expires
end

-- load reads a scope and drops what has run out.
local function load(key)
  local stored, ban = unpack(redis.call('HMGET', key, 'state', 'ban'))
  local s = {clock = 0, shift = 0, paused = 0, line = {}, rates = {}, caps = {}}
  if stored then s = cmsgpack.unpack(stored) end
  s.key, s.existed, s.entries, s.changed, s.granted = key, stored, {}, {}, 0
  loadBan(s, ban)
  if s.moved and expiryOf(s) <= now then s.moved = nil end -- a key outlives its state a little
  s.shift = max(s.shift, s.clock - now)
  s.clock = now + s.shift
  if s.countedTo and s.countedTo <= s.clock then s.count, s.countedTo = nil, nil end
  for id, c in pairs(s.rates) do
    if c.rest <= s.clock then forget(s, id) end
  end
  for id, tally in pairs(s.caps) do
    if tally.stop <= now then s.caps[id] = nil end
  end
  if #s.line > 0 then dropTurns(s, function(turn) return turn.at + TURN_LIFE <= s.clock end) end
  return s
end

-- open applies a scope's pause, leave and rules from ARGV. Redis has
-- no time zones, so the client sends each cap's period; open returns nil if one
-- is needed and is not the period that Redis's clock is in.
local function open(s)
  s.pause = max(s.paused - s.clock, number())
  s.paused = s.pause > 0 and s.clock + s.pause or 0
  if number() == 1 then dropTurns(s, function(turn) return turn.member == member end) end
  s.counted, s.rateRules, s.capRules = number() == 1, {}, {}
  for _ = 1, number() do
    local r = {id = text(), unit = text(), n = number(), most = number()}
    r.kind, s.limited = KINDS[string.match(r.id, '%a+')], true
    if r.kind then
      r.per, r.burst = number() / 1000, r.most
      r.counter = r.kind.open(s, r, s.rates[r.id])
      s.rates[r.id], s.spaced = r.counter, s.spaced or r.kind == leaky
      table.insert(s.rateRules, r)
    else
      local fresh = {start = number(), stop = number(), used = 0, record = member .. '/' .. seq}
      r.tally = s.caps[r.id] or fresh
      if r.tally == fresh and (now < fresh.start or now >= fresh.stop) then return nil end
      s.caps[r.id] = r.tally
      table.insert(s.capRules, r)
    end
  end
  return s
end

-- mergeSeen adds the tallies in ARGV to a scope's caps, and returns whether any had been lost.
local function mergeSeen(s)
  local restored = false
  for _ = 1, number() do
    local seen = {rule = text(), start = number(), used = number(), record = text(), charged = number(), inherited = {}}
    for _ = 1, number() do
      local key = text()
      seen.inherited[key] = number()
    end
    for _, r in ipairs(s.capRules) do
      if r.id == seen.rule and r.tally.start == seen.start then restored = merge(now, r.tally, seen) or restored end
    end
  end
  levelTwins(s)
  if restored then
    s.pause = max(s.pause, RESTORE_HOLD)
    s.paused = s.clock + s.pause
    for _, r in ipairs(s.rateRules) do
      if r.kind == token then token.hold(s, r, r.counter) end
    end
  end
  return restored
end

-- homeOf returns the key of the scope that counts s's caps. That is another scope if
-- they were first counted under another spelling of the route.
local function homeOf(s)
  local stored = s.routeKey and not next(s.caps) and redis.call('HGET', s.routeKey, 'state')
  local home = stored and cmsgpack.unpack(stored)
  return home and home.stop > now and home.key or s.key
end

local function settle(s, at, unit, n, capsOnly)
  for _, r in ipairs(s.rateRules) do
    if r.unit == unit and not capsOnly then r.kind.settle(s, r, r.counter, at + s.shift, n) end
  end
  if s.count and not capsOnly and unit == '' and n < 0 then s.count = max(0, s.count + n) end
  for _, r in ipairs(s.capRules) do
    local tally = r.tally
    if r.unit == unit and (n > 0 or max(tally.start, tally.restoredAt or 0) <= at and at < tally.stop) then
      addTo(tally, n)
    end
  end
end

local function postpone(s, at, late, cost)
  local ago = s.clock - (at + late)
  for _, r in ipairs(s.rateRules) do
    if r.kind == window and r.unit == '' and ago < r.per then
      window.settle(s, r, r.counter, at, -cost)
      window.record(s, r, r.counter, ago, cost)
    end
  end
end

local function record(s, ago, unit, n)
  for _, r in ipairs(s.rateRules) do
    if r.unit == unit then r.kind.record(s, r, r.counter, ago, n) end
  end
end

local function close(s)
  for _, r in ipairs(s.rateRules) do
    r.counter.rest = s.clock + ticks(r.kind.rest(s, r, r.counter))
    if r.counter.rest == s.clock then forget(s, r.id) end
  end
  saveBan(s)
  local capsEnd = 0
  for id, tally in pairs(s.caps) do
    if tally.used == 0 and not tally.charged then s.caps[id] = nil else capsEnd = max(capsEnd, tally.stop) end
  end
  local expires = expiryOf(s)
  if s.routeKey and capsEnd > now then
    redis.call('HSET', s.routeKey, 'state', cmsgpack.pack({key = s.key, stop = capsEnd}))
    expireAt(s.routeKey, expires) -- a clock that is set back must still find the cap
  end
  if expires <= now then
    if s.existed then redis.call('DEL', s.key) end
    return
  end
  local state = {clock = s.clock, shift = s.shift, paused = s.paused, line = s.line, rates = s.rates, caps = s.caps}
  state.count, state.countedTo, state.moved = s.count, s.countedTo, s.moved
  redis.call('HSET', s.key, 'state', cmsgpack.pack(state))
  for field, e in pairs(s.changed) do
    if e then redis.call('HSET', s.key, field, cmsgpack.pack(e)) else redis.call('HDEL', s.key, field) end
  end
  expireAt(s.key, expires)
end

