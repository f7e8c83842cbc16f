//! What a state machine is made of, and what runs it.
//!
//! A machine decides without I/O, one [`Turn`] at a time, on state that it keeps in [`Table`]s. Its [`Driver`] stores
//! the turn's writes as one batch, and only then lets out its effects, its reply, and a snapshot for readers.

mod alarms;
mod driver;
mod host;
mod table;
mod transitions;

use bytes::Bytes;
use muster_common::Time;
use muster_proto::v1::event::Change;

pub use alarms::Alarms;
pub use driver::{Driver, while_alive};
pub use host::Host;
pub use table::{Found, Key, Row, Rows, Table};
pub use transitions::Transition;

use crate::nodes::Membership;
use crate::store::events::Announcement;
use crate::store::{self, Format, Write, is_cold};
use transitions::TransitionLog;

pub trait Machine: Send + Sync + 'static {
    type Effect: Send + 'static;

    /// What readers see.
    type Snapshot: Send + Sync + 'static;

    /// Must take constant time, as cloning [`Rows`] does.
    fn snapshot(&self) -> Self::Snapshot;

    /// When [`Machine::on_time`] is next wanted. Work that many events can share is put off to there.
    fn next_time(&self) -> Time;

    fn on_time(&mut self, turn: &mut Turn<Self::Effect>);

    /// The wall clock has been set. Deadlines are stored as Unix times, so they must be stored again.
    fn on_clock_step(&mut self, turn: &mut Turn<Self::Effect>);

    /// Ends every turn, so that what changed several times in it is stored and sent once. It must flush each table.
    fn settle(&mut self, turn: &mut Turn<Self::Effect>);

    /// Recomputes every index from the records themselves, and panics on a mismatch.
    fn check_invariants(&self, membership: &Membership);
}

/// What a machine may see and do in one step.
pub struct Turn<'a, Effect> {
    pub now: Time,
    pub membership: &'a mut Membership,
    pub writes: Writes,
    /// Nothing may be written that this format lacks: the members of an older release could not read it.
    pub format: Format,
    on_stored: Vec<Box<dyn FnOnce() + Send>>,
    effects: Vec<Effect>,
    events: Vec<Announcement>,
    log: &'a mut TransitionLog,
}

/// What a turn stores.
pub struct Writes {
    batch: Vec<Write>,
    /// Without a store, only the cold tables are kept, and no other row need even be encoded.
    is_durable: bool,
}

impl Writes {
    pub fn is_durable(&self) -> bool {
        self.is_durable
    }

    pub fn is_empty(&self) -> bool {
        self.batch.is_empty()
    }

    pub fn put<V: Into<Bytes>>(&mut self, table: store::Table, key: impl AsRef<[u8]>, value: impl FnOnce() -> V) {
        if self.is_durable || is_cold(table) {
            self.batch.push(Write::put(table, key.as_ref().to_vec(), value()));
        }
    }

    pub fn delete(&mut self, table: store::Table, key: impl AsRef<[u8]>) {
        if self.is_durable || is_cold(table) {
            self.batch.push(Write::delete(table, key.as_ref().to_vec()));
        }
    }
}

impl<Effect> Turn<'_, Effect> {
    /// For a row that is in no [`Table`].
    pub fn put<V: Into<Bytes>>(&mut self, table: store::Table, key: impl AsRef<[u8]>, value: impl FnOnce() -> V) {
        self.writes.put(table, key, value);
    }

    pub fn delete(&mut self, table: store::Table, key: impl AsRef<[u8]>) {
        self.writes.delete(table, key);
    }

    /// The effect is carried out once this turn's writes, and all before them, are durable.
    pub fn emit(&mut self, effect: Effect) {
        self.effects.push(effect);
    }

    /// Like an effect, for state that is kept beside the machine. It must neither block nor take a turn.
    pub fn on_stored(&mut self, reveal: impl FnOnce() + Send + 'static) {
        self.on_stored.push(Box::new(reveal));
    }

    /// Shows a change to watchers, once it is durable.
    pub fn announce(&mut self, change: Change) {
        self.events.push(change.into());
    }

    /// Logs a change of state, once it is durable. Each `kind` of thing has a rate limit of its own.
    pub fn log(&mut self, kind: &'static str, transition: impl FnOnce() -> Transition) {
        self.log.add(kind, self.now, transition);
    }
}
