-- This file ends every script, and returns the script's results unless the server
-- is a replica, whose data may be out of date. It finds out with a write that changes nothing.
local reply = redis.pcall('SETRANGE', KEYS[1], '0', '')
if type(reply) == 'table' and reply.err:find('READONLY') then
  return reply
end
return results
