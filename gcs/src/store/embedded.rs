//! The default store, in the data directory: a redb database, and a [`Log`] of what it has yet to take.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, anyhow, ensure};
use bytes::Bytes;
use muster_common::files::{self, DataDir};
use muster_common::process::GUARDED_THREAD;
use redb::{Database, ReadableDatabase, ReadableTable, TableDefinition, TableError, TableHandle};

use super::log::Log;
use super::{Backend, Contents, Write};

const DATABASE: &str = "store.redb";
const LOG: &str = "store.log";
/// The log's generation that comes next. redb answers damage to its last commit by going back one, and this shows it.
const GENERATION: TableDefinition<(), u64> = TableDefinition::new("MUSTER_LOG");
/// Every record is in memory already, so the cache only has to hold the pages that writes pass through.
const CACHE_BYTES: usize = 4 << 20;

pub struct Embedded {
    /// `None` after an error: redb refuses all work until it is opened again.
    database: Option<Database>,
    path: PathBuf,
    log: Log,
    _directory: DataDir,
}

impl Embedded {
    pub fn open(directory: &Path) -> anyhow::Result<Self> {
        ensure!(
            !["kv/CURRENT", "tables/CURRENT", "CURRENT"].iter().any(|marker| directory.join(marker).exists()),
            "it holds stock Ray's RocksDB data, which Muster cannot read; use an empty directory, or stock's GCS"
        );
        let lock = DataDir::lock(directory)?;
        let path = directory.join(DATABASE);
        if !path.try_exists()? {
            create(directory)?;
        }
        let both = verified(&path).and_then(|(database, next)| Ok((database, Log::open(&directory.join(LOG), next)?)));
        let (database, log) = both.map_err(|error| {
            anyhow!("it is damaged or unreadable ({error:#}); restore a backup with `muster store import`")
        })?;
        Ok(Self { database: Some(database), path, log, _directory: lock })
    }

    fn with_database<T>(&mut self, work: impl FnOnce(&Database) -> anyhow::Result<T>) -> anyhow::Result<T> {
        let database = self.database.take().map_or_else(|| open(&self.path), Ok)?;
        let result = work(&database)?;
        self.database = Some(database);
        Ok(result)
    }
}

/// The database last and by rename, so that once it exists, a missing or empty file is lost data.
fn create(directory: &Path) -> anyhow::Result<()> {
    let draft = directory.join(DATABASE).with_added_extension("new");
    let names = File::open(directory)?;
    files::write_private_once(&directory.join(LOG), &Log::blank())?;
    names.sync_all()?;
    drop(Database::builder().create_file(files::create_private(&draft)?)?);
    fs::rename(draft, directory.join(DATABASE))?;
    Ok(names.sync_all()?)
}

fn open(path: &Path) -> anyhow::Result<Database> {
    Ok(Database::builder().set_cache_size(CACHE_BYTES).open(path)?)
}

/// Checks every page's checksum, and reads [`GENERATION`]. On some damage redb panics, so it gets a thread of its own.
fn verified(path: &Path) -> anyhow::Result<(Database, u64)> {
    let path = path.to_owned();
    let check = std::thread::Builder::new().name(GUARDED_THREAD.into()).spawn(move || {
        let mut database = open(&path)?;
        database.check_integrity()?;
        let generation = match database.begin_read()?.open_table(GENERATION) {
            Err(TableError::TableDoesNotExist(_)) => 0,
            table => table?.get(())?.context("the log's generation is missing")?.value(),
        };
        Ok((database, generation))
    })?;
    check.join().map_err(|_| anyhow!("its structure is broken"))?
}

fn definition(name: &str) -> TableDefinition<'_, &'static [u8], &'static [u8]> {
    TableDefinition::new(name)
}

impl Backend for Embedded {
    fn load(&mut self) -> anyhow::Result<Contents> {
        let mut contents = self.with_database(|database| {
            let transaction = database.begin_read()?;
            let mut contents = Contents::default();
            for handle in transaction.list_tables()?.filter(|handle| handle.name() != GENERATION.name()) {
                let rows = contents.0.entry(handle.name().to_owned()).or_default();
                for row in transaction.open_table(definition(handle.name()))?.iter()? {
                    let (key, value) = row?;
                    rows.insert(Bytes::copy_from_slice(key.value()), Bytes::copy_from_slice(value.value()));
                }
            }
            Ok(contents)
        })?;
        self.log.writes()?.into_iter().for_each(|write| contents.apply(write));
        Ok(contents)
    }

    /// The lock on the directory has done it.
    fn claim(&mut self) -> anyhow::Result<()> {
        Ok(())
    }

    fn commit(&mut self, writes: &[Write]) -> anyhow::Result<()> {
        if writes.is_empty() || self.log.append(writes)? {
            return Ok(());
        }
        let logged = self.log.writes()?;
        let next = self.log.generation() + 1;
        // Only the last write to each row, and in order, which is the least work for a tree.
        let rows = logged.iter().chain(writes).map(|write| ((&*write.table, &write.key), &write.value));
        let rows = Vec::from_iter(rows.collect::<BTreeMap<_, _>>());
        self.with_database(|database| {
            let transaction = database.begin_write()?;
            for rows in rows.chunk_by(|((a, _), _), ((b, _), _)| a == b) {
                let ((name, _), _) = rows[0];
                let mut table = transaction.open_table(definition(name))?;
                for ((_, key), value) in rows {
                    match value {
                        Some(value) => table.insert(&key[..], &value[..])?,
                        None => table.remove(&key[..])?,
                    };
                }
            }
            transaction.open_table(GENERATION)?.insert((), next)?;
            Ok(transaction.commit()?)
        })?;
        self.log.empty()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::store::{KV, RUNS};

    #[test]
    fn every_write_reads_back_wherever_it_rests() {
        let directory = tempfile::tempdir().unwrap();
        let mut random = fastrand::Rng::with_seed(1);
        let mut expected = Contents::default();
        for round in 0..20 {
            let mut store = Embedded::open(directory.path()).unwrap();
            assert!(store.load().unwrap().into_writes().eq(expected.clone().into_writes()), "round {round}");
            for _ in 0..8 {
                let writes = [KV, RUNS, KV].map(|table| match (vec![random.u8(..6)], random.u8(..4)) {
                    (key, 0) => Write::delete(table, key),
                    (key, _) => Write::put(table, key, vec![round; random.usize(..50_000)]),
                });
                store.commit(&writes).unwrap();
                writes.into_iter().for_each(|write| expected.apply(write));
            }
        }
        assert!(Embedded::open(directory.path()).unwrap().log.generation() > 3);
        fs::remove_file(directory.path().join(LOG)).unwrap();
        assert!(Embedded::open(directory.path()).is_err());
    }
}
