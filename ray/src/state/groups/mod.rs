//! Placement groups, which the GCS places itself.
//!
//! This file has the table, and a group's creation and removal. [`placing`] chooses nodes for waiting groups,
//! [`rounds`] reserves them in two phases, and [`capacities`] keeps what each node has free.

mod capacities;
mod placing;
mod rounds;

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use muster_common::{Invalid, Resources, Selector, Time, require};
use muster_gcs::budget::{Archive, Budget, MIB};
use muster_gcs::placement::Demand;
use muster_gcs::store::Contents;
use muster_proto::ray::placement_group_stats::SchedulingState;
use muster_proto::ray::placement_group_table_data::PlacementGroupState as GroupState;
use muster_proto::ray::{
    Bundle, PlacementGroupSpec, PlacementGroupStats, PlacementGroupTableData, PlacementStrategy, bundle,
};
use prost::Message;

use super::{Alarm, Effect, GROUPS, State, Turn, decoded, encoded};
use crate::ids::{ActorId, GroupId, JobId, NodeId, under};
use crate::refusal::{Code, Refusal};
use capacities::Capacities;
pub(super) use placing::standing;
use rounds::Round;

const MAX_BUNDLES: usize = 100_000;

/// Groups that have lost bundles come before new ones; within each, the older first.
type Priority = (bool, i64, GroupId);

enum Progress {
    Waiting,
    /// A raylet refused, and the next try is at this time.
    BackingOff(Time),
    Reserving(Round),
    Placed,
}

pub struct Group {
    pub record: PlacementGroupTableData,
    /// By bundle.
    demands: Vec<Demand>,
    progress: Progress,
    refusals: u32,
    bytes: usize,
}

impl Group {
    fn new(record: PlacementGroupTableData) -> Result<Self, Invalid> {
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
    fn store(&self, id: GroupId, turn: &mut Turn) {
        turn.put(GROUPS, id, || match self.record.state() {
            GroupState::Prepared if self.unplaced().next().is_some() => {
                encoded(&PlacementGroupTableData { state: GroupState::Rescheduling.into(), ..self.record.clone() })
            }
            _ => encoded(&self.record),
        });
    }

    fn priority(&self, id: GroupId) -> Priority {
        (
            self.record.state() == GroupState::Pending,
            self.record.stats.unwrap_or_default().creation_request_received_ns,
            id,
        )
    }

    fn name(&self) -> Option<(String, String)> {
        (!self.record.name.is_empty()).then(|| (self.record.ray_namespace.clone(), self.record.name.clone()))
    }

    fn creator(&self) -> Option<ActorId> {
        ActorId::parse(&self.record.creator_actor_id).ok()
    }

    fn is_abandoned(&self) -> bool {
        !self.record.is_detached && self.record.creator_job_dead && self.record.creator_actor_dead
    }

    fn stats(&mut self) -> &mut PlacementGroupStats {
        self.record.stats.get_or_insert_default()
    }

    /// The indexes of the placed bundles, by node.
    fn placed(&self) -> BTreeMap<NodeId, Vec<usize>> {
        let mut placed = BTreeMap::<_, Vec<_>>::new();
        for (index, bundle) in self.record.bundles.iter().enumerate() {
            if let Some(node) = node_of(bundle) {
                placed.entry(node).or_default().push(index);
            }
        }
        placed
    }

    pub(super) fn is_reserving(&self) -> bool {
        matches!(self.progress, Progress::Reserving(_))
    }

    pub fn unplaced(&self) -> impl Iterator<Item = usize> {
        (0..self.demands.len()).filter(|index| node_of(&self.record.bundles[*index]).is_none())
    }

    /// These bundles, as the raylet of `node` is told of them.
    fn bundles(&self, indexes: &[usize], node: NodeId) -> Vec<Bundle> {
        indexes.iter().map(|index| Bundle { node_id: node.bytes(), ..self.record.bundles[*index].clone() }).collect()
    }
}

/// Ray cuts a demand down to its unit, where Muster would round it. So six bundles of a sixth fit in one.
pub(super) fn as_ray_counts(demand: &BTreeMap<String, f64>) -> BTreeMap<String, f64> {
    let cut = |amount: f64| if amount.fract() == 0.0 { amount } else { (amount * 1e4).floor() / 1e4 };
    demand.iter().map(|(name, amount)| (name.clone(), cut(*amount))).collect()
}

pub fn node_of(bundle: &Bundle) -> Option<NodeId> {
    NodeId::parse(&bundle.node_id).ok()
}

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
        let (live, names, by_creator, by_node, waiting, untried, unsettled, capacities, rounds) = Default::default();
        let (budget, removed) = (
            Budget::new("ray_groups", 1_000_000, 2048 * MIB),
            Archive::new(Budget::new("ray_removed_groups", 100_000, 64 * MIB)),
        );
        Self { live, budget, removed, names, by_creator, by_node, waiting, untried, unsettled, capacities, rounds }
    }

    pub fn record(&self, id: &GroupId) -> Option<PlacementGroupTableData> {
        self.live.get(id).map(|group| group.record.clone()).or_else(|| self.removed.get(id).map(decoded))
    }

    pub fn named(&self, namespace: String, name: String) -> Option<PlacementGroupTableData> {
        self.record(self.names.get(&(namespace, name))?)
    }

    pub fn live(&self, ids: impl std::ops::RangeBounds<GroupId>) -> impl Iterator<Item = (&GroupId, &Group)> {
        self.live.range(ids)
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

    pub fn budgets(&self) -> [Budget; 2] {
        [self.budget, self.removed.budget]
    }

    pub(super) fn is_removed(&self, id: &GroupId) -> bool {
        self.removed.get(id).is_some()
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
        self.capacities.expect(&group.demands, 1);
        self.live.insert(id, group);
    }

    fn archive(&mut self, id: GroupId, record: &PlacementGroupTableData, rank: u64, turn: &mut Turn) {
        for (forgotten, _) in self.removed.insert(id, encoded(record), rank, record.encoded_len()) {
            turn.delete(GROUPS, forgotten);
        }
    }
}

impl State {
    /// Returns once the group is stored, before it is placed.
    pub fn create_group(&mut self, spec: PlacementGroupSpec, turn: &mut Turn) -> Result<(), Refusal> {
        let id = GroupId::parse(&spec.placement_group_id)?;
        if self.groups.live.contains_key(&id) || self.groups.is_removed(&id) {
            return Ok(());
        }
        require!(PlacementStrategy::try_from(spec.strategy).is_ok(), "there is no strategy {}", spec.strategy);
        let job = JobId::parse(&spec.creator_job_id)?;
        let unplaced = |(bundle, bundle_index): (Bundle, i32)| Bundle {
            bundle_id: Some(bundle::BundleIdentifier { placement_group_id: id.bytes(), bundle_index }),
            node_id: Bytes::new(),
            ..bundle
        };
        let group = Group::new(PlacementGroupTableData {
            placement_group_id: id.bytes(),
            name: spec.name,
            bundles: spec.bundles.into_iter().zip(0..).map(unplaced).collect(),
            strategy: spec.strategy,
            creator_job_id: spec.creator_job_id,
            creator_job_dead: spec.creator_job_dead || self.jobs.has_ended(&job),
            creator_actor_dead: spec.creator_actor_dead
                || ActorId::parse(&spec.creator_actor_id).is_ok_and(|actor| self.actors.is_destroyed(&actor)),
            creator_actor_id: spec.creator_actor_id,
            is_detached: spec.is_detached,
            ray_namespace: self.jobs.namespace(&job),
            stats: Some(PlacementGroupStats { creation_request_received_ns: turn.now.unix_ns(), ..Default::default() }),
            soft_target_node_id: spec.soft_target_node_id,
            placement_group_creation_timestamp_ms: turn.now.unix_ms() as i64,
            topology_strategy: spec.topology_strategy,
            ..Default::default()
        })?;
        group.check_topology()?;
        if let Some((_, name)) = group.name().filter(|name| self.groups.names.contains_key(name)) {
            return Err(Code::Invalid
                .refuse(format!("Failed to create placement group '{id}' because name '{name}' already exists.")));
        }
        self.groups.budget.room_for(group.bytes)?;
        group.store(id, turn);
        self.groups.enrol(id, group);
        self.queue_group(id);
        self.remove_if_abandoned(id, turn);
        Ok(())
    }

    /// Whatever phase the group is in, its nodes are told to free its bundles now.
    pub fn remove_group(&mut self, id: GroupId, turn: &mut Turn) {
        if !self.groups.live.contains_key(&id) {
            return;
        }
        self.interrupt(id, None, turn);
        let groups = &mut self.groups;
        let mut group = groups.live.remove(&id).expect("it is live");
        groups.budget.remove(group.bytes);
        group.name().filter(|name| groups.names.get(name) == Some(&id)).map(|name| groups.names.remove(&name));
        group.creator().map(|creator| groups.by_creator.remove(&(creator, id)));
        groups.capacities.expect(&group.demands, -1);
        for (node, indexes) in group.placed() {
            self.groups.by_node.remove(&(node, id));
            self.free_bundles(id, node, group.bundles(&indexes, node), turn);
        }
        group.record.set_state(GroupState::Removed);
        group.stats().set_scheduling_state(SchedulingState::Removed);
        group.store(id, turn);
        self.groups.archive(id, &group.record, turn.now.unix_ms(), turn);
        turn.then(Effect::GroupSettled(id, false));
        self.actors_lose_group(id, turn);
    }

    /// Answers the waits for a group that is already ready or removed.
    pub fn answer_waits(&self, id: GroupId, turn: &mut Turn) {
        match self.groups.live.get(&id) {
            Some(group) if group.record.state() == GroupState::Created => turn.then(Effect::GroupSettled(id, true)),
            None if self.groups.is_removed(&id) => turn.then(Effect::GroupSettled(id, false)),
            _ => {}
        }
    }

    pub(super) fn queue_group(&mut self, id: GroupId) {
        let group = self.groups.get_mut(&id);
        group.progress = Progress::Waiting;
        let priority = group.priority(id);
        self.groups.waiting.insert(priority);
        self.groups.untried.insert(priority);
    }

    /// Takes the group out of the queue, its back-off or its round. `refuser` holds nothing of that round.
    fn interrupt(&mut self, id: GroupId, refuser: Option<NodeId>, turn: &mut Turn) {
        let group = self.groups.get_mut(&id);
        let priority = group.priority(id);
        match std::mem::replace(&mut group.progress, Progress::Placed) {
            Progress::Waiting => _ = (self.groups.waiting.remove(&priority), self.groups.untried.remove(&priority)),
            Progress::BackingOff(until) => _ = self.alarms.remove(&(until, Alarm::RetryGroup(id))),
            Progress::Reserving(round) => self.abort_round(id, round, refuser, turn),
            Progress::Placed => {}
        }
    }

    pub(super) fn groups_lose_job(&mut self, job: JobId, turn: &mut Turn) {
        let created = self.groups.live.iter().filter(|(_, group)| group.record.creator_job_id == job.as_ref());
        for id in Vec::from_iter(created.map(|(id, _)| *id)) {
            self.lose_creator(id, |record| &mut record.creator_job_dead, turn);
        }
    }

    pub(super) fn groups_lose_actor(&mut self, actor: ActorId, turn: &mut Turn) {
        for id in under(&self.groups.by_creator, actor) {
            self.lose_creator(id, |record| &mut record.creator_actor_dead, turn);
        }
    }

    fn lose_creator(&mut self, id: GroupId, flag: fn(&mut PlacementGroupTableData) -> &mut bool, turn: &mut Turn) {
        let Some(group) = self.groups.live.get_mut(&id) else { return };
        if !std::mem::replace(flag(&mut group.record), true) {
            group.store(id, turn);
            self.remove_if_abandoned(id, turn);
        }
    }

    fn remove_if_abandoned(&mut self, id: GroupId, turn: &mut Turn) {
        if self.groups.live[&id].is_abandoned() {
            self.remove_group(id, turn);
        }
    }

    pub(super) fn restore_groups(&mut self, contents: &mut Contents, turn: &mut Turn) -> anyhow::Result<()> {
        for mut record in contents.take_records::<PlacementGroupTableData>(GROUPS)? {
            let id = GroupId::parse(&record.placement_group_id)?;
            if record.state() == GroupState::Removed {
                self.groups.archive(id, &record, record.placement_group_creation_timestamp_ms as u64, turn);
                continue;
            }
            // Stock may not have stored the end of the group's job, or the loss of a node.
            record.creator_job_dead |= JobId::parse(&record.creator_job_id).is_ok_and(|job| self.jobs.has_ended(&job));
            let lost =
                record.bundles.iter_mut().filter(|bundle| node_of(bundle).is_none_or(|node| !self.is_alive(&node)));
            lost.for_each(|bundle| bundle.node_id.clear());
            self.groups.enrol(id, Group { progress: Progress::Placed, ..Group::new(record)? });
            self.resume_group(id, turn);
            self.remove_if_abandoned(id, turn);
        }
        Ok(())
    }

    /// Stock does not store that a group's creator has died.
    pub(super) fn resume_groups(&mut self, turn: &mut Turn) {
        for (creator, _) in self.groups.by_creator.clone() {
            if !self.actors.is_living(&creator) {
                self.groups_lose_actor(creator, turn);
            }
        }
    }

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
            let is_whole = group.unplaced().next().is_none();
            assert_eq!(
                group.record.state() == GroupState::Created,
                matches!(group.progress, Progress::Placed),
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
