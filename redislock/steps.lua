-- Each step has four keys, a value, and "try", "wait" or the life of a release's
-- tombstone. Its result is a number, or the text of an error that fails no other step.
local results = {}
for i = 1, #ARGV / 2 - 1 do
  hold, queue, waiters, withdrawn = KEYS[4 * i - 2], KEYS[4 * i - 1], KEYS[4 * i], KEYS[4 * i + 1]
  value = ARGV[2 * i + 1]
  local step, _, result = ARGV[2 * i + 2]
  if step == 'wait' or step == 'try' then
    _, result = pcall(try, step == 'wait')
  else
    _, result = pcall(release, step)
  end
  results[i] = type(result) == 'table' and result.err or result
end
return results
