local pollInterval = 50

local function grant(holder)
  if marker(value) then
    admit(holder, value, ttl)
    return 1
  end
  occupy(value, ttl)
  return sequence
end

-- Raises the counter to above, and returns a number that is at least every sequence so far.
-- If there is a claim, it must hold, and its hold then shows above as its sequence.
local function raise(above)
  local count = readCounter(counter)
  if value ~= '' then
    if not holds(currentHolder()) then
      return 'NOTHELD the hold ended before its token was settled'
    end
    redis.call('SET', hold, value .. ':' .. integer(above), 'PX', integer(math.max(redis.call('PTTL', hold), 1)))
  end
  if above > 0 then
    redis.call('SET', counter, integer(math.max(above, count)))
    sequence = nil
  else
    redis.call('SETRANGE', counter, '0', '') -- it changes nothing, but fails on a replica
  end
  return math.max(above, count, milliseconds() * 1000)
end

-- Returns a positive number for a hold: its sequence, or 1 if it is shared. A negative number is
-- the milliseconds after which a waiter should try again, and 0 means that the lock is taken.
local function try(wait)
  if redis.call('EXISTS', hold, queue, tombstone) == 0 and not wasEvicted(hold) then
    return grant(false)
  end
  local holder, first = currentHolder()
  if holds(holder) then
    return grant(holder)
  end
  if redis.call('EXISTS', tombstone) == 1 then
    return 0
  end
  holder, first = handOver(holder)
  if holds(holder) or not first and fits(holder, value) then
    return grant(holder)
  end
  if not wait then
    return 0
  end

  local id = value:sub(1, 32)
  local rank = redis.call('ZRANK', queue, id)
  if not rank then
    local last = redis.call('ZRANGE', queue, -1, -1, 'WITHSCORES')[2] or 0
    redis.call('ZADD', queue, integer(last + 1), id)
    rank = redis.call('ZCARD', queue) - 1
  end
  redis.call('HSET', waiters, id, string.format('%.0f:', milliseconds() + ttl) .. value)
  if redis.call('PTTL', queue) < tonumber(ttl) or redis.call('PTTL', waiters) < 0 then
    redis.call('PEXPIRE', queue, ttl)
    redis.call('PEXPIRE', waiters, ttl)
  end

  -- No message announces an expiry, so each waiter tries again when the claim ahead of it would expire.
  local ahead, left = liveWaiter(rank - 1, -1)
  if not ahead and isShared(holder) then
    local oldest = redis.call('ZRANGE', sharers, 0, 0, 'WITHSCORES')
    ahead, left = oldest[1], oldest[2] and math.max(oldest[2] - milliseconds(), 0)
  end
  if not ahead then
    ahead, left = holder, redis.call('PTTL', hold)
  end
  if left < 0 or not (listener(ahead) and listener(value)) and left > pollInterval then
    return -pollInterval
  end
  return -(left + 1)
end

