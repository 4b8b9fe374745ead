-- The first release kept sharers and the counter under a slot's tag whenever the
-- client was a ClusterClient, even on one plain server. Such a client now uses
-- the server's usual keys. Its scripts include this file, which keeps the two old
-- keys up to date as well, so that both releases can run together.
local oldSharers, oldCounter = KEYS[#KEYS - 1], KEYS[#KEYS]
local plainAdmit, plainDraw, plainLeave = admit, drawSequence, leave

local function lastDeadline(set)
  redis.call('ZREMRANGEBYSCORE', set, '-inf', integer(milliseconds() - 1))
  return tonumber(redis.call('ZRANGE', set, -1, -1, 'WITHSCORES')[2]) or 0
end

function hasSharers()
  return redis.call('EXISTS', sharers, oldSharers) > 0
end

function expireWithSharers()
  local last = math.max(lastDeadline(sharers), lastDeadline(oldSharers))
  for _, key in ipairs({hold, sharers, oldSharers}) do
    redis.call('PEXPIREAT', key, integer(last)) -- 0 deletes the key
  end
  recordHold(hold, last, '')
  return last > 0
end

function admit(holder, claim, life)
  if not holder then
    redis.call('DEL', oldSharers)
  end
  return plainAdmit(holder, claim, life)
end

-- Returns false if Lockers of the first release hold the permits that seemed free.
function confirm(holder, claim, life)
  admit(holder, claim, life)
  local permits = tonumber(marker(claim):sub(5))
  if permits and not redis.call('ZSCORE', oldSharers, claim) and redis.call('ZCARD', oldSharers) >= permits then
    return false
  end
  redis.call('ZADD', oldSharers, redis.call('ZSCORE', sharers, claim), claim)
  return expireWithSharers()
end

function leave(holder, held)
  redis.call('ZREM', oldSharers, value)
  plainLeave(holder, held)
end

function drawSequence()
  local old = readCounter(oldCounter)
  if old > readCounter(counter) then
    redis.call('SET', counter, integer(old))
  end
  plainDraw()
  redis.call('SET', oldCounter, integer(sequence))
end

