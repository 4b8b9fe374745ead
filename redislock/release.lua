-- Returns 1 if the claim held the key.
local function release(tombstone)
  local holder = redis.pcall('GET', hold)
  local held = holder == value
  if held then
    redis.call('DEL', hold)
  else
    local id = value:sub(1, 32)
    local rank = redis.call('ZRANK', queue, id)
    if rank then
      dequeue(id)
      -- The next waiter was watching this one's deadline.
      wake(liveWaiter(rank, 0))
    end
  end
  if (held or not holder) and redis.call('EXISTS', queue) == 1 then
    handOver()
  end
  if tombstone ~= '0' then
    redis.call('SET', withdrawn, '', 'PX', tombstone)
  end
  return held and 1 or 0
end

