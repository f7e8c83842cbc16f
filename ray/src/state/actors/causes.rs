//! Why an actor died, as Ray's clients are told.
//!
//! Programs and Ray's own tests match on the opening words of the messages here, which are therefore part of the
//! protocol.

use muster_common::text;
use muster_proto::ray::actor_death_cause::Context;
use muster_proto::ray::actor_died_error_context::Reason;
use muster_proto::ray::actor_table_data::ActorState;
use muster_proto::ray::node_death_info::Reason as NodeReason;
use muster_proto::ray::request_worker_lease_reply::SchedulingFailureType as Failure;
use muster_proto::ray::*;
use prost::Message;

use super::actor::Actor;
use crate::ids::NodeId;

const MAX_DESCRIPTION_BYTES: usize = 1000;

pub fn killed(actor: &Actor) -> Context {
    died(actor, Reason::RayKill, "The actor is dead because it was killed by `ray.kill`.".into())
}

pub fn out_of_scope(actor: &Actor) -> Context {
    died(actor, Reason::OutOfScope, "The actor is dead because all references to the actor were removed.".into())
}

pub fn ref_deleted(actor: &Actor) -> Context {
    let text = "The actor is dead because all references to the actor were removed including lineage ref count.";
    died(actor, Reason::RefDeleted, text.into())
}

pub fn worker_died(actor: &Actor, exit: &WorkerTableData) -> Context {
    let detail = exit.exit_detail();
    match (&exit.creation_task_exception, exit.exit_type()) {
        (Some(exception), _) => Context::CreationTaskFailureContext(exception.clone()),
        (None, WorkerExitType::NodeOutOfMemory) => {
            Context::OomContext(OomContext { error_message: detail.into(), fail_immediately: false })
        }
        (None, kind) => {
            let text = format!(
                "The actor is dead because its worker process has died. \
                 Worker exit type: {} Worker exit detail: {detail}",
                kind.as_str_name()
            );
            died(actor, Reason::WorkerDied, text)
        }
    }
}

pub fn node_died(actor: &Actor, node: NodeId, cause: &NodeDeathInfo) -> Context {
    let how = match cause.reason() {
        NodeReason::ExpectedTermination => "terminated expectedly",
        NodeReason::UnexpectedTermination => "terminated unexpectedly",
        NodeReason::AutoscalerDrainPreempted => "preempted",
        NodeReason::Unspecified | NodeReason::AutoscalerDrainIdle => "terminated",
    };
    let text = format!(
        "The actor died because its node has died. Node Id: {node}\n\tthe actor's node was {how}: {}",
        cause.reason_message
    );
    let death_details = death_details(actor, Reason::NodeDied, text);
    Context::ActorDiedErrorContext(ActorDiedErrorContext { node_death_info: Some(cause.clone()), ..death_details })
}

/// How an owner went.
#[derive(Clone, Copy)]
pub enum OwnerLoss {
    Exited(WorkerExitType),
    WithItsNode,
    BeforeRegistration,
    BeforeRestart,
}

pub fn owner_died(actor: &Actor, loss: OwnerLoss) -> Context {
    let crashed = |kind: WorkerExitType, what: &str| {
        format!("Owner worker exit type: {} Worker exit detail: Owner's {what} has crashed.", kind.as_str_name())
    };
    let how = match loss {
        OwnerLoss::Exited(kind) => crashed(kind, "worker process"),
        OwnerLoss::WithItsNode => crashed(WorkerExitType::SystemError, "node"),
        OwnerLoss::BeforeRegistration => "It was already gone when the actor was registered.".into(),
        OwnerLoss::BeforeRestart => "It was gone when the GCS restarted.".into(),
    };
    let text = format!(
        "The actor is dead because its owner has died. Owner Id: {} Owner Ip address: {} {how}",
        actor.owner.id,
        actor.owner.address.host()
    );
    died(actor, Reason::OwnerDied, text)
}

pub fn group_removed(detail: &str) -> Context {
    unschedulable(format!("Could not create the actor because its associated placement group was removed.\n{detail}"))
}

pub fn unknown_since_backup() -> Context {
    let text = "Could not create the actor because the GCS was restored from a backup, and it may have run since.";
    unschedulable(text.into())
}

/// `None` if the lease is worth asking for again.
pub fn lease_cancelled(failure: Failure, detail: &str) -> Option<Context> {
    Some(match failure {
        Failure::SchedulingCancelledPlacementGroupRemoved => group_removed(detail),
        Failure::SchedulingCancelledUnschedulable => unschedulable(detail.into()),
        Failure::SchedulingCancelledWorkerStartupFailed => {
            unschedulable(format!("Could not create the actor because worker startup repeatedly failed.\n{detail}"))
        }
        Failure::SchedulingCancelledRuntimeEnvSetupFailed => {
            let finding = "Could not create the actor because its associated runtime env failed to be created.";
            Context::RuntimeEnvFailedContext(RuntimeEnvFailedContext { error_message: format!("{finding}\n{detail}") })
        }
        _ => return None,
    })
}

pub fn is_out_of_scope(cause: &Context) -> bool {
    matches!(cause, Context::ActorDiedErrorContext(died) if died.reason() == Reason::OutOfScope)
}

/// Whether its user wanted the actor to end.
pub fn is_intended(cause: &Context) -> bool {
    let Context::ActorDiedErrorContext(died) = cause else { return false };
    matches!(died.reason(), Reason::RayKill | Reason::OutOfScope | Reason::RefDeleted)
}

/// In one line.
pub fn describe(cause: &Context) -> String {
    let message = match cause {
        Context::CreationTaskFailureContext(exception) => &describe_raised(exception),
        Context::RuntimeEnvFailedContext(failure) => &failure.error_message,
        Context::ActorDiedErrorContext(death) => &death.error_message,
        Context::ActorUnschedulableContext(failure) => &failure.error_message,
        Context::OomContext(death) => &death.error_message,
    };
    Vec::from_iter(text::clipped(message, MAX_DESCRIPTION_BYTES).split_whitespace()).join(" ")
}

/// Python's traceback ends with the exception itself.
fn describe_raised(exception: &[u8]) -> String {
    let traceback = RayException::decode(exception).unwrap_or_default().formatted_exception_string;
    format!("Its constructor raised an exception. {}", traceback.trim_end().lines().last().unwrap_or_default())
}

fn unschedulable(error_message: String) -> Context {
    Context::ActorUnschedulableContext(ActorUnschedulableContext { error_message })
}

fn died(actor: &Actor, reason: Reason, error_message: String) -> Context {
    Context::ActorDiedErrorContext(death_details(actor, reason, error_message))
}

fn death_details(actor: &Actor, reason: Reason, error_message: String) -> ActorDiedErrorContext {
    let record = &actor.record;
    ActorDiedErrorContext {
        error_message,
        owner_id: actor.owner.id.bytes(),
        owner_ip_address: actor.owner.address.host().into(),
        node_ip_address: record.address.as_ref().map(|address| address.ip_address.clone()).unwrap_or_default(),
        pid: record.pid,
        name: record.name.clone(),
        ray_namespace: record.ray_namespace.clone(),
        class_name: record.class_name.clone(),
        actor_id: record.actor_id.clone(),
        never_started: matches!(record.state(), ActorState::DependenciesUnready | ActorState::PendingCreation),
        node_death_info: None,
        reason: reason.into(),
    }
}
