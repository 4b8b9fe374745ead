-- Replaces the marker with ARGV[2] if it is ARGV[1], and returns the evidence that markers.go reads.
local run = info('server', 'run_id:(%x+)')
local history, formerHistory = info('replication', 'master_replid:(%x+)'), info('replication', 'master_replid2:(%x+)') or ''
if not run or not history then
  return redis.error_reply('NOINFO without the INFO command, a restart or a promotion of Redis could go unseen: grant +info')
end
-- A Cluster has a record in each slot, which such a policy can evict while the marker stays.
if clustered and info('memory', 'maxmemory_policy:allkeys') then
  run = run .. '+' .. (info('stats', 'evicted_keys:(%d+)') or '')
end
local marker, age = redis.call('HGET', record, '') or '', 0
if marker == ARGV[1] and marker ~= ARGV[2] then
  sweepRecord() -- after its deletion, Redis lets the script write even if memory is full
  marker = ARGV[2]
  redis.call('HSET', record, '', marker)
elseif marker == '' and not formerHistory:find('[^0]') and info('stats', 'evicted_keys:0') then
  -- If the server has been neither promoted nor flushed, its last loss was its start.
  local commands = info('commandstats', 'cmdstat_.*') or 'cmdstat_flush'
  if not (commands:find('cmdstat_flush') or commands:find('cmdstat_swapdb') or commands:find('cmdstat_config|resetstat') or commands:find('cmdstat_config:')) then
    age = math.max(info('server', 'uptime_in_seconds:(%d+)') - 1, 0)
  end
end
local results = {marker, run .. ':' .. formerHistory .. ':' .. history, clustered and 0 or readCounter(counter), milliseconds(), age}
