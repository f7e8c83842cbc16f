-- Makes the caller the writer, and returns the fields that it replaced. ARGV[3] is the batch that the tables are at.
-- `id` is what a GCS of format 1 looks at.
renew()
redis.call('HSET', writer, 'term', ARGV[1], 'owner', me, 'applied', ARGV[3], 'id', me)
return found
