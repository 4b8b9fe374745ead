local pollInterval = 50
local sequence -- one serves all the names that this run grants

local function grant()
  redis.call('SET', hold, value, 'PX', ttl)
  if not sequence then
    -- The clock is the counter's floor, so it still rises if the data was lost.
    local count, floor = redis.call('INCR', counter), milliseconds() * 1000
    if count < floor then
      redis.call('SET', counter, floor)
    end
    sequence = math.max(count, floor)
  end
  return sequence
end

-- Returns the sequence of a hold, or minus the milliseconds after which to look again.
local function try(wait)
  if redis.call('EXISTS', hold, queue, withdrawn) == 0 then
    return grant()
  end
  -- Another library's key may be of another type, which makes holder a table.
  local holder = redis.pcall('GET', hold)
  if holder == value then
    return grant()
  end
  if redis.call('EXISTS', withdrawn) == 1 then
    return 0
  end
  holder = holder or handOver()
  if not holder or holder == value then
    return grant()
  end
  if not wait then
    return 0
  end

  local id = value:sub(1, 32)
  local rank = redis.call('ZRANK', queue, id)
  if not rank then
    local last = redis.call('ZRANGE', queue, -1, -1, 'WITHSCORES')[2] or 0
    redis.call('ZADD', queue, last + 1, id)
    rank = redis.call('ZCARD', queue) - 1
  end
  redis.call('HSET', waiters, id, string.format('%.0f:', milliseconds() + ttl) .. value)
  if redis.call('PTTL', queue) < tonumber(ttl) or redis.call('PTTL', waiters) < 0 then
    redis.call('PEXPIRE', queue, ttl)
    redis.call('PEXPIRE', waiters, ttl)
  end

  -- Nothing announces an expiry, so each waiter looks again when the one ahead would expire.
  local ahead, left = liveWaiter(rank - 1, -1)
  if not ahead then
    ahead, left = holder, redis.call('PTTL', hold)
  end
  if left < 0 or not (listener(ahead) and listener(value)) and left > pollInterval then
    return -pollInterval
  end
  return -(left + 1)
end

