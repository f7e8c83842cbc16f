//! The embedded store's redb database: the tables, and the generation of the log that follows them.

use std::collections::{BTreeMap, HashSet};
use std::error::Error;
use std::fs::{self, File};
use std::io;
use std::ops::Bound::Unbounded;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, anyhow, ensure};
use arc_swap::ArcSwapOption;
use bytes::Bytes;
use muster_common::files;
use muster_common::process::GUARDED_THREAD;
use redb::backends::FileBackend;
use redb::{
    CommitError, CompactionError, DatabaseError, ReadOnlyTable, ReadTransaction, ReadableDatabase, StorageBackend,
    StorageError, TableDefinition, TableError, TableHandle, TransactionError,
};

use super::syncs::Syncs;
use crate::store::cold::{ColdBase, Keys, Scanned};
use crate::store::{Contents, Snapshot, Table, Write};

/// The log's generation that comes next. redb answers damage to its last commit by going back one, and this shows it.
const GENERATION: TableDefinition<(), u64> = TableDefinition::new("MUSTER_LOG");
/// What is read often is in memory already, so the cache only has to hold the pages that writes pass through.
const CACHE_BYTES: usize = 4 << 20;

pub struct Database {
    redb: Arc<Handle>,
    path: PathBuf,
    syncs: Syncs,
}

/// Empty after an error: redb refuses all work until it is opened again.
type Handle = ArcSwapOption<redb::Database>;

/// The database as it was at one moment. Reading it holds up no commit.
pub struct View(ReadTransaction);

impl Database {
    /// Puts a new file that holds only `writes` at `path`. That is one rename, so a crash leaves the old or the new.
    pub fn create(path: &Path, writes: &[Write], generation: u64, syncs: &Syncs) -> anyhow::Result<Self> {
        let draft = path.with_added_extension("new");
        let redb = redb_on(files::create_private(&draft)?, syncs)?;
        let mut database =
            Self { redb: Handle::from_pointee(redb).into(), path: path.to_owned(), syncs: syncs.clone() };
        database.write(writes, generation).inspect_err(|_| _ = fs::remove_file(&draft))?;
        fs::rename(draft, path)?;
        File::open(path.with_file_name("."))?.sync_all()?;
        Ok(database)
    }

    /// Checks every page's checksum. On some damage redb panics, so that gets a thread of its own.
    pub fn open(path: &Path, syncs: &Syncs) -> anyhow::Result<Self> {
        let (path, syncs) = (path.to_owned(), syncs.clone());
        let check = std::thread::Builder::new().name(GUARDED_THREAD.into()).spawn(move || {
            let mut redb = open_redb(&path, &syncs)?;
            redb.check_integrity()?;
            Ok(Self { redb: Handle::from_pointee(redb).into(), path, syncs })
        })?;
        check.join().map_err(|_| anyhow!("its structure is broken"))?
    }

    /// Its next use opens whatever file is then at its path.
    pub fn close(&mut self) {
        self.redb.store(None);
    }

    pub fn bytes_on_disk(&self) -> io::Result<u64> {
        Ok(fs::metadata(&self.path)?.blocks() * 512)
    }

    /// By its rows, which fill a page at least by half. It reads every page.
    pub fn bytes_in_use(&mut self) -> anyhow::Result<u64> {
        let stats = self.with_redb(|redb| Ok(redb.begin_write()?.stats()?))?;
        Ok(stats.stored_bytes() + stats.metadata_bytes())
    }

    /// Gives its free pages back to the file system. It fails while it is being read, and readers fail meanwhile.
    pub fn shrink(&mut self) -> anyhow::Result<()> {
        let mut redb = self.redb.swap(None).context("the store is failing")?;
        let outcome =
            Arc::get_mut(&mut redb).map_or(Err(CompactionError::TransactionInProgress), |redb| redb.compact());
        let is_usable = matches!(outcome, Ok(_) | Err(CompactionError::TransactionInProgress));
        self.redb.store(is_usable.then_some(redb));
        Ok(outcome.map(drop)?)
    }

    pub fn view(&mut self) -> anyhow::Result<View> {
        self.with_redb(|redb| Ok(View(redb.begin_read()?)))
    }

    pub fn cold_base(&self) -> Arc<dyn ColdBase> {
        self.redb.clone()
    }

    /// One durable transaction, after which the log's `generation` follows.
    pub fn write(&mut self, writes: &[Write], generation: u64) -> anyhow::Result<()> {
        // Only the last write to each row, and in order, which is the least work for a tree.
        let mut tables = BTreeMap::<&str, BTreeMap<&Bytes, &Option<Bytes>>>::new();
        for Write { table, key, value } in writes {
            tables.entry(table).or_default().insert(key, value);
        }
        self.with_redb(|redb| {
            let transaction = redb.begin_write()?;
            for (name, rows) in tables {
                let mut table = transaction.open_table(definition(name))?;
                for (key, value) in rows {
                    match value {
                        Some(value) => table.insert(&key[..], &value[..])?,
                        None => table.remove(&key[..])?,
                    };
                }
            }
            transaction.open_table(GENERATION)?.insert((), generation)?;
            Ok(transaction.commit()?)
        })
    }

    fn with_redb<T>(&mut self, work: impl FnOnce(&redb::Database) -> anyhow::Result<T>) -> anyhow::Result<T> {
        let redb = self.redb.load_full().map_or_else(|| open_redb(&self.path, &self.syncs).map(Arc::new), Ok)?;
        let result = work(&redb);
        self.redb.store(result.is_ok().then_some(redb));
        result
    }
}

impl ColdBase for Handle {
    fn scan(&self, table: Table, keys: &Keys) -> anyhow::Result<Box<dyn DoubleEndedIterator<Item = Scanned>>> {
        let transaction = self.load_full().context("the store is failing")?.begin_read()?;
        let table = match transaction.open_table(definition(table)) {
            Err(TableError::TableDoesNotExist(_)) => return Ok(Box::new(std::iter::empty())),
            table => table?,
        };
        Ok(Box::new(rows_of(&table, keys)?))
    }
}

impl View {
    pub fn generation(&self) -> anyhow::Result<u64> {
        match self.0.open_table(GENERATION) {
            Err(TableError::TableDoesNotExist(_)) => Ok(0),
            table => Ok(table?.get(())?.context("the log's generation is missing")?.value()),
        }
    }

    /// The tables that are `wanted`, with the newer writes of the log applied.
    pub fn read(self, logged: Vec<Write>, wanted: fn(&str) -> bool) -> anyhow::Result<Contents> {
        let mut contents = Contents::default();
        for (table, rows) in self.tables(wanted)? {
            contents.0.insert(table, rows.collect::<anyhow::Result<_>>()?);
        }
        logged.into_iter().filter(|write| wanted(&write.table)).for_each(|write| contents.apply(write));
        Ok(contents)
    }

    /// Like [`View::read`] of every table, a row at a time.
    pub fn snapshot(self, logged: Vec<Write>) -> anyhow::Result<Snapshot> {
        let superseded = HashSet::<_>::from_iter(logged.iter().map(|write| (write.table.clone(), write.key.clone())));
        let stored = self.tables(|_| true)?.into_iter().flat_map(|(table, rows)| {
            rows.map(move |row| row.map(|(key, value)| Write { table: table.clone().into(), key, value: Some(value) }))
        });
        let is_superseded = move |row: &Write| superseded.contains(&(row.table.clone(), row.key.clone()));
        let stored = stored.filter(move |row| !row.as_ref().is_ok_and(&is_superseded));
        Ok(Box::new(stored.chain(Contents::from_iter(logged).into_writes().map(Ok))))
    }

    fn tables(&self, wanted: fn(&str) -> bool) -> anyhow::Result<Vec<(String, impl Iterator<Item = Scanned> + use<>)>> {
        let names = self.0.list_tables()?.map(|handle| handle.name().to_owned());
        let open = |name: String| {
            let rows = rows_of(&self.0.open_table(definition(&name))?, &(Unbounded, Unbounded))?;
            Ok((name, rows))
        };
        names.filter(|name| name != GENERATION.name() && wanted(name)).map(open).collect()
    }
}

fn rows_of(
    table: &ReadOnlyTable<&'static [u8], &'static [u8]>,
    (from, to): &Keys,
) -> anyhow::Result<impl DoubleEndedIterator<Item = Scanned> + use<>> {
    let rows = table.range::<&[u8]>((from.as_ref().map(|key| &key[..]), to.as_ref().map(|key| &key[..])))?;
    Ok(rows.map(|row| {
        let (key, value) = row?;
        Ok((Bytes::copy_from_slice(key.value()), Bytes::copy_from_slice(value.value())))
    }))
}

/// redb's errors name no source.
pub fn io_cause<'a>(error: &'a (dyn Error + 'static)) -> Option<&'a io::Error> {
    let storage = match (error.downcast_ref(), error.downcast_ref(), error.downcast_ref(), error.downcast_ref()) {
        (Some(DatabaseError::Storage(cause)), ..)
        | (_, Some(TransactionError::Storage(cause)), ..)
        | (.., Some(TableError::Storage(cause)), _)
        | (.., Some(CommitError::Storage(cause))) => cause,
        _ => error.downcast_ref()?,
    };
    if let StorageError::Io(cause) = storage { Some(cause) } else { None }
}

fn open_redb(path: &Path, syncs: &Syncs) -> anyhow::Result<redb::Database> {
    let file = File::options().read(true).write(true).open(path)?;
    // redb would start a new database in it.
    ensure!(file.metadata()?.len() > 0, "its database is an empty file");
    redb_on(file, syncs)
}

fn redb_on(file: File, syncs: &Syncs) -> anyhow::Result<redb::Database> {
    let file = WatchedFile { file: FileBackend::new(file)?, syncs: syncs.clone() };
    Ok(redb::Builder::new().set_cache_size(CACHE_BYTES).create_with_backend(file)?)
}

/// redb's errors do not say whether it was a sync that failed.
#[derive(Debug)]
struct WatchedFile {
    file: FileBackend,
    syncs: Syncs,
}

impl StorageBackend for WatchedFile {
    fn len(&self) -> io::Result<u64> {
        self.file.len()
    }

    fn read(&self, offset: u64, out: &mut [u8]) -> io::Result<()> {
        self.file.read(offset, out)
    }

    fn set_len(&self, length: u64) -> io::Result<()> {
        self.file.set_len(length)
    }

    fn sync_data(&self) -> io::Result<()> {
        self.syncs.note(self.file.sync_data())
    }

    fn write(&self, offset: u64, data: &[u8]) -> io::Result<()> {
        self.file.write(offset, data)
    }

    fn close(&self) -> io::Result<()> {
        self.file.close()
    }
}

fn definition(name: &str) -> TableDefinition<'_, &'static [u8], &'static [u8]> {
    TableDefinition::new(name)
}
