-- A cap's record, as in throttle/ledger_cap.go, which gives the reasons. Only start,
-- stop and used are always there.

local LOST_RECORD, RESTORE_HOLD = 'lost record ', 3e6

local function copyOf(t)
  local copy = {}
  for key, v in pairs(t) do copy[key] = type(v) == 'table' and copyOf(v) or v end
  return copy
end

local function addTo(tally, n)
  tally.used = max(0, tally.used + n)
  if n > 0 then tally.charged = (tally.charged or 0) + n end
end

-- direct returns the part of a tally that was not inherited.
local function direct(tally)
  local n = tally.used
  for _, amount in pairs(tally.inherited or {}) do n = n - amount end
  return n
end

local function catchUp(tally, n)
  local missing = max(0, n - direct(tally))
  tally.used = tally.used + missing
  return missing > 0
end

local function merge(now, tally, seen)
  local restored, record, parts, own = false, tally.record or '', copyOf(seen.inherited), direct(seen)
  if own > 0 and seen.record ~= record then parts[LOST_RECORD .. seen.record] = own end
  if seen.record == record and seen.charged > (tally.charged or 0) then
    restored = catchUp(tally, own)
    tally.charged = seen.charged
  end
  for key, n in pairs(parts) do
    local known, lost = tally.inherited and tally.inherited[key], key:sub(1, #LOST_RECORD) == LOST_RECORD
    local counted = known or 0
    if key == LOST_RECORD .. record then
      restored = catchUp(tally, n) or restored
    elseif not (lost and record == '') and (n > counted or not known and n == 0) then
      addTo(tally, n - counted)
      tally.inherited = tally.inherited or {}
      tally.inherited[key] = n
      restored = restored or lost and n > counted
    end
  end
  if restored then tally.restoredAt = now end
  return restored
end

local function levelTwins(s)
  for i, first in ipairs(s.capRules) do
    for j = i + 1, #s.capRules do
      local from, to = first, s.capRules[j]
      if from.unit == to.unit and from.tally.start == to.tally.start and from.tally.stop == to.tally.stop then
        if to.tally.used > from.tally.used then from, to = to, from end
        to.tally = copyOf(from.tally)
        s.caps[to.id] = to.tally
      end
    end
  end
end

-- describe returns the tally of the rule r in the scope s, for the reply.
local function describe(s, r)
  local tally = r.tally
  local fields = {s.index, r.id, tally.start, tally.used, tally.record or '', tally.charged or 0}
  for key, n in pairs(tally.inherited or {}) do
    table.insert(fields, key)
    table.insert(fields, n)
  end
  return fields
end

