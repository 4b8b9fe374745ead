-- The holders of one name. docs/formats.md describes the keys.
-- A claim is <id: 32 hex>:dl1<mode>:<listener: 16 hex, or dashes>:<JSON>.
-- A sharer is a reader or the holder of a permit.
local hold, sharers, value -- the keys and value of the current claim

-- Returns dl1s for a reader, dl1s3 for one of three permits, and nil for an exclusive claim.
-- A shared hold has that of its first sharer as its value.
local function sharedMode(claim)
  return claim:match('^:(dl1s%d*):', 33)
end

-- holder is an error table if another library keeps a key of another type there.
local function isShared(holder)
  return type(holder) == 'string' and holder:find('^dl1s%d*$') ~= nil
end

-- Returns the deadline, the time of the grant and the id that the record has under field.
local function readEntry(field)
  local entry = redis.pcall('HGET', record, field) -- while a Cluster slot moves, the record may be on the other node
  return (type(entry) == 'string' and entry or ''):match('^(%d+):(%d+):(%x*)$')
end

local function writeEntry(field, deadline, id, since)
  redis.call('HSET', record, field, string.format('%.0f:%.0f:%s', deadline, since or milliseconds(), id))
end

local function extendEntry(field, deadline)
  local _, since, id = readEntry(field)
  if since then
    writeEntry(field, deadline, id, since)
  end
end

-- Returns whether a hold whose key is missing may still be live. If the server has never evicted, it was deleted.
local function wasEvicted()
  local deadline = readEntry(hold)
  return deadline and deadline - milliseconds() > 0 and info('stats', 'evicted_keys'):find('[1-9]') ~= nil
end

-- Returns the hold's value, or false if there is none. It removes the sharers that have expired.
-- A hold that was evicted counts as another library's until its holder releases it, or it would have expired.
local function currentHolder()
  local holder = redis.pcall('GET', hold)
  if isShared(holder) then
    redis.call('ZREMRANGEBYSCORE', sharers, '-inf', integer(milliseconds() - 1))
  end
  return holder or wasEvicted() and 'evicted' or false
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
    extendEntry(hold, last)
  else
    redis.call('DEL', hold)
    redis.call('HDEL', record, hold)
  end
  return last ~= nil
end

