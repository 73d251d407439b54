
-- Notes, as in throttle/ledger_note.go, which gives the reasons. Their key is a hash
-- with the whole list in one field and its version in another, so that a request with
-- nothing to write or read costs one small lookup.

local MAX_NOTES = 256

-- The note for a hold on the whole host, as queue/store_notes.go writes it. See loadBan.
local HOST_HOLD, HELD = 'hold/5/0/0', 'held'

local function age(note) return max(0, now - note.at) end

local function left(note) return note.life - age(note) end

-- withNote returns the list with a note written to it, or the same list if the note says nothing new.
local function withNote(list, note)
  if note.life == 0 then return list end
  local kept = {}
  for _, n in ipairs(list) do
    if n.name == note.name and n.value == note.value and left(n) >= note.life then return list end
    if n.name ~= note.name and left(n) > 0 then kept[#kept + 1] = n end
  end
  if #kept >= MAX_NOTES then table.remove(kept, 1) end
  kept[#kept + 1] = note
  return kept
end

-- exchangeNotes takes the notes in ARGV. It returns the reply's part, and a function that
-- saves the notes if they have changed.
local function exchangeNotes(key, host)
  local read, count = number(), number()
  local head = redis.call('HMGET', key, 'version', 'stop')
  local before = head[1] and tonumber(head[1]) or 0
  if before > 0 and tonumber(head[2]) <= now then
    redis.call('DEL', key)
    before = 0
  end
  local reply = {before}
  if count == 0 and (before == read or before == 0) then return reply end

  local stored = before > 0 and cmsgpack.unpack(redis.call('HGET', key, 'list')) or {}
  local list, version = stored, max(before + 1, now)
  for _ = 1, count do
    local note = {name = text(), value = text(), life = number(), at = now, version = version}
    list = withNote(list, note)
    if note.name == HOST_HOLD and list[#list] == note then host.ban = note.value == HELD and host.clock + note.life or 0 end
  end
  if read > before then read = 0 end
  local stop = 0
  for _, n in ipairs(list) do
    if read < n.version and n.version <= before and left(n) > 0 then reply[#reply + 1] = {n.name, n.value, left(n), age(n)} end
    stop = max(stop, n.at + n.life)
  end
  if list == stored then return reply end
  reply[1] = version
  return reply, function()
    redis.call('HSET', key, 'version', version, 'stop', stop, 'list', cmsgpack.pack(list))
    expireAt(key, stop)
  end
end
