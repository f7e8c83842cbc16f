//! Actors, as readers see them.

use std::ops::RangeInclusive;

use bytes::Bytes;
use imbl::{OrdMap, OrdSet};
use muster_gcs::budget::Budget;
use muster_gcs::machine::{Found, Row, Rows};
use muster_proto::ray::ActorTableData;
use muster_proto::ray::actor_table_data::ActorState;

use super::actor::{Actor, CreationTask};
use super::classes::ClassCounts;
use crate::ids::ActorId;
use crate::state::tables::{Ended, QualifiedName, StateCounts};
use crate::wire::decoded;

pub struct ActorRows {
    pub(super) rows: Rows<ActorId, Actor, Ended>,
    pub(super) tasks: Rows<ActorId, CreationTask>,
    pub(super) counts: StateCounts,
    pub(super) classes: ClassCounts,
    pub(super) names: OrdMap<QualifiedName, ActorId>,
    pub(super) waiting: OrdSet<ActorId>,
}

impl ActorRows {
    /// A registered actor.
    pub fn get(&self, id: &ActorId) -> Option<&Actor> {
        self.rows.get(id)
    }

    /// Registered or destroyed.
    pub fn record(&self, id: &ActorId) -> Option<ActorTableData> {
        record_of(&self.rows, id)
    }

    pub fn encoded_record(&self, id: &ActorId) -> Option<Bytes> {
        self.get(id).map(Row::encode).or_else(|| self.rows.get_ended(id).map(Row::encode))
    }

    /// The creation task of a registered actor.
    pub fn task(&self, id: &ActorId) -> Option<Bytes> {
        self.tasks.get(id).map(Row::encode)
    }

    pub fn named(&self, namespace: &str, name: &str) -> Option<ActorId> {
        self.names.get(&QualifiedName::new(namespace, name)?).copied()
    }

    pub fn all_named(&self) -> impl Iterator<Item = &ActorTableData> {
        self.names.values().filter_map(|id| self.get(id)).map(|actor| &actor.record)
    }

    pub fn find(&self, reference: &str) -> Found<ActorId> {
        self.rows.find(reference)
    }

    pub fn registered(&self) -> impl Iterator<Item = (&ActorId, &Actor)> {
        self.rows.live(..)
    }

    /// Those that have been created and have no worker.
    pub fn waiting(&self) -> impl ExactSizeIterator<Item = &ActorId> {
        self.waiting.iter()
    }

    /// The registered actors, and then the destroyed ones.
    pub fn states(&self, ids: RangeInclusive<ActorId>) -> impl Iterator<Item = (&ActorId, ActorState)> {
        let registered = self.rows.live(ids.clone()).map(|(id, actor)| (id, actor.record.state()));
        registered.chain(self.rows.ended(ids).map(|(id, _)| (id, ActorState::Dead)))
    }

    pub fn remembered(&self) -> usize {
        self.rows.remembered()
    }

    pub fn counts(&self) -> impl Iterator<Item = (ActorState, usize)> {
        self.counts.with_history(ActorState::Dead, self.rows.ever_ended())
    }

    pub fn by_class(&self) -> impl Iterator<Item = (&str, ActorState, usize)> {
        self.classes.iter()
    }

    pub fn budgets(&self) -> [Budget; 2] {
        self.rows.budgets()
    }
}

pub(super) fn record_of(rows: &Rows<ActorId, Actor, Ended>, id: &ActorId) -> Option<ActorTableData> {
    rows.get(id).map(|actor| actor.record.clone()).or_else(|| rows.get_ended(id).map(|ended| decoded(&ended.record)))
}
