//! One placement group, and where its bundles are.

use std::collections::BTreeMap;

use muster_common::{Invalid, Resources, Selector, Time, require};
use muster_gcs::placement::Demand;
use muster_proto::ray::placement_group_table_data::PlacementGroupState as GroupState;
use muster_proto::ray::{Bundle, PlacementGroupStats, PlacementGroupTableData};
use prost::Message;

use super::rounds::Round;
use crate::ids::{ActorId, GroupId, NodeId};
use crate::state::{GROUPS, Turn};
use crate::wire::encoded;

const MAX_BUNDLES: usize = 100_000;

/// Groups that have lost bundles come before new ones; within each, the older first.
pub(super) type Priority = (bool, i64, GroupId);

pub(super) enum Progress {
    Waiting,
    /// A raylet refused, and the next try is at this time.
    BackingOff(Time),
    Reserving(Round),
    /// Nothing is under way. At the end of a turn, that means that the group is ready.
    Idle,
}

pub struct Group {
    pub record: PlacementGroupTableData,
    /// By bundle.
    pub(super) demands: Vec<Demand>,
    pub(super) progress: Progress,
    pub(super) refusals: u32,
    pub(super) bytes: usize,
}

impl Group {
    pub(super) fn new(record: PlacementGroupTableData) -> Result<Self, Invalid> {
        require!((1..=MAX_BUNDLES).contains(&record.bundles.len()), "a group has from 1 to {MAX_BUNDLES} bundles");
        let demand = |bundle: &Bundle| {
            Ok(Demand {
                resources: Resources::parse(as_ray_counts(&bundle.unit_resources))?,
                selector: Selector::parse(&bundle.label_selector)?,
            })
        };
        let demands = record.bundles.iter().map(demand).collect::<Result<Vec<_>, Invalid>>()?;
        let bytes = size_of::<Self>() + record.encoded_len() + demands.len() * 640;
        Ok(Self { record, demands, progress: Progress::Waiting, refusals: 0, bytes })
    }

    /// Stock aborts on a stored group that is PREPARED with bundles missing.
    pub(super) fn store(&self, id: GroupId, turn: &mut Turn) {
        turn.put(GROUPS, id, || match self.record.state() {
            GroupState::Prepared if !self.is_whole() => {
                encoded(&PlacementGroupTableData { state: GroupState::Rescheduling.into(), ..self.record.clone() })
            }
            _ => encoded(&self.record),
        });
    }

    pub(super) fn priority(&self, id: GroupId) -> Priority {
        let is_new = self.record.state() == GroupState::Pending;
        (is_new, self.record.stats.unwrap_or_default().creation_request_received_ns, id)
    }

    pub(super) fn name(&self) -> Option<(String, String)> {
        (!self.record.name.is_empty()).then(|| (self.record.ray_namespace.clone(), self.record.name.clone()))
    }

    pub(super) fn creator(&self) -> Option<ActorId> {
        ActorId::parse(&self.record.creator_actor_id).ok()
    }

    pub(super) fn is_abandoned(&self) -> bool {
        !self.record.is_detached && self.record.creator_job_dead && self.record.creator_actor_dead
    }

    pub(super) fn stats(&mut self) -> &mut PlacementGroupStats {
        self.record.stats.get_or_insert_default()
    }

    /// The indexes of the placed bundles, by node.
    pub(super) fn placed(&self) -> BTreeMap<NodeId, Vec<usize>> {
        let mut placed = BTreeMap::<_, Vec<_>>::new();
        for (index, bundle) in self.record.bundles.iter().enumerate() {
            if let Some(node) = node_of(bundle) {
                placed.entry(node).or_default().push(index);
            }
        }
        placed
    }

    pub(in crate::state) fn is_reserving(&self) -> bool {
        matches!(self.progress, Progress::Reserving(_))
    }

    pub fn unplaced(&self) -> impl Iterator<Item = usize> {
        (0..self.demands.len()).filter(|index| node_of(&self.record.bundles[*index]).is_none())
    }

    pub(super) fn is_whole(&self) -> bool {
        self.unplaced().next().is_none()
    }

    /// These bundles, as the raylet of `node` is told of them.
    pub(super) fn bundles(&self, indexes: &[usize], node: NodeId) -> Vec<Bundle> {
        indexes.iter().map(|index| Bundle { node_id: node.bytes(), ..self.record.bundles[*index].clone() }).collect()
    }
}

/// Ray cuts a demand down to its unit, where Muster would round it. So six bundles of a sixth fit in one.
pub(in crate::state) fn as_ray_counts(demand: &BTreeMap<String, f64>) -> BTreeMap<String, f64> {
    let cut = |amount: f64| if amount.fract() == 0.0 { amount } else { (amount * 1e4).floor() / 1e4 };
    demand.iter().map(|(name, amount)| (name.clone(), cut(*amount))).collect()
}

pub(super) fn node_of(bundle: &Bundle) -> Option<NodeId> {
    NodeId::parse(&bundle.node_id).ok()
}
