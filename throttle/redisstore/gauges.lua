-- The arithmetic of each kind of rate, as in internal/meter. Times are in
-- microseconds. A gauge g is the stored state of one rule r in a scope s, whose
-- time is s.clock. A wait is a time from then, and may be negative.
--
--   open(s, r, g)             returns g brought up to date, or a new gauge if g is nil
--   wait(s, r, g, ahead, n)   until n may go, once ahead has gone
--   book(s, r, g, wait, n)    charges n for a call that leaves after wait
--   settle(s, r, g, at, n)    corrects by n the charge made at the time at
--   rest(s, r, g)             until g is as good as new

local max, min, floor = math.max, math.min, math.floor

local FAR = 100 * 365 * 86400 * 1e6
local MAX_PEAKS, EXACT_ENTRIES = 16, 1024

local function ticks(wait)
  if wait <= 0 then return 0 end
  return floor(min(wait, FAR) + 0.95)
end

-- The next call may go g.hold after g.last. As one number, that time would be
-- too large to keep a fraction of a microsecond.
local leaky = {}

function leaky.rest(s, _, g) return g.last - s.clock + g.hold end

local function holdFor(s, g, wait) g.hold = s.clock - g.last + wait end

function leaky.open(s, r, g)
  if not g then return {n = r.n, last = s.clock, hold = -1} end
  if g.n ~= r.n then
    holdFor(s, g, max(0, leaky.rest(s, r, g)) * g.n / r.n)
    g.n = r.n
  end
  return g
end

function leaky.wait(s, r, g, ahead) return max(0, leaky.rest(s, r, g)) + ahead * r.per / r.n end

function leaky.book(s, r, g, wait, n)
  local since = leaky.rest(s, r, g)
  if wait - since > 0.95 then since = wait end
  g.last = max(g.last, s.clock + wait)
  holdFor(s, g, since + n * r.per / r.n)
end

function leaky.settle(s, r, g, at, n)
  local wait = leaky.rest(s, r, g)
  if n > 0 or at >= g.last and wait > 0 then
    holdFor(s, g, max(0, max(0, wait) + n * r.per / r.n))
  end
end

-- A bucket holds g.level at the time g.from, which a pause puts in the future.
-- g.peaks has its highest levels since recent charges, as pairs of time and level.
local token = {}

function token.open(s, r, g)
  g = g or {level = r.burst, from = s.clock, peaks = {}}
  if g.from < s.clock then
    g.level, g.from = min(g.burst, g.level + (s.clock - g.from) * g.n / r.per), s.clock
  end
  g.level, g.n, g.burst = min(g.level, r.burst), r.n, r.burst
  if s.paused > g.from then
    g.level, g.from = max(g.level, min(1, g.level + (s.paused - g.from) * r.n / r.per)), s.paused
  end
  return g
end

function token.wait(s, r, g, ahead, n)
  local short = ahead + n - g.level
  if short <= 0 then return 0 end
  return g.from - s.clock + short * r.per / r.n
end

function token.rest(s, r, g) return token.wait(s, r, g, 0, r.burst) end

local function notePeak(s, g)
  local peaks = g.peaks
  while #peaks > 0 and peaks[#peaks][2] <= g.level do peaks[#peaks] = nil end
  if #peaks == MAX_PEAKS then
    peaks[2][2] = max(peaks[1][2], peaks[2][2])
    table.remove(peaks, 1)
  end
  peaks[#peaks + 1] = {s.clock, g.level}
end

function token.book(s, r, g, wait, n)
  if r.unit ~= '' then notePeak(s, g) end
  if wait > 0 then
    g.level = min(g.level, r.burst - max(0, s.clock + wait - g.from) * r.n / r.per)
  end
  g.level = g.level - n
end

function token.settle(s, r, g, at, n)
  if n > 0 then
    notePeak(s, g)
    g.level = g.level - n
    return
  end
  local refund = -n
  for _, p in ipairs(g.peaks) do
    if p[1] > at then refund = min(refund, max(0, r.burst - p[2])) end
  end
  for _, p in ipairs(g.peaks) do
    if p[1] > at then p[2] = p[2] + refund end
  end
  g.level = min(r.burst, g.level + refund)
end

-- A window's log is the entries numbered g.head to g.tail, each a first time, a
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
local function search(s, r, g, at)
  local lo, hi = g.head, g.tail + 1
  if lo == hi or entry(s, r, g.tail)[2] < at then return hi end
  if lo < g.tail and entry(s, r, g.tail - 1)[2] < at then return g.tail end
  while lo < hi do
    local mid = floor((lo + hi) / 2)
    if entry(s, r, mid)[2] < at then lo = mid + 1 else hi = mid end
  end
  return lo
end

function window.open(s, r, g)
  g = g or {used = 0, head = 1, tail = 0}
  while g.head <= g.tail do
    local e, field = entry(s, r, g.head)
    if s.clock - e[2] < r.per then break end
    g.used, g.head, s.changed[field] = g.used - e[3], g.head + 1, false
  end
  return g
end

function window.wait(s, r, g, ahead, n)
  local excess = g.used + ahead + n - r.n
  if excess <= 0 then return 0 end
  local periods = floor(max(0, ahead + n - 1) / r.n)
  local wait = 0
  excess = excess - periods * r.n
  for i = g.head, g.tail do
    if excess <= 0 then break end
    local e = entry(s, r, i)
    excess, wait = excess - e[3], e[2] - s.clock + r.per
  end
  return wait + periods * r.per
end

function window.book(s, r, g, wait, n)
  local at = s.clock + wait
  local i = search(s, r, g, at)
  if i > g.tail then
    if i - g.head >= EXACT_ENTRIES and at - entry(s, r, g.tail)[1] < r.per / EXACT_ENTRIES then
      i = g.tail
    else
      g.tail, s.entries[r.id .. '#' .. i] = i, {at, at, 0}
    end
  end
  local e, field = entry(s, r, i)
  e[1], e[2], e[3] = min(e[1], at), max(e[2], at), e[3] + n
  g.used, s.changed[field] = g.used + n, e
end

function window.settle(s, r, g, at, n)
  if n > 0 then return window.book(s, r, g, 0, n) end
  local i = search(s, r, g, at)
  if i > g.tail then return end
  local e, field = entry(s, r, i)
  if e[1] <= at then
    local refund = min(-n, e[3])
    e[3], g.used, s.changed[field] = e[3] - refund, g.used - refund, e
  end
end

function window.rest(s, r, g)
  if g.used == 0 then return 0 end
  return entry(s, r, g.tail)[2] - s.clock + r.per
end

local KINDS = {leaky = leaky, token = token, window = window}

