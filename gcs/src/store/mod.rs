//! Durable state: named tables of plain bytes, written in atomic batches and read once, at start.

pub mod backup;
mod contents;
mod embedded;
pub mod events;
mod journal;
pub mod kv;
mod log;
mod redis;

use std::path::PathBuf;

use anyhow::{Context, ensure};

pub use self::redis::RedisLocation;
pub use contents::{Contents, Write};
pub use journal::{Batch, Journal};

pub const FORMAT: &str = "1";

pub type Table = &'static str;

pub const META: Table = "MUSTER_META";
pub const NODES: Table = "MUSTER_NODE";
pub const RUNS: Table = "MUSTER_RUN";
/// What runs pass with `--env`, apart from their records. These are secrets: once deleted they must be unreadable.
pub const RUN_ENV: Table = "MUSTER_RUN_ENV";
pub const KV: Table = "KV";
/// One decimal number, under the empty key.
pub const JOB_COUNTER: Table = "JobCounter";

/// In [`META`], from the import of a backup until the first start on it.
pub const RESTORED_KEY: &str = "restored";
const FORMAT_KEY: &str = "format";

/// Used by one thread at a time. After an error the same batch is offered again, until it succeeds.
pub trait Backend: Send {
    fn load(&mut self) -> anyhow::Result<Contents>;

    /// Makes this process the only writer.
    fn claim(&mut self) -> anyhow::Result<()>;

    /// All or nothing, and durable on return. An empty batch checks that the store is still there, and still ours.
    fn commit(&mut self, writes: &[Write]) -> anyhow::Result<()>;
}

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
    /// Takes the store over, and reads it.
    pub fn open(&self) -> anyhow::Result<(Journal, Contents)> {
        let open = || {
            let Some(mut backend) = self.backend()? else { return Ok((Journal::in_memory(), Contents::default())) };
            backend.claim()?;
            let contents = backend.load()?;
            contents.check_format()?;
            backend.commit(&[Write::put(META, FORMAT_KEY, FORMAT)])?;
            anyhow::Ok((Journal::start(backend, self.to_string())?, contents))
        };
        open().with_context(|| format!("cannot open the store at {self}"))
    }

    /// Fills an empty store, in one batch.
    pub fn import(&self, contents: Contents) -> anyhow::Result<()> {
        let import = || {
            let mut backend = self.backend()?.context("it keeps nothing")?;
            ensure!(
                backend.load()?.rows() == 0,
                "it already holds data; import into a new --data-dir or an empty Redis"
            );
            backend.claim()?;
            backend.commit(&Vec::from_iter(contents.into_writes().chain([Write::put(META, RESTORED_KEY, "")])))
        };
        import().with_context(|| format!("cannot import into the store at {self}"))
    }

    fn backend(&self) -> anyhow::Result<Option<Box<dyn Backend>>> {
        Ok(match self {
            Self::Memory => None,
            Self::Embedded(directory) => Some(Box::new(embedded::Embedded::open(directory)?)),
            Self::Redis(location) => Some(Box::new(redis::Redis::new(*location.clone()))),
        })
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
