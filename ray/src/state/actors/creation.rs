//! Register, create, and push the constructor to the worker that was leased.

use muster_proto::ray::actor_table_data::ActorState;
use muster_proto::ray::*;

use super::causes::OwnerLoss;
use super::record::{self, Creation};
use super::{Site, announce};
use crate::ids::{ActorId, JobId, WorkerId, job_of};
use crate::refusal::{Code, Refusal};
use crate::state::calls::{Ask, Peer, call};
use crate::state::{ACTOR_TASKS, Effect, LEASES, State, Turn};
use crate::wire::warning;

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
        self.actors.budget.check_fits(actor.bytes)?;
        if actor.record.is_detached && actor.name().is_some() && is_uuid(&actor.record.ray_namespace) {
            warn_of_anonymous_namespace(job_of(&id), &actor.record.ray_namespace, turn);
        }
        turn.put(ACTOR_TASKS, id, || actor.task.clone());
        announce(id, &actor.record, turn);
        let owner_is_dead = self.workers.is_dead(&actor.owner.id) || self.is_dead(&actor.owner.node);
        self.enrol(id, actor, turn);
        if owner_is_dead {
            self.on_owner_died(id, OwnerLoss::BeforeRegistration, turn);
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
        if let Some(lease) = lease {
            turn.delete(LEASES, lease);
        }
        let actor = self.actors.get_mut(&id);
        let record = &mut actor.record;
        if record.state() != ActorState::Restarting {
            record.start_time = turn.now.unix_ms();
        }
        record.set_state(ActorState::Alive);
        record.timestamp = turn.now.unix_ms() as f64;
        record.node_id = Some(worker.node.bytes());
        record.preempted = false;
        record.repr_name = reply.actor_repr_name.unwrap_or_default();
        actor.borrowed_refs = reply.borrowed_refs;
        announce(id, record, turn);
        self.actors.move_to(id, Site::Running { worker });
        let status = reply.is_application_error.then(|| Code::CreationTaskError.status(reply.task_execution_error));
        self.answer_created(id, status, turn);
    }

    fn answer_created(&self, id: ActorId, status: Option<GcsStatus>, turn: &mut Turn) {
        let actor = &self.actors.registered[&id];
        let actor_address = actor.record.address.clone();
        let borrowed_refs = actor.borrowed_refs.clone();
        let reply = CreateActorReply { status, actor_address, borrowed_refs, death_cause: None };
        turn.emit(Effect::Created(id, Box::new(reply)));
    }
}

pub(super) fn answer_cancelled(id: ActorId, record: &ActorTableData, turn: &mut Turn) {
    let status = Some(Code::SchedulingCancelled.status("Actor creation cancelled."));
    let reply = CreateActorReply { status, death_cause: record.death_cause.clone(), ..Default::default() };
    turn.emit(Effect::Created(id, Box::new(reply)));
}

fn warn_of_anonymous_namespace(job: JobId, namespace: &str, turn: &mut Turn) {
    let text = format!(
        "This detached actor is in an anonymous namespace. \
         To reach it from another job, connect with ray.init(namespace=\"{namespace}\")."
    );
    turn.emit(Effect::Publish(warning(job.to_string(), job, "detached_actor_anonymous_namespace", text, turn.now)));
}

/// Ray gives a job without a namespace a random UUID for one.
fn is_uuid(text: &str) -> bool {
    text.split('-').map(str::len).eq([8, 4, 4, 4, 12])
        && text.chars().all(|letter| letter == '-' || letter.is_ascii_hexdigit())
}
