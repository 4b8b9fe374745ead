-- The holders of one name. docs/formats.md describes the keys.
-- A claim is <id: 32 hex>:dl1<mode>:<listener: 16 hex, or dashes>:<JSON>.
-- A sharer is a reader or the holder of a permit.
local hold, sharers, value -- the keys and value of the current claim

-- Returns the value that the hold's key has while this shared claim holds, or nil for an exclusive claim.
local function marker(claim)
  return claim:match('^:(dl1s%d*):', 33)
end

-- holder is an error table if another library keeps a key of another type there.
local function isShared(holder)
  return type(holder) == 'string' and holder:find('^dl1s%d*$') ~= nil
end

-- Returns the hold's value, or false if there is none. It removes the sharers that have expired.
-- A hold that was evicted counts as another library's until its holder releases it, or it would have expired.
local function currentHolder()
  local holder = redis.pcall('GET', hold)
  if isShared(holder) then
    redis.call('ZREMRANGEBYSCORE', sharers, '-inf', integer(milliseconds() - 1))
  end
  return holder or wasEvicted(hold) and 'evicted' or false
end

local function holds(holder)
  if isShared(holder) then
    return redis.call('ZSCORE', sharers, value) ~= false
  end
  return type(holder) == 'string' and holder:sub(1, #value) == value -- its sequence may follow
end

-- Makes a shared hold expire together with its last sharer. Returns whether any sharer is left.
local function expireWithSharers()
  local last = redis.call('ZRANGE', sharers, -1, -1, 'WITHSCORES')[2]
  if last then
    redis.call('PEXPIREAT', hold, integer(last))
    redis.call('PEXPIREAT', sharers, integer(last))
  else
    redis.call('DEL', hold)
  end
  recordHold(hold, tonumber(last) or 0, '')
  return last ~= nil
end

-- Returns whether claim can hold together with the current holders. Each permit is judged by its own number.
-- The hold's value keeps the first holder's number, because the last release admits only permits with that one.
local function fits(holder, claim)
  local own = marker(claim)
  -- A shared hold with no sharers in this set belongs to a longer or shorter prefix that spells the same key.
  if not own or not isShared(holder) or redis.call('EXISTS', sharers) == 0 then
    return not holder
  end
  if own == 'dl1s' or holder == 'dl1s' then
    return own == holder
  end
  return redis.call('ZCARD', sharers) < tonumber(own:sub(5))
end

-- Lets a shared claim, which must fit, hold for life milliseconds. Returns the hold's value.
local function admit(holder, claim, life)
  local shared = marker(claim)
  if not holder then
    redis.call('SET', hold, shared, 'PX', life)
    redis.call('DEL', sharers) -- the sharers of a hold that was deleted must not come back
  end
  redis.call('ZADD', sharers, integer(milliseconds() + life), claim)
  expireWithSharers()
  return shared
end
