-- Loads a result. If ARGV[1] is 1, a missing one is an error on a server that may have evicted it.
local results = redis.pcall('GET', KEYS[1])
if not results and ARGV[1] == '1' and info('memory', 'maxmemory'):find('[1-9]')
  and info('memory', 'maxmemory_policy') ~= 'noeviction' then
  results = redis.error_reply('EVICTS this Redis evicts keys when it is full, so a function could run twice: ' ..
    'set maxmemory-policy to noeviction, or keep results on another server')
end
