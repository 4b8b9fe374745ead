-- The two keys that all the names of a server share, or in a Cluster those of a slot.
--
-- The record of holds is a hash with no TTL, which shows that a missing hold was evicted and has not expired.
-- It maps each hold's key, and each sharer's id, to DEADLINE:SINCE:ID. The empty field has the marker.
local counter, record = KEYS[1], KEYS[2]

-- The counter may hold a number that INCR cannot read, such as 1.7983145e+15.
local function readCounter()
  local count = tonumber(redis.pcall('GET', counter)) or 0
  return count < 2 ^ 53 and count or 0
end

-- Removes one page of the entries of dead holders. The field that has the record's own name is the cursor.
local function sweepRecord()
  local page = redis.call('HSCAN', record, redis.call('HGET', record, record) or 0, 'COUNT', 256)
  redis.call('HDEL', record, record)
  for i = 1, #page[2], 2 do
    local deadline = tonumber(page[2][i + 1]:match('^(%d+):'))
    if deadline and deadline < milliseconds() then
      redis.call('HDEL', record, page[2][i])
    end
  end
  if page[1] ~= '0' then
    redis.call('HSET', record, record, page[1])
  end
end

