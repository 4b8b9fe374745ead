-- Runs the whole batch with a few commands, if every step takes a free name or releases a name that
-- nobody waits for. Otherwise steps.lua runs the batch. That file describes the arguments.
local function runUncontended()
  local steps, seen, mustBeAbsent, released, claims, taken = #ARGV / 2 - 1, {}, {}, {}, {}, {}
  for i = 1, steps do
    local hold, claim, step, n = KEYS[5 * i - 3], ARGV[2 * i + 1], ARGV[2 * i + 2], #mustBeAbsent
    if seen[hold] or claim:byte(37) ~= 120 then -- 120 is "x", the exclusive mode
      return nil
    end
    seen[hold], mustBeAbsent[n + 1] = true, KEYS[5 * i - 1] -- the queue
    if step == '0' then
      released[#released + 1], claims[#claims + 1] = hold, claim
    elseif step == 'wait' or step == 'try' then
      mustBeAbsent[n + 2], mustBeAbsent[n + 3] = hold, KEYS[5 * i + 1] -- and the tombstone
      taken[#taken + 1] = hold
    else
      return nil
    end
  end
  if redis.call('EXISTS', unpack(mustBeAbsent)) > 0 then
    return nil
  end
  for i, holder in ipairs(released[1] and redis.call('MGET', unpack(released)) or released) do
    if not holder or holder:sub(1, #claims[i]) ~= claims[i] then
      return nil
    end
  end
  local results, entries, found, deadline = {}, {}
  if taken[1] then
    found = redis.call('HMGET', record, '', unpack(taken))
    for i = 2, #found do
      if found[i] then
        return nil
      end
    end
    deadline = integer(drawSequence() + ARGV[2]) .. ':'
  end
  for i = 1, steps do
    results[i] = 1
    if ARGV[2 * i + 2] ~= '0' then
      local hold, claim, n = KEYS[5 * i - 3], ARGV[2 * i + 1], #entries
      redis.call('SET', hold, claim .. suffix, 'PX', ARGV[2])
      results[i], entries[n + 1], entries[n + 2] = sequence, hold, deadline .. claim:sub(1, 32)
    end
  end
  if released[1] then
    redis.call('DEL', unpack(released))
    redis.call('HDEL', record, unpack(released))
  end
  if taken[1] then
    redis.call('HSET', record, unpack(entries))
    if watched then
      addEvidence(results, found[1])
    end
  end
  return results
end

-- After an error, as on a full server or a replica, steps.lua finds out which steps it concerns.
local succeeded, uncontended = pcall(runUncontended)
if succeeded and uncontended then
  return uncontended
end
sequence = nil

