//! The names of a store's keys in Redis, which are stock Ray's, and reading them all.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use redis::{Commands, RedisResult};

use super::link::Link;
use crate::store::{Contents, JOB_COUNTER};

const WRITER: &str = "MusterWriter";
const DRAFT: &str = "MusterDraft:";
/// Redis's default is 10, which makes a large store a matter of round trips.
const SCAN_COUNT: usize = 1000;

#[derive(Clone)]
pub struct Layout {
    prefix: String,
}

impl Layout {
    pub fn new(namespace: &str) -> Self {
        Self { prefix: format!("RAY{namespace}@") }
    }

    pub fn writer(&self) -> String {
        self.table(WRITER)
    }

    pub fn table(&self, table: &str) -> String {
        format!("{}{table}", self.prefix)
    }

    /// Where a table is put together, before it replaces the one in use. The braces put both in one slot of a Redis
    /// Cluster, outside which it cannot be renamed.
    pub fn draft(&self, term: u64, table: &str) -> String {
        format!("{}{DRAFT}{term}:{{{}}}", self.prefix, self.table(table))
    }

    pub fn find_tables(&self, redis: &mut Link) -> RedisResult<BTreeSet<String>> {
        let mut names = self.find(redis, "")?;
        // With an `@`, it is a table of a namespace whose name starts as this one's does.
        names.retain(|name| name != WRITER && !name.starts_with(DRAFT) && !name.contains('@'));
        Ok(names)
    }

    /// Removes what a refill that was cut short has left.
    pub fn delete_drafts(&self, redis: &mut Link) -> RedisResult<()> {
        self.find(redis, DRAFT)?.iter().try_for_each(|name| redis.del(self.table(name)))
    }

    pub fn load_hash(&self, redis: &mut Link, table: &str) -> RedisResult<BTreeMap<Bytes, Bytes>> {
        let mut scan = redis::cmd("HSCAN");
        scan.arg(self.table(table)).cursor_arg(0).arg("COUNT").arg(SCAN_COUNT);
        scan.iter::<(Vec<u8>, Vec<u8>)>(redis)?.map(|row| row.map(|(key, value)| (key.into(), value.into()))).collect()
    }

    pub fn load(&self, redis: &mut Link) -> RedisResult<Contents> {
        let mut contents = Contents::default();
        for table in self.find_tables(redis)? {
            let rows = if table == JOB_COUNTER {
                BTreeMap::from([(Bytes::new(), redis.get::<_, Vec<u8>>(self.table(&table))?.into())])
            } else {
                self.load_hash(redis, &table)?
            };
            contents.0.insert(table, rows);
        }
        Ok(contents)
    }

    /// The names that start with `start`, without the namespace.
    fn find(&self, redis: &mut Link, start: &str) -> RedisResult<BTreeSet<String>> {
        let pattern = String::from_iter(self.table(start).chars().flat_map(|letter| ['\\', letter]).chain(['*']));
        let mut scan = redis::cmd("SCAN");
        scan.cursor_arg(0).arg("MATCH").arg(pattern).arg("COUNT").arg(SCAN_COUNT);
        scan.iter::<String>(redis)?.map(|key| Ok(key?.split_off(self.prefix.len()))).collect()
    }
}
