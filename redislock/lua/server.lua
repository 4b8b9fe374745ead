-- What the scripts read from the server itself. scripts.go lists the files that each script is made of.

-- Some versions of Redis would write a round number as 1.7983145e+15, which is no integer to a command.
local function integer(number)
  return string.format('%.0f', number)
end

-- The clock is read once in a run, which is after every request of the run was sent.
local clock
local function milliseconds()
  if not clock then
    local time = redis.call('TIME')
    clock = time[1] * 1000 + math.floor(time[2] / 1000)
  end
  return clock
end

-- Returns a field of INFO, or the empty string if the field, the command or the right to it is missing.
local function info(section, field)
  local text = redis.pcall('INFO', section)
  local start = type(text) == 'string' and text:find('\n' .. field .. ':', 1, true)
  return start and text:match('[^\r]*', start + #field + 2) or ''
end

