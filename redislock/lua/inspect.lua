-- Lists the holders' claims and the waiters' claims. Another library's key that is not a string is listed as an empty claim.
local queue, waiters, now = KEYS[3], KEYS[4], milliseconds()
local holder, holding, waiting = redis.pcall('GET', KEYS[1]), {}, {}
if isShared(holder) then
  holding = redis.call('ZRANGEBYSCORE', KEYS[2], integer(now), '+inf')
elseif holder then
  holding = {type(holder) == 'string' and holder:sub(1, 65536) or ''}
end
for _, id in ipairs(redis.call('ZRANGE', queue, 0, -1)) do
  local deadline, claim = (redis.call('HGET', waiters, id) or ''):match('^(%d+):(.*)')
  if deadline and deadline - now > 0 then
    waiting[#waiting + 1] = claim
  end
end
local results = {holding, waiting}
