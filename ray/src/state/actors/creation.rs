//! Register, create, and push the constructor to the worker that was leased.

use muster_gcs::machine::Row;
use muster_proto::ray::actor_table_data::ActorState;
use muster_proto::ray::*;

use super::actor::{CreationTask, Placement};
use super::causes::OwnerLoss;
use super::record::Creation;
use super::rows::record_of;
use super::{Actors, Step, publish, tell};
use crate::error::{Code, Error};
use crate::events::Record;
use crate::ids::{ActorId, JobId, WorkerId, job_of};
use crate::state::calls::{Rpc, WorkerAddress};
use crate::state::step::{Effect, Turn};
use crate::state::tables::QualifiedName;
use crate::wire::warning;

impl Actors {
    /// A repeat changes nothing.
    pub fn register(&mut self, creation: Creation, step: &mut Step) -> Result<(), Error> {
        let id = creation.id;
        if self.table.knows(&id) {
            return Ok(());
        }
        let task = CreationTask { spec: creation.task.clone(), attempt: None };
        let mut actor = creation.into_actor(step.now);
        if actor.record.ray_namespace.is_empty() {
            actor.record.ray_namespace = step.others.jobs.namespace(&job_of(&id));
        }
        if let Some(QualifiedName { namespace, name }) = actor.qualified_name().filter(|it| self.names.contains_key(it))
        {
            let message = format!("Actor with name '{name}' already exists in the namespace {namespace}");
            return Err(Code::AlreadyExists.error(message));
        }
        self.table.budget.check_fits(actor.bytes())?;
        if actor.record.is_detached && !actor.record.name.is_empty() && is_uuid(&actor.record.ray_namespace) {
            warn_of_anonymous_namespace(job_of(&id), &actor.record.ray_namespace, step);
        }
        publish(id, &actor.record, step);
        tell(id, &actor.record, format!("worker {:.12} registered it", actor.owner.id), step);
        if self.records_events {
            step.record(Record::Actor { record: actor.record.clone().into(), was: None });
        }
        let is_owner_dead = step.others.workers.is_dead(&actor.owner.id) || step.is_dead(&actor.owner.node);
        self.index(id, &actor, step);
        self.table.insert(id, actor);
        self.tasks.insert(id, task);
        if is_owner_dead {
            self.on_owner_died(id, OwnerLoss::BeforeRegistration, step);
        } else {
            self.watch_references(id, step);
        }
        Ok(())
    }

    pub fn create(&mut self, Creation { id, task, .. }: Creation, step: &mut Step) -> Result<(), Error> {
        let Some(actor) = self.table.get(&id) else {
            let record =
                record_of(&self.table, &id).ok_or_else(|| Code::Invalid.error("The actor is not registered."))?;
            answer_cancelled(id, &record, step);
            return Ok(());
        };
        match actor.record.state() {
            ActorState::DependenciesUnready => {
                // Resolving has put the arguments' values in the task.
                self.actor_mut(&id).task_bytes = task.len();
                self.tasks.insert(id, CreationTask { spec: task, attempt: None });
                self.set_state(id, ActorState::PendingCreation, "its arguments are ready".into(), step);
                self.find_worker(id, step);
            }
            ActorState::Alive => self.answer_created(id, None, step),
            ActorState::Dead => answer_cancelled(id, &actor.record, step),
            ActorState::PendingCreation | ActorState::Restarting => {}
        }
        Ok(())
    }

    /// A constructor that raised also ends here. Its worker then exits, and that report carries the exception.
    pub fn on_constructed(&mut self, id: ActorId, on: WorkerId, reply: PushTaskReply, step: &mut Step) {
        let Some(Placement::Constructing { worker, lease }) = self.placement(&id).cloned() else { return };
        if worker.id != on {
            return;
        }
        if let Some(lease) = lease {
            self.forget_lease(lease);
        }
        let actor = self.actor_mut(&id);
        actor.borrowed_refs = reply.borrowed_refs;
        let record = &mut actor.record;
        if record.state() != ActorState::Restarting {
            record.start_time = step.now.unix_ms();
        }
        record.timestamp = step.now.unix_ms() as f64;
        record.node_id = Some(worker.node.bytes());
        record.preempted = false;
        record.repr_name = reply.actor_repr_name.unwrap_or_default();
        let pid = record.pid;
        let cause = format!("its constructor has run, in process {pid} of node {:.12}", worker.node);
        self.set_state(id, ActorState::Alive, cause, step);
        self.move_to(id, Placement::Running { worker });
        let status = reply.is_application_error.then(|| Code::CreationTaskError.status(reply.task_execution_error));
        self.answer_created(id, status, step);
    }

    /// Asks the owner to say when nothing refers to the actor any more.
    pub(super) fn watch_references(&self, id: ActorId, step: &mut Step) {
        let actor = self.actor(&id);
        if !actor.record.is_detached {
            step.call(actor.owner.node, Rpc::AwaitRefDeleted(actor.owner.clone(), id));
        }
    }

    pub(super) fn push_constructor(&self, id: ActorId, worker: WorkerAddress, step: &mut Step) {
        let request = PushTaskRequest {
            intended_worker_id: worker.id.bytes(),
            task_spec: Some(self.task(&id).encode()),
            sequence_number: -1,
            client_processed_up_to: -1,
            resource_mapping: self.actor(&id).record.resource_mapping.clone(),
        };
        step.call(worker.node, Rpc::Push(worker, id, Box::new(request)));
    }

    fn answer_created(&self, id: ActorId, status: Option<GcsStatus>, turn: &mut Turn) {
        let actor = self.actor(&id);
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
