-- Runs the steps of a batch. Each has five keys, the claim's value, and one of "try", "wait", "break" and
-- ">NUMBER" for a raise. For a release, that argument is the tombstone's TTL, or 0 for no tombstone.
-- A step's result is a number or the text of an error. An error does not affect other steps.
local queue, waiters, tombstone -- more keys of the current claim
local pollInterval = 50

-- Returns the id of the channel on which claim is woken. Returns nil for a claim
-- of another library, or of a user that may not use channels.
local function listener(claim)
  return type(claim) == 'string' and claim:match('^%x+:dl1%w+:(%x+):') or nil
end

-- Publishes claim's id, and the sequence of an offer. subscriber.go reads the messages.
local function wake(claim, suffix)
  if listener(claim) then
    -- A script is never rolled back, so a refused PUBLISH must not abort it halfway.
    redis.pcall('PUBLISH', channelPrefix .. listener(claim), claim:sub(1, 32) .. (suffix or ''))
  end
end

-- Returns whether a waiter may take a hold on the evidence of its own earlier try.
-- An eviction can take the record and leave the queue.
local function isCalm()
  if clustered then
    return not info('memory', 'maxmemory_policy'):find('allkeys')
  end
  local opens = watched and (redis.call('HGET', record, '') or ''):match('"until":(%d+)')
  return not watched or opens and opens - milliseconds() <= 0
end

-- Returns whether claim can hold together with the current holders. Each permit is judged by its own number.
-- The hold's value keeps the first holder's number, because the last release admits only permits with that one.
local function fits(holder, claim)
  local own = sharedMode(claim)
  -- A shared hold with no sharers in this set belongs to a longer or shorter prefix that spells the same key.
  if not own or not isShared(holder) or redis.call('EXISTS', sharers) == 0 then
    return not holder
  end
  if own == 'dl1s' or holder == 'dl1s' then
    return own == holder
  end
  return redis.call('ZCARD', sharers) < tonumber(own:sub(5))
end

-- Lets a claim, which must fit, hold for life milliseconds. Returns the hold's value.
local function admit(holder, claim, life)
  local id, deadline = claim:sub(1, 32), milliseconds() + life
  if not sharedMode(claim) then
    if not sequence then
      drawSequence()
    end
    redis.call('SET', hold, claim .. suffix, 'PX', integer(life))
    writeEntry(hold, deadline, id)
    return claim
  end
  if not holder then
    holder = sharedMode(claim)
    redis.call('SET', hold, holder, 'PX', integer(life))
    redis.call('DEL', sharers) -- the sharers of a hold that was deleted must not come back
  end
  redis.call('ZADD', sharers, integer(deadline), claim)
  writeEntry(id, deadline, id)
  writeEntry(hold, deadline, '')
  expireWithSharers()
  return holder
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
    holder, admitted = admit(holder, claim, left), true
    if claim ~= value then
      if not sharedMode(claim) and isCalm() then
        wake(claim, suffix) -- with its sequence, the waiter needs no round trip
      end
      wake(claim)
    end
  end
  return holder
end

-- Raises the counter to above, and returns a number that is at least every sequence so far.
-- If there is a claim, it must hold, and its hold then shows above as its sequence.
local function raise(above)
  local count = readCounter()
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
  local holder, first = currentHolder()
  if not holds(holder) then
    if redis.call('EXISTS', tombstone) == 1 then
      return 0
    end
    holder, first = handOver(holder)
  end
  if holds(holder) or not first and fits(holder, value) then
    admit(holder, value, ttl)
    return sharedMode(value) and 1 or sequence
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
  redis.call('HSET', waiters, id, integer(milliseconds() + ttl) .. ':' .. value)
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

-- Removes the current claim from the holders, and hands the lock over if there is room.
local function leave(holder, held)
  if sharedMode(value) then
    redis.call('ZREM', sharers, value)
    redis.call('HDEL', record, value:sub(1, 32))
    holder = (not held or expireWithSharers()) and holder
  elseif held then
    redis.call('DEL', hold)
    redis.call('HDEL', record, hold)
    holder = false
  end
  handOver(holder)
end

-- Returns 1 if the claim held the key.
local function release(tombstoneTTL)
  local holder = currentHolder()
  local held = holds(holder)
  if not held then
    local id = value:sub(1, 32)
    if select(3, readEntry(hold)) == id then -- it was evicted or deleted
      redis.call('HDEL', record, hold)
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

local wrote = true
for i = #results + 1, steps do
  hold, sharers, queue, waiters, tombstone = unpack(KEYS, 5 * i - 2, 5 * i + 2)
  value = ARGV[2 * i + 1]
  local step, _, result = ARGV[2 * i + 2]
  if step == 'wait' or step == 'try' then
    _, result = pcall(try, step == 'wait')
    tried = true
  elseif step == 'break' then
    _, result = pcall(forceRelease)
  elseif step:byte() == 62 then -- ">"
    _, result = pcall(raise, tonumber(step:sub(2)))
  else
    _, result = pcall(release, step)
  end
  if result == 0 or type(result) ~= 'number' then
    result, wrote = type(result) == 'table' and result.err or result, false
  end
  results[i] = result
end
addEvidence()
-- Every number except 0 follows a write, which proves that this server is the primary.
if wrote then
  return results
end
