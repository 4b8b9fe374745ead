-- Renews claims. The result is 1 for each that still holds, and otherwise 0. An exclusive
-- claim needs only one key, so it can be renewed while its Cluster slot moves.
local results, key, ttl = {}, 1, ARGV[1]
for i = 3, #ARGV do
  hold, sharers, value = KEYS[key], KEYS[key + 1], ARGV[i]
  local held
  if sharedMode(value) then
    -- currentHolder writes, and Redis lets a script that has written go on even if memory is full.
    held, key = holds(currentHolder()), key + 2
    if held then
      redis.call('ZADD', sharers, integer(milliseconds() + ttl), value)
      extendEntry(value:sub(1, 32), milliseconds() + ttl)
      expireWithSharers()
    end
  else
    local holder = redis.pcall('GET', hold)
    held, key = not isShared(holder) and holds(holder), key + 1
    if held then
      redis.call('PEXPIRE', hold, ttl)
      extendEntry(hold, milliseconds() + ttl)
    end
  end
  results[i - 2] = held and 1 or 0
end
