-- Returns 1 if the claim still holds. With one key, it works while its slot moves.
if redis.pcall('GET', KEYS[1]) == ARGV[1] then
  return redis.call('PEXPIRE', KEYS[1], ARGV[2])
end
return 0
