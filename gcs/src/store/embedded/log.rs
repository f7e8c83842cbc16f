//! The embedded store's newest batches, in a file of fixed size: a commit is one write and one sync, with no tree to
//! update and no file to grow. docs/development/store-layout.md gives the layout.
//!
//! A batch that a power cut tore must be dropped, and one that was damaged later must not be. The header tells them
//! apart: it says where the acknowledged batches end. It is written after each sync, so it may lag but never leads.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;

use anyhow::{Context, ensure};
use bytes::{Buf, BufMut, Bytes};
use prost::Message;
use ring::digest::{self, SHA256};

use super::syncs::Syncs;
use crate::store::Write;

/// About ten thousand small writes, which bounds the pause when they move to the database.
const SIZE: usize = 1 << 20;
/// The header has a page to itself.
const START: usize = 4096;
const HEADER: usize = 16;
const CHECKSUM: usize = 8;

pub struct WriteAheadLog {
    file: File,
    syncs: Syncs,
    /// How many times it has been emptied. Checksums cover this, so batches from before read as no batch.
    generation: u64,
    end: usize,
}

impl WriteAheadLog {
    /// The contents of a new file.
    pub fn blank() -> Vec<u8> {
        let mut file = header(0, START);
        file.resize(SIZE, 0);
        file
    }

    /// `generation` is the one that follows what the database holds.
    pub fn open(path: &Path, generation: u64, syncs: &Syncs) -> anyhow::Result<Self> {
        let mut log = Self { file: open_file(path)?, syncs: syncs.clone(), generation, end: START };
        let file = log.read()?;
        let found = (&file[..]).get_u64_le();
        let acknowledged = (&file[8..]).get_u64_le() as usize;
        ensure!(file.starts_with(&header(found, acknowledged)), "the log's header is broken");
        ensure!(found <= generation, "the database lacks its last commit");
        if found == generation {
            log.end += batches(file, generation).map(|batch| record_size(batch.len())).sum::<usize>();
            ensure!(log.end >= acknowledged, "an acknowledged write fails its checksum");
        } else {
            // The database has taken all of it. If that was an upgrade, what is here may be secrets in clear.
            log.file.write_all_at(&vec![0; SIZE - START], START as u64)?;
        }
        // The last batch may be one that the previous GCS wrote and did not live to sync.
        log.sync()?;
        log.file.write_all_at(&header(generation, log.end), 0)?;
        Ok(log)
    }

    /// Goes on in a copy of its file.
    pub fn reopen(&mut self, path: &Path) -> io::Result<()> {
        self.file = open_file(path)?;
        Ok(())
    }

    pub fn generation(&self) -> u64 {
        self.generation
    }

    /// Everything that it holds, oldest first.
    pub fn writes(&self) -> anyhow::Result<Vec<Write>> {
        let mut writes = Vec::new();
        let mut end = START;
        for batch in batches(self.read()?.slice(..self.end), self.generation) {
            end += record_size(batch.len());
            writes.extend(Write::decode_batch(batch)?);
        }
        ensure!(end == self.end, "the log was damaged after it was written");
        Ok(writes)
    }

    /// Returns false, and does nothing, if there is no room.
    pub fn append(&mut self, writes: &[Write]) -> anyhow::Result<bool> {
        let batch = Write::batch_of(writes);
        let length = batch.encoded_len();
        let mut record = Vec::new();
        let end = self.end + record_size(length);
        if end > SIZE {
            return Ok(false);
        }
        record.put_u32_le(length as u32);
        batch.encode(&mut record)?;
        record.extend(checksum(self.generation, &record[4..]));
        self.file.write_all_at(&record, self.end as u64)?;
        self.sync()?;
        self.file.write_all_at(&header(self.generation, end), 0)?;
        self.end = end;
        Ok(true)
    }

    /// For when the database holds all of it. Synced, so that no batch is ever found under an older header.
    pub fn empty(&mut self) -> anyhow::Result<()> {
        self.file.write_all_at(&header(self.generation + 1, START), 0)?;
        self.sync()?;
        self.generation += 1;
        self.end = START;
        Ok(())
    }

    fn sync(&self) -> io::Result<()> {
        self.syncs.note(self.file.sync_data())
    }

    fn read(&self) -> anyhow::Result<Bytes> {
        let mut file = vec![0; SIZE];
        self.file.read_exact_at(&mut file, 0).context("cannot read all of the log")?;
        Ok(file.into())
    }
}

fn open_file(path: &Path) -> io::Result<File> {
    File::options().read(true).write(true).open(path)
}

fn header(generation: u64, acknowledged: usize) -> Vec<u8> {
    let mut header = [generation, acknowledged as u64].map(u64::to_le_bytes).concat();
    header.extend(checksum(generation, &header[..HEADER]));
    header
}

/// A batch, between its length and its checksum.
fn record_size(batch: usize) -> usize {
    size_of::<u32>() + batch + CHECKSUM
}

/// Up to the first that is not whole.
fn batches(file: Bytes, generation: u64) -> impl Iterator<Item = Bytes> {
    let mut rest = file.slice(START..);
    std::iter::from_fn(move || {
        let length = rest.try_get_u32_le().ok()? as usize;
        if length + CHECKSUM > rest.len() {
            return None;
        }
        let batch = rest.split_to(length);
        (rest.split_to(CHECKSUM) == checksum(generation, &batch)[..]).then_some(batch)
    })
}

fn checksum(generation: u64, bytes: &[u8]) -> [u8; CHECKSUM] {
    let mut digest = digest::Context::new(&SHA256);
    digest.update(&generation.to_le_bytes());
    digest.update(bytes);
    let digest = digest.finish();
    std::array::from_fn(|index| digest.as_ref()[index])
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;
    use crate::store::KV;

    #[test]
    fn a_torn_batch_is_dropped_and_a_damaged_one_is_refused() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let reopened = |contents: &[u8], generation| {
            fs::write(&file, contents).unwrap();
            WriteAheadLog::open(file.path(), generation, &Syncs::of(Path::new("unused")))
        };
        let writes = [Write::put(KV, "first", ""), Write::delete(KV, "second")];
        let mut log = reopened(&WriteAheadLog::blank(), 0).unwrap();
        assert!(log.append(&writes[..1]).unwrap());
        let before = fs::read(&file).unwrap();
        let first_end = log.end;
        assert!(log.append(&writes[1..]).unwrap());
        assert!(!log.append(&[Write::put(KV, "large", vec![0; SIZE])]).unwrap());
        let after = fs::read(&file).unwrap();

        for at in (0..HEADER + CHECKSUM).chain(START..log.end) {
            let mut flipped = after.clone();
            flipped[at] ^= 1;
            assert!(reopened(&flipped, 0).is_err(), "a flipped bit in byte {at}");
        }
        for at in first_end..=log.end {
            let torn = [&before[..START], &after[START..at], &before[at..]].concat();
            let whole = if at == log.end { 2 } else { 1 };
            assert_eq!(reopened(&torn, 0).unwrap().writes().unwrap(), writes[..whole], "a power cut at byte {at}");
        }
        assert_eq!(reopened(&after, 1).unwrap().writes().unwrap(), [], "the database took it, and then came a crash");
        let emptied = fs::read(&file).unwrap();
        assert_eq!(reopened(&emptied, 1).unwrap().writes().unwrap(), []);
        assert!(reopened(&emptied, 0).is_err(), "the database went back a commit");
    }
}
