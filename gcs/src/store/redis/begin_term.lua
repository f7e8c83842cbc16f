-- Makes the caller the writer, and returns the fields that it replaced. ARGV[3] is the batch that the tables are at, and
-- ARGV[4] the caller's address. Any more are the fields that it expects to replace: if one differs, nothing is done.
for at = 5, #ARGV do
    if (found[at - 4] or '') ~= ARGV[at] then
        return false
    end
end
renew()
-- `id` is what a GCS of format 1 looks at.
redis.call('HSET', writer, 'term', ARGV[1], 'owner', me, 'applied', ARGV[3], 'address', ARGV[4], 'id', me)
return found
