-- Lists the holders' claims, and then the waiters'. Each is followed by when it was granted, which is
-- 0 if that is not known and -1 for a waiter. Another library's key that is not a string is an empty claim.
local queue, waiters = KEYS[3], KEYS[4]
local holder, holding, results = redis.pcall('GET', KEYS[1]), {}, {}
if isShared(holder) then
  holding = redis.call('ZRANGEBYSCORE', KEYS[2], integer(milliseconds()), '+inf')
elseif holder then
  holding = {type(holder) == 'string' and holder:sub(1, 65536) or ''}
end
for _, claim in ipairs(holding) do
  local _, since, id = readEntry(isShared(holder) and claim:sub(1, 32) or KEYS[1])
  table.insert(results, claim)
  table.insert(results, id == claim:sub(1, 32) and since or '0')
end
for _, id in ipairs(redis.call('ZRANGE', queue, 0, -1)) do
  local deadline, claim = (redis.call('HGET', waiters, id) or ''):match('^(%d+):(.*)')
  if deadline and deadline - milliseconds() > 0 then
    table.insert(results, claim)
    table.insert(results, '-1')
  end
end
