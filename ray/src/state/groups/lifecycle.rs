//! A group's creation, and its removal by a client or with its creator.

use bytes::Bytes;
use muster_common::require;
use muster_proto::ray::placement_group_stats::SchedulingState;
use muster_proto::ray::placement_group_table_data::PlacementGroupState as GroupState;
use muster_proto::ray::{
    Bundle, PlacementGroupSpec, PlacementGroupStats, PlacementGroupTableData, PlacementStrategy, bundle,
};

use super::group::{Group, Progress};
use crate::ids::{ActorId, GroupId, JobId, NodeId, under};
use crate::refusal::{Code, Refusal};
use crate::state::{Alarm, Effect, State, Turn};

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
        self.groups.budget.check_fits(group.bytes)?;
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
        let mut group = self.groups.unenrol(id);
        for (node, indexes) in group.placed() {
            self.free_bundles(id, node, group.bundles(&indexes, node), turn);
        }
        group.record.set_state(GroupState::Removed);
        group.stats().set_scheduling_state(SchedulingState::Removed);
        group.store(id, turn);
        self.groups.archive(id, &group.record, turn.now.unix_ms(), turn);
        turn.emit(Effect::GroupSettled(id, false));
        self.actors_lose_group(id, turn);
    }

    /// Answers the waits for a group that is already ready or removed.
    pub fn answer_waits(&self, id: GroupId, turn: &mut Turn) {
        match self.groups.live.get(&id) {
            Some(group) if group.record.state() == GroupState::Created => turn.emit(Effect::GroupSettled(id, true)),
            None if self.groups.is_removed(&id) => turn.emit(Effect::GroupSettled(id, false)),
            _ => {}
        }
    }

    pub(in crate::state) fn queue_group(&mut self, id: GroupId) {
        let group = self.groups.get_mut(&id);
        group.progress = Progress::Waiting;
        let priority = group.priority(id);
        self.groups.waiting.insert(priority);
        self.groups.untried.insert(priority);
    }

    /// Takes the group out of the queue, its back-off or its round. `refuser` holds nothing of that round.
    pub(super) fn interrupt(&mut self, id: GroupId, refuser: Option<NodeId>, turn: &mut Turn) {
        let group = self.groups.get_mut(&id);
        let priority = group.priority(id);
        match std::mem::replace(&mut group.progress, Progress::Idle) {
            Progress::Waiting => {
                self.groups.waiting.remove(&priority);
                self.groups.untried.remove(&priority);
            }
            Progress::BackingOff(until) => self.alarms.cancel(until, Alarm::RetryGroup(id)),
            Progress::Reserving(round) => self.abort_round(id, round, refuser, turn),
            Progress::Idle => {}
        }
    }

    pub(in crate::state) fn groups_lose_job(&mut self, job: JobId, turn: &mut Turn) {
        let created = self.groups.live.iter().filter(|(_, group)| group.record.creator_job_id == job.as_ref());
        for id in Vec::from_iter(created.map(|(id, _)| *id)) {
            self.lose_creator(id, |record| &mut record.creator_job_dead, turn);
        }
    }

    pub(in crate::state) fn groups_lose_actor(&mut self, actor: ActorId, turn: &mut Turn) {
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

    pub(super) fn remove_if_abandoned(&mut self, id: GroupId, turn: &mut Turn) {
        if self.groups.live[&id].is_abandoned() {
            self.remove_group(id, turn);
        }
    }
}
