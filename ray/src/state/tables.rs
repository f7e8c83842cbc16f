//! The names of Ray's tables in the store, and what several of them share.

use anyhow::Context;
use bytes::Bytes;
use muster_common::id::Id;
use muster_gcs::budget::Budget;
use muster_gcs::machine::{Key, Row, Table};
use muster_gcs::store::{self, Contents};
use prost::Message;

// Stock's tables, with stock's records, so that either GCS can take over from the other.
pub const NODES: store::Table = "NODE";
pub const JOBS: store::Table = "JOB";
pub const WORKERS: store::Table = "WORKERS";
pub const ACTORS: store::Table = "ACTOR";
pub const ACTOR_TASKS: store::Table = "ACTOR_TASK_SPEC";
pub const GROUPS: store::Table = "PLACEMENT_GROUP";
// What stock forgets at a restart.
pub const LEASES: store::Table = "MUSTER_RAY_LEASE";
pub const DRAINS: store::Table = "MUSTER_RAY_DRAIN";
pub const DEATHS: store::Table = "MUSTER_RAY_DEATH";
pub const PINS: store::Table = "MUSTER_RAY_PIN";
pub const UNCONFIRMED_ACTORS: store::Table = "MUSTER_RAY_UNCONFIRMED";

/// A table without history, whose rows belong to those of another, and so are limited by that one's budget.
pub fn dependent_table<K: Key, V: Row>(name: store::Table) -> Table<K, V> {
    let unlimited = Budget::new(name, usize::MAX, usize::MAX);
    Table::new(Some(name), unlimited, unlimited)
}

/// Takes a table's records from the store. Only what cannot be read at all is an error: a record was admitted when it
/// was stored, by the rules of that day, or by stock's.
pub fn take_records<const LEN: usize, const KIND: char, M: Message + Default>(
    contents: &mut Contents,
    table: store::Table,
) -> impl Iterator<Item = anyhow::Result<(Id<LEN, KIND>, M)>> + use<LEN, KIND, M> {
    contents.take(table).into_iter().map(move |(key, value)| {
        let id = stored_id(table, &key)?;
        Ok((id, M::decode(value).with_context(|| format!("the row {id} of the store's table {table} is damaged"))?))
    })
}

pub fn stored_id<const LEN: usize, const KIND: char>(table: store::Table, key: &[u8]) -> anyhow::Result<Id<LEN, KIND>> {
    key.try_into().map(Id).with_context(|| format!("a key of the store's table {table} is damaged"))
}

/// What history keeps of an actor or a group.
#[derive(Clone)]
pub struct Ended {
    pub record: Bytes,
    pub name: Box<str>,
    pub at_ms: u64,
}

impl Row for Ended {
    fn encode(&self) -> Bytes {
        self.record.clone()
    }

    fn bytes(&self) -> usize {
        self.record.len() + 2 * self.name.len()
    }

    fn name(&self) -> (&str, u64) {
        (&self.name, self.at_ms)
    }
}

/// What Ray's clients look an actor or a group up by.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct QualifiedName {
    pub namespace: String,
    pub name: String,
}

impl QualifiedName {
    /// `None` for the empty name.
    pub fn new(namespace: &str, name: &str) -> Option<Self> {
        (!name.is_empty()).then(|| Self { namespace: namespace.into(), name: name.into() })
    }
}

/// How many live rows are in each state of a protobuf enum that has five, numbered from 0.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct StateCounts([usize; 5]);

impl StateCounts {
    pub fn add(&mut self, state: impl Into<i32>) {
        self.0[state.into() as usize] += 1;
    }

    pub fn remove(&mut self, state: impl Into<i32>) {
        self.0[state.into() as usize] -= 1;
    }

    /// Every state, zeros included, with `ended` more in `last`.
    pub fn with_history<S: TryFrom<i32> + Into<i32>>(
        mut self,
        last: S,
        ended: usize,
    ) -> impl Iterator<Item = (S, usize)> {
        self.0[last.into() as usize] += ended;
        (0..).map_while(|number| S::try_from(number).ok()).zip(self.0)
    }
}

impl<S: Into<i32>> FromIterator<S> for StateCounts {
    fn from_iter<I: IntoIterator<Item = S>>(states: I) -> Self {
        let mut counts = Self::default();
        states.into_iter().for_each(|state| counts.add(state));
        counts
    }
}
