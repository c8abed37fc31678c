-- All that happens to one name, atomically. Every action is safe to repeat.
--
-- KEYS[1] ends in "L". While one exclusive holder is alone it holds that claim's
-- note, set by a plain SET NX. Otherwise it holds SHARED or COUNTED, the kind of
-- the current holders, and the claims live in the next three keys:
--   Q  sorted set  the waiters' ids, by ticket
--   E  sorted set  all ids, by expiry in milliseconds on the server's clock
--   N  hash        id        the claim's note
--                  "@" + id  there, and empty, while it waits
--                  ">" + id  a waiter's channel, or when a holder got the lock
--                  "poll"    until when waiters cannot count on being told
-- A note starts with its id and its limit (0 if shared), each ended by a zero byte.
--
-- ARGV is an action and its arguments. Answers: 0 gone, 1 held, and for a waiter,
-- minus the milliseconds after which it should ask again.
local call, lock, action, id = redis.call, KEYS[1], ARGV[1], ARGV[2]
local SHARED, COUNTED = "*s", "*c"

local state = call("GET", lock)
local alone = state and state ~= SHARED and state ~= COUNTED
local mine = alone and string.sub(state, 1, #id + 1) == id .. "\0"
local queue, expiries, notes = KEYS[2], KEYS[3], KEYS[4]

if action == "ticket" then -- the highest in the queue
  return tonumber(call("ZRANGE", queue, -1, -1, "WITHSCORES")[2] or 0)
elseif action == "count" then -- KEYS[1] is the token counter; the least to answer
  -- The clock keeps tokens rising after a flush; the counter, if the clock slips.
  local time = call("TIME")
  local token = math.max(time[1] * 1e6 + time[2], (state or 0) + 1, ARGV[2])
  call("SET", KEYS[1], string.format("%.0f", token))
  return token
elseif action ~= "claim" and (alone or not state) then
  if action == "list" then return { state and { { state, 0 } } or {}, {} } end
  if not mine then return 0 end
  if action == "release" then return call("DEL", lock) end
  if action == "renew" then return call("PEXPIRE", lock, ARGV[3]) end
  return 1
elseif not queue then
  return 2 -- The lock has a queue by now: call again with all its keys.
end

-- Numbers are kept as text where they can be. Redis is slow to format one, and a
-- lock lies idle while its release runs.
local time = call("TIME")
local now = time[1] .. string.sub("00000" .. time[2], -6, -4)
local removed = {}

local function remove(claim)
  removed[claim] = true
  call("ZREM", queue, claim)
  call("HDEL", notes, claim, "@" .. claim, ">" .. claim)
  return call("ZREM", expiries, claim)
end

local function expiry(rank)
  return call("ZRANGE", expiries, rank, rank, "WITHSCORES")[2]
end

local function drop_expired()
  for _, claim in ipairs(call("ZRANGEBYSCORE", expiries, "-inf", now)) do
    remove(claim)
  end
end

local function subscribed(channel)
  return (redis.pcall("PUBSUB", "NUMSUB", channel)[2] or 0) > 0
end

local function publish(channel, message)
  if type(redis.pcall("PUBLISH", channel, message)) == "table" then
    call("HSET", notes, "poll", now + 5000) -- This user may not publish.
  end
end

-- Hand the lock to each waiter at the front that can have it.
local function advance()
  local holders = call("ZCARD", expiries) - call("ZCARD", queue)
  while true do
    local first = call("ZRANGE", queue, "0", "0")[1]
    if not first then break end
    local note, channel = unpack(call("HMGET", notes, first, ">" .. first))
    local limit = note and tonumber(string.match(note, "%z(%d+)"))
    local kind = limit == 0 and SHARED or COUNTED
    local room = kind == state and (limit == 0 or holders < (limit or 0))
    local fits = holders <= 0 or room
    local listens = channel and channel ~= "" and first ~= id
    if not note then
      remove(first) -- Evicted.
    elseif listens and (fits or kind ~= state) and not subscribed(channel) then
      -- Its process has ended. If it lives on another node of a Cluster, it hears.
      remove(first)
      publish(channel, "?" .. first)
    elseif fits then
      call("ZREM", queue, first)
      call("HDEL", notes, "@" .. first)
      if channel then call("HSET", notes, ">" .. first, now) end
      holders = holders + 1
      if kind ~= state then
        state = kind
        call("SET", lock, kind, "KEEPTTL")
      end
      if listens then publish(channel, first) end
    else
      break
    end
  end
  if holders <= 0 then call("DEL", lock, notes) end
end

local function waits(claim)
  return call("HEXISTS", notes, "@" .. claim) == 1
end

-- SET NX sees only this key, which must not outlast the claims that remain.
local function shorten()
  local last = expiry("-1")
  if last then call("PEXPIREAT", lock, last) end
end

-- 0 gone, 1 held, -1 waiting.
local function standing()
  if not call("ZSCORE", expiries, id) then return 0 end
  if not waits(id) then return 1 end
  return call("ZSCORE", queue, id) and -1 or 0 -- The queue may have been evicted.
end

-- How many milliseconds a waiter may sleep, after it has waited for so many.
local function sleep(waited, heard)
  local place = call("ZRANK", queue, id) + 1
  local longest = expiry("0") - now -- Nobody is told when a lease runs out.
  if not heard or (call("HGET", notes, "poll") or 0) - now > 0 then
    longest = math.min(longest, 250, math.max(5 * place, waited / 50))
  end
  return math.max(math.floor(longest), 1)
end

-- Give the claim a new lease, and answer how it stands.
local function renew(lease, channel, waited)
  local heard = channel == "" or subscribed(channel)
  if waits(id) then
    call("HSET", notes, ">" .. id, heard and channel or "")
  end
  call("ZADD", expiries, now + lease, id)
  local last = expiry("-1")
  for _, key in ipairs({ lock, queue, expiries, notes }) do
    call("PEXPIREAT", key, last)
  end
  advance()
  local answer = standing()
  if answer >= 0 then return answer end
  if not heard then
    -- Only its polling shows that it lives, so it must not outlast that for long.
    call("ZADD", expiries, now + math.min(lease, 1500), id)
    shorten()
  end
  return -sleep(waited, heard)
end

-- Evicting any key must not leave a queue that grants what is still held.
if state and not alone and call("EXISTS", expiries, notes) < 2 then
  call("DEL", lock)
  state = false
end

-- With neither a channel nor a ticket, a claim does not wait. A ticket gives it the
-- same place on several servers, and it may replace an earlier attempt there.
if action == "claim" then
  local lease, channel, waited, note, ticket, earlier = unpack(ARGV, 3)
  if mine then return call("PEXPIRE", lock, lease) end
  if alone or not state then
    call("DEL", queue, expiries, notes)
    if alone then
      local holder = string.match(state, "^%Z*")
      call("ZADD", expiries, now + call("PTTL", lock), holder)
      call("HSET", notes, holder, state)
    end
    state = COUNTED
    call("SET", lock, state)
  end
  drop_expired()
  if earlier then remove(earlier) end
  if standing() == 0 then
    local highest = call("ZRANGE", queue, -1, -1, "WITHSCORES")[2]
    call("ZADD", queue, ticket or (highest or 0) + 1, id)
    call("HSET", notes, id, note, "@" .. id, "")
  elseif ticket then
    call("ZADD", queue, "XX", ticket, id)
  end
  local answer = renew(lease, channel, waited)
  if answer < 0 and channel == "" and not ticket then
    remove(id)
    shorten()
  end
  return answer
end

if not state then return action == "list" and { {}, {} } or 0 end
drop_expired()

if action == "release" then
  local last = call("ZRANGE", expiries, "-1", "-1")[1]
  local found = remove(id)
  advance()
  if removed[last] then shorten() end
  return found
elseif action == "renew" and call("ZSCORE", expiries, id) then
  return renew(unpack(ARGV, 3))
end

advance()
if action ~= "list" then return math.max(standing(), 0) end -- Such as "holds".

-- "list" answers each holder's note and time, and unless id is "holders", each
-- waiter's note. The time is 0 if the holder never queued.
local holders, waiters = {}, {}
for _, claim in ipairs(call("ZDIFF", 2, expiries, queue)) do
  local note, waiting, since =
    unpack(call("HMGET", notes, claim, "@" .. claim, ">" .. claim))
  if note and not waiting then
    holders[#holders + 1] = { note, tonumber(since or 0) or 0 }
  end
end
for _, claim in ipairs(id == "holders" and {} or call("ZRANGE", queue, 0, -1)) do
  waiters[#waiters + 1] = call("HGET", notes, claim) or nil
end
return { holders, waiters }
