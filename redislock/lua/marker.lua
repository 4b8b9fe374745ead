-- Replaces the marker with ARGV[2] if it is ARGV[1], and returns the evidence that markers.go reads.
local run = info('server', 'run_id')
local history, formerHistory = info('replication', 'master_replid'), info('replication', 'master_replid2')
if run == '' or history == '' then
  return redis.error_reply('NOINFO without the INFO command, a restart or a promotion of Redis could go unseen: grant +info')
end
-- A Cluster has a record in each slot, which such a policy can evict while the marker stays.
if clustered and info('memory', 'maxmemory_policy'):find('allkeys') then
  run = run .. '+' .. info('stats', 'evicted_keys')
end

-- A reset of the statistics would hide a flush. Redis 6 counts all the forms of CONFIG together.
local function mayHaveBeenFlushed()
  local commands = redis.pcall('INFO', 'commandstats')
  return type(commands) ~= 'string' or not commands:find('cmdstat_')
    or commands:find('cmdstat_flush') or commands:find('cmdstat_swapdb')
    or commands:find('cmdstat_config|resetstat') or commands:find('cmdstat_config:')
end

local marker, age = redis.call('HGET', record, '') or '', 0
if marker == ARGV[1] and marker ~= ARGV[2] then
  sweepRecord() -- after its deletion, Redis lets the script write even if memory is full
  marker = ARGV[2]
  redis.call('HSET', record, '', marker)
elseif marker == '' and not formerHistory:find('[^0]') and info('stats', 'evicted_keys') == '0' and not mayHaveBeenFlushed() then
  age = math.max(info('server', 'uptime_in_seconds') - 1, 0) -- the server's last loss was its start
end
local epoch = run .. ':' .. formerHistory .. ':' .. history
local results = {marker, epoch, clustered and 0 or readCounter(), milliseconds(), age}
