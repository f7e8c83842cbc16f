//! The default store, in the data directory: a [`Database`], a [`WriteAheadLog`] of what it has yet to take, and a
//! [`Keyring`] for the secrets in both.

mod database;
mod keyring;
mod log;
mod syncs;

use std::fs::File;
use std::io::{self, ErrorKind};
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, ensure};
use muster_common::files::{self, DataDir};
use rustix::io::Errno;

use self::database::Database;
use self::keyring::Keyring;
use self::log::WriteAheadLog;
use self::syncs::{Syncs, Zeros, copy_in_place};
use super::cold::ColdBase;
use super::{Backend, Contents, Format, Receipt, Snapshot, Write, is_cold, upgrade};

const DATABASE: &str = "store.redb";
const LOG: &str = "store.log";
const KEYS: &str = "store.keys";
const WORTH_SHRINKING: u64 = 16 << 20;
const COPYING_FAILED: &str = "a sync has failed, and the files cannot be written anew yet";

/// The files are there, and do not read as a store. What to do depends on whether there are other copies.
#[derive(Debug, thiserror::Error)]
#[error("it is damaged or unreadable ({0:#})")]
pub struct Damaged(anyhow::Error);

/// The context of a failure to open that says nothing of the files.
#[derive(Debug, thiserror::Error)]
#[error("its disk is full or failing")]
struct DiskFault;

pub struct Embedded {
    database: Database,
    log: WriteAheadLog,
    keyring: Keyring,
    syncs: Syncs,
    /// One has failed part way. The database may already name the next log, so nothing more may go in this one.
    is_checkpoint_unfinished: bool,
    /// Its lock makes this process the only writer.
    directory: DataDir,
}

impl Damaged {
    /// Adds `advice` to an error of this kind.
    pub fn advise(error: anyhow::Error, advice: &str) -> anyhow::Error {
        if error.is::<Self>() { anyhow::anyhow!("{error}; {advice}") } else { error }
    }
}

impl Embedded {
    /// Also returns what it holds outside the cold tables, in whichever format that is.
    pub fn open(directory: &Path) -> anyhow::Result<(Self, Contents)> {
        ensure!(
            !["kv/CURRENT", "tables/CURRENT", "CURRENT"].iter().any(|marker| directory.join(marker).exists()),
            "it holds stock Ray's RocksDB data, which Muster cannot read; use an empty directory, or stock's GCS"
        );
        let syncs = Syncs::of(directory);
        let is_disks_fault = |error: &anyhow::Error| syncs.have_failed() || error.chain().any(is_out_of_space);
        let lock = DataDir::lock(directory)?;
        let opened = Self::prepare_files(directory, &syncs).and_then(|()| {
            Self::read(lock, syncs.clone())
                .map_err(|error| if is_disks_fault(&error) { error } else { Damaged(error).into() })
        });
        opened.map_err(|error| if is_disks_fault(&error) { error.context(DiskFault) } else { error })
    }

    fn prepare_files(directory: &Path, syncs: &Syncs) -> anyhow::Result<()> {
        if !directory.join(DATABASE).try_exists()? {
            // The database comes last, so that once it exists, a missing or empty file is lost data.
            files::write_private_once(&directory.join(LOG), &WriteAheadLog::blank())?;
            File::open(directory)?.sync_all()?;
            Database::create(&directory.join(DATABASE), &[], 0, syncs)?;
        }
        if syncs.have_failed() {
            let files = [(DATABASE, Zeros::LeftAsHoles), (LOG, Zeros::Written), (KEYS, Zeros::Written)];
            for (file, zeros) in files.into_iter().filter(|(file, _)| directory.join(file).exists()) {
                copy_in_place(&directory.join(file), zeros).context(COPYING_FAILED)?;
            }
            syncs.on_files_copied();
        }
        Ok(())
    }

    fn read(directory: DataDir, syncs: Syncs) -> anyhow::Result<(Self, Contents)> {
        let mut database = Database::open(&directory.path.join(DATABASE), &syncs)?;
        let view = database.view()?;
        let log = WriteAheadLog::open(&directory.path.join(LOG), view.generation()?, &syncs)?;
        let logged = log.writes()?;
        let has_logged_cold_rows = logged.iter().any(|write| is_cold(&write.table));
        let mut contents = view.read(logged, |table| !is_cold(table))?;
        let keyring = Keyring::open(&directory.path.join(KEYS), &mut contents, &syncs)?;
        let mut store = Self { database, log, keyring, syncs, is_checkpoint_unfinished: false, directory };
        if has_logged_cold_rows {
            // Readers of the cold tables do not look in the log.
            store.catch_up()?;
        }
        if store.shrink_if_mostly_free().is_err() {
            // Without room to move its pages it stays as it is, and must be opened again for its readers.
            store.mend()?;
            store.database.view()?;
        }
        Ok((store, contents))
    }

    /// Brings the store, and its `contents`, to a format that a GCS can serve from.
    pub fn make_usable(&mut self, contents: &mut Contents, backups: &Path) -> anyhow::Result<()> {
        // Format 1 left secrets in clear all over the files, so they are written anew. It has no cold tables.
        let must_rewrite = Format::of(contents)? == Some(Format::V1);
        upgrade::at_opening(contents, backups, |writes, contents| {
            if must_rewrite { self.replace(contents.clone()) } else { self.commit(&writes).map(drop) }
        })
    }

    /// Makes the store hold exactly `contents`, all or none.
    pub fn replace(&mut self, contents: Contents) -> anyhow::Result<()> {
        self.mend()?;
        let everything = Vec::from_iter(contents.into_writes());
        let encrypted = self.keyring.encrypt(&everything)?;
        let generation = self.log.generation() + 1;
        self.database = Database::create(&self.directory.path.join(DATABASE), &encrypted, generation, &self.syncs)?;
        self.log = WriteAheadLog::open(&self.directory.path.join(LOG), generation, &self.syncs)?;
        self.is_checkpoint_unfinished = false;
        self.keyring.on_all_deleted();
        self.keyring.on_stored(&everything)
    }

    /// Lets its [`ColdBase`] have every write.
    pub fn catch_up(&mut self) -> anyhow::Result<()> {
        self.mend()?;
        self.checkpoint(Vec::new())
    }

    /// Gives the room of deleted rows back to the file system. That takes a little room itself.
    pub fn shrink(&mut self) -> anyhow::Result<()> {
        self.catch_up()?;
        self.database.shrink()
    }

    fn shrink_if_mostly_free(&mut self) -> anyhow::Result<()> {
        let bytes_on_disk = self.database.bytes_on_disk()?;
        if bytes_on_disk < WORTH_SHRINKING {
            return Ok(());
        }
        self.catch_up()?;
        if self.database.bytes_in_use()? < bytes_on_disk / 4 { self.database.shrink() } else { Ok(()) }
    }

    /// Moves all that the log holds, and then `writes`, to the database.
    fn checkpoint(&mut self, writes: Vec<Write>) -> anyhow::Result<()> {
        let mut all = self.log.writes()?;
        all.extend(writes);
        self.is_checkpoint_unfinished = true;
        self.database.write(&all, self.log.generation() + 1)?;
        self.log.empty()?;
        self.is_checkpoint_unfinished = false;
        Ok(())
    }

    /// Must come before any use of the files. See [`syncs`].
    fn mend(&mut self) -> anyhow::Result<()> {
        if self.syncs.have_failed() {
            self.copy_files().context(COPYING_FAILED)?;
            self.syncs.on_files_copied();
        }
        Ok(())
    }

    fn copy_files(&mut self) -> anyhow::Result<()> {
        let [database, log, keys] = [DATABASE, LOG, KEYS].map(|file| self.directory.path.join(file));
        // The small ones first, which find out cheaply whether the disk still fails.
        self.keyring.rewrite(&keys)?;
        copy_in_place(&log, Zeros::Written)?;
        self.log.reopen(&log)?;
        self.database.close();
        Ok(copy_in_place(&database, Zeros::LeftAsHoles)?)
    }
}

/// Whether it may pass when the disk has room, or works, again.
pub fn is_disk_fault(error: &anyhow::Error) -> bool {
    let is_failing = |cause: &io::Error| Errno::from_io_error(cause) == Some(Errno::IO);
    error.is::<DiskFault>() || error.chain().any(|it| is_out_of_space(it) || it.downcast_ref().is_some_and(is_failing))
}

fn is_out_of_space(error: &(dyn std::error::Error + 'static)) -> bool {
    let cause = database::io_cause(error).or_else(|| error.downcast_ref::<io::Error>());
    cause.is_some_and(|cause| matches!(cause.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded))
}

impl Backend for Embedded {
    fn commit(&mut self, writes: &[Write]) -> anyhow::Result<Receipt> {
        self.mend()?;
        if writes.is_empty() {
            self.keyring.sync()?;
            return Ok(Receipt::default());
        }
        let encrypted = self.keyring.encrypt(writes)?;
        let was_logged = !self.is_checkpoint_unfinished && self.log.append(&encrypted)?;
        if !was_logged {
            self.checkpoint(encrypted)?;
        }
        self.keyring.on_stored(writes)?;
        if !was_logged {
            // A store that is never idle gets no empty batch.
            self.keyring.sync()?;
        }
        Ok(Receipt { has_caught_up: !was_logged, ..Receipt::default() })
    }

    fn cold_base(&self) -> Option<Arc<dyn ColdBase>> {
        Some(self.database.cold_base())
    }

    fn snapshot(&mut self) -> anyhow::Result<Snapshot> {
        self.mend()?;
        let (rows, keys) = (self.database.view()?.snapshot(self.log.writes()?)?, self.keyring.keys());
        Ok(Box::new(rows.map(move |row| keys.decrypt_row(row?))))
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use bytes::Bytes;

    use super::*;
    use crate::store::cold::{Cold, Direction};
    use crate::store::{KV, RUN_ENV, RUNS, Table};

    #[test]
    fn cold_rows_are_read_in_order_from_the_database_and_the_log_together() {
        const TABLE: Table = "MUSTER_HISTORY_TEST";
        let directory = tempfile::tempdir().unwrap();
        let mut random = fastrand::Rng::with_seed(1);
        let mut expected = Contents::default();
        for _ in 0..5 {
            let (mut store, loaded) = Embedded::open(directory.path()).unwrap();
            assert!(loaded.is_empty());
            let mut cold = Cold::on(store.cold_base());
            for _ in 0..40 {
                let write = match (vec![random.u8(..20)], random.u8(..3)) {
                    (key, 0) => Write::delete(TABLE, key),
                    (key, _) => Write::put(TABLE, key, vec![random.u8(..); random.usize(..100_000)]),
                };
                if store.commit(std::slice::from_ref(&write)).unwrap().has_caught_up {
                    cold.on_base_caught_up();
                }
                cold.apply(std::slice::from_ref(&write));
                expected.apply(write);

                let from = Bytes::from(vec![random.u8(..20)]);
                let rows = Vec::from_iter(expected.clone().take(TABLE).split_off(&from));
                let scan = |direction| cold.scan(TABLE, from.clone().., direction).unwrap().map(Result::unwrap);
                assert!(
                    scan(Direction::Ascending).eq(rows.clone())
                        && scan(Direction::Descending).eq(rows.into_iter().rev())
                );
            }
        }
    }

    #[test]
    fn every_write_reads_back_wherever_it_rests() {
        let directory = tempfile::tempdir().unwrap();
        let mut random = fastrand::Rng::with_seed(1);
        let mut expected = Contents::default();
        for round in 0..20 {
            let (mut store, contents) = Embedded::open(directory.path()).unwrap();
            assert!(contents.into_writes().eq(expected.clone().into_writes()), "round {round}");
            let (snapshot, before) = (store.snapshot().unwrap(), expected.clone());
            for _ in 0..8 {
                let writes =
                    [KV, RUNS, RUN_ENV, KV, RUN_ENV].map(|table| match (vec![random.u8(..6)], random.u8(..4)) {
                        (key, 0) => Write::delete(table, key),
                        (key, _) => Write::put(table, key, vec![round; random.usize(..30_000)]),
                    });
                store.commit(&writes).unwrap();
                writes.into_iter().for_each(|write| expected.apply(write));
            }
            let mut rows = Vec::from_iter(snapshot.map(Result::unwrap));
            rows.sort_by_key(|row| (row.table.clone(), row.key.clone()));
            assert!(rows.into_iter().eq(before.into_writes()), "the snapshot of round {round}");
        }
        assert!(Embedded::open(directory.path()).unwrap().0.log.generation() > 3);
        for file in [KEYS, LOG] {
            let kept = fs::read(directory.path().join(file)).unwrap();
            fs::remove_file(directory.path().join(file)).unwrap();
            assert!(Embedded::open(directory.path()).is_err(), "without {file}");
            fs::write(directory.path().join(file), kept).unwrap();
        }
    }
}
