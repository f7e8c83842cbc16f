//! Everything that can be asked of the machine, or told to it, and the part that each goes to.

use std::sync::Arc;
use std::time::Duration;

use muster_common::Invalid;
use muster_common::id::Id;
use muster_gcs::budget::Full;
use muster_gcs::nodes::reports::Report;
use muster_proto::ray::autoscaler::DrainNodeRequest;
use muster_proto::ray::{GcsNodeInfo, JobTableData, NodeDeathInfo, PlacementGroupSpec, WorkerTableData};
use muster_proto::v1::Death;

use super::RayState;
use super::actors::Creation;
use super::nodes::Drainer;
use super::step::{Step, Turn};
use crate::error::Error;
use crate::ids::{ActorId, GroupId, JobId, NodeId, SubscriberId};

impl RayState {
    pub fn register_node(&mut self, info: GcsNodeInfo, turn: &mut Turn) -> Result<(), Error> {
        self.nodes.register(info, &mut Step::new(turn, &mut self.events))
    }

    pub fn unregister_node(&mut self, node: NodeId, cause: NodeDeathInfo, turn: &mut Turn) {
        self.nodes.unregister(node, cause, &mut Step::new(turn, &mut self.events));
    }

    pub fn remove_node(&mut self, node: NodeId, death: Death, turn: &mut Turn) {
        self.nodes.remove(node, death, &mut Step::new(turn, &mut self.events));
    }

    pub fn shut_down_node(&mut self, node: NodeId, turn: &mut Turn) {
        self.nodes.shut_down(node, &mut Step::new(turn, &mut self.events));
    }

    /// The failure detector's verdict.
    pub fn on_node_failed(&mut self, node: NodeId, death: Death, turn: &mut Turn) {
        self.nodes.on_failed(node, death, &mut Step::new(turn, &mut self.events));
    }

    /// The node takes no work until each of these has been followed by a [`RayState::on_node_answered`].
    pub fn on_node_unanswered(&mut self, node: NodeId, request: &'static str, turn: &mut Turn) {
        self.nodes.on_unanswered(node, request, &mut Step::new(turn, &mut self.events));
    }

    pub fn on_node_answered(&mut self, node: NodeId, turn: &mut Turn) {
        self.nodes.on_answered(node, &mut Step::new(turn, &mut self.events));
    }

    pub fn on_drain_accepted(&mut self, node: NodeId, request: DrainNodeRequest, by: Drainer, turn: &mut Turn) {
        self.nodes.drain(node, request, by, &mut Step::new(turn, &mut self.events));
    }

    /// `drain_deadline_ms` is set if the node says that it is draining.
    pub fn on_view(&mut self, node: NodeId, view: Arc<Report>, drain_deadline_ms: Option<i64>, turn: &mut Turn) {
        if let Some(deadline_ms) = drain_deadline_ms {
            self.nodes.on_seen_draining(node, deadline_ms, &mut Step::new(turn, &mut self.events));
        }
        self.groups.on_view(node, view);
    }

    /// A subscriber has missed messages. Only the news of a restart makes it subscribe and fetch again, and that goes
    /// through its raylet. A raylet's own subscriber has a random id, so for an unknown one every raylet is told.
    pub fn resubscribe(&mut self, Id(subscriber): SubscriberId, turn: &mut Turn) {
        let step = &mut Step::new(turn, &mut self.events);
        if let Some(node) = self.workers.node_of(&Id(subscriber)) {
            self.nodes.resubscribe(node, step);
        } else if !self.workers.is_dead(&Id(subscriber)) {
            self.nodes.resubscribe_all(step.now);
        }
    }

    pub fn resubscribe_node(&mut self, node: NodeId, turn: &mut Turn) {
        self.nodes.resubscribe(node, &mut Step::new(turn, &mut self.events));
    }

    pub fn add_worker(&mut self, worker: WorkerTableData, turn: &mut Turn) -> Result<(), Error> {
        self.workers.add(worker, &mut Step::new(turn, &mut self.events))
    }

    pub fn update_worker(&mut self, id: &[u8], change: impl FnOnce(&mut WorkerTableData)) -> Result<(), Error> {
        self.workers.update(id, change)
    }

    pub fn on_worker_exit(&mut self, report: WorkerTableData, turn: &mut Turn) -> Result<(), Invalid> {
        self.workers.on_reported_exit(&report, &mut Step::new(turn, &mut self.events))
    }

    pub fn next_job_id(&mut self, turn: &mut Turn) -> Result<i32, Error> {
        self.jobs.next_id(turn)
    }

    pub fn add_job(&mut self, job: JobTableData, turn: &mut Turn) -> Result<(), Error> {
        self.jobs.add(job, &mut Step::new(turn, &mut self.events))
    }

    pub fn finish_job(&mut self, job: JobId, turn: &mut Turn) {
        self.jobs.finish(job, "its driver has exited", &mut Step::new(turn, &mut self.events));
    }

    pub fn pin(&mut self, uri: String, duration: Duration, turn: &Turn) -> Result<(), Full> {
        self.packages.pin(uri, turn.now + duration)
    }

    pub fn create_group(&mut self, mut spec: PlacementGroupSpec, turn: &mut Turn) -> Result<(), Error> {
        let creator = ActorId::parse(&spec.creator_actor_id);
        spec.creator_actor_dead |= creator.is_ok_and(|actor| self.actors.is_destroyed(&actor));
        self.with_groups(turn, |groups, step| groups.create(spec, step))
    }

    pub fn remove_group(&mut self, group: GroupId, turn: &mut Turn) {
        self.with_groups(turn, |groups, step| groups.remove(group, "a client removed it", step));
    }

    /// Answers the waits for a group that is already ready or removed.
    pub fn answer_waits(&self, group: GroupId, turn: &mut Turn) {
        self.groups.answer_waits(group, turn);
    }

    pub fn register_actor(&mut self, creation: Creation, turn: &mut Turn) -> Result<(), Error> {
        self.with_actors(turn, |actors, step| actors.register(creation, step))
    }

    /// The answer comes as `Effect::Created`, in this turn or a later one.
    pub fn create_actor(&mut self, creation: Creation, turn: &mut Turn) -> Result<(), Error> {
        self.with_actors(turn, |actors, step| actors.create(creation, step))
    }

    pub fn kill_actor(&mut self, id: &[u8], force: bool, no_restart: bool, turn: &mut Turn) -> Result<(), Error> {
        self.with_actors(turn, |actors, step| actors.kill(id, force, no_restart, step))
    }

    pub fn on_out_of_scope(&mut self, actor: ActorId, lineage_restarts: u64, turn: &mut Turn) {
        self.with_actors(turn, |actors, step| actors.on_out_of_scope(actor, lineage_restarts, step));
    }

    pub fn restart_for_lineage(&mut self, id: &[u8], lineage_restarts: u64, turn: &mut Turn) -> Result<(), Error> {
        self.with_actors(turn, |actors, step| actors.restart_for_lineage(id, lineage_restarts, step))
    }

    pub fn preempt_actors(&mut self, node: NodeId, turn: &mut Turn) {
        self.with_actors(turn, |actors, step| actors.preempt(node, step));
    }
}
