-- A cap's record, as in throttle/ledger_cap.go, which gives the reasons. Only start,
-- stop and used are always there.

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

local function merge(now, tally, seen)
  local missing, record = 0, tally.record or ''
  if seen.record == record and seen.charged > (tally.charged or 0) then
    missing = max(0, direct(seen) - direct(tally))
    tally.used, tally.charged = tally.used + missing, seen.charged
  elseif seen.record ~= record and record ~= '' and direct(seen) > (tally.restored or 0) then
    missing = direct(seen) - (tally.restored or 0)
    tally.restored = direct(seen)
    addTo(tally, missing)
  end
  if missing > 0 then tally.restoredAt = now end
  for key, n in pairs(seen.inherited) do
    local counted = tally.inherited and tally.inherited[key] or 0
    if n > counted then
      addTo(tally, n - counted)
      tally.inherited = tally.inherited or {}
      tally.inherited[key] = n
    end
  end
  return missing > 0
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

