-- Comes before each of the other scripts. KEYS[1] is the hash that says who may write.
local writer, my_term, me = KEYS[1], tonumber(ARGV[1]), ARGV[2]
local found = redis.call('HMGET', writer, 'term', 'owner', 'applied', 'renewals', 'id', 'batch', 'address')
local term, owner, applied = tonumber(found[1]) or 0, found[2], tonumber(found[3]) or -1

if term > my_term or (term == my_term and owner ~= me) then
    return redis.error_reply('FENCED by a later term')
end

-- Counts a renewal, which also proves that this Redis takes writes. Returns whether it is past its maxmemory.
-- Redis then refuses a script whose first write may add data, so a deletion of nothing goes first: what the GCS has
-- already decided must be stored, or no deletion behind it ever could be.
local function renew()
    local renewals = (tonumber(found[4]) or 0) + 1
    local reply = redis.pcall('HSET', writer, 'renewals', renewals)
    if type(reply) ~= 'table' then
        return false
    elseif string.find(reply.err, 'OOM ') then
        redis.call('HDEL', writer, '')
        -- Newer releases count Lua's garbage, which holds a copy of every large value that has passed through.
        collectgarbage()
    end
    -- Any other error comes again here, and ends the script.
    redis.call('HSET', writer, 'renewals', renewals)
    return true
end

