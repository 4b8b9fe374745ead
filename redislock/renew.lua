-- Returns 1 for each claim that still holds. With one key, it works while its slot moves.
local results = {}
for i, hold in ipairs(KEYS) do
  results[i] = redis.pcall('GET', hold) == ARGV[i + 1] and redis.call('PEXPIRE', hold, ARGV[1]) or 0
end
return results
