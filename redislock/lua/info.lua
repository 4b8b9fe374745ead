-- Returns a field of INFO, or nil if this user or server lacks the command.
local function info(section, pattern)
  local text = redis.pcall('INFO', section)
  return type(text) == 'string' and text:match(pattern) or nil
end

