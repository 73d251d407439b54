-- One request, as in throttle/ledger.go and throttle/ledger_turn.go, which give
-- the reasons. wire.go describes KEYS, ARGV and the reply.

local EARLY, HORIZON, GRANT_SPAN, CATCH_UP = 10000, 25000, 4000, 2000
local MEMBER_LIFE, SETTLED_LIFE = 10e6, 300e6
local MAX_AMOUNT = 2 ^ 46
local GRANTED, REFUSED, CAPPED = 0, 1, 2

-- waitFor returns how long a charge has to wait in a scope, once each process
-- before this one in line has had so many calls.
local function waitFor(s, charge, calls)
  local wait = 0
  for _, r in ipairs(s.rateRules) do
    local n = charge[r.unit] or 0
    if n > 0 or r.unit ~= '' then
      local ahead = 0
      for i = 1, calls > 0 and #s.line or 0 do
        local turn = s.line[i]
        if turn.member == member then break end
        if turn.at + HORIZON > s.clock then ahead = ahead + (turn.charge[r.unit] or 0) * calls end
      end
      wait = max(wait, r.kind.wait(s, r, r.counter, min(ahead, MAX_AMOUNT), n))
    end
  end
  return max(s.pause, ticks(wait))
end

-- refuse checks whether a charge is too large for a rule or would overspend a cap. If so
-- it returns the outcome, the wait and the scope. If not it returns nil, and the wait
-- until the first of the caps' periods ends.
local function refuse(scopes, charge)
  local reopens, closes, scope = 0, math.huge, nil
  for _, s in ipairs(scopes) do
    for _, r in ipairs(s.rateRules) do
      if (charge[r.unit] or 0) > r.most then return REFUSED, FAR, s end
    end
    for _, r in ipairs(s.capRules) do
      local n, left = charge[r.unit] or 0, r.tally.stop - now
      if n > r.most then return REFUSED, FAR, s end
      if n > r.n - r.tally.used and (n > 0 or r.unit ~= '') and left > reopens then reopens, scope = left, s end
      closes = min(closes, left)
    end
  end
  if scope then return CAPPED, reopens, scope end
  return nil, closes
end

-- estimateWait returns the fields of Go's estimate.
local function estimateWait(scopes, charge)
  local wait, due, fair, scope, idlesHost = 0, 0, 0, scopes[1], false
  for i, s in ipairs(scopes) do
    local alone = waitFor(s, charge, 0)
    local inLine = #s.line > 0 and waitFor(s, charge, 1) or alone
    idlesHost = i > 1 and alone > wait + CATCH_UP and scopes[1].spaced
    wait = max(wait, alone)
    fair = max(fair, #s.line > 0 and s.granted > 1 and waitFor(s, charge, s.granted) or inLine)
    if inLine > due then due, scope = inLine, s end
  end
  return wait, due, fair, scope, idlesHost
end

local function grant(s, charge, wait, calls)
  for _, r in ipairs(s.rateRules) do
    local n = charge[r.unit] or 0
    if n > 0 then r.kind.reserve(s, r, r.counter, wait, n * calls) end
  end
  for _, r in ipairs(s.capRules) do addTo(r.tally, (charge[r.unit] or 0) * calls) end
  leave(s)
  s.granted = s.granted + calls
end

-- allFit reports whether so many like calls can all go now with nobody in line.
-- One charge then stands for them, which makes traffic inside the limit cheap.
local function allFit(scopes, charge, calls)
  for _, s in ipairs(scopes) do
    if s.spaced or s.pause > 0 or #s.line > 0 then return false end
    for _, r in ipairs(s.rateRules) do
      local n = charge[r.unit] or 0
      if n * calls > r.most or r.kind.wait(s, r, r.counter, 0, n * calls) > 0 then return false end
    end
    for _, r in ipairs(s.capRules) do
      if (charge[r.unit] or 0) * calls > r.n - r.tally.used then return false end
    end
  end
  return true
end

local function queueUp(s, charge, wait)
  if s.limited then s.line[turnIndex(s) or #s.line + 1] = {member = member, at = s.clock + wait, charge = charge} end
end

-- decide appends its answers to reply, and returns the wait for the turn and its scope.
local function decide(all, reply)
  local host, reach = all[1], nil
  local function answer(calls, outcome, wait, scope)
    local n = #reply
    reply[n + 1], reply[n + 2], reply[n + 3], reply[n + 4] = calls, outcome, wait, scope.index
  end
  while cursor < #ARGV do
    local withins, own, charge = text(), all[number() + 1], {}
    for _ = 1, number() do
      local unit = text()
      charge[unit] = number()
    end
    local scopes, calls = own == host and {host} or {host, own}, #withins / 8
    if allFit(scopes, charge, calls) then
      for _, s in ipairs(scopes) do grant(s, charge, 0, calls) end
      answer(calls, GRANTED, 0, host)
      reach, calls = reach or GRANT_SPAN, 0
    end
    for i = 1, calls do
      local refusal, closes, refuser = refuse(scopes, charge)
      if refusal then
        answer(calls - i + 1, refusal, closes, refuser)
        break
      end
      local wait, due, fair, scope, idlesHost = estimateWait(scopes, charge)
      if due > struct.unpack('>d', withins, 8 * i - 7) then
        answer(1, REFUSED, due, scope)
      elseif fair <= (reach or HORIZON) and wait < closes and not idlesHost then
        for _, s in ipairs(scopes) do grant(s, charge, wait, 1) end
        answer(1, GRANTED, wait, host)
        reach = reach or wait + GRANT_SPAN
      else
        queueUp(own, charge, due)
        queueUp(scope, charge, due)
        local askAgainIn = due - ((idlesHost or scope ~= host and host.spaced) and CATCH_UP or EARLY)
        return max(0, askAgainIn, wait >= closes and closes or 0), scope.index
      end
    end
  end
  return 0, 0
end

-- join records this process as a member, and returns the number of members.
local function join(key, turnWait)
  local expires = (floor((now + turnWait) / 1e6) + 1) * 1e6 + MEMBER_LIFE
  redis.call('ZREMRANGEBYSCORE', key, '-inf', now)
  if redis.call('ZADD', key, 'GT', 'CH', expires, member) == 1 then
    expireAt(key, tonumber(redis.call('ZRANGE', key, -1, -1, 'WITHSCORES')[2]))
  end
  return redis.call('ZCARD', key)
end

local membersKey, settledKey = KEYS[1], KEYS[2]
local scopes, homes, moved = {}, {}, false
for i = 1, number() do
  local s = load(KEYS[i + 3])
  s.index, s.routeKey = i - 1, KEYS[number()]
  scopes[i], homes[i] = s, homeOf(s)
  moved = moved or homes[i] ~= s.key
end
if moved then return {{now}, homes} end

local reply, limited, settledSeq = {now, 0, 0, 0, 0}, false, nil
for i, s in ipairs(scopes) do
  if not open(s) then return {{now}, homes} end
  if mergeSeen(s) then reply[5] = 1 end
  for _ = 1, number() do
    local at, unit, n, capsOnly = number(), text(), number(), number() == 1
    settledSeq = settledSeq or redis.call('GET', settledKey) or ''
    if seq > settledSeq and n ~= 0 then settle(s, at, unit, n, capsOnly) end
  end
  reply[i + 5], limited = s.pause, limited or s.limited
end

local notes, saveNotes = exchangeNotes(KEYS[3], scopes[1])
reply[3], reply[4] = decide(scopes, reply)

if settledSeq and seq > settledSeq then
  redis.call('SET', settledKey, seq)
  expireAt(settledKey, now + SETTLED_LIFE)
end
local tallies = {}
for _, s in ipairs(scopes) do
  for _, r in ipairs(s.capRules) do table.insert(tallies, describe(s, r)) end
  close(s)
end
if limited and member ~= '' then reply[2] = join(membersKey, reply[3]) end
if saveNotes then saveNotes() end
return {reply, tallies, notes}
