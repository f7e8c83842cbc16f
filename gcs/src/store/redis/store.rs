//! One GCS's hold on the store: taking it over, committing to it, and filling it again.

use std::path::Path;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use anyhow::{bail, ensure};
use bytes::Bytes;
use muster_common::Time;
use redis::RedisResult;

use super::layout::Layout;
use super::link::Link;
use super::location::{Connection, RedisLocation};
use super::mirror::Mirror;
use super::scripts::{Applied, Outcome, Term, Transaction, WriterRecord, commands};
use super::sealing::Sealing;
use crate::budget::MIB;
use crate::store::{Backend, Contents, Receipt, Snapshot, Write, format, upgrade};

const LEADER_LEASE: Duration = Duration::from_secs(2);
/// Another GCS's lease, by a clock that may run a little slower than this one.
pub(super) const OTHERS_LEASE: Duration = Duration::from_millis(2100);

/// A refill travels in pieces of about this size, between which Redis serves others.
const PIECE_BYTES: usize = 4 * MIB;
/// A batch of this size can take a good part of a lease on a thin link.
const SLOW_BYTES: usize = 64 << 10;
const ROW_OVERHEAD: usize = 64;
const REHEARSALS: usize = 3;

const REFILLED: &str = "Redis had lost acknowledged writes, and was filled again; check its persistence, and that its \
    maxmemory-policy is noeviction";

pub struct Redis {
    pub(super) connection: Connection,
    pub(super) layout: Layout,
    pub(super) term: Term,
    /// The number of the last batch, counted from the start of the term.
    committed: u64,
    mirror: Mirror,
    sealing: Sealing,
    /// After a refill: a successor's term may be among what Redis forgot, and this gives it time to come back.
    paused_until: Time,
}

impl Redis {
    /// Returns what the store holds, in a format that it can serve from. While another GCS may be serving from
    /// it, `rehearse` is first given a copy; if that fails, nothing has been changed.
    pub fn take_over(
        location: &RedisLocation,
        backups: &Path,
        rehearse: impl Fn(Contents) -> anyhow::Result<()>,
    ) -> anyhow::Result<(Self, Contents)> {
        let (mut store, seen) = Self::connect(location)?;
        let mut last_renewal = Time::now();
        let (mut contents, doubt) = store.load_and_rehearse(seen.may_be_alive(), rehearse)?;
        doubt.map_or(Ok(()), Err)?;

        let replaced = store.begin_term(Applied::Batch(0))?;
        if replaced != seen {
            last_renewal = Time::now();
            contents = store.load()?;
        }
        if replaced.may_be_alive() {
            std::thread::sleep(last_renewal + OTHERS_LEASE - Time::now());
        }
        let contents = store.settle_on(contents, backups)?;
        Ok((store, contents))
    }

    /// For when no other GCS's lease is left. Returns `contents` in a format that it can serve from.
    pub(super) fn settle_on(&mut self, mut contents: Contents, backups: &Path) -> anyhow::Result<Contents> {
        self.mirror = Mirror::of(contents.clone());
        upgrade::at_opening(&mut contents, backups, |writes, _| self.commit(&writes).map(drop))?;
        Ok(contents)
    }

    /// Fills the store, all or none. Returns false, and does nothing, if it holds data.
    pub fn import_if_empty(location: &RedisLocation, contents: Contents) -> anyhow::Result<bool> {
        let (mut store, _) = Self::connect(location)?;
        if !store.connection.run(0, |redis| store.layout.find_tables(redis))?.is_empty() {
            return Ok(false);
        }
        store.mirror = Mirror::of(contents);
        store.fill()?;
        store.release();
        Ok(true)
    }

    /// Changes nothing. Also returns who holds the store.
    pub(super) fn connect(location: &RedisLocation) -> anyhow::Result<(Self, WriterRecord)> {
        let (mut connection, layout) = (Connection::to(location.clone()), Layout::new(&location.namespace));
        let writer = connection.run(0, |redis| WriterRecord::read(redis, &layout))?;
        let term = Term::after(&writer, None);
        let (mirror, sealing) = (Mirror::default(), Sealing::new(location.seal.clone()));
        let store = Self { connection, layout, term, committed: 0, mirror, sealing, paused_until: Time::default() };
        Ok((store, writer))
    }

    pub(super) fn load(&mut self) -> anyhow::Result<Contents> {
        self.connection.run(muster_common::rpc::LARGEST_MESSAGE, |redis| self.layout.load(redis))
    }

    /// Fails if this release cannot read the store, or with `is_in_use`, cannot start on it.
    ///
    /// A copy that was read while the leader wrote is of no one moment, so a failure on it proves nothing. If every copy
    /// is such, the last failure is returned as a doubt.
    pub(super) fn load_and_rehearse(
        &mut self,
        is_in_use: bool,
        rehearse: impl Fn(Contents) -> anyhow::Result<()>,
    ) -> anyhow::Result<(Contents, Option<anyhow::Error>)> {
        let mut attempts = 0;
        loop {
            attempts += 1;
            let (before, contents, after) = (self.progress()?, self.load()?, self.progress()?);
            let mut copy = contents.clone();
            format::make_usable(&mut copy)?;
            match if is_in_use { rehearse(copy) } else { Ok(()) } {
                Ok(()) => return Ok((contents, None)),
                Err(error) if before == after => return Err(error),
                Err(error) if attempts == REHEARSALS => return Ok((contents, Some(error))),
                Err(_) => {}
            }
        }
    }

    fn progress(&mut self) -> anyhow::Result<(u64, Applied)> {
        Ok(self.connection.run(0, |redis| WriterRecord::read(redis, &self.layout))?.progress())
    }

    fn begin_term(&mut self, applied: Applied) -> anyhow::Result<WriterRecord> {
        self.connection.run(0, |redis| self.term.begin(redis, &self.layout, applied))
    }

    fn send(&mut self, transaction: &Transaction) -> anyhow::Result<Outcome> {
        let bytes = transaction.commands.iter().flatten().map(|word| word.len() + ROW_OVERHEAD).sum();
        let send =
            |this: &mut Self| this.connection.run(bytes, |redis| this.term.commit(redis, &this.layout, transaction));
        if bytes < SLOW_BYTES { send(self) } else { self.while_renewing(send) }
    }

    fn renewal(&self) -> Transaction {
        let (previous, batch) = (Applied::Batch(self.committed), self.committed);
        Transaction { previous, batch, sizes: Vec::new(), commands: Vec::new() }
    }

    /// For `work` that may outlast the lease. Renewals on a second connection keep a standby from taking over.
    pub(super) fn while_renewing<T>(&mut self, work: impl FnOnce(&mut Self) -> T) -> T {
        let (mut connection, layout, term) = (self.connection.another(), self.layout.clone(), self.term.clone());
        let renewal = self.renewal();
        let (_is_working, done) = mpsc::channel::<()>();
        // Without the thread, the work is only as safe from a standby as a small write is.
        let _ = std::thread::Builder::new().name("renewal".into()).spawn(move || {
            while done.recv_timeout(LEADER_LEASE / 4) == Err(RecvTimeoutError::Timeout) {
                let _ = connection.run(0, |redis| term.commit(redis, &layout, &renewal));
            }
        });
        work(self)
    }

    /// Makes Redis hold exactly the mirror. The tables are built under other names and swapped in by one script, so
    /// if this is cut short Redis holds what it held before.
    fn fill(&mut self) -> anyhow::Result<()> {
        self.begin_term(Applied::Refilling)?;
        let (layout, term) = (&self.layout, self.term.number);
        let draft = |table: &str| layout.draft(term, table);
        self.connection.run(0, |redis| layout.delete_drafts(redis))?;
        let mut rows = self.mirror.clone().into_writes().peekable();
        while rows.peek().is_some() {
            let (mut piece, mut bytes) = (Vec::new(), 0);
            while bytes < PIECE_BYTES
                && let Some(row) = rows.next()
            {
                bytes += row.bytes() + ROW_OVERHEAD;
                piece.push(row);
            }
            self.connection.run(bytes, |redis| pipeline(redis, commands(&piece, draft)))?;
        }

        let mut obsolete = self.connection.run(0, |redis| layout.find_tables(redis))?;
        let mut swap = Vec::new();
        for table in self.mirror.tables() {
            obsolete.remove(table);
            swap.push(vec!["RENAME".into(), draft(table).into(), layout.table(table).into()]);
        }
        swap.extend(obsolete.iter().map(|table| vec!["DEL".into(), layout.table(table).into()]));
        let sizes = self.mirror.sizes(draft);
        self.paused_until = Time::now() + OTHERS_LEASE;
        let outcome =
            self.send(&Transaction { previous: Applied::Refilling, batch: self.committed, sizes, commands: swap })?;
        ensure!(outcome != Outcome::Behind, "Redis loses data as it is being filled: set maxmemory-policy noeviction");
        Ok(())
    }
}

fn pipeline(redis: &mut Link, commands: Vec<Vec<Bytes>>) -> RedisResult<()> {
    let mut pipeline = redis::pipe();
    for words in commands {
        let mut command = redis::Cmd::new();
        words.iter().for_each(|word| _ = command.arg(&**word));
        pipeline.add_command(command);
    }
    pipeline.exec(redis)
}

impl Backend for Redis {
    fn commit(&mut self, writes: &[Write]) -> anyhow::Result<Receipt> {
        let sent_at = Time::now();
        if sent_at < self.paused_until {
            // A standby may have missed the refill, and would take the pause for this GCS's end.
            self.send(&self.renewal())?;
            bail!(REFILLED);
        }
        let writes = &*self.sealing.batch_for(writes, &self.mirror);
        let key_of = |table: &str| self.layout.table(table);
        let transaction = Transaction {
            previous: Applied::Batch(self.committed),
            batch: self.committed + u64::from(!writes.is_empty()),
            sizes: self.mirror.sizes(key_of),
            commands: commands(writes, key_of),
        };
        let Outcome::Stored { is_full } = self.send(&transaction)? else {
            self.fill()?;
            tracing::error!("{REFILLED}");
            bail!(REFILLED);
        };
        self.committed = transaction.batch;
        writes.iter().for_each(|write| self.mirror.apply(write.clone()));
        self.sealing.on_committed(&self.mirror);
        Ok(Receipt { leader_lease_ends: sent_at + LEADER_LEASE, is_full, has_caught_up: false })
    }

    fn snapshot(&mut self) -> anyhow::Result<Snapshot> {
        Ok(Box::new(self.mirror.clone().into_writes().map(Ok)))
    }

    fn may_fail_over(&self) -> bool {
        true
    }

    /// If this fails, the next GCS waits for the lease to end.
    fn release(&mut self) {
        let commands = vec![vec!["HSET".into(), self.layout.writer().into(), "owner".into(), Bytes::new()]];
        let (previous, batch) = (Applied::Batch(self.committed), self.committed + 1);
        let _ = self.send(&Transaction { previous, batch, sizes: Vec::new(), commands });
    }
}
