//! Durable state: named tables of plain bytes, written in atomic batches. All but the [`cold`] are read once, at start.

pub mod backup;
pub mod cold;
mod contents;
mod election;
mod embedded;
pub mod events;
mod format;
pub mod group;
mod journal;
pub mod kv;
mod redis;

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, bail, ensure};
use muster_common::Time;

use self::cold::ColdBase;
use self::embedded::Embedded;
use self::redis::Redis;
pub use self::redis::{RedisLocation, Standby};
pub use contents::{Contents, Write};
pub use election::{Election, Leader};
pub use journal::{Commit, Journal};

pub type Table = &'static str;

pub const META: Table = "MUSTER_META";
pub const NODES: Table = "MUSTER_NODE";
pub const RUNS: Table = "MUSTER_RUN";
/// What runs pass with `--env`, apart from their records. These are secrets: once deleted they must be unreadable.
pub const RUN_ENV: Table = "MUSTER_RUN_ENV";
pub const TOKENS: Table = "MUSTER_TOKEN";
pub const KV: Table = "KV";
/// See [`events`].
const EVENTS: Table = "MUSTER_EVENT";
/// Only in the store of a member of a [`group`].
const GROUP: Table = "MUSTER_GROUP";
/// One decimal number, under the empty key.
pub const JOB_COUNTER: Table = "JobCounter";

/// In [`META`]. It changes whenever [`TOKENS`] does, so that a GCS that follows need not read that table to find out.
pub const TOKENS_VERSION_KEY: &str = "tokens_version";

/// In [`META`], from the import of a backup until the first start on it.
pub const RESTORED_KEY: &str = "restored";

const NOT_EMPTY: &str = "it already holds data; import into a new --data-dir or an empty Redis";
const OF_A_MEMBER: &str = "it is one member's copy, and alone it would make a second cluster: pass --members, or if the \
    others are lost for good, run `muster members recover`";

/// A store that this process has taken over. One thread uses it at a time.
pub trait Backend: Send {
    /// All or nothing, and durable on return. After an error the same batch is offered again, until it succeeds.
    /// An empty batch checks that the store is still there, and still ours.
    fn commit(&mut self, writes: &[Write]) -> anyhow::Result<Receipt>;

    /// Must be quick: commits wait for this, and not for what it returns.
    fn snapshot(&mut self) -> anyhow::Result<Snapshot>;

    /// Where the cold tables are read. `None` if they were loaded with the others.
    fn cold_base(&self) -> Option<Arc<dyn ColdBase>> {
        None
    }

    /// Whether another GCS could take over, so that this one needs a lease.
    fn may_fail_over(&self) -> bool {
        false
    }

    /// Lets the next GCS take over at once. This one serves nothing afterwards.
    fn release(&mut self) {}
}

/// What a store says when it has committed a batch.
#[derive(Clone, Copy)]
pub struct Receipt {
    /// Until then, no other GCS serves from this store.
    pub lease_ends: Time,
    /// It took this batch, but should be given only deletions and what cannot be refused.
    pub is_full: bool,
    /// Its [`ColdBase`] now has every write.
    pub has_caught_up: bool,
}

impl Default for Receipt {
    fn default() -> Self {
        Self { lease_ends: Time::NEVER, is_full: false, has_caught_up: false }
    }
}

/// Reads all that a store held when this was made.
pub type Snapshot = Box<dyn FnOnce() -> anyhow::Result<Contents> + Send>;

/// The one error from [`Backend::commit`] that no retry mends.
#[derive(Debug)]
pub struct Fenced;

impl std::error::Error for Fenced {}

impl std::fmt::Display for Fenced {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("another GCS has taken over the store, so this one stops")
    }
}

#[derive(Clone)]
pub enum Location {
    /// Nothing is stored.
    Memory,
    /// A data directory.
    Embedded(PathBuf),
    Redis(Box<RedisLocation>),
}

impl Location {
    /// Takes the store over, and reads it. If that could depose another GCS, `rehearse` is first given a copy to
    /// start on, and its failure leaves the other alone.
    pub fn open(&self, rehearse: impl FnOnce(Contents) -> anyhow::Result<()>) -> anyhow::Result<(Journal, Contents)> {
        let open = || {
            let (backend, contents): (Box<dyn Backend>, _) = match self {
                Self::Memory => return Ok((Journal::in_memory(), Contents::default())),
                Self::Embedded(directory) => {
                    let (mut store, mut contents) = Embedded::open(directory)?;
                    ensure!(contents.take(GROUP).is_empty(), OF_A_MEMBER);
                    store.upgrade(&mut contents)?;
                    (Box::new(store), contents)
                }
                Self::Redis(location) => {
                    let (store, contents) = Redis::take_over(location, rehearse)?;
                    (Box::new(store), contents)
                }
            };
            anyhow::Ok((Journal::start(backend, self.to_string())?, format::without_mark(contents)))
        };
        open().with_context(|| format!("cannot open the store at {self}"))
    }

    /// Fills an empty store, all or none.
    pub fn import(&self, mut contents: Contents) -> anyhow::Result<()> {
        contents.apply(Write::put(META, RESTORED_KEY, ""));
        let import = || match self {
            Self::Memory => bail!("it keeps nothing"),
            Self::Embedded(directory) => {
                let (mut store, held) = Embedded::open(directory)?;
                ensure!(held.is_empty(), NOT_EMPTY);
                store.commit(&Vec::from_iter(contents.into_writes())).map(drop)
            }
            Self::Redis(location) => Redis::import(location, contents),
        };
        import().with_context(|| format!("cannot import into the store at {self}"))
    }
}

impl std::fmt::Display for Location {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Memory => f.write_str("memory"),
            Self::Embedded(directory) => directory.display().fmt(f),
            Self::Redis(location) => location.fmt(f),
        }
    }
}
