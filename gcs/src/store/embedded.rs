//! The default store: one redb file in the data directory.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, anyhow, ensure};
use bytes::Bytes;
use muster_common::files::{self, DataDir};
use muster_common::process::GUARDED_THREAD;
use redb::{Database, ReadableDatabase, ReadableTable, TableDefinition, TableHandle};

use super::{Backend, Contents, Write};

const FILE: &str = "store.redb";
/// Every record is in memory already, so the cache only has to hold the pages that writes pass through.
const CACHE_BYTES: usize = 4 << 20;

pub struct Embedded {
    /// `None` after an error: redb refuses all work until it is opened again.
    database: Option<Database>,
    path: PathBuf,
    _directory: DataDir,
}

impl Embedded {
    pub fn open(directory: &Path) -> anyhow::Result<Self> {
        ensure!(
            !["kv/CURRENT", "tables/CURRENT", "CURRENT"].iter().any(|marker| directory.join(marker).exists()),
            "it holds stock Ray's RocksDB data, which Muster cannot read; use an empty directory, or stock's GCS"
        );
        let (lock, path) = (DataDir::lock(directory)?, directory.join(FILE));
        if !path.try_exists()? {
            create(&path)?;
        }
        let database = verified(&path).map_err(|error| {
            anyhow!("{FILE} is damaged or unreadable ({error:#}); restore a backup with `muster store import`")
        })?;
        Ok(Self { database: Some(database), path, _directory: lock })
    }

    fn with_database<T>(&mut self, work: impl FnOnce(&Database) -> anyhow::Result<T>) -> anyhow::Result<T> {
        let database = self.database.take().map_or_else(|| open(&self.path), Ok)?;
        let result = work(&database)?;
        self.database = Some(database);
        Ok(result)
    }
}

/// By rename, so that a file under the real name is never merely unfinished: if it is empty, it lost its data.
fn create(path: &Path) -> anyhow::Result<()> {
    let draft = path.with_added_extension("new");
    drop(Database::builder().create_file(files::create_private(&draft)?)?);
    fs::rename(draft, path)?;
    Ok(File::open(path.parent().context("the store has no directory")?)?.sync_all()?)
}

fn open(path: &Path) -> anyhow::Result<Database> {
    Ok(Database::builder().set_cache_size(CACHE_BYTES).open(path)?)
}

/// Checks every page's checksum. On some damage redb panics, so it gets a thread of its own.
fn verified(path: &Path) -> anyhow::Result<Database> {
    let path = path.to_owned();
    let check = std::thread::Builder::new().name(GUARDED_THREAD.into()).spawn(move || {
        let mut database = open(&path)?;
        database.check_integrity()?;
        Ok(database)
    })?;
    check.join().map_err(|_| anyhow!("its structure is broken"))?
}

fn definition(name: &str) -> TableDefinition<'_, &'static [u8], &'static [u8]> {
    TableDefinition::new(name)
}

impl Backend for Embedded {
    fn load(&mut self) -> anyhow::Result<Contents> {
        self.with_database(|database| {
            let (transaction, mut contents) = (database.begin_read()?, Contents::default());
            for handle in transaction.list_tables()? {
                let rows = contents.0.entry(handle.name().to_owned()).or_default();
                for row in transaction.open_table(definition(handle.name()))?.iter()? {
                    let (key, value) = row?;
                    rows.insert(Bytes::copy_from_slice(key.value()), Bytes::copy_from_slice(value.value()));
                }
            }
            Ok(contents)
        })
    }

    /// The lock on the directory has done it.
    fn claim(&mut self) -> anyhow::Result<()> {
        Ok(())
    }

    fn commit(&mut self, writes: &[Write]) -> anyhow::Result<()> {
        if writes.is_empty() {
            return Ok(());
        }
        self.with_database(|database| {
            let transaction = database.begin_write()?;
            for run in writes.chunk_by(|a, b| a.table == b.table) {
                let mut table = transaction.open_table(definition(&run[0].table))?;
                for Write { key, value, .. } in run {
                    match value {
                        Some(value) => table.insert(&**key, &**value)?,
                        None => table.remove(&**key)?,
                    };
                }
            }
            Ok(transaction.commit()?)
        })
    }
}
