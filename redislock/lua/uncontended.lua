-- Starts a batch of steps, which steps.lua describes. Most steps take a free name, or release one that
-- nobody waits for. If all do, the script ends here, before Lua has spent time on making its other functions.
local channelPrefix, ttl = ARGV[1], ARGV[2]
local steps, results, tried = #ARGV / 2 - 1, {}, false
local sequence, suffix -- every name that this run grants gets the same sequence

-- The clock is the counter's floor, so sequences still rise if the data was lost.
local function drawSequence()
  local drawn, floor = redis.pcall('INCR', counter), milliseconds() * 1000
  if type(drawn) ~= 'number' then
    drawn, floor = 0, math.max(floor, readCounter() + 1)
  end
  if drawn < floor then
    drawn = floor
    redis.call('SET', counter, integer(floor))
  end
  sequence, suffix = drawn, string.format(':%d', drawn)
end

-- Adds to the results what shows whether the server has lost holds.
local function addEvidence()
  if tried and clustered then
    pcall(sweepRecord) -- only one slot of a node has a marker, whose writes would do this
  elseif tried and watched then
    results[steps + 1] = redis.call('HGET', record, '') or ''
    results[steps + 2] = info('replication', 'master_replid')
  end
end

local function runUncontended()
  local times
  for i = 1, steps do
    local hold, queue, tombstone = KEYS[5 * i - 2], KEYS[5 * i], KEYS[5 * i + 2]
    local claim, step = ARGV[2 * i + 1], ARGV[2 * i + 2]
    if claim:byte(37) ~= 120 then -- 120 is "x", the exclusive mode
      return
    elseif step == '0' and redis.call('EXISTS', queue) == 0 then
      if (redis.call('GET', hold) or ''):find(claim, 1, true) ~= 1 then
        return
      end
      redis.call('DEL', hold)
      redis.call('HDEL', record, hold)
      results[i] = 1
    elseif (step == 'wait' or step == 'try') and redis.call('EXISTS', hold, queue, tombstone) == 0 then
      if not sequence then
        drawSequence()
        times = string.format('%.0f:%.0f:', milliseconds() + ttl, milliseconds())
      end
      if redis.call('HSETNX', record, hold, times .. claim:sub(1, 32)) == 0 then
        return
      end
      redis.call('SET', hold, claim .. suffix, 'PX', ttl)
      results[i], tried = sequence, true
    else
      return
    end
  end
end

pcall(runUncontended) -- after an error, as on a full server or a replica, steps.lua goes on at that step
if results[steps] then
  addEvidence()
  return results
end

