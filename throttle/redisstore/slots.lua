
-- Leases on slots, as in throttle/ledger_slot.go, which gives the reasons. They have a key
-- of their own, since the first release may rewrite or delete a scope's.

local LEASE_LIFE, MIN_POLL, MAX_POLL, POLLS_PER_QUIET, MAX_POLL_FACTOR = 20e6, 5000, 500000, 8, 4

-- openSlots reads a scope's bound from ARGV and, if it has one, renews the process's lease.
local function openSlots(s)
  local most = number()
  if most == 0 then return end
  local key, held = KEYS[number()], number()
  local stored = redis.call('HGET', key, 'state')
  local state = stored and cmsgpack.unpack(stored) or {leases = {}}
  local free = most
  for holder, lease in pairs(state.leases) do
    lease.stop = min(lease.stop, now + LEASE_LIFE)
    if lease.stop <= now then state.leases[holder] = nil else free = free - lease.slots end
  end
  if not next(state.leases) then state.freed = now end
  local own = state.leases[member] or {slots = 0, seq = ''}
  if seq >= own.seq then
    if held < own.slots then state.freed = now end
    free, own = free + own.slots - held, {slots = held, seq = seq, stop = now + LEASE_LIFE}
    state.leases[member] = own
  end
  s.limited, s.slots = true, {key = key, existed = stored, state = state, own = own, free = free}
end

local function takeSlots(s, n)
  s.slots.own.slots, s.slots.free = s.slots.own.slots + n, s.slots.free - n
end

-- slotPoll returns nil if the process may take a slot, and otherwise how soon it should ask again.
local function slotPoll(s, within)
  if not s.slots then return nil end
  local state, held, ahead, behind = s.slots.state, s.slots.own.slots, 0, false
  for _, turn in ipairs(s.line) do
    behind = behind or isMine(turn)
    local theirs = state.leases[turn.member] and state.leases[turn.member].slots or 0
    local goesFirst = not behind
    if turn.slot and theirs ~= held then goesFirst = theirs < held end
    if goesFirst and priorityOf(turn) == priority and isLive(s, turn) then ahead = ahead + 1 end
  end
  if s.slots.free > ahead then return nil end
  local poll = max(MIN_POLL, floor((now - state.freed) / POLLS_PER_QUIET)) * min(1 + ahead, MAX_POLL_FACTOR)
  return max(MIN_POLL, min(poll, MAX_POLL, floor(within / 2)))
end

local function lacksSlot(scopes, within)
  for i = #scopes, 1, -1 do
    local poll = slotPoll(scopes[i], within)
    if poll then return scopes[i], poll end
  end
end

local function closeSlots(slots)
  if slots.own.slots == 0 then slots.state.leases[member] = nil end
  local stop = 0
  for _, lease in pairs(slots.state.leases) do stop = max(stop, lease.stop) end
  if stop > 0 then
    redis.call('HSET', slots.key, 'state', cmsgpack.pack(slots.state))
    expireAt(slots.key, stop)
  elseif slots.existed then
    redis.call('DEL', slots.key)
  end
end
