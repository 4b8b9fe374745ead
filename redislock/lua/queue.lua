-- The queue of waiters.
local channelPrefix, ttl = ARGV[1], ARGV[2]
local queue, waiters, tombstone -- more keys of the current claim

-- Returns the id of the channel on which claim is woken. Returns nil for a claim
-- of another library, or of a user that may not use channels.
local function listener(claim)
  return type(claim) == 'string' and claim:match('^%x+:dl1%w+:(%x+):') or nil
end

-- Publishes claim's id. A message of another form is ignored by the first release.
local function wake(claim, suffix)
  if listener(claim) then
    -- A script is never rolled back, so a refused PUBLISH must not abort it halfway.
    redis.pcall('PUBLISH', channelPrefix .. listener(claim), claim:sub(1, 32) .. (suffix or ''))
  end
end

-- Gives the hold to an exclusive claim for life milliseconds, and returns the hold's value.
local function occupy(claim, life)
  if not sequence then
    drawSequence()
  end
  redis.call('SET', hold, claim .. suffix, 'PX', life)
  recordHold(hold, milliseconds() + life, claim:sub(1, 32))
  return claim
end

local function dequeue(id)
  redis.call('ZREM', queue, id)
  redis.call('HDEL', waiters, id)
end

-- Returns the waiter at rank, and the milliseconds until it expires. An expired waiter
-- is removed, and the search goes on toward the front (step -1) or the back (step 0).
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

-- Admits live waiters in order while they fit. Each keeps the deadline that it had
-- in the queue, so dead waiters delay the lock by at most one TTL in all. Returns the
-- hold's value, and also the first waiter if that one does not fit with the sharers.
local function handOver(holder)
  local admitted
  while not holder or isShared(holder) do
    local claim, left = liveWaiter(0, 0)
    if not claim or not fits(holder, claim) then
      if admitted and claim ~= value then
        wake(claim) -- it must now watch the deadlines of the new sharers
      end
      return holder, claim
    end
    dequeue(claim:sub(1, 32))
    holder, admitted = marker(claim) and admit(holder, claim, integer(left)) or occupy(claim, integer(left)), true
    if claim ~= value then
      if not marker(claim) and isCalm() then
        wake(claim, suffix) -- with its sequence, the waiter needs no round trip
      end
      wake(claim)
    end
  end
  return holder
end

