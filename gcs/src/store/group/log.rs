//! A member's Raft log, its vote and its identity. They are read from memory, and kept in an embedded store of their
//! own, so an append is one sync and damage is found as in any store.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::io;
use std::ops::RangeBounds;
use std::path::Path;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use anyhow::{Context, ensure};
use muster_common::{Time, time};
use muster_proto::store::{self as record, EntryId, LogEntry, MemberRecord};
use openraft::storage::{IOFlushed, LogState, RaftLogStorage};
use openraft::{EntryPayload, LogIdOptionExt, RaftLogReader};
use parking_lot::Mutex;
use prost::Message;
use tokio::sync::{oneshot, watch};

use super::health::{DISK_RETRY, DiskWatch};
use super::lease::SHORTEST_LEASE;
use super::types::*;
use crate::budget::MIB;
use crate::store::embedded::Embedded;
use crate::store::{Backend, Contents, META, RUN_ENV, Table, Write};

const ENTRIES: Table = "MUSTER_ENTRY";
const VOTE_KEY: &str = "vote";
const PURGED_KEY: &str = "purged";
const IDENTITY_KEY: &str = "member";
const LEASE_KEY: &str = "lease_ms";

/// What is kept for a member that is catching up, from a snapshot or from entries.
pub const MAX_ENTRY_BYTES: usize = 1024 * MIB;
/// The most that one call to a follower carries.
const BYTES_PER_APPEND: usize = 4 * MIB;

#[derive(Clone)]
pub struct Log {
    held: Arc<Mutex<Held>>,
    /// A leader proposes, and so a follower is sent, only a few entries ahead of what is on disk.
    disk: mpsc::Sender<Job>,
    pub disk_watch: DiskWatch,
    vote_saving: watch::Sender<VoteSaving>,
}

#[derive(Clone, Copy)]
pub enum VoteSaving {
    UnderWay,
    Took(Duration),
}

struct Held {
    /// By index, with when each arrived.
    entries: BTreeMap<u64, (Entry, Time)>,
    bytes: usize,
    vote: Option<Vote>,
    purged: Option<LogId>,
    identity: Option<MemberRecord>,
    lease: Duration,
}

enum Job {
    Store { writes: Vec<Write>, on_stored: Box<dyn FnOnce() + Send> },
    Shrink,
}

impl Log {
    pub fn open(directory: &Path) -> anyhow::Result<Self> {
        let (store, mut contents) = Embedded::open(directory)?;
        let mut held = Held {
            entries: BTreeMap::new(),
            bytes: 0,
            vote: read::<record::Vote>(&contents, VOTE_KEY)?.map(vote_of),
            purged: read::<EntryId>(&contents, PURGED_KEY)?.map(id_of),
            identity: read(&contents, IDENTITY_KEY)?,
            lease: read(&contents, LEASE_KEY)?.map_or(SHORTEST_LEASE, Duration::from_millis),
        };
        for table in [ENTRIES, RUN_ENV] {
            for record in contents.take_records::<LogEntry>(table)? {
                held.insert(entry_of(record)?);
            }
        }
        let ends = held.entries.keys().next().zip(held.entries.keys().next_back());
        ensure!(ends.is_none_or(|(first, last)| last - first + 1 == held.entries.len() as u64), "its log has a gap");

        let (disk, jobs) = mpsc::channel();
        let (disk_watch, vote_saving) = (DiskWatch::default(), watch::Sender::new(VoteSaving::Took(Duration::ZERO)));
        let watch = disk_watch.clone();
        std::thread::Builder::new().name("raft-log".into()).spawn(move || keep_writing(store, &jobs, &watch))?;
        Ok(Self { held: Arc::new(Mutex::new(held)), disk, disk_watch, vote_saving })
    }

    pub fn identity(&self) -> Option<MemberRecord> {
        self.held.lock().identity.clone()
    }

    pub async fn save_identity(&self, identity: MemberRecord) -> io::Result<()> {
        self.store(vec![Write::put(META, IDENTITY_KEY, identity.encode_to_vec())]).await?;
        self.held.lock().identity = Some(identity);
        Ok(())
    }

    /// The length of the leader lease that this member last ran with.
    pub fn lease(&self) -> Duration {
        self.held.lock().lease
    }

    pub async fn save_lease(&self, lease: Duration) -> io::Result<()> {
        self.store(vec![Write::put(META, LEASE_KEY, time::millis(lease).encode_to_vec())]).await?;
        self.held.lock().lease = lease;
        Ok(())
    }

    /// The index up to which entries must go, for none to be older than `age` and the rest to fit in `bytes`.
    pub fn excess(&self, age: Duration, bytes: usize) -> Option<u64> {
        let held = self.held.lock();
        let mut left = held.bytes;
        let excess = held.entries.iter().take_while(|(_, (entry, arrived))| {
            let must_go = left > bytes || *arrived + age < Time::now();
            left -= size_of_entry(entry);
            must_go
        });
        excess.last().map(|(index, _)| *index)
    }

    /// Unlike Raft's metrics, this tells of a new vote before it is on disk.
    pub fn vote_saving(&self) -> watch::Receiver<VoteSaving> {
        self.vote_saving.subscribe()
    }

    /// The index that follows its last entry, purged or not.
    pub fn end(&self) -> u64 {
        self.held.lock().last().next_index()
    }

    /// Gives the room of purged entries back to the file system, in the background.
    pub fn shrink(&self) {
        let _ = self.disk.send(Job::Shrink);
    }

    pub fn bytes(&self) -> usize {
        self.held.lock().bytes
    }

    pub fn entries(&self, indexes: impl RangeBounds<u64>) -> Vec<Entry> {
        self.held.lock().entries.range(indexes).map(|(_, (entry, _))| entry.clone()).collect()
    }

    /// Jobs are stored in the order in which they are given.
    fn submit(&self, writes: Vec<Write>, on_stored: impl FnOnce() + Send + 'static) -> io::Result<()> {
        self.disk.send(Job::Store { writes, on_stored: Box::new(on_stored) }).map_err(|_| has_stopped())
    }

    async fn store(&self, writes: Vec<Write>) -> io::Result<()> {
        let (report, outcome) = oneshot::channel();
        self.submit(writes, || _ = report.send(()))?;
        outcome.await.map_err(|_| has_stopped())
    }
}

fn read<M: Message + Default>(contents: &Contents, key: &str) -> anyhow::Result<Option<M>> {
    contents.get(META, key).cloned().map(M::decode).transpose().with_context(|| format!("its row `{key}` is damaged"))
}

fn has_stopped() -> io::Error {
    io::Error::other("the log's thread has stopped")
}

/// A failure is waited out, since a later job must not be stored without an earlier one.
fn keep_writing(mut store: Embedded, jobs: &mpsc::Receiver<Job>, watch: &DiskWatch) {
    while let Ok(first) = jobs.recv() {
        let (mut all_writes, mut waiting, mut must_shrink) = (Vec::new(), Vec::new(), false);
        for job in [first].into_iter().chain(jobs.try_iter()) {
            match job {
                Job::Store { writes, on_stored } => {
                    all_writes.extend(writes);
                    waiting.push(on_stored);
                }
                Job::Shrink => must_shrink = true,
            }
        }
        while watch.run(|| store.commit(&all_writes)).is_err() {
            std::thread::sleep(DISK_RETRY);
        }
        waiting.into_iter().for_each(|on_stored| on_stored());
        if must_shrink && let Err(error) = store.shrink() {
            tracing::debug!("the log keeps its size: {error:#}");
        }
    }
}

/// A secret is stored where it is encrypted, and is unreadable once deleted.
fn row_of(entry: &Entry) -> (Table, Vec<u8>) {
    let is_secret = matches!(&entry.payload, EntryPayload::Normal(piece) if piece.0.is_secret);
    (if is_secret { RUN_ENV } else { ENTRIES }, entry.log_id.index.to_be_bytes().to_vec())
}

impl Held {
    fn last(&self) -> Option<LogId> {
        self.entries.values().next_back().map(|(entry, _)| entry.log_id).or(self.purged)
    }

    fn insert(&mut self, entry: Entry) {
        self.bytes += size_of_entry(&entry);
        if let Some((replaced, _)) = self.entries.insert(entry.log_id.index, (entry, Time::now())) {
            self.bytes -= size_of_entry(&replaced);
        }
    }

    /// Returns the writes that do the same on disk.
    fn remove(&mut self, indexes: impl RangeBounds<u64>) -> Vec<Write> {
        let deletion = |(_, (entry, _)): (u64, (Entry, Time))| {
            self.bytes -= size_of_entry(&entry);
            let (table, key) = row_of(&entry);
            Write::delete(table, key)
        };
        self.entries.extract_if(indexes, |_, _| true).map(deletion).collect()
    }
}

impl RaftLogReader<Types> for Log {
    async fn try_get_log_entries<R>(&mut self, indexes: R) -> io::Result<Vec<Entry>>
    where
        R: RangeBounds<u64> + Clone + Debug + Send,
    {
        Ok(self.entries(indexes))
    }

    async fn limited_get_log_entries(&mut self, start: u64, end: u64) -> io::Result<Vec<Entry>> {
        let (mut entries, mut bytes) = (self.entries(start..end), 0);
        entries.retain(|entry| {
            let fits = bytes < BYTES_PER_APPEND;
            bytes += size_of_entry(entry);
            fits
        });
        Ok(entries)
    }

    async fn read_vote(&mut self) -> io::Result<Option<Vote>> {
        Ok(self.held.lock().vote)
    }
}

impl RaftLogStorage<Types> for Log {
    type LogReader = Self;

    async fn get_log_state(&mut self) -> io::Result<LogState<Types>> {
        let held = self.held.lock();
        Ok(LogState { last_purged_log_id: held.purged, last_log_id: held.last() })
    }

    async fn get_log_reader(&mut self) -> Self {
        self.clone()
    }

    async fn save_vote(&mut self, vote: &Vote) -> io::Result<()> {
        let began = Time::now();
        self.vote_saving.send_replace(VoteSaving::UnderWay);
        self.store(vec![Write::put(META, VOTE_KEY, vote_record(vote).encode_to_vec())]).await?;
        self.vote_saving.send_replace(VoteSaving::Took(Time::now() - began));
        self.held.lock().vote = Some(*vote);
        Ok(())
    }

    async fn append<I>(&mut self, entries: I, flushed: IOFlushed<Types>) -> io::Result<()>
    where
        I: IntoIterator<Item = Entry> + Send,
    {
        let mut writes = Vec::new();
        for entry in entries {
            let (table, key) = row_of(&entry);
            writes.push(Write::put(table, key, entry_record(&entry).encode_to_vec()));
            self.held.lock().insert(entry);
        }
        self.submit(writes, || flushed.io_completed(Ok(())))
    }

    async fn truncate_after(&mut self, last: Option<LogId>) -> io::Result<()> {
        let deletions = self.held.lock().remove(last.next_index()..);
        self.store(deletions).await
    }

    /// Does not wait for the disk, which would hold up heartbeats. After a crash the entries are just purged again.
    async fn purge(&mut self, last: LogId) -> io::Result<()> {
        let mut held = self.held.lock();
        held.purged = Some(last);
        let mut writes = held.remove(..=last.index);
        writes.push(Write::put(META, PURGED_KEY, id_record(last).encode_to_vec()));
        self.submit(writes, || ())
    }
}
