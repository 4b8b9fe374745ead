-- Saves a result, unless the stored one has a greater token. Each starts with its token in 19 digits.
if redis.call('GETRANGE', KEYS[1], 0, 18) <= ARGV[1]:sub(1, 19) then
  if #ARGV[1] > 19 then
    redis.call('SET', KEYS[1], ARGV[1], 'PX', ARGV[2])
  else -- a token with no value
    redis.call('DEL', KEYS[1])
  end
end
local results = 1
