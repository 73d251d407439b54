-- The arithmetic of each kind of rate, as in internal/meter. Times are in
-- microseconds. A counter c is the stored state of one rule r in a scope s, whose
-- time is s.clock. A wait is a time from then, and may be negative.
--
--   open(s, r, c)             returns c brought up to date, or a new counter if c is nil
--   wait(s, r, c, ahead, n)   until n may go, once ahead has gone
--   reserve(s, r, c, wait, n) charges n for a call that leaves after wait
--   settle(s, r, c, at, n)    corrects by n the charge made at the time at
--   record(s, r, c, ago, n)   counts n, which left so long ago without being reserved
--   rest(s, r, c)             until c has regained everything spent
--   used(s, r, c)             how much of the rule is in use

local max, min, floor = math.max, math.min, math.floor

local FAR = 100 * 365 * 86400 * 1e6
local MAX_AMOUNT = 2 ^ 46
local MAX_PEAKS, SAME_LEVEL, EXACT_ENTRIES = 16, 1e-4, 1024

local function ticks(wait)
  if wait <= 0 then return 0 end
  return floor(min(wait, FAR) + 0.95)
end

-- The next call may go c.hold after c.last. As one number, that time would be
-- too large to keep a fraction of a microsecond. c.recent is as in internal/meter/usage.go.
local leaky = {}

local function nextIn(s, c) return c.last - s.clock + c.hold end

local function addRecent(s, r, c, n)
  local span = c.recent[1]
  if n > 0 and s.clock - span[1] >= ticks(r.per) then
    span = {0, 0, 0}
    c.recent = {span, c.recent[1]}
  end
  if span[3] == 0 then span[1] = s.clock end
  if n > 0 then span[2] = s.clock end
  span[3] = min(max(0, span[3] + n), MAX_AMOUNT)
end

function leaky.rest(s, r, c)
  for _, span in ipairs(c.recent) do
    if span[3] > 0 then return max(nextIn(s, c), span[2] - s.clock + ticks(r.per)) end
  end
  return nextIn(s, c)
end

function leaky.used(s, r, c)
  local from, sum = s.clock - ticks(r.per), 0
  for _, span in ipairs(c.recent) do
    if span[1] > from then
      sum = sum + span[3]
    elseif span[2] > from then
      sum = sum + span[3] * (span[2] - from) / (span[2] - span[1])
    end
  end
  return max(sum, nextIn(s, c) * r.n / r.per)
end

local function holdFor(s, c, wait) c.hold = s.clock - c.last + wait end

function leaky.open(s, r, c)
  if not c or ticks(nextIn(s, c)) == 0 then c = {n = r.n, last = s.clock, hold = -1, recent = c and c.recent} end
  c.recent = c.recent or {{0, 0, 0}, {0, 0, 0}}
  if c.n ~= r.n then
    holdFor(s, c, max(0, nextIn(s, c)) * c.n / r.n)
    c.n = r.n
  end
  return c
end

function leaky.wait(s, r, c, ahead) return max(0, nextIn(s, c)) + ahead * r.per / r.n end

function leaky.reserve(s, r, c, wait, n)
  addRecent(s, r, c, n)
  local since = nextIn(s, c)
  if wait - since > 0.95 then since = wait end
  c.last = max(c.last, s.clock + wait)
  holdFor(s, c, since + n * r.per / r.n)
end

function leaky.settle(s, r, c, at, n)
  if n > 0 or at >= c.recent[1][1] then addRecent(s, r, c, n) end
  local wait = nextIn(s, c)
  if n > 0 or at >= c.last and wait > 0 then
    holdFor(s, c, max(0, max(0, wait) + n * r.per / r.n))
  end
end

function leaky.record() end

-- A bucket holds c.level at the time c.from, which a pause puts in the future.
-- c.peaks has its highest levels since recent charges, as pairs of time and level.
local token = {}

function token.hold(s, r, c)
  if s.paused > c.from then
    c.level, c.from = max(c.level, min(1, c.level + (s.paused - c.from) * r.n / r.per)), s.paused
  end
end

function token.open(s, r, c)
  c = c or {level = r.burst, from = s.clock, peaks = {}}
  if c.from < s.clock then
    c.level, c.from = min(c.burst, c.level + (s.clock - c.from) * c.n / r.per), s.clock
  end
  c.level, c.n, c.burst = min(c.level, r.burst), r.n, r.burst
  token.hold(s, r, c)
  return c
end

function token.wait(s, r, c, ahead, n)
  local short = ahead + n - c.level
  if short <= 0 then return 0 end
  return c.from - s.clock + short * r.per / r.n
end

function token.rest(s, r, c) return token.wait(s, r, c, 0, r.burst) end

function token.used(_, r, c) return r.burst - c.level end

local function notePeak(s, c)
  local peaks = c.peaks
  while #peaks > 0 and peaks[#peaks][2] <= c.level + SAME_LEVEL do peaks[#peaks] = nil end
  if #peaks > 0 and peaks[#peaks][1] == s.clock then return end
  if #peaks == MAX_PEAKS then
    peaks[2][2] = max(peaks[1][2], peaks[2][2])
    table.remove(peaks, 1)
  end
  peaks[#peaks + 1] = {s.clock, c.level}
end

function token.reserve(s, r, c, wait, n)
  if r.unit ~= '' then notePeak(s, c) end
  if wait > 0 then
    c.level = min(c.level, r.burst - max(0, s.clock + wait - c.from) * r.n / r.per)
  end
  c.level = c.level - n
end

function token.settle(s, r, c, at, n)
  if n > 0 then
    notePeak(s, c)
    c.level = c.level - n
    return
  end
  local refund = -n
  for _, p in ipairs(c.peaks) do
    if p[1] > at then refund = min(refund, max(0, r.burst - p[2])) end
  end
  for _, p in ipairs(c.peaks) do
    if p[1] > at then p[2] = p[2] + refund end
  end
  c.level = min(r.burst, c.level + refund)
end

function token.record(_, _, c, _, n) c.level = max(min(c.level, 0), c.level - n) end

-- A window's log is the entries numbered c.head to c.tail, each a first time, a
-- last time and an amount. Each has a hash field to itself, so that a request
-- reads and writes a few and not the whole log.
local window = {}

local function entry(s, r, i)
  local field = r.id .. '#' .. i
  local e = s.entries[field]
  if not e then
    e = cmsgpack.unpack(redis.call('HGET', s.key, field))
    s.entries[field] = e
  end
  return e, field
end

-- search returns the number of the first entry that ends at or after a time.
local function search(s, r, c, at)
  local lo, hi = c.head, c.tail + 1
  if lo == hi or entry(s, r, c.tail)[2] < at then return hi end
  if lo < c.tail and entry(s, r, c.tail - 1)[2] < at then return c.tail end
  while lo < hi do
    local mid = floor((lo + hi) / 2)
    if entry(s, r, mid)[2] < at then lo = mid + 1 else hi = mid end
  end
  return lo
end

function window.open(s, r, c)
  c = c or {used = 0, head = 1, tail = 0}
  while c.head <= c.tail do
    local e, field = entry(s, r, c.head)
    if s.clock - e[2] < r.per then break end
    c.used, c.head, s.changed[field] = c.used - e[3], c.head + 1, false
  end
  return c
end

function window.wait(s, r, c, ahead, n)
  local excess = c.used + ahead + n - r.n
  if excess <= 0 then return 0 end
  local periods = floor(max(0, ahead + n - 1) / r.n)
  local wait = 0
  excess = excess - periods * r.n
  for i = c.head, c.tail do
    if excess <= 0 then break end
    local e = entry(s, r, i)
    excess, wait = excess - e[3], e[2] - s.clock + r.per
  end
  return wait + periods * r.per
end

function window.reserve(s, r, c, wait, n)
  local at = s.clock + wait
  local i = search(s, r, c, at)
  if i > c.tail then
    if i - c.head >= EXACT_ENTRIES and at - entry(s, r, c.tail)[1] < r.per / EXACT_ENTRIES then
      i = c.tail
    else
      c.tail, s.entries[r.id .. '#' .. i] = i, {at, at, 0}
    end
  end
  local e, field = entry(s, r, i)
  e[1], e[2], e[3] = min(e[1], at), max(e[2], at), e[3] + n
  c.used, s.changed[field] = c.used + n, e
end

function window.settle(s, r, c, at, n)
  if n > 0 then return window.reserve(s, r, c, 0, n) end
  local i = search(s, r, c, at)
  if i > c.tail then return end
  local e, field = entry(s, r, i)
  if e[1] <= at then
    local refund = min(-n, e[3])
    e[3], c.used, s.changed[field] = e[3] - refund, c.used - refund, e
  end
end

function window.record(s, r, c, ago, n)
  if ago < r.per then window.reserve(s, r, c, -ago, n) end
end

function window.used(_, _, c) return c.used end

function window.rest(s, r, c)
  if c.used == 0 then return 0 end
  return entry(s, r, c.tail)[2] - s.clock + r.per
end

local KINDS = {leaky = leaky, token = token, window = window}

