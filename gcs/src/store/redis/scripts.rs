//! Calling the two scripts through which all that a GCS stores in Redis is made to count.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use bytes::Bytes;
use muster_common::Time;
use muster_common::id::Id;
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

/// The hash that says who may write, as one look found it. It changes with every commit and every renewal.
#[derive(Debug, PartialEq)]
pub struct Holder([Option<String>; 7]);

impl Holder {
    pub fn read(redis: &mut Link, layout: &Layout) -> RedisResult<Self> {
        let fields = ["term", "owner", "applied", "renewals", "id", "batch", "address"];
        redis::cmd("HMGET").arg(layout.writer()).arg(&fields).query(redis).map(Self)
    }

    pub fn term(&self) -> u64 {
        let [term, ..] = &self.0;
        term.as_ref().and_then(|term| term.parse().ok()).unwrap_or_default()
    }

    /// It falls only if Redis has forgotten something, or is being filled again.
    pub fn progress(&self) -> (u64, i64) {
        let [_, _, applied, ..] = &self.0;
        (self.term(), applied.as_ref().and_then(|applied| applied.parse().ok()).unwrap_or_default())
    }

    /// False if no GCS has had the store, or the last one released it.
    pub fn may_be_alive(&self) -> bool {
        let [_, owner, _, _, owner_in_format_1, ..] = &self.0;
        owner.as_ref().or(owner_in_format_1.as_ref()).is_some_and(|owner| !owner.is_empty())
    }

    pub fn leader(&self) -> Option<Leader> {
        let [.., address] = &self.0;
        let address = address.as_ref()?.parse().ok()?;
        self.may_be_alive().then(|| Leader { address, term: self.term() })
    }
}

/// One GCS's right to write, which lasts until Redis has seen a higher number.
pub struct Term {
    pub number: u64,
    owner: String,
    /// Where a standby reaches that GCS. Empty if it expects none.
    address: String,
}

/// A batch, and the state that Redis must be in for it to apply.
#[derive(Default)]
pub struct Transaction {
    pub previous: i64,
    pub batch: i64,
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
    pub fn after(holder: &Holder, address: String) -> Self {
        let number = Time::now().unix_ms().max(holder.term().saturating_add(1));
        Self { number, owner: Id::<16, 'w'>::random().to_string(), address }
    }

    /// Says that the tables are at the batch `applied`. Returns what it replaced.
    pub fn begin(&self, redis: &mut Link, layout: &Layout, applied: i64) -> RedisResult<Holder> {
        self.beginning(layout, applied).invoke(redis).map(Holder)
    }

    /// Begins only if the holder is still the one `seen`, and has renewed nothing since. Returns whether it did.
    pub fn succeed(&self, redis: &mut Link, layout: &Layout, seen: &Holder) -> RedisResult<bool> {
        let fields = Vec::from_iter(seen.0.iter().map(|field| field.as_deref().unwrap_or_default()));
        Ok(self.beginning(layout, 0).arg(fields).invoke::<Option<[Option<String>; 7]>>(redis)?.is_some())
    }

    fn beginning(&self, layout: &Layout, applied: i64) -> ScriptInvocation<'static> {
        let mut call = BEGIN_TERM.key(layout.writer());
        call.arg(self.number).arg(&self.owner).arg(applied).arg(&self.address);
        call
    }

    pub fn commit(&self, redis: &mut Link, layout: &Layout, transaction: &Transaction) -> RedisResult<Outcome> {
        let Transaction { previous, batch, sizes, commands } = transaction;
        let mut call = COMMIT.key(layout.writer());
        call.arg(self.number).arg(&self.owner).arg(previous).arg(batch).arg(sizes.len());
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
