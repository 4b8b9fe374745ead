-- Removes the current claim from the holders, and hands the lock over if there is room.
local function leave(holder, held)
  if marker(value) then
    redis.call('ZREM', sharers, value)
    holder = (not held or expireWithSharers()) and holder
  elseif held then
    redis.call('DEL', hold)
    recordHold(hold, 0)
    holder = false
  end
  if (not holder or isShared(holder)) and redis.call('EXISTS', queue) == 1 then
    handOver(holder)
  end
end

-- Returns 1 if the claim held the key.
local function release(tombstoneTTL)
  local holder = currentHolder()
  local held = holds(holder)
  if not held then
    local id = value:sub(1, 32)
    if (redis.call('HGET', record, hold) or ''):sub(-32) == id then -- it was evicted or deleted
      recordHold(hold, 0)
      holder = holder ~= 'evicted' and holder
    end
    local rank = redis.call('ZRANK', queue, id)
    if rank then
      dequeue(id)
      -- The next waiter was watching this one's deadline.
      wake(liveWaiter(rank, 0))
    end
  end
  leave(holder, held)
  if tombstoneTTL ~= '0' then
    redis.call('SET', tombstone, '', 'PX', tombstoneTTL)
  end
  return held and 1 or 0
end

-- Releases another Locker's hold, for Break. The holder is woken before its successor.
local function forceRelease()
  local holder = currentHolder()
  if not holds(holder) then
    return 0
  end
  wake(value)
  leave(holder, true)
  return 1
end

