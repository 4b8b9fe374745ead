-- The record of holds: a hash with no TTL, which shows that a missing hold was evicted and has not expired.
-- Each field is a hold's key, with DEADLINE:ID. The empty field has the marker of the grace period.
local record = KEYS[1]:gsub('sequence$', 'holds') -- renew.lua names it itself

-- A deadline of 0 removes the entry.
local function recordHold(hold, deadline, id)
  if deadline > 0 then
    redis.call('HSET', record, hold, integer(deadline) .. ':' .. id)
  else
    redis.call('HDEL', record, hold)
  end
end

-- Returns whether a hold whose key is missing may still be live. On a server that has never evicted, an operator deleted it.
local function wasEvicted(hold)
  local entry = redis.pcall('HGET', record, hold)
  local deadline = type(entry) == 'string' and tonumber(entry:match('^%d+'))
  return deadline and deadline > milliseconds() and info('stats', 'evicted_keys:([1-9])') ~= nil
end

-- Adds to a script's results what shows whether the server has lost holds.
local function addEvidence(results, marker)
  results[#results + 1] = marker or ''
  results[#results + 1] = info('replication', 'master_replid:(%x+)') or ''
end

-- Returns whether a waiter may take a hold on the evidence of its own earlier try. An eviction can take the record and leave the queue.
local function isCalm()
  if clustered then
    return not info('memory', 'maxmemory_policy:allkeys')
  end
  return not watched or (tonumber((redis.call('HGET', record, '') or ''):match('"until":(%d+)')) or math.huge) <= milliseconds()
end

-- Removes one page of the entries of dead holders. The field that has the record's own name is the cursor.
local function sweepRecord()
  local page, now = redis.call('HSCAN', record, redis.call('HGET', record, record) or 0, 'COUNT', 256), milliseconds()
  redis.call('HDEL', record, record)
  for i = 1, #page[2], 2 do
    local deadline = tonumber(page[2][i + 1]:match('^(%d+):'))
    if deadline and deadline < now then
      redis.call('HDEL', record, page[2][i])
    end
  end
  if page[1] ~= '0' then
    redis.call('HSET', record, record, page[1])
  end
end

