-- Applies a batch. After the term and the owner, ARGV holds: the batch that Redis must be at; this batch; a number of
-- tables, each with the command that measures it, its name and its size; and commands, each after its number of words.
local previous, batch, tables = tonumber(ARGV[3]), tonumber(ARGV[4]), tonumber(ARGV[5])
local commands_start = 6 + 3 * tables

if term < my_term or applied < previous then
    return 'behind'
end
if applied == previous then
    for at = 6, commands_start - 1, 3 do
        local size = redis.pcall(ARGV[at], ARGV[at + 1])
        if type(size) == 'table' and not string.find(size.err, 'WRONGTYPE') then
            return size
        elseif type(size) == 'table' or size < tonumber(ARGV[at + 2]) then
            return 'behind'
        end
    end
end

local function each_command(run)
    local at = commands_start
    while at <= #ARGV do
        local words = tonumber(ARGV[at])
        run(unpack(ARGV, at + 1, at + words))
        at = at + words + 1
    end
end

local is_full = renew()
-- A batch that timed out can arrive after its retry, and must not undo later ones.
if applied < batch then
    -- Redis keeps what a failed script has written. So refuse beforehand where that can be known, which is from
    -- Redis 7, and count the batch only once it is whole: its commands can be repeated.
    if redis.acl_check_cmd then
        each_command(function(command, key, ...)
            if not redis.acl_check_cmd(command, key, ...) then
                error(redis.error_reply('NOPERM its user may not run ' .. command .. ' on ' .. key))
            end
        end)
    end
    each_command(redis.call)
    redis.call('HSET', writer, 'applied', ARGV[4])
end
return is_full and 'full' or 'stored'
