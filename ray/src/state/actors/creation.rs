//! Register, create, lease a worker, push the constructor.
//!
//! Every lease is stored before it is asked for, and until its actor runs or its worker is dealt with. So whatever
//! the last GCS left queued or granted at a raylet, the next one can cancel.

use std::time::Duration;

use muster_proto::ray::actor_death_cause::Context;
use muster_proto::ray::actor_table_data::ActorState;
use muster_proto::ray::request_worker_lease_reply::SchedulingFailureType as Failure;
use muster_proto::ray::*;

use super::record::{self, Creation};
use super::{Site, announce, warn_driver};
use crate::ids::{ActorId, LeaseId, NodeId, WorkerId, job_of};
use crate::refusal::{Code, Refusal};
use crate::state::calls::{Ask, Peer, call, call_after};
use crate::state::{ACTOR_TASKS, ACTORS, Effect, LEASES, State, Turn, decoded, encoded};

const CANCEL_AGAIN: Duration = Duration::from_millis(500);

impl State {
    pub fn register_actor(&mut self, creation: Creation, turn: &mut Turn) -> Result<(), Refusal> {
        let id = creation.id;
        if self.actors.is_registered(&id) || self.actors.is_destroyed(&id) {
            return Ok(());
        }
        let mut actor = creation.into_actor(turn.now);
        if actor.record.ray_namespace.is_empty() {
            actor.record.ray_namespace = self.jobs.namespace(&job_of(&id));
        }
        if let Some((namespace, name)) = actor.name().filter(|name| self.actors.names.contains_key(name)) {
            return Err(Code::AlreadyExists
                .refuse(format!("Actor with name '{name}' already exists in the namespace {namespace}")));
        }
        self.actors.budget.room_for(actor.bytes)?;
        if actor.record.is_detached && actor.name().is_some() && is_uuid(&actor.record.ray_namespace) {
            let namespace = &actor.record.ray_namespace;
            let text = format!(
                "This detached actor is in an anonymous namespace. To reach it from another job, connect with ray.init(namespace=\"{namespace}\")."
            );
            warn_driver(job_of(&id), "detached_actor_anonymous_namespace", text, turn);
        }
        turn.put(ACTOR_TASKS, id, || actor.task.clone());
        announce(id, &actor.record, turn);
        let owner_is_dead = self.workers.is_dead(&actor.owner.id)
            || self.nodes.get(&actor.owner.node).is_some_and(|node| !node.is_alive());
        self.enrol(id, actor, turn);
        if owner_is_dead {
            self.on_owner_died(id, "It was already gone when the actor was registered.", turn);
        }
        Ok(())
    }

    /// The answer comes as [`Effect::Created`], in this turn or a later one.
    pub fn create_actor(&mut self, Creation { id, task, .. }: Creation, turn: &mut Turn) -> Result<(), Refusal> {
        let Some(actor) = self.actors.registered.get_mut(&id) else {
            let record = self.actors.record(&id).ok_or_else(|| Code::Invalid.refuse("The actor is not registered."))?;
            answer_cancelled(id, &record, turn);
            return Ok(());
        };
        match actor.record.state() {
            ActorState::DependenciesUnready => {
                // Resolving has put the arguments' values in the task.
                let bytes = actor.bytes + task.len().saturating_sub(actor.task.len());
                self.actors.budget.resize(std::mem::replace(&mut actor.bytes, bytes), bytes);
                actor.task = task;
                actor.record.set_state(ActorState::PendingCreation);
                turn.put(ACTOR_TASKS, id, || actor.task.clone());
                announce(id, &actor.record, turn);
                self.find_worker(id, turn);
            }
            ActorState::Alive => self.answer_created(id, None, turn),
            ActorState::Dead => answer_cancelled(id, &actor.record, turn),
            ActorState::PendingCreation | ActorState::Restarting => {}
        }
        Ok(())
    }

    pub(super) fn find_worker(&mut self, id: ActorId, turn: &mut Turn) {
        self.find_worker_after(Duration::ZERO, id, turn);
    }

    /// The owner's raylet is asked if the actor needs resources, since it knows of the owner's other requests.
    fn find_worker_after(&mut self, pause: Duration, id: ActorId, turn: &mut Turn) {
        self.actors.move_to(id, Site::Nowhere);
        let actor = &self.actors.registered[&id];
        if actor.group().is_some_and(|group| self.groups.is_removed(&group)) {
            return self.on_group_removed(id, "", turn);
        }
        let home =
            Some(actor.owner.node).filter(|node| !actor.record.required_resources.is_empty() && self.is_ready(node));
        match home.or_else(|| self.rng.choice(&self.ready_nodes).copied()) {
            Some(node) => self.request_lease(pause, id, node, false, turn),
            None => _ = self.actors.homeless.insert(id),
        }
    }

    pub(in crate::state) fn lease_homeless_actors(&mut self, turn: &mut Turn) {
        for id in self.actors.homeless.clone() {
            self.find_worker(id, turn);
        }
    }

    fn is_ready(&self, node: &NodeId) -> bool {
        self.nodes.get(node).is_some_and(|node| node.is_ready())
    }

    fn request_lease(&mut self, pause: Duration, id: ActorId, node: NodeId, grant_or_reject: bool, turn: &mut Turn) {
        let (lease, actor) = (LeaseId::drawn_from(&mut self.rng), &self.actors.registered[&id]);
        let lease_spec = Some(record::lease_spec(lease, decoded(&actor.task), actor.record.num_restarts));
        let request = RequestWorkerLeaseRequest { lease_spec, grant_or_reject, ..Default::default() };
        self.actors.move_to(id, Site::Leasing { node, lease });
        turn.put(LEASES, lease, || node.bytes());
        call_after(pause, node, Ask::Lease(id, lease, Box::new(request)), turn);
    }

    pub(in crate::state) fn on_lease_reply(
        &mut self,
        id: ActorId,
        lease: LeaseId,
        node: NodeId,
        reply: RequestWorkerLeaseReply,
        turn: &mut Turn,
    ) {
        let granted = Peer::parse(reply.worker_address.as_ref()).ok().filter(|worker| worker.node == node);
        if !self.actors.is_leasing(&id, &lease) {
            self.actors.abandoned.remove(&lease);
            return if granted.is_some() {
                self.on_lease_in_doubt(lease, node, turn)
            } else {
                turn.delete(LEASES, lease)
            };
        }
        if let Some(worker) = granted
            .filter(|worker| !self.workers.is_dead(&worker.id) && !self.actors.by_worker.contains_key(&worker.id))
        {
            let record = &mut self.actors.get_mut(&id).record;
            (record.address, record.pid, record.resource_mapping) =
                (reply.worker_address, reply.worker_pid, reply.resource_mapping);
            turn.put(ACTORS, id, || encoded(record));
            turn.put(LEASES, lease, || [&node.0[..], &worker.id.0, &id.0].concat());
            self.actors.move_to(id, Site::Constructing { worker: worker.clone(), lease: Some(lease) });
            return self.push_constructor(id, worker, turn);
        }

        turn.delete(LEASES, lease);
        self.actors.move_to(id, Site::Nowhere);
        let referral = reply.retry_at_raylet_address.as_ref().and_then(|raylet| NodeId::parse(&raylet.node_id).ok());
        let group_lives =
            self.actors.registered[&id].group().is_some_and(|group| self.groups.live(group..=group).next().is_some());
        let detail = &reply.scheduling_failure_message;
        let unschedulable =
            |error_message| Context::ActorUnschedulableContext(ActorUnschedulableContext { error_message });
        match (reply.canceled.then(|| reply.failure_type()), referral) {
            (Some(Failure::SchedulingCancelledPlacementGroupRemoved), _) if !group_lives => {
                self.on_group_removed(id, detail, turn)
            }
            (Some(Failure::SchedulingCancelledUnschedulable), _) => {
                self.destroy(id, unschedulable(detail.clone()), true, turn)
            }
            (Some(Failure::SchedulingCancelledWorkerStartupFailed), _) => {
                let text = format!("Could not create the actor because worker startup repeatedly failed.\n{detail}");
                self.destroy(id, unschedulable(text), true, turn);
            }
            (Some(Failure::SchedulingCancelledRuntimeEnvSetupFailed), _) => {
                let error_message = format!(
                    "Could not create the actor because its associated runtime env failed to be created.\n{detail}"
                );
                self.destroy(
                    id,
                    Context::RuntimeEnvFailedContext(RuntimeEnvFailedContext { error_message }),
                    true,
                    turn,
                );
            }
            (None, Some(other)) if self.is_ready(&other) => self.request_lease(Duration::ZERO, id, other, true, turn),
            (None, None) if reply.rejected => self.find_worker(id, turn),
            _ => self.find_worker_after(self.config.lease_retry, id, turn),
        }
    }

    /// The request is still open, and its reply will say whether there is a worker to give back.
    pub(super) fn abandon_lease(&mut self, lease: LeaseId, node: NodeId, turn: &mut Turn) {
        if self.is_alive(&node) {
            self.actors.abandoned.insert(lease);
            call(node, Ask::CancelLease(lease), turn);
        }
    }

    /// The raylet may have queued the lease or granted it, and no constructor was sent.
    pub(in crate::state) fn on_lease_in_doubt(&mut self, lease: LeaseId, node: NodeId, turn: &mut Turn) {
        self.actors.abandoned.remove(&lease);
        if self.is_alive(&node) {
            call(node, Ask::ReturnLease { lease, spoiled: false }, turn)
        } else {
            turn.delete(LEASES, lease)
        }
    }

    /// A cancellation can overtake its request, so it is repeated until the request has ended.
    pub(in crate::state) fn on_lease_cancelled(&mut self, lease: LeaseId, node: NodeId, turn: &mut Turn) {
        if self.actors.abandoned.contains(&lease) && self.is_alive(&node) {
            call_after(CANCEL_AGAIN, node, Ask::CancelLease(lease), turn);
        }
    }

    pub(super) fn push_constructor(&mut self, id: ActorId, worker: Peer, turn: &mut Turn) {
        let actor = &self.actors.registered[&id];
        let request = PushTaskRequest {
            intended_worker_id: worker.id.bytes(),
            task_spec: Some(record::with_attempt(&actor.task, actor.record.num_restarts)),
            sequence_number: -1,
            client_processed_up_to: -1,
            resource_mapping: actor.record.resource_mapping.clone(),
        };
        call(worker.node, Ask::Push(worker, id, Box::new(request)), turn);
    }

    /// A constructor that raised also ends here. Its worker then exits, and that report carries the exception.
    pub(in crate::state) fn on_constructed(
        &mut self,
        id: ActorId,
        on: WorkerId,
        reply: PushTaskReply,
        turn: &mut Turn,
    ) {
        let Some(Site::Constructing { worker, lease }) = self.actors.site(&id).cloned() else { return };
        if worker.id != on {
            return;
        }
        lease.inspect(|lease| turn.delete(LEASES, lease));
        let actor = self.actors.get_mut(&id);
        let record = &mut actor.record;
        if record.state() != ActorState::Restarting {
            record.start_time = turn.now.unix_ms();
        }
        record.set_state(ActorState::Alive);
        (record.timestamp, record.node_id, record.preempted) =
            (turn.now.unix_ms() as f64, Some(worker.node.bytes()), false);
        (record.repr_name, actor.borrowed_refs) = (reply.actor_repr_name.unwrap_or_default(), reply.borrowed_refs);
        announce(id, record, turn);
        self.actors.move_to(id, Site::Running { worker });
        self.answer_created(
            id,
            reply.is_application_error.then(|| Code::CreationTaskError.status(reply.task_execution_error)),
            turn,
        );
    }

    fn answer_created(&self, id: ActorId, status: Option<GcsStatus>, turn: &mut Turn) {
        let actor = &self.actors.registered[&id];
        let (actor_address, borrowed_refs) = (actor.record.address.clone(), actor.borrowed_refs.clone());
        turn.then(Effect::Created(
            id,
            Box::new(CreateActorReply { status, actor_address, borrowed_refs, death_cause: None }),
        ));
    }
}

pub(super) fn answer_cancelled(id: ActorId, record: &ActorTableData, turn: &mut Turn) {
    let status = Some(Code::SchedulingCancelled.status("Actor creation cancelled."));
    turn.then(Effect::Created(
        id,
        Box::new(CreateActorReply { status, death_cause: record.death_cause.clone(), ..Default::default() }),
    ));
}

/// Ray gives a job without a namespace a random UUID for one.
fn is_uuid(text: &str) -> bool {
    text.split('-').map(str::len).eq([8, 4, 4, 4, 12])
        && text.chars().all(|letter| letter == '-' || letter.is_ascii_hexdigit())
}
