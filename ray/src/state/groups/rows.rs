//! Placement groups, as readers see them.

use bytes::Bytes;
use imbl::{OrdMap, OrdSet};
use muster_gcs::budget::Budget;
use muster_gcs::machine::{Found, Rows};
use muster_proto::ray::PlacementGroupTableData;
use muster_proto::ray::placement_group_table_data::PlacementGroupState as GroupState;

use super::group::Group;
use super::views::Views;
use crate::ids::GroupId;
use crate::state::tables::{Ended, QualifiedName, StateCounts};
use crate::wire::decoded;

pub struct GroupRows {
    pub(super) rows: Rows<GroupId, Group, Ended>,
    pub(super) counts: StateCounts,
    pub(super) names: OrdMap<QualifiedName, GroupId>,
    pub(super) incomplete: OrdSet<GroupId>,
}

pub struct GroupObservations {
    pub views: Views,
    pub(super) reserving: OrdSet<GroupId>,
}

impl GroupRows {
    pub fn get(&self, id: &GroupId) -> Option<&Group> {
        self.rows.get(id)
    }

    /// Live or removed.
    pub fn record(&self, id: &GroupId) -> Option<PlacementGroupTableData> {
        let live = self.get(id).map(|group| group.record.clone());
        live.or_else(|| self.rows.get_ended(id).map(|removed| decoded(&removed.record)))
    }

    pub fn named(&self, namespace: &str, name: &str) -> Option<PlacementGroupTableData> {
        self.record(self.names.get(&QualifiedName::new(namespace, name)?)?)
    }

    pub fn find(&self, reference: &str) -> Found<GroupId> {
        self.rows.find(reference)
    }

    pub fn live(&self) -> impl Iterator<Item = (&GroupId, &Group)> {
        self.rows.live(..)
    }

    /// Those that are pending or rescheduling.
    pub fn incomplete(&self) -> impl Iterator<Item = (&GroupId, &Group)> {
        self.incomplete.iter().filter_map(|id| Some((id, self.get(id)?)))
    }

    pub fn removed(&self) -> impl Iterator<Item = &Bytes> {
        self.rows.ended(..).map(|(_, removed)| &removed.record)
    }

    pub fn remembered(&self) -> usize {
        self.rows.remembered()
    }

    pub fn counts(&self) -> impl Iterator<Item = (GroupState, usize)> {
        self.counts.with_history(GroupState::Removed, self.rows.ever_ended())
    }

    pub fn budgets(&self) -> [Budget; 2] {
        self.rows.budgets()
    }
}

impl GroupObservations {
    pub fn is_reserving(&self, id: &GroupId) -> bool {
        self.reserving.contains(id)
    }
}
