//! The store in Redis or Valkey, laid out as stock Ray lays it out: a hash `RAY<namespace>@<TABLE>` for each table.
//!
//! Several GCSs may reach one Redis, and Redis may forget. Three rules keep what was acknowledged true:
//! - **Terms rise.** A GCS takes the store over under a term above the stored one. Only a higher term fences it. A lower
//!   one, or a missing batch or row, means that Redis went back, and the GCS fills it again from its [`Mirror`].
//! - **A commit grants a lease,** of [`LEASE`] from when it was sent. Whoever takes over serves nothing until
//!   the last lease granted before that has ended. Each counts on its own clock, so clocks need not agree.
//! - **Taking over comes last,** once the GCS knows that it can start on what the store holds.
//!
//! A [`Standby`] takes over only once the lease has ended by itself.

mod layout;
mod link;
mod location;
mod mirror;
mod scripts;
mod standby;

use std::time::Duration;

use anyhow::{bail, ensure};
use bytes::Bytes;
use muster_common::Time;
use redis::RedisResult;

pub use location::RedisLocation;
pub use standby::Standby;

use self::layout::Layout;
use self::link::Link;
use self::location::Connection;
use self::mirror::Mirror;
use self::scripts::{Holder, Outcome, Term, Transaction, commands};
use super::{Backend, Contents, Receipt, Snapshot, Write, format};
use crate::budget::MIB;

const LEASE: Duration = Duration::from_secs(2);
/// Another GCS's lease, by a clock that may run a little slower than this one.
const OTHERS_LEASE: Duration = Duration::from_millis(2100);

/// In place of a batch's number, while the tables are being replaced.
const NO_BATCH: i64 = -1;
/// A refill travels in pieces of about this size, between which Redis serves others.
const PIECE_BYTES: usize = 4 * MIB;
const ROW_OVERHEAD: usize = 64;

const REFILLED: &str = "Redis had lost acknowledged writes, and was filled again; check its persistence, and that its \
    maxmemory-policy is noeviction";

pub struct Redis {
    connection: Connection,
    layout: Layout,
    term: Term,
    /// The number of the last batch, counted from the start of the term.
    committed: i64,
    mirror: Mirror,
    /// After a refill: a successor's term may be among what Redis forgot, and this gives it time to come back.
    paused_until: Time,
}

impl Redis {
    /// Returns what the store holds, in this release's format. While another GCS may be serving from
    /// it, `rehearse` is first given a copy; if that fails, nothing has been changed.
    pub fn take_over(
        location: &RedisLocation,
        rehearse: impl FnOnce(Contents) -> anyhow::Result<()>,
    ) -> anyhow::Result<(Self, Contents)> {
        let (mut store, seen) = Self::connect(location)?;
        let mut last_renewal = Time::now();
        let mut contents = store.load()?;
        rehearse_if(seen.may_be_alive(), &contents, rehearse)?;

        let replaced = store.begin_term(0)?;
        if replaced != seen {
            last_renewal = Time::now();
            contents = store.load()?;
        }
        if replaced.may_be_alive() {
            std::thread::sleep(last_renewal + OTHERS_LEASE - Time::now());
        }
        let contents = store.settle_on(contents)?;
        Ok((store, contents))
    }

    /// For when no other GCS's lease is left. Returns `contents` in this release's format.
    fn settle_on(&mut self, contents: Contents) -> anyhow::Result<Contents> {
        let mut upgraded = contents.clone();
        let upgrade = format::upgrade(&mut upgraded)?;
        self.mirror = Mirror::of(contents);
        self.commit(&upgrade)?;
        Ok(upgraded)
    }

    /// Fills an empty store, all or none.
    pub fn import(location: &RedisLocation, contents: Contents) -> anyhow::Result<()> {
        let (mut store, _) = Self::connect(location)?;
        let tables = store.connection.run(0, |redis| store.layout.find_tables(redis))?;
        ensure!(tables.is_empty(), super::NOT_EMPTY);
        store.mirror = Mirror::of(contents);
        store.fill()?;
        store.release();
        Ok(())
    }

    /// Changes nothing. Also returns who holds the store.
    fn connect(location: &RedisLocation) -> anyhow::Result<(Self, Holder)> {
        let (mut connection, layout) = (Connection::to(location.clone()), Layout::new(&location.namespace));
        let holder = connection.run(0, |redis| Holder::read(redis, &layout))?;
        let term = Term::after(&holder, String::new());
        let store =
            Self { connection, layout, term, committed: 0, mirror: Mirror::default(), paused_until: Time::default() };
        Ok((store, holder))
    }

    fn load(&mut self) -> anyhow::Result<Contents> {
        self.connection.run(muster_common::rpc::LARGEST_MESSAGE, |redis| self.layout.load(redis))
    }

    fn begin_term(&mut self, applied: i64) -> anyhow::Result<Holder> {
        self.connection.run(0, |redis| self.term.begin(redis, &self.layout, applied))
    }

    fn send(&mut self, transaction: &Transaction) -> anyhow::Result<Outcome> {
        let bytes = transaction.commands.iter().flatten().map(|word| word.len() + ROW_OVERHEAD).sum();
        self.connection.run(bytes, |redis| self.term.commit(redis, &self.layout, transaction))
    }

    /// Makes Redis hold exactly the mirror. The tables are built under other names and swapped in by one script, so
    /// if this is cut short Redis holds what it held before.
    fn fill(&mut self) -> anyhow::Result<()> {
        self.begin_term(NO_BATCH)?;
        let (layout, term) = (&self.layout, self.term.number);
        let draft = |table: &str| layout.draft(term, table);
        self.connection.run(0, |redis| layout.delete_drafts(redis))?;
        let mut rows = self.mirror.writes().peekable();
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
        drop(rows);

        let mut obsolete = self.connection.run(0, |redis| layout.find_tables(redis))?;
        let mut swap = Vec::new();
        for table in self.mirror.tables() {
            obsolete.remove(table);
            swap.push(vec!["RENAME".into(), draft(table).into(), layout.table(table).into()]);
        }
        swap.extend(obsolete.iter().map(|table| vec!["DEL".into(), layout.table(table).into()]));
        let sizes = self.mirror.sizes(draft);
        self.paused_until = Time::now() + OTHERS_LEASE;
        let outcome = self.send(&Transaction { previous: NO_BATCH, batch: self.committed, sizes, commands: swap })?;
        ensure!(outcome != Outcome::Behind, "Redis loses data as it is being filled: set maxmemory-policy noeviction");
        Ok(())
    }
}

/// Fails if this release cannot read `contents`, or with `is_in_use`, cannot start on them.
fn rehearse_if(
    is_in_use: bool,
    contents: &Contents,
    rehearse: impl FnOnce(Contents) -> anyhow::Result<()>,
) -> anyhow::Result<()> {
    let mut copy = contents.clone();
    format::upgrade(&mut copy)?;
    if is_in_use { rehearse(copy) } else { Ok(()) }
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
        ensure!(sent_at >= self.paused_until, REFILLED);
        let key_of = |table: &str| self.layout.table(table);
        let transaction = Transaction {
            previous: self.committed,
            batch: self.committed + i64::from(!writes.is_empty()),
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
        Ok(Receipt { lease_ends: sent_at + LEASE, is_full, has_caught_up: false })
    }

    fn snapshot(&mut self) -> anyhow::Result<Snapshot> {
        let mirror = self.mirror.clone();
        Ok(Box::new(move || Ok(mirror.writes().collect())))
    }

    fn may_fail_over(&self) -> bool {
        true
    }

    /// If this fails, the next GCS waits for the lease to end.
    fn release(&mut self) {
        let commands = vec![vec!["HSET".into(), self.layout.writer().into(), "owner".into(), Bytes::new()]];
        let (previous, batch) = (self.committed, self.committed + 1);
        let _ = self.send(&Transaction { previous, batch, commands, ..Transaction::default() });
    }
}
