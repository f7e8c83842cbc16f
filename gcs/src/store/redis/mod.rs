//! The store in Redis or Valkey, laid out as stock Ray lays it out: a hash `RAY<namespace>@<TABLE>` for each table.

mod location;

use std::collections::BTreeSet;

use anyhow::bail;
use bytes::Bytes;
use muster_common::id::Id;
use redis::Script;
use redis::{Commands, Connection};

pub use location::RedisLocation;

use self::location::plain;
use super::{Backend, Contents, Fenced, JOB_COUNTER, KV, Write};

/// A hash that names the one process that may write, and the last batch that it wrote.
const WRITER: &str = "MusterWriter";

/// Applies a batch if the caller is still the writer, and Redis has every batch before it. The number keeps a batch
/// that timed out, and arrives after its retry, from undoing later ones. KEYS are the writer and the KV; ARGV the
/// caller's id, the batch that Redis must have, this batch, and commands, each after its number of words.
const COMMIT: &str = "
    local writer, last = unpack(redis.call('HMGET', KEYS[1], 'id', 'batch'))
    if writer and writer ~= ARGV[1] or not writer and redis.call('EXISTS', KEYS[2]) == 1 then return 'fenced' end
    last = writer and tonumber(last) or -1
    if last < tonumber(ARGV[2]) then return 'behind' end
    if last < tonumber(ARGV[3]) then
        redis.call('HSET', KEYS[1], 'id', ARGV[1], 'batch', ARGV[3])
        local at = 4
        while at <= #ARGV do
            local words = tonumber(ARGV[at])
            redis.call(unpack(ARGV, at + 1, at + words))
            at = at + words + 1
        end
    end
    return 'stored'";

pub struct Redis {
    location: RedisLocation,
    connection: Option<Connection>,
    prefix: String,
    id: String,
    committed: i64,
    /// What Redis should hold. It can restart empty, or fail over to a replica that lags, and is then filled again.
    mirror: Contents,
}

impl Redis {
    pub fn new(location: RedisLocation) -> Self {
        let prefix = format!("RAY{}@", location.namespace);
        let id = Id::<16, 'w'>::random().to_string();
        Self { location, connection: None, prefix, id, committed: 0, mirror: Contents::default() }
    }

    /// Empties `cleared`, then writes. Returns false, having done nothing, if Redis lacks the batch `after`.
    fn send(&mut self, after: i64, batch: i64, cleared: &[String], writes: &[Write]) -> anyhow::Result<bool> {
        let script = Script::new(COMMIT);
        let name = |table: &str| format!("{}{table}", self.prefix);
        let mut call = script.key(name(WRITER));
        call.key(name(KV)).arg(&self.id).arg(after).arg(batch);
        for table in cleared {
            call.arg(2).arg("DEL").arg(name(table));
        }
        for Write { table, key, value } in writes {
            match (value, table == JOB_COUNTER) {
                (Some(value), true) => call.arg(3).arg("SET").arg(name(table)).arg(&**value),
                (Some(value), false) => call.arg(4).arg("HSET").arg(name(table)).arg(&**key).arg(&**value),
                (None, _) => call.arg(3).arg("HDEL").arg(name(table)).arg(&**key),
            };
        }
        match &*self.with_connection(|redis| call.invoke::<String>(redis))? {
            "fenced" => bail!(Fenced),
            outcome => Ok(outcome == "stored"),
        }
    }

    fn with_connection<T>(&mut self, work: impl FnOnce(&mut Connection) -> redis::RedisResult<T>) -> anyhow::Result<T> {
        let mut connection = self.connection.take().map_or_else(|| self.location.connect(), Ok)?;
        let result = work(&mut connection).map_err(plain)?;
        self.connection = Some(connection);
        Ok(result)
    }
}

impl Backend for Redis {
    fn load(&mut self) -> anyhow::Result<Contents> {
        let prefix = self.prefix.clone();
        let pattern = String::from_iter(prefix.chars().flat_map(|letter| ['\\', letter]).chain(['*']));
        let contents = self.with_connection(|redis| {
            let names: BTreeSet<String> = redis.scan_match(pattern)?.collect::<Result<_, _>>()?;
            let mut contents = Contents::default();
            for name in &names {
                let rows: Vec<(Vec<u8>, Vec<u8>)> = match &name[prefix.len()..] {
                    WRITER => continue,
                    JOB_COUNTER => vec![(Vec::new(), redis.get(name)?)],
                    _ => redis.hscan(name)?.collect::<Result<_, _>>()?,
                };
                let rows = rows.into_iter().map(|(key, value)| (Bytes::from(key), Bytes::from(value)));
                contents.0.insert(name[prefix.len()..].to_owned(), rows.collect());
            }
            Ok(contents)
        })?;
        if self.committed == 0 {
            self.mirror = contents.clone();
        }
        Ok(contents)
    }

    fn claim(&mut self) -> anyhow::Result<()> {
        let key = format!("{}{WRITER}", self.prefix);
        let id = self.id.clone();
        self.with_connection(|redis| redis.hset_multiple(key, &[("id", &*id), ("batch", "0")]))
    }

    fn commit(&mut self, writes: &[Write]) -> anyhow::Result<()> {
        // An empty batch takes no number, so that an idle GCS writes nothing.
        let batch = self.committed + i64::from(!writes.is_empty());
        if !self.send(self.committed, batch, &[], writes)? {
            tracing::error!("Redis has lost acknowledged writes, and is being filled again; check its persistence");
            let tables = Vec::from_iter(self.mirror.0.keys().cloned());
            let everything = Vec::from_iter(self.mirror.clone().into_writes().chain(writes.iter().cloned()));
            self.send(-1, batch, &tables, &everything)?;
        }
        self.committed = batch;
        writes.iter().for_each(|write| self.mirror.apply(write.clone()));
        Ok(())
    }
}
