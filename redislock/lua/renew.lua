-- Renews claims. The result is 1 for each that still holds, and otherwise 0. An exclusive
-- claim needs only one key, so it can be renewed while its Cluster slot moves.
local results, key, ttl = {}, 1, ARGV[1]
record = ARGV[2]
local plainRecordHold = recordHold
function recordHold(hold, deadline, id)
  if redis.pcall('HEXISTS', record, hold) == 1 then -- while the slot moves, the record may be on the other node
    plainRecordHold(hold, deadline, id)
  end
end
for i = 3, #ARGV do
  hold, sharers, value = KEYS[key], nil, ARGV[i]
  if marker(value) then
    sharers, key = KEYS[key + 1], key + 2
    -- currentHolder writes, and Redis lets a script that has written go on even if memory is full.
    local holder = currentHolder()
    results[i - 2] = holds(holder) and admit(holder, value, ttl) and 1 or 0
  else
    key = key + 1
    local holder = redis.pcall('GET', hold)
    results[i - 2] = not isShared(holder) and holds(holder) and redis.call('PEXPIRE', hold, ttl) or 0
    if results[i - 2] == 1 then
      recordHold(hold, milliseconds() + ttl, value:sub(1, 32))
    end
  end
end
