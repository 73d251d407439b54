-- One request, as in throttle/ledger.go and throttle/ledger_turn.go, which give
-- the reasons. wire.go describes KEYS, ARGV and the reply.

local EARLY, GRANT_SPAN, CATCH_UP = 10000, 4000, 2000
local MEMBER_LIFE, SETTLED_LIFE = 10e6, 300e6
local GRANTED, REFUSED, CAPPED, NO_SLOT = 0, 1, 2, 3

local function isOwnHigher(turn) return turn.member == member and priorityOf(turn) > priority end

-- lastHigherTurn returns how long it is until the last turn of a higher priority, or nil.
local function lastHigherTurn(s)
  local after
  for _, turn in ipairs(s.line) do
    if priorityOf(turn) > priority and isLive(s, turn) then after = max(after or 0, turn.at - s.clock) end
  end
  return after
end

-- waitFor returns how long a charge has to wait in a scope, once each process
-- before this one in line has had so many calls.
local function waitFor(s, charge, calls)
  local wait = 0
  for _, r in ipairs(s.rateRules) do
    local n = charge[r.unit] or 0
    if n > 0 or r.unit ~= '' then
      local ahead, behind = 0, false
      for i = 1, calls > 0 and #s.line or 0 do
        local turn = s.line[i]
        behind = behind or isMine(turn)
        if isLive(s, turn) and (priorityOf(turn) > priority or priorityOf(turn) == priority and not behind) then
          ahead = ahead + (turn.charge[r.unit] or 0) * calls
        end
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
  local wait, due, fair, scope, idlesHost, yields = 0, 0, 0, scopes[1], false, false
  for i, s in ipairs(scopes) do
    local alone = waitFor(s, charge, 0)
    local inLine = #s.line > 0 and waitFor(s, charge, 1) or alone
    idlesHost = idlesHost or i > 1 and alone > wait + CATCH_UP and scopes[1].spaced
    wait = max(wait, alone)
    fair = max(fair, #s.line > 0 and s.granted > 1 and waitFor(s, charge, s.granted) or inLine)
    local after = lastHigherTurn(s)
    if after then yields, inLine = true, max(inLine, after + EARLY + GRANT_SPAN) end
    if inLine > due then due, scope = inLine, s end
  end
  return wait, due, fair, scope, idlesHost, yields
end

local function grant(s, charge, wait, calls)
  for _, r in ipairs(s.rateRules) do
    local n = charge[r.unit] or 0
    if n > 0 then r.kind.reserve(s, r, r.counter, wait, n * calls) end
  end
  for _, r in ipairs(s.capRules) do addTo(r.tally, (charge[r.unit] or 0) * calls) end
  if s.slots then takeSlots(s, calls) end
  if s.counted then s.count, s.countedTo = (s.count or 0) + charge[''] * calls, s.clock + COUNT_LIFE end
  if s.limited then
    s.moved = s.moved or {}
    s.moved[priority] = s.clock + wait
  end
  dropTurns(s, isMine)
  s.granted = s.granted + calls
end

-- allFit reports whether so many like calls can all go now with nobody in line.
-- One charge then stands for them, which makes traffic inside the limit cheap.
local function allFit(scopes, charge, calls)
  for _, s in ipairs(scopes) do
    if s.spaced or s.pause > 0 or #s.line > 0 or s.slots and s.slots.free < calls then return false end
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

local function queueUp(s, charge, wait, forSlot)
  if not s.limited then return end
  local i = 1
  while s.line[i] and not isMine(s.line[i]) do i = i + 1 end
  s.line[i] = {member = member, at = s.clock + wait, charge = forSlot and {} or charge, priority = priority ~= 0 and priority or nil, slot = forSlot}
  for j = 2, #s.line do -- table.sort is not stable
    local turn, k = s.line[j], j
    while k > 1 and priorityOf(s.line[k - 1]) < priorityOf(turn) do s.line[k], k = s.line[k - 1], k - 1 end
    s.line[k] = turn
  end
end

-- lastMove returns when the priority last had a grant in a scope, or 0.
local function lastMove(s)
  local at = s.moved and s.moved[priority]
  return at and at - s.shift or 0
end

-- nextMove returns the least wait for its next, given how long the limits alone hold the call.
local function nextMove(s, wait)
  for _, turn in ipairs(s.line) do
    if priorityOf(turn) == priority and isLive(s, turn) then wait = min(wait, max(0, turn.at - s.clock)) end
  end
  return wait
end

-- decide appends its answers to reply. It returns the wait for the turn, its scope, 1 if
-- the turn is for a slot, and that scope's last and next moves.
local function decide(all, reply)
  local host, reach, roundTrip = all[1], nil, number()
  local margin = floor(roundTrip / 2)
  local function answer(calls, outcome, wait, scope)
    local n = #reply
    reply[n + 1], reply[n + 2], reply[n + 3], reply[n + 4] = calls, outcome, wait, scope.index
  end
  while cursor < #ARGV do
    local withins, own, learned, charge = text(), all[number() + 1], all[number() + 1], {}
    local stall = number()
    priority = number()
    for _ = 1, number() do
      local unit = text()
      charge[unit] = number()
    end
    local scopes, calls = own == host and {host} or {host, own}, #withins / 8
    if learned ~= host then scopes[#scopes + 1] = learned end
    for _, s in ipairs(scopes) do dropTurns(s, isOwnHigher) end
    if allFit(scopes, charge, calls) then
      for _, s in ipairs(scopes) do grant(s, charge, 0, calls) end
      answer(calls, GRANTED, 0, host)
      reach, calls = reach or GRANT_SPAN + roundTrip, 0
    end
    for i = 1, calls do
      local refusal, closes, refuser = refuse(scopes, charge)
      if refusal then
        answer(calls - i + 1, refusal, closes, refuser)
        break
      end
      local wait, due, fair, scope, idlesHost, yields = estimateWait(scopes, charge)
      local fits = fair <= (reach or HORIZON + margin) and wait < closes and not idlesHost and not yields
      local within = struct.unpack('>d', withins, 8 * i - 7)
      local full, poll = lacksSlot(scopes, within)
      local needsSlot = full and (fits or full ~= host and full ~= scope)
      if due > within or stall > 0 and nextMove(scope, wait) > stall then
        answer(1, REFUSED, due, scope)
      elseif needsSlot and within == 0 then
        answer(1, NO_SLOT, poll, full)
      elseif needsSlot then
        queueUp(full, charge, max(poll, roundTrip), true)
        return poll, full.index, 1, lastMove(full), nextMove(full, wait)
      elseif fits then
        for _, s in ipairs(scopes) do grant(s, charge, wait, 1) end
        answer(1, GRANTED, wait, host)
        reach = reach or wait + GRANT_SPAN + roundTrip
      else
        queueUp(own, charge, max(due, roundTrip))
        queueUp(scope, charge, max(due, roundTrip))
        local askAgainIn = due - ((idlesHost or scope ~= host and host.spaced) and CATCH_UP or yields and EARLY or EARLY + margin)
        return max(0, askAgainIn, wait >= closes and closes or 0), scope.index, 0, lastMove(scope), nextMove(scope, wait)
      end
    end
  end
  return 0, 0, 0, 0, 0
end

local membersKey, sharesKey, settledKey, notesKey = KEYS[1], KEYS[2], KEYS[3], KEYS[4]

-- hasRoomForShare reports whether a process that has no share may be given one.
local function hasRoomForShare()
  local least = redis.call('ZRANGE', sharesKey, 0, 0, 'WITHSCORES')[2]
  return not least or 4 * (redis.call('ZCARD', sharesKey) + 1) <= 5 * least
end

-- join records this process as a member. It returns the number of members, and 1 if
-- the process gets no share.
local function join(turnWait)
  local dropped = redis.call('ZREMRANGEBYSCORE', membersKey, '-inf', now) > 0
  local told = redis.call('ZSCORE', sharesKey, member)
  if dropped or not told then -- the first release drops members too, and leaves their shares
    for _, gone in ipairs(redis.call('ZDIFF', 2, sharesKey, membersKey)) do redis.call('ZREM', sharesKey, gone) end
    told = redis.call('ZSCORE', sharesKey, member)
  end
  local expires = (floor((now + turnWait) / 1e6) + 1) * 1e6 + MEMBER_LIFE
  local changed = redis.call('ZADD', membersKey, 'GT', 'CH', expires, member) == 1
  local members = redis.call('ZCARD', membersKey)
  local hasShare = told or hasRoomForShare()
  if hasShare and tonumber(told) ~= members then
    redis.call('ZADD', sharesKey, members, member)
    changed = true
  end
  if changed then
    local last = tonumber(redis.call('ZRANGE', membersKey, -1, -1, 'WITHSCORES')[2])
    expireAt(membersKey, last)
    expireAt(sharesKey, last)
  end
  return members, hasShare and 0 or 1
end

-- usageOf returns how many of a scope's slots are taken, and then used and rest for each of its rates.
local function usageOf(s)
  local numbers = {0}
  for _, lease in pairs(s.slots and s.slots.state.leases or {}) do numbers[1] = numbers[1] + lease.slots end
  for _, r in ipairs(s.rateRules) do
    table.insert(numbers, max(0, math.ceil(min(r.kind.used(s, r, r.counter), MAX_AMOUNT) - SAME_LEVEL)))
    table.insert(numbers, ticks(r.kind.rest(s, r, r.counter)))
  end
  return numbers
end

local scopes, homes, moved = {}, {}, false
for i = 1, number() do
  local s = load(KEYS[i + 4])
  s.index, s.routeKey = i - 1, KEYS[number()]
  scopes[i], homes[i] = s, homeOf(s)
  moved = moved or homes[i] ~= s.key
end
if moved then return {{now}, homes} end

local reply, limited, settledSeq = {now, 0, 0, 0, 0, 0, 0, 0, 0}, false, nil

local function isNewRequest()
  settledSeq = settledSeq or redis.call('GET', settledKey) or ''
  return seq > settledSeq
end

for i, s in ipairs(scopes) do
  if not open(s) then return {{now}, homes} end
  openSlots(s)
  if mergeSeen(s) then reply[5] = 1 end
  for _ = 1, number() do
    local at, unit, n, capsOnly = number(), text(), number(), number() == 1
    local late, cost = number(), number()
    if isNewRequest() and n ~= 0 then settle(s, at, unit, n, capsOnly) end
    if isNewRequest() and cost > 0 then postpone(s, at + s.shift, late, cost) end
  end
  for _ = 1, number() do
    local ago, unit, n = number(), text(), number()
    if isNewRequest() and n > 0 then record(s, ago, unit, n) end
  end
  reply[i + 9], limited = s.pause, limited or s.limited
end

local notes, saveNotes = exchangeNotes(notesKey, scopes[1])
reply[3], reply[4], reply[7], reply[8], reply[9] = decide(scopes, reply)

if settledSeq and seq > settledSeq then
  redis.call('SET', settledKey, seq)
  expireAt(settledKey, now + SETTLED_LIFE)
end
local tallies, windows, counts, usage = {}, {}, {}, {}
for _, s in ipairs(scopes) do
  for _, r in ipairs(s.capRules) do table.insert(tallies, describe(s, r)) end
  if s.counted then table.insert(counts, s.count or 0) end
  if member == '' then table.insert(usage, usageOf(s)) end
  close(s)
  if s.slots then closeSlots(s.slots) end
  for _, r in ipairs(s.rateRules) do
    if r.kind == window then table.insert(windows, {s.index, r.id, r.counter.used, r.counter.rest - s.clock}) end
  end
end
if limited and member ~= '' then reply[2], reply[6] = join(reply[3]) end
if saveNotes then saveNotes() end
return {reply, tallies, notes, windows, counts, usage}
