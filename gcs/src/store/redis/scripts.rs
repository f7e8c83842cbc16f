//! Calling the two scripts through which all that a GCS stores in Redis is made to count.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use bytes::Bytes;
use muster_common::id::Id;
use muster_common::{Address, Time};
use redis::{RedisResult, Script, ScriptInvocation};

use super::layout::Layout;
use super::link::Link;
use crate::store::{JOB_COUNTER, Leader, Write};

static BEGIN_TERM: LazyLock<Script> =
    LazyLock::new(|| Script::new(concat!(include_str!("writer.lua"), include_str!("begin_term.lua"))));
static COMMIT: LazyLock<Script> =
    LazyLock::new(|| Script::new(concat!(include_str!("writer.lua"), include_str!("commit.lua"))));

/// Lua unpacks at most 8,000 values at once.
const ROWS_PER_COMMAND: usize = 1000;

/// The fields of a [`WriterRecord`], in the order in which `writer.lua` reads them.
const FIELDS: [&str; 7] = ["term", "owner", "applied", "renewals", "id", "batch", "address"];
type Fields = [Option<String>; FIELDS.len()];

/// Which batch of its term the tables are at.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Applied {
    /// None: they are being replaced.
    Refilling,
    Batch(u64),
}

impl Applied {
    fn stored(self) -> i64 {
        match self {
            Self::Refilling => -1,
            Self::Batch(number) => number as i64,
        }
    }

    fn from_stored(number: i64) -> Self {
        u64::try_from(number).map_or(Self::Refilling, Self::Batch)
    }
}

/// The hash that says who may write, as one look found it. It changes with every commit and every renewal.
#[derive(Debug, PartialEq)]
pub struct WriterRecord {
    term: u64,
    applied: Applied,
    /// `None` if no GCS has had the store, or the last one released it.
    owner: Option<String>,
    address: Option<Address>,
    /// To tell whether anything has changed since.
    as_stored: Fields,
}

impl WriterRecord {
    pub fn read(redis: &mut Link, layout: &Layout) -> RedisResult<Self> {
        redis::cmd("HMGET").arg(layout.writer()).arg(&FIELDS).query(redis).map(Self::parse)
    }

    fn parse(as_stored: Fields) -> Self {
        let fields = BTreeMap::from_iter(FIELDS.into_iter().zip(&as_stored));
        let field = |name: &str| fields[name].as_deref();
        // A GCS of format 1 names itself in `id`.
        let owner = field("owner").or(field("id")).filter(|owner| !owner.is_empty());
        Self {
            term: field("term").and_then(|term| term.parse().ok()).unwrap_or_default(),
            applied: Applied::from_stored(field("applied").and_then(|batch| batch.parse().ok()).unwrap_or_default()),
            owner: owner.map(Into::into),
            address: field("address").and_then(|address| address.parse().ok()),
            as_stored,
        }
    }

    /// It falls only if Redis has forgotten something, or is being filled again.
    pub fn progress(&self) -> (u64, Applied) {
        (self.term, self.applied)
    }

    pub fn may_be_alive(&self) -> bool {
        self.owner.is_some()
    }

    pub fn leader(&self) -> Option<Leader> {
        let address = self.address.clone()?;
        self.may_be_alive().then_some(Leader { address, term: self.term })
    }
}

/// One GCS's right to write, which lasts until Redis has seen a higher number.
#[derive(Clone)]
pub struct Term {
    pub number: u64,
    owner: String,
    /// Where a standby reaches that GCS. `None` if it expects none.
    address: Option<Address>,
}

/// A batch, and the state that Redis must be in for it to apply.
pub struct Transaction {
    pub previous: Applied,
    pub batch: u64,
    pub sizes: Vec<Size>,
    pub commands: Vec<Vec<Bytes>>,
}

/// The fewest rows that a key must hold.
pub struct Size {
    pub key: String,
    pub is_hash: bool,
    pub rows: usize,
}

#[derive(PartialEq)]
pub enum Outcome {
    Stored {
        is_full: bool,
    },
    /// Redis lacks something that it had acknowledged. Nothing was done.
    Behind,
}

impl Term {
    /// With the time in it, a term is above those that Redis has forgotten too.
    pub fn after(writer: &WriterRecord, address: Option<Address>) -> Self {
        let number = Time::now().unix_ms().max(writer.term.saturating_add(1));
        Self { number, owner: Id::<16, 'w'>::random().to_string(), address }
    }

    /// Says that the tables are at the batch `applied`. Returns what it replaced.
    pub fn begin(&self, redis: &mut Link, layout: &Layout, applied: Applied) -> RedisResult<WriterRecord> {
        self.beginning(layout, applied).invoke(redis).map(WriterRecord::parse)
    }

    /// Begins only if the writer is still the one `seen`, and has renewed nothing since. Returns whether it did.
    pub fn succeed(&self, redis: &mut Link, layout: &Layout, seen: &WriterRecord) -> RedisResult<bool> {
        let fields = Vec::from_iter(seen.as_stored.iter().map(|field| field.as_deref().unwrap_or_default()));
        Ok(self.beginning(layout, Applied::Batch(0)).arg(fields).invoke::<Option<Fields>>(redis)?.is_some())
    }

    fn beginning(&self, layout: &Layout, applied: Applied) -> ScriptInvocation<'static> {
        let mut call = BEGIN_TERM.key(layout.writer());
        let address = self.address.as_ref().map(Address::to_string).unwrap_or_default();
        call.arg(self.number).arg(&self.owner).arg(applied.stored()).arg(address);
        call
    }

    pub fn commit(&self, redis: &mut Link, layout: &Layout, transaction: &Transaction) -> RedisResult<Outcome> {
        let Transaction { previous, batch, sizes, commands } = transaction;
        let mut call = COMMIT.key(layout.writer());
        call.arg(self.number).arg(&self.owner).arg(previous.stored()).arg(batch).arg(sizes.len());
        for Size { key, is_hash, rows } in sizes {
            call.arg(if *is_hash { "HLEN" } else { "EXISTS" }).arg(key).arg(rows);
        }
        for command in commands {
            call.arg(command.len());
            command.iter().for_each(|word| _ = call.arg(&**word));
        }
        Ok(match &*call.invoke::<String>(redis)? {
            "behind" => Outcome::Behind,
            outcome => Outcome::Stored { is_full: outcome == "full" },
        })
    }
}

/// As few commands as have the effect of `writes`. `key_of` names the key that holds a table.
pub fn commands(writes: &[Write], key_of: impl Fn(&str) -> String) -> Vec<Vec<Bytes>> {
    let mut tables = BTreeMap::<&str, BTreeMap<&Bytes, &Option<Bytes>>>::new();
    for Write { table, key, value } in writes {
        tables.entry(table).or_default().insert(key, value);
    }
    let mut commands = Vec::new();
    for (table, rows) in tables {
        let (mut deleted, mut put) = (Vec::new(), Vec::new());
        for (key, value) in rows {
            match value {
                Some(value) => put.extend([key.clone(), value.clone()]),
                None => deleted.push(key.clone()),
            }
        }
        let command = |name: &'static str, words: &[Bytes]| [&[name.into(), key_of(table).into()], words].concat();
        if table == JOB_COUNTER {
            commands.push(if put.is_empty() { command("DEL", &[]) } else { command("SET", &put[1..]) });
        } else {
            commands.extend(deleted.chunks(ROWS_PER_COMMAND).map(|keys| command("HDEL", keys)));
            commands.extend(put.chunks(2 * ROWS_PER_COMMAND).map(|rows| command("HSET", rows)));
        }
    }
    commands
}
