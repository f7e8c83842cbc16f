//! A group's creation, and its removal by a client or with its creator.

use bytes::Bytes;
use muster_gcs::machine::Row;
use muster_proto::ray::placement_group_stats::SchedulingState;
use muster_proto::ray::placement_group_table_data::PlacementGroupState as GroupState;
use muster_proto::ray::{Bundle, PlacementGroupSpec, PlacementGroupStats, PlacementGroupTableData, bundle};

use super::group::{Group, ended};
use super::{Groups, Step, log};
use crate::error::{Code, Error};
use crate::ids::{ActorId, GroupId, JobId, under};
use crate::state::step::{Effect, Event, Turn};

impl Groups {
    /// The group is placed in a later turn. A repeat changes nothing.
    pub fn create(&mut self, spec: PlacementGroupSpec, step: &mut Step) -> Result<(), Error> {
        let id = GroupId::parse(&spec.placement_group_id)?;
        if self.table.knows(&id) {
            return Ok(());
        }
        let job = JobId::parse(&spec.creator_job_id)?;
        let unplaced = |(bundle, bundle_index): (Bundle, i32)| Bundle {
            bundle_id: Some(bundle::BundleIdentifier { placement_group_id: id.bytes(), bundle_index }),
            node_id: Bytes::new(),
            ..bundle
        };
        let group = Group::admit(PlacementGroupTableData {
            placement_group_id: id.bytes(),
            name: spec.name,
            bundles: spec.bundles.into_iter().zip(0..).map(unplaced).collect(),
            strategy: spec.strategy,
            creator_job_id: spec.creator_job_id,
            creator_job_dead: spec.creator_job_dead || step.others.jobs.has_ended(&job),
            creator_actor_id: spec.creator_actor_id,
            creator_actor_dead: spec.creator_actor_dead,
            is_detached: spec.is_detached,
            ray_namespace: step.others.jobs.namespace(&job),
            stats: Some(PlacementGroupStats { creation_request_received_ns: step.now.unix_ns(), ..Default::default() }),
            soft_target_node_id: spec.soft_target_node_id,
            placement_group_creation_timestamp_ms: step.now.unix_ms() as i64,
            topology_strategy: spec.topology_strategy,
            ..Default::default()
        })?;
        if group.qualified_name().is_some_and(|name| self.names.contains_key(&name)) {
            let name = &group.record.name;
            let message = format!("Failed to create placement group '{id}' because name '{name}' already exists.");
            return Err(Code::Invalid.error(message));
        }
        self.table.budget.check_fits(group.bytes())?;
        log(id, &group, "a client created it", step);
        self.index(id, &group);
        self.table.insert(id, group);
        self.enqueue(id);
        self.remove_if_abandoned(id, step);
        Ok(())
    }

    /// Whatever phase the group is in, its nodes are told to free its bundles now.
    pub fn remove(&mut self, id: GroupId, cause: &str, step: &mut Step) {
        if !self.is_live(&id) {
            return;
        }
        self.interrupt(id, None, step);
        self.set_scheduling_state(id, SchedulingState::Removed);
        self.set_state(id, GroupState::Removed, cause, step);
        let group = self.table.remove(&id).expect("it is live");
        self.unindex(id, &group);
        for (node, indexes) in group.placed() {
            self.free_bundles(id, node, group.bundles(&indexes, node), step);
        }
        let now_ms = step.now.unix_ms();
        self.table.archive(id, ended(&group.record, now_ms), now_ms);
        step.emit(Effect::GroupSettled { group: id, is_ready: false });
        step.raise(Event::GroupRemoved(id));
    }

    pub fn answer_waits(&self, id: GroupId, turn: &mut Turn) {
        let is_ready = self.table.get(&id).is_some_and(|group| group.record.state() == GroupState::Created);
        if is_ready || self.is_removed(&id) {
            turn.emit(Effect::GroupSettled { group: id, is_ready });
        }
    }

    pub fn on_job_ended(&mut self, job: JobId, step: &mut Step) {
        for id in under(&self.by_job, job) {
            if !self.group(&id).record.creator_job_dead {
                self.group_mut(&id).record.creator_job_dead = true;
                self.remove_if_abandoned(id, step);
            }
        }
    }

    pub fn on_actor_stopped(&mut self, actor: ActorId, step: &mut Step) {
        for id in under(&self.by_creator, actor) {
            if !self.group(&id).record.creator_actor_dead {
                self.group_mut(&id).record.creator_actor_dead = true;
                self.remove_if_abandoned(id, step);
            }
        }
    }

    pub(super) fn remove_if_abandoned(&mut self, id: GroupId, step: &mut Step) {
        if self.group(&id).is_abandoned() {
            self.remove(id, "the job or actor that created it has ended", step);
        }
    }
}
