-- Every script on claims starts with this file. scripts.go lists the files that each script is made of.
local counter = KEYS[1] -- only in the script of steps

-- Some versions of Redis would write a round number as 1.7983145e+15, which is no integer to a command.
local function integer(number)
  return string.format('%.0f', number)
end

local function milliseconds()
  local time = redis.call('TIME')
  return time[1] * 1000 + math.floor(time[2] / 1000)
end

-- The counter may hold a number that INCR cannot read, such as 1.7983145e+15.
local function readCounter(key)
  local count = tonumber(redis.pcall('GET', key)) or 0
  return count < 2 ^ 53 and count or 0
end

local sequence, suffix -- every name that this run grants gets the same sequence

-- Returns the time, to save its caller a command.
local function drawSequence()
  -- The clock is the counter's floor, so it still rises if the data was lost.
  local now = milliseconds()
  local floor = now * 1000
  sequence = redis.pcall('INCR', counter)
  if type(sequence) ~= 'number' then
    sequence, floor = 0, math.max(floor, readCounter(counter) + 1)
  end
  if sequence < floor then
    sequence = floor
    redis.call('SET', counter, integer(floor))
  end
  suffix = string.format(':%d', sequence)
  return now
end

