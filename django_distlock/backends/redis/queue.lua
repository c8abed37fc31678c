-- All that happens to one name, atomically. Every action is safe to repeat.
--
-- KEYS[1] ends in "L". While one exclusive holder is alone it holds that claim's
-- note, set by a plain SET NX. Otherwise it holds SHARED or COUNTED, the kind of
-- the current holders, and the claims live in keys that end otherwise:
--   Q  sorted set  the waiters' ids, by ticket
--   E  sorted set  all ids, by expiry in milliseconds on the server's clock
--   N  hash        all notes by id, and each waiter's inbox by "@" and its id
-- A note starts with its id and its limit (0 if shared), each ended by a zero byte.
--
-- ARGV is an action and its arguments. Answers: 0 gone, 1 held, and for a waiter,
-- minus the milliseconds until the next lease in the queue runs out.
local call, lock, action, id = redis.call, KEYS[1], ARGV[1], ARGV[2]
local SHARED, COUNTED = "*s", "*c"

local state = call("GET", lock)
local alone = state and state ~= SHARED and state ~= COUNTED
local mine = alone and string.sub(state, 1, #id + 1) == id .. "\0"
if action == "release" and (alone or not state) then
  return mine and call("DEL", lock) or 0
elseif action == "renew" and (alone or not state) then
  return mine and call("PEXPIRE", lock, ARGV[3]) or 0
elseif action == "list" and (alone or not state) then
  return { state and { state } or {}, {} }
elseif action == "ticket" then -- the highest in the queue
  local queue = string.sub(lock, 1, -2) .. "Q"
  return tonumber(call("ZRANGE", queue, -1, -1, "WITHSCORES")[2] or 0)
end

local stem = string.sub(lock, 1, -2)
local queue, expiries, notes = stem .. "Q", stem .. "E", stem .. "N"

-- The third key never exists, so a Cluster refuses this while the slot is on the
-- move: here, rather than halfway through the writes.
local intact = redis.pcall("EXISTS", expiries, notes, stem .. "-")
if type(intact) == "table" then return redis.error_reply("TRYAGAIN " .. intact.err) end

local time = call("TIME")
local now = time[1] * 1000 + math.floor(time[2] / 1000)

local function remove(claim)
  call("ZREM", queue, claim)
  call("HDEL", notes, claim, "@" .. claim)
  return call("ZREM", expiries, claim)
end

local function expiry(rank)
  return tonumber(call("ZRANGE", expiries, rank, rank, "WITHSCORES")[2])
end

local function drop_expired()
  for _, claim in ipairs(call("ZRANGEBYSCORE", expiries, "-inf", now)) do
    remove(claim)
  end
end

-- Hand the lock to each waiter at the front that can have it.
local function advance()
  local holders = call("ZCARD", expiries) - call("ZCARD", queue)
  while true do
    local first = call("ZRANGE", queue, 0, 0)[1]
    if not first then break end
    local note, inbox = unpack(call("HMGET", notes, first, "@" .. first))
    local limit = note and tonumber(string.match(note, "%z(%d+)"))
    local kind = limit == 0 and SHARED or COUNTED
    if not note then
      remove(first) -- Evicted.
    elseif holders <= 0 or (kind == state and (limit == 0 or holders < limit)) then
      call("ZREM", queue, first)
      call("HDEL", notes, "@" .. first)
      holders = holders + 1
      if kind ~= state then
        state = kind
        call("SET", lock, kind, "KEEPTTL")
      end
      if inbox and inbox ~= "" and first ~= id then
        call("RPUSH", inbox, first)
        call("PEXPIREAT", inbox, expiry(-1))
      end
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
  local last = expiry(-1)
  if last then call("PEXPIREAT", lock, last) end
end

local function standing()
  if not call("ZSCORE", expiries, id) then return 0 end
  if not waits(id) then return 1 end
  if not call("ZSCORE", queue, id) then return 0 end -- The queue was evicted.
  return math.min(now - expiry(0), -1)
end

local function extend(lease)
  call("ZADD", expiries, now + lease, id)
  local last = expiry(-1)
  for _, key in ipairs({ lock, queue, expiries, notes }) do
    call("PEXPIREAT", key, last)
  end
end

-- Evicting any key must not leave a queue that grants what is still held.
if state and not alone and intact < 2 then
  call("DEL", lock)
  state = false
end

-- With neither an inbox nor a ticket, a claim does not wait. A ticket gives it the
-- same place on several servers, and it may replace an earlier attempt there.
if action == "claim" then
  local lease, note, inbox, ticket, earlier = unpack(ARGV, 3)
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
    local last = call("ZRANGE", queue, -1, -1, "WITHSCORES")[2] or 0
    call("ZADD", queue, ticket or last + 1, id)
    call("HSET", notes, id, note, "@" .. id, inbox)
  elseif ticket then
    call("ZADD", queue, "XX", ticket, id)
  end
  extend(lease)
  advance()
  local answer = standing()
  if answer < 0 and inbox == "" and not ticket then
    remove(id)
    shorten()
  end
  return answer
end

if not state then return action == "list" and { {}, {} } or 0 end

if action == "token" then -- the key of the counter, and the least to count from
  if not alone then drop_expired() end
  if not mine and (alone or standing() ~= 1) then return 0 end
  -- The clock keeps tokens rising after a flush; the counter, if the clock slips.
  local counted = (call("GET", ARGV[3]) or 0) + 1
  local token = math.max(time[1] * 1e6 + time[2], counted, ARGV[4] or 0)
  call("SET", ARGV[3], string.format("%.0f", token))
  return token
end

drop_expired()

if action == "release" then
  local found = remove(id)
  advance()
  shorten()
  return found
elseif action == "renew" then -- lease
  if call("ZSCORE", expiries, id) then extend(ARGV[3]) end
  advance()
  return standing()
end

-- "list" answers the holders' notes and, unless id is "holders", the waiters'.
advance()
local holders, waiters = {}, {}
for _, claim in ipairs(call("ZDIFF", 2, expiries, queue)) do
  holders[#holders + 1] = not waits(claim) and call("HGET", notes, claim) or nil
end
for _, claim in ipairs(id == "holders" and {} or call("ZRANGE", queue, 0, -1)) do
  waiters[#waiters + 1] = call("HGET", notes, claim) or nil
end
return { holders, waiters }
