-- One script is made of this file, try.lua, release.lua and steps.lua. docs/formats.md describes the keys.
-- A claim's value is  <id: 32 hex>:dl1<mode>:<listener: 16 hex, or dashes>:<JSON>.
local counter, channels, ttl = KEYS[1], ARGV[1], ARGV[2]
local hold, queue, waiters, withdrawn, value -- of the claim whose step it is

local function milliseconds()
  local time = redis.call('TIME')
  return time[1] * 1000 + math.floor(time[2] / 1000)
end

-- Returns nil for a claim that cannot be woken and wakes nobody: that of another
-- library, or of a user without the right to channels.
local function listener(claim)
  return type(claim) == 'string' and claim:match('^%x+:dl1%a:(%x+):') or nil
end

local function wake(claim)
  if listener(claim) then
    -- A script never rolls back, so a refusal must not end it.
    redis.pcall('PUBLISH', channels .. listener(claim), claim:sub(1, 32))
  end
end

local function dequeue(id)
  redis.call('ZREM', queue, id)
  redis.call('HDEL', waiters, id)
end

-- Returns the waiter at a rank and the time that it has left. Dead ones on the
-- way are removed; step says whether to look on ahead (-1) or behind (0).
local function liveWaiter(rank, step)
  while rank >= 0 do
    local id = redis.call('ZRANGE', queue, rank, rank)[1]
    if not id then
      return nil
    end
    local deadline, claim = (redis.call('HGET', waiters, id) or ''):match('^(%d+):(.*)')
    local left = deadline and deadline - milliseconds() or 0
    if left > 0 then
      return claim, left
    end
    dequeue(id)
    rank = rank + step
  end
end

-- Gives the free key to the first live waiter, for no longer than that waiter
-- was to live anyway. So dead waiters together cost one TTL.
local function handOver()
  local claim, left = liveWaiter(0, 0)
  if claim then
    dequeue(claim:sub(1, 32))
    redis.call('SET', hold, claim, 'PX', left)
    if claim ~= value then
      wake(claim)
    end
  end
  return claim
end
