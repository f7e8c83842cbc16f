//! A member's copy of the cluster's tables: Raft's state machine.
//!
//! It is an ordinary embedded store, with one more table that says how much of the log it reflects. An entry is durable
//! in the log already, so applying it touches only memory, and the disk follows in the background. The stored position
//! is always between two batches.

use std::collections::BTreeMap;
use std::io;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, ensure};
use bytes::Bytes;
use futures_util::{Stream, TryStreamExt};
use muster_proto::store::{self as record, PositionRecord};
use openraft::storage::{EntryResponder, RaftStateMachine};
use openraft::type_config::alias::{SnapshotOf, StoredMembershipOf};
use openraft::{EntryPayload, RaftSnapshotBuilder};
use parking_lot::{Mutex, MutexGuard};
use prost::Message;

use super::health::{DISK_RETRY, DiskWatch};
use super::types::*;
use crate::budget::MIB;
use crate::store::cold::ColdBase;
use crate::store::embedded::Embedded;
use crate::store::{Backend, Contents, Format, GROUP, Snapshot, TOKENS, Table, Write, is_cold};

const ID_KEY: &str = "id";
const POSITION_KEY: &str = "position";
/// Past this, applying waits for the disk.
const MAX_UNFLUSHED_BYTES: usize = 64 * MIB;
/// A larger one, which may be millions of deletions, is applied off the thread that sends heartbeats.
const LARGE_BATCH_BYTES: u64 = MIB as u64 / 4;
const WRITES_PER_STEP: usize = 1024;

#[derive(Clone)]
pub struct MemberStore(Arc<Shared>);

struct Shared {
    /// Taken before `memory`.
    disk: Mutex<Disk>,
    memory: Mutex<Memory>,
    disk_watch: DiskWatch,
}

struct Disk {
    store: Embedded,
    position: Position,
}

/// Whose data it holds.
#[derive(Default, PartialEq)]
enum Origin {
    #[default]
    Nobody,
    /// A cluster that has had one GCS.
    LoneGcs,
    Group(String),
}

#[derive(Default)]
struct Memory {
    origin: Origin,
    /// `None` until it has founded a group or been sent a snapshot, unless it held data before.
    format: Option<Format>,
    applied: Position,
    /// The latest position at which no batch was partly applied.
    settled: Position,
    /// The pieces so far of a batch that has more.
    partial: Vec<u8>,
    unflushed: Vec<Write>,
    unflushed_bytes: usize,
    /// Every table but the cold ones, so that a new leader has nothing to read. It takes them with it.
    warm: Option<Contents>,
    have_tokens_changed: bool,
}

impl MemberStore {
    pub fn open(directory: &Path) -> anyhow::Result<Self> {
        let (mut store, mut contents) = Embedded::open(directory)?;
        // An empty one takes the format of its group.
        if !contents.is_empty() {
            store.make_usable(&mut contents, directory)?;
        }
        let memory = Memory::of(contents)?;
        let disk = Disk { store, position: memory.applied.clone() };
        Ok(Self(Arc::new(Shared {
            disk: Mutex::new(disk),
            memory: Mutex::new(memory),
            disk_watch: DiskWatch::default(),
        })))
    }

    pub fn group_id(&self) -> Option<String> {
        match &self.0.memory.lock().origin {
            Origin::Group(id) => Some(id.clone()),
            Origin::Nobody | Origin::LoneGcs => None,
        }
    }

    pub fn format(&self) -> Option<Format> {
        self.0.memory.lock().format
    }

    pub fn disk_watch(&self) -> &DiskWatch {
        &self.0.disk_watch
    }

    pub fn applied(&self) -> Position {
        self.0.memory.lock().applied.clone()
    }

    /// Whether it holds a cluster, and is in no group.
    pub fn has_own_data(&self) -> bool {
        self.0.memory.lock().origin == Origin::LoneGcs
    }

    /// Empty once the tables have been taken.
    pub fn table(&self, table: Table) -> BTreeMap<Bytes, Bytes> {
        self.0.memory.lock().warm.as_ref().map(|tables| tables.table(table)).unwrap_or_default()
    }

    /// `None` if they are as the last call found them, or the tables have been taken.
    pub fn take_changed_tokens(&self) -> Option<BTreeMap<Bytes, Bytes>> {
        let Memory { warm, have_tokens_changed, .. } = &mut *self.0.memory.lock();
        let tables = warm.as_ref()?;
        std::mem::take(have_tokens_changed).then(|| tables.table(TOKENS))
    }

    pub fn take_tables(&self) -> Contents {
        let memory = &mut *self.0.memory.lock();
        let mut tables = memory.warm.take().expect("a GCS leads at most once");
        memory.format.into_iter().for_each(|format| tables.apply(format.mark()));
        tables
    }

    /// Makes what it holds the first snapshot of a new group. `format` is for a store that has none.
    pub fn found(&self, group_id: String, members: GroupMembers, format: Format) -> anyhow::Result<()> {
        let format = self.format().unwrap_or(format);
        let first = Some(LogId { leader_id: LeaderId { term: 0, node_id: 0 }, index: 0 });
        let position =
            Position { last_log_id: first, last_membership: StoredMembershipOf::<Types>::new(first, members) };
        let mut disk = self.0.disk.lock();
        disk.store.commit(&[Write::put(GROUP, ID_KEY, group_id.clone()), position_row(&position), format.mark()])?;
        disk.position = position.clone();
        let memory = &mut *self.0.memory.lock();
        (memory.origin, memory.format) = (Origin::Group(group_id), Some(format));
        (memory.settled, memory.applied) = (position.clone(), position);
        Ok(())
    }

    /// Makes it a lone GCS's store, with `writes` and every whole batch of `entries`.
    pub fn leave_group(&self, entries: Vec<Entry>, writes: Vec<Write>) -> anyhow::Result<()> {
        let (mut disk, mut memory) = (self.0.disk.lock(), self.0.memory.lock());
        entries.into_iter().try_for_each(|entry| memory.apply(entry))?;
        let leaving = [ID_KEY, POSITION_KEY].map(|key| Write::delete(GROUP, key));
        disk.store.commit(&[&memory.unflushed, &writes, &leaving[..]].concat()).map(drop)
    }

    /// Stores every whole batch that has been applied, and returns where that leaves it. It blocks.
    pub fn flush(&self) -> anyhow::Result<Position> {
        self.flush_to(&mut self.0.disk.lock())
    }

    /// The cold tables, with every whole batch that has been applied. It blocks.
    pub fn caught_up_cold_base(&self) -> anyhow::Result<Option<Arc<dyn ColdBase>>> {
        let disk = &mut *self.0.disk.lock();
        self.flush_to(disk)?;
        self.0.disk_watch.run(|| disk.store.catch_up())?;
        Ok(disk.store.cold_base())
    }

    /// Gives the room of deleted rows back to the file system. It blocks.
    pub fn shrink(&self) -> anyhow::Result<()> {
        self.0.disk.lock().store.shrink()
    }

    /// What has been applied, and has yet to take its room on disk.
    pub fn unflushed_bytes(&self) -> usize {
        self.0.memory.lock().unflushed_bytes
    }

    /// It blocks, though not for as long as reading the snapshot does.
    pub fn snapshot(&self) -> anyhow::Result<SnapshotOf<Types, Snapshot>> {
        let disk = &mut *self.0.disk.lock();
        Ok(SnapshotOf::<Types, _> { meta: self.flush_to(disk)?, snapshot: disk.store.snapshot()? })
    }

    fn flush_to(&self, disk: &mut Disk) -> anyhow::Result<Position> {
        let (mut writes, bytes, position) = {
            let memory = &mut *self.0.memory.lock();
            (std::mem::take(&mut memory.unflushed), memory.unflushed_bytes, memory.settled.clone())
        };
        let applied_writes = writes.len();
        if position != disk.position {
            writes.push(position_row(&position));
        }
        if let Err(error) = self.0.disk_watch.run(|| disk.store.commit(&writes)) {
            // Or the next flush would store a position without what led to it.
            self.0.memory.lock().unflushed.splice(..0, writes.drain(..applied_writes));
            return Err(error);
        }
        self.0.memory.lock().unflushed_bytes -= bytes;
        disk.position = position.clone();
        Ok(position)
    }

    /// Heartbeats need the memory's lock too, so it is never held for long. It blocks.
    fn apply_in_steps(&self, entry: Entry) -> anyhow::Result<()> {
        let batch = self.0.memory.lock().assemble(&entry)?.unwrap_or_default();
        let writes = Vec::from_iter(Write::decode_batch(batch.clone())?);
        for writes in writes.chunks(WRITES_PER_STEP) {
            let mut memory = self.0.memory.lock();
            memory.keep_warm(writes)?;
            MutexGuard::unlock_fair(memory);
        }
        self.0.memory.lock().finish(entry, writes, batch.len());
        Ok(())
    }

    fn install(&self, position: &Position, rows: Snapshot) -> anyhow::Result<()> {
        let mut contents = Contents::read(rows)?;
        contents.apply(position_row(position));
        let mut disk = self.0.disk.lock();
        // An error would stop Raft for good. The lock is kept, since a failure may leave the files half replaced.
        while let Err(error) = disk.store.replace(contents.clone()) {
            self.0.disk_watch.note_failure(&error);
            std::thread::sleep(4 * DISK_RETRY);
        }
        disk.position = position.clone();
        contents.take_cold();
        let _dropped_off_the_lock = std::mem::replace(&mut *self.0.memory.lock(), Memory::of(contents)?);
        Ok(())
    }

    /// Off the thread that sends heartbeats.
    pub async fn blocking<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Self) -> anyhow::Result<T> + Send + 'static,
    ) -> io::Result<T> {
        let this = self.clone();
        tokio::task::spawn_blocking(move || work(&this)).await?.map_err(|error| io::Error::other(format!("{error:#}")))
    }

    /// Like [`MemberStore::blocking`], and waits out a disk that fails, where an error would stop Raft for good.
    pub async fn persistently<T: Send + 'static>(&self, work: fn(&Self) -> anyhow::Result<T>) -> T {
        loop {
            match self.blocking(work).await {
                Ok(outcome) => return outcome,
                Err(_) => tokio::time::sleep(DISK_RETRY).await,
            }
        }
    }
}

fn position_row(position: &Position) -> Write {
    Write::put(GROUP, POSITION_KEY, position_record(position).encode_to_vec())
}

impl Memory {
    fn of(mut contents: Contents) -> anyhow::Result<Self> {
        let group_id = contents.text(GROUP, ID_KEY).map(str::to_owned);
        let position = match contents.take(GROUP).remove(POSITION_KEY.as_bytes()) {
            Some(row) => position_of(PositionRecord::decode(row).context("its position in the log is damaged")?)?,
            None => Position::default(),
        };
        let format = Format::take_from(&mut contents)?;
        let origin = match group_id {
            Some(id) => Origin::Group(id),
            None if contents.is_empty() => Origin::Nobody,
            None => Origin::LoneGcs,
        };
        let (applied, settled, warm) = (position.clone(), position, Some(contents));
        Ok(Self { origin, format, applied, settled, warm, have_tokens_changed: true, ..Self::default() })
    }

    fn apply(&mut self, entry: Entry) -> anyhow::Result<()> {
        let batch = self.assemble(&entry)?.unwrap_or_default();
        let writes = Vec::from_iter(Write::decode_batch(batch.clone())?);
        self.keep_warm(&writes)?;
        self.finish(entry, writes, batch.len());
        Ok(())
    }

    /// The first step of applying an entry. Returns the batch that it makes whole.
    fn assemble(&mut self, entry: &Entry) -> anyhow::Result<Option<Bytes>> {
        let EntryPayload::Normal(Piece(record::Piece { offset, batch_bytes, data, .. })) = &entry.payload else {
            return Ok(None);
        };
        ensure!(*offset == self.partial.len() as u64, "a piece of a batch is out of place");
        if data.len() as u64 == *batch_bytes {
            return Ok(Some(data.clone()));
        }
        self.partial.try_reserve_exact(batch_bytes.saturating_sub(*offset) as usize)?;
        self.partial.extend_from_slice(data);
        Ok((self.partial.len() as u64 >= *batch_bytes).then(|| std::mem::take(&mut self.partial).into()))
    }

    /// The second step, which may be taken a few writes at a time.
    fn keep_warm(&mut self, writes: &[Write]) -> anyhow::Result<()> {
        for write in writes {
            self.have_tokens_changed |= write.table == TOKENS;
            if let Some(format) = Format::set_by(write)? {
                self.format = Some(format);
            } else if let Some(tables) = &mut self.warm
                && !is_cold(&write.table)
            {
                tables.apply(write.clone());
            }
        }
        Ok(())
    }

    /// The last step, and the only one that a flush sees.
    fn finish(&mut self, Entry { log_id, payload }: Entry, writes: Vec<Write>, bytes: usize) {
        self.unflushed.extend(writes);
        self.unflushed_bytes += bytes;
        self.applied.last_log_id = Some(log_id);
        match payload {
            // A new leader: the last one's batch will never be whole.
            EntryPayload::Blank => self.partial = Vec::new(),
            EntryPayload::Membership(members) => {
                self.applied.last_membership = StoredMembershipOf::<Types>::new(Some(log_id), members);
            }
            EntryPayload::Normal(_) => {}
        }
        if self.partial.is_empty() {
            self.settled.last_log_id = Some(log_id);
            if self.settled.last_membership.log_id() != self.applied.last_membership.log_id() {
                self.settled.last_membership = self.applied.last_membership.clone();
            }
        }
    }
}

impl RaftStateMachine<Types> for MemberStore {
    type SnapshotData = Snapshot;
    type SnapshotBuilder = Self;

    async fn applied_state(&mut self) -> io::Result<(Option<LogId>, StoredMembershipOf<Types>)> {
        let Position { last_log_id, last_membership } = self.applied();
        Ok((last_log_id, last_membership))
    }

    async fn apply<S>(&mut self, mut entries: S) -> io::Result<()>
    where
        S: Stream<Item = io::Result<EntryResponder<Types>>> + Unpin + Send,
    {
        while let Some((entry, responder)) = entries.try_next().await? {
            if self.0.memory.lock().unflushed_bytes > MAX_UNFLUSHED_BYTES {
                self.persistently(Self::flush).await;
            }
            if matches!(&entry.payload, EntryPayload::Normal(piece) if piece.0.batch_bytes > LARGE_BATCH_BYTES) {
                self.blocking(|this| this.apply_in_steps(entry)).await?;
            } else {
                self.0.memory.lock().apply(entry).map_err(io::Error::other)?;
            }
            if let Some(responder) = responder {
                responder.send(());
            }
        }
        Ok(())
    }

    async fn get_snapshot_builder(&mut self) -> Self {
        self.clone()
    }

    async fn install_snapshot(&mut self, position: &Position, snapshot: Snapshot) -> io::Result<()> {
        let position = position.clone();
        self.blocking(move |this| this.install(&position, snapshot)).await
    }

    /// The store itself is the snapshot, so it is always the newest possible.
    async fn get_current_snapshot(&mut self) -> io::Result<Option<SnapshotOf<Types, Snapshot>>> {
        let snapshot = self.persistently(Self::snapshot).await;
        Ok(snapshot.meta.last_log_id.is_some().then_some(snapshot))
    }
}

impl RaftSnapshotBuilder<Types> for MemberStore {
    type SnapshotData = Snapshot;

    async fn build_snapshot(&mut self) -> io::Result<SnapshotOf<Types, Snapshot>> {
        Ok(self.persistently(Self::snapshot).await)
    }
}
