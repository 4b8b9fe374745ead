-- Runs a batch of steps. Each has five keys, the claim's value, and one of "try", "wait",
-- "break" and ">NUMBER" for a raise. For a release, that argument is the tombstone's TTL, or 0 for no tombstone.
-- A step's result is a number or the text of an error. An error does not affect other steps.
local results, wrote, tried = {}, true, false
for i = 1, #ARGV / 2 - 1 do
  hold, sharers, queue, waiters, tombstone = unpack(KEYS, 5 * i - 3, 5 * i + 1)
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
if tried and clustered then
  pcall(sweepRecord) -- only one slot of a node has a marker, whose writes would do this
elseif tried and watched then
  addEvidence(results, redis.call('HGET', record, ''))
end
-- Every number except 0 follows a write, which proves that this server is the primary.
if wrote then
  return results
end
