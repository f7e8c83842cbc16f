//! Which store a GCS has, and opening it for that GCS alone.

use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use muster_common::Token;

use super::embedded::{Damaged, Embedded};
use super::redis::Redis;
use super::seal::{Seal, SealSettings, Unsealer};
use super::{Backend, Contents, Format, GROUP, Journal, META, RESTORED_KEY, RedisLocation, Write, format, group};

const NOT_EMPTY: &str = "it already holds data; import into a new --data-dir or an empty Redis";
const OF_A_MEMBER: &str = "it is one member's copy, and alone it would make a second cluster: pass --members, or if the \
    others are lost for good, run `muster members recover`";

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
    /// start on, and its failure leaves the other alone. `backups` is where an upgrade leaves the old store.
    pub fn open(
        &self,
        backups: &Path,
        rehearse: impl Fn(Contents) -> anyhow::Result<()>,
    ) -> anyhow::Result<(Journal, Contents)> {
        let open = || {
            let (backend, contents): (Box<dyn Backend>, _) = match self {
                Self::Memory => return Ok((Journal::in_memory(), Contents::default())),
                Self::Embedded(directory) => {
                    let (mut store, mut contents) =
                        Embedded::open(directory).map_err(|error| Damaged::advise(error, advice_for(directory)))?;
                    ensure!(contents.take(GROUP).is_empty(), OF_A_MEMBER);
                    store.make_usable(&mut contents, backups)?;
                    (Box::new(store), contents)
                }
                Self::Redis(location) => {
                    let (store, contents) = Redis::take_over(location, backups, rehearse)?;
                    (Box::new(store), contents)
                }
            };
            Journal::open(backend, self.to_string(), contents)
        };
        open().with_context(|| format!("cannot open the store at {self}"))
    }

    /// From now on, Redis is given secrets only sealed under the `token`. Returns what opens them at the start.
    pub fn seal_under(&mut self, token: Option<&Token>, settings: &SealSettings) -> anyhow::Result<Unsealer> {
        if let Self::Redis(location) = self {
            location.seal = token.map(Seal::of);
        }
        Unsealer::new(settings, token, matches!(self, Self::Redis(_)))
    }

    /// Fills an empty store, all or none, in the newest format.
    pub fn import(&self, mut contents: Contents) -> anyhow::Result<()> {
        format::make_usable(&mut contents)?;
        contents.apply(Format::NEWEST.mark());
        contents.apply(Write::put(META, RESTORED_KEY, ""));
        let import = || match self {
            Self::Memory => bail!("it keeps nothing"),
            Self::Embedded(directory) => {
                let (mut store, held) = Embedded::open(directory)?;
                ensure!(held.is_empty(), NOT_EMPTY);
                store.commit(&Vec::from_iter(contents.into_writes())).map(drop)
            }
            Self::Redis(location) => {
                ensure!(Redis::import_if_empty(location, contents)?, NOT_EMPTY);
                Ok(())
            }
        };
        import().with_context(|| format!("cannot import into the store at {self}"))
    }
}

fn advice_for(damaged: &Path) -> &'static str {
    if group::is_members_directory(damaged) {
        group::ADVICE_IF_DAMAGED
    } else {
        "restore a backup into a new --data-dir with `muster store import`"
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
