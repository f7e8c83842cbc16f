//! Placement groups, which the GCS places itself.
//!
//! This file has the table and its indexes. [`lifecycle`] creates and removes groups, [`placing`] chooses nodes for
//! those that wait, [`rounds`] reserves them in two phases, and [`capacities`] keeps what each node has free.

mod capacities;
mod group;
mod lifecycle;
mod placing;
mod recovery;
mod rounds;

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use muster_gcs::machine::Archive;
use muster_gcs::machine::{Budget, MIB};
use muster_proto::ray::placement_group_table_data::PlacementGroupState as GroupState;
use muster_proto::ray::{Bundle, PlacementGroupTableData};
use prost::Message;

pub use group::Group;
pub(super) use group::as_ray_counts;
pub(super) use placing::standing;

use self::capacities::Capacities;
use self::group::{Priority, Progress, node_of};
use crate::ids::{ActorId, GroupId, NodeId, under};
use crate::state::{GROUPS, State, Turn};
use crate::wire::{decoded, encoded};

pub struct Groups {
    live: BTreeMap<GroupId, Group>,
    budget: Budget,
    removed: Archive<GroupId, Bytes>,
    names: BTreeMap<(String, String), GroupId>,
    by_creator: BTreeSet<(ActorId, GroupId)>,
    /// Where each group has bundles, placed or being reserved.
    by_node: BTreeSet<(NodeId, GroupId)>,
    waiting: BTreeSet<Priority>,
    /// Waiting groups that have not yet been tried on every node.
    untried: BTreeSet<Priority>,
    /// Calls in flight that would undo or confuse a new reservation of the group on the node.
    unsettled: BTreeMap<(GroupId, NodeId), usize>,
    pub capacities: Capacities,
    rounds: u64,
}

impl Groups {
    pub(super) fn new() -> Self {
        Self {
            live: BTreeMap::new(),
            budget: Budget::new("ray_groups", 1_000_000, 2048 * MIB),
            removed: Archive::new(Budget::new("ray_removed_groups", 100_000, 64 * MIB)),
            names: BTreeMap::new(),
            by_creator: BTreeSet::new(),
            by_node: BTreeSet::new(),
            waiting: BTreeSet::new(),
            untried: BTreeSet::new(),
            unsettled: BTreeMap::new(),
            capacities: Capacities::default(),
            rounds: 0,
        }
    }

    pub fn record(&self, id: &GroupId) -> Option<PlacementGroupTableData> {
        self.live.get(id).map(|group| group.record.clone()).or_else(|| self.removed.get(id).map(decoded))
    }

    pub fn named(&self, namespace: String, name: String) -> Option<PlacementGroupTableData> {
        self.record(self.names.get(&(namespace, name))?)
    }

    pub fn get(&self, id: &GroupId) -> Option<&Group> {
        self.live.get(id)
    }

    pub fn live(&self) -> impl Iterator<Item = (&GroupId, &Group)> {
        self.live.iter()
    }

    pub fn remembered(&self) -> usize {
        self.budget.entries + self.removed.budget.entries
    }

    /// Counts that add up to the number in each state.
    pub fn tally(&self) -> impl Iterator<Item = (GroupState, usize)> {
        let live = self.live.values().map(|group| (group.record.state(), 1));
        live.chain([(GroupState::Removed, self.removed.budget.entries)])
    }

    pub fn removed(&self) -> impl Iterator<Item = PlacementGroupTableData> {
        self.removed.values().map(decoded)
    }

    /// The groups that want more nodes, for the autoscaler.
    pub fn unsatisfied(&self) -> impl Iterator<Item = (&GroupId, &Group)> {
        self.live.iter().filter(|(_, group)| matches!(group.progress, Progress::Waiting | Progress::BackingOff(_)))
    }

    /// The groups that have a bundle on the node.
    pub fn on(&self, node: NodeId) -> impl Iterator<Item = (GroupId, &Group)> {
        let candidates = under(&self.by_node, node).into_iter().filter_map(|id| Some((id, self.live.get(&id)?)));
        candidates.filter(move |(_, group)| group.record.bundles.iter().any(|bundle| bundle.node_id == node.as_ref()))
    }

    pub(super) fn budgets(&self) -> [Budget; 2] {
        [self.budget, self.removed.budget]
    }

    pub(super) fn is_removed(&self, id: &GroupId) -> bool {
        self.removed.contains(id)
    }

    pub(super) fn bundles_on(&self, node: NodeId) -> Vec<Bundle> {
        self.on(node)
            .flat_map(|(_, group)| &group.record.bundles)
            .filter(|bundle| node_of(bundle) == Some(node))
            .cloned()
            .collect()
    }

    fn get_mut(&mut self, id: &GroupId) -> &mut Group {
        self.live.get_mut(id).expect("the caller has checked that it is live")
    }

    fn enrol(&mut self, id: GroupId, group: Group) {
        self.budget.add(group.bytes);
        self.names.extend(group.name().map(|name| (name, id)));
        self.by_creator.extend(group.creator().map(|creator| (creator, id)));
        self.by_node.extend(group.placed().into_keys().map(|node| (node, id)));
        self.capacities.add_implicit(&group.demands);
        self.live.insert(id, group);
    }

    fn unenrol(&mut self, id: GroupId) -> Group {
        let group = self.live.remove(&id).expect("the caller has checked that it is live");
        self.budget.remove(group.bytes);
        if let Some(name) = group.name().filter(|name| self.names.get(name) == Some(&id)) {
            self.names.remove(&name);
        }
        if let Some(creator) = group.creator() {
            self.by_creator.remove(&(creator, id));
        }
        for node in group.placed().into_keys() {
            self.by_node.remove(&(node, id));
        }
        self.capacities.remove_implicit(&group.demands);
        group
    }

    fn archive(&mut self, id: GroupId, record: &PlacementGroupTableData, rank: u64, turn: &mut Turn) {
        for (forgotten, _) in self.removed.insert(id, encoded(record), rank, record.encoded_len()) {
            turn.delete(GROUPS, forgotten);
        }
    }
}

impl State {
    pub(super) fn check_groups(&self) {
        let groups = &self.groups;
        groups.capacities.check_invariants(self.live_nodes().map(|(id, _)| id));
        assert_eq!(
            (groups.budget.entries, groups.budget.bytes),
            (groups.live.len(), groups.live.values().map(|group| group.bytes).sum())
        );
        assert_eq!(groups.names, groups.live.iter().filter_map(|(id, group)| Some((group.name()?, *id))).collect());
        let waiting = groups.live.iter().filter(|(_, group)| matches!(group.progress, Progress::Waiting));
        assert_eq!(groups.waiting, waiting.map(|(id, group)| group.priority(*id)).collect());
        assert!(groups.untried.is_subset(&groups.waiting));
        let hosts = |(id, group): (&GroupId, &Group)| Vec::from_iter(group.nodes().into_iter().map(|node| (node, *id)));
        assert_eq!(groups.by_node, groups.live.iter().flat_map(hosts).collect());
        for (id, group) in &groups.live {
            let is_whole = group.is_whole();
            assert_eq!(
                group.record.state() == GroupState::Created,
                matches!(group.progress, Progress::Idle),
                "group {id}"
            );
            assert!(
                is_whole || group.record.state() != GroupState::Created,
                "group {id} is ready without all its bundles"
            );
            assert!(group.nodes().iter().all(|node| self.is_alive(node)), "group {id} is on a dead node");
        }
    }
}
