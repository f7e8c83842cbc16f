//! From an actor's creation task to its record, its lease and its updates.

use bytes::Bytes;
use muster_common::labels::Term;
use muster_common::{Invalid, Time, require};
use muster_proto::ray::actor_table_data::ActorState;
use muster_proto::ray::scheduling_strategy::SchedulingStrategy as Scheduling;
use muster_proto::ray::*;
use prost::Message;

use super::actor::{Actor, Placement};
use super::causes;
use crate::ids::{ActorId, LeaseId, NodeId, WorkerId, job_of};
use crate::state::calls::WorkerAddress;
use crate::state::packages::uris_of;
use crate::state::tables::Ended;
use crate::wire::{class_and_function, encoded};

/// A creation task that has been read.
pub struct Creation {
    pub id: ActorId,
    pub(super) task: Bytes,
    spec: TaskSpec,
    owner: WorkerAddress,
}

impl Creation {
    /// For a new task, which may be refused.
    pub fn parse(task: Bytes) -> Result<Self, Invalid> {
        let spec = TaskSpec::decode(task.clone()).map_err(|error| Invalid(format!("bad task: {error}")))?;
        let creation =
            spec.actor_creation_task_spec.as_ref().ok_or_else(|| Invalid("the task creates no actor".into()))?;
        require!(spec.r#type() == TaskType::ActorCreationTask, "the task is not a creation task");
        let mut amounts = spec.required_resources.values().chain(spec.required_placement_resources.values());
        require!(amounts.all(|amount| *amount >= 0.0 && amount.is_finite()), "a resource is negative or not a number");
        Ok(Self {
            id: ActorId::parse(&creation.actor_id)?,
            owner: WorkerAddress::parse(spec.caller_address.as_ref())?,
            task,
            spec,
        })
    }

    /// For a stored task, which needs only to be readable.
    pub(super) fn stored(id: ActorId, task: Bytes) -> Result<Self, prost::DecodeError> {
        let spec = TaskSpec::decode(task.clone())?;
        Ok(Self { id, owner: WorkerAddress::stored(spec.caller_address.as_ref()), task, spec })
    }

    pub(super) fn attempt(&self) -> i64 {
        self.spec.attempt_number.into()
    }

    pub(super) fn into_actor(self, now: Time) -> Actor {
        let Self { id, task, spec, owner } = self;
        let creation = spec.actor_creation_task_spec.unwrap_or_default();
        let group = match spec.scheduling_strategy.and_then(|strategy| strategy.scheduling_strategy) {
            Some(Scheduling::PlacementGroupSchedulingStrategy(strategy)) => Some(strategy.placement_group_id),
            _ => None,
        };
        let class_name = class_and_function(spec.function_descriptor.as_ref()).0.to_owned();
        let packages = if creation.is_detached { uris_of(spec.runtime_env_info.as_ref()) } else { Vec::new() };
        let record = ActorTableData {
            actor_id: id.bytes(),
            job_id: job_of(&id).bytes(),
            max_restarts: creation.max_actor_restarts,
            address: Some(Address {
                node_id: NodeId::NIL.bytes(),
                worker_id: WorkerId::NIL.bytes(),
                ..Address::default()
            }),
            owner_address: spec.caller_address,
            is_detached: creation.is_detached,
            name: creation.name,
            ray_namespace: creation.ray_namespace,
            timestamp: now.unix_ms() as f64,
            function_descriptor: spec.function_descriptor,
            serialized_runtime_env: spec.runtime_env_info.unwrap_or_default().serialized_runtime_env,
            class_name,
            required_resources: spec.required_resources,
            placement_group_id: group,
            call_site: spec.call_site,
            label_selector: terms(spec.label_selector.as_ref())
                .map(|term| (term.key.clone(), term.expression()))
                .collect(),
            labels: spec.labels,
            fallback_strategy: spec.fallback_strategy.filter(|options| !options.is_empty()),
            ..ActorTableData::default()
        };
        let placement = Placement::Nowhere;
        Actor { record, owner, placement, refusals: 0, borrowed_refs: Vec::new(), packages, task_bytes: task.len() }
    }
}

pub fn terms(selector: Option<&LabelSelector>) -> impl Iterator<Item = Term> {
    selector.into_iter().flat_map(|selector| &selector.label_constraints).map(|constraint| Term {
        key: constraint.label_key.clone(),
        negated: constraint.operator() == LabelSelectorOperator::LabelOperatorNotIn,
        values: constraint.label_values.iter().cloned().collect(),
    })
}

/// Its own name, or else its class's.
pub fn display_name(record: &ActorTableData) -> &str {
    if record.name.is_empty() { &record.class_name } else { &record.name }
}

pub(super) fn ended(record: &ActorTableData) -> Ended {
    Ended { record: encoded(record), name: record.name.as_str().into(), at_ms: record.timestamp as u64 }
}

pub(super) fn lease_spec(lease: LeaseId, spec: TaskSpec, attempt: i64) -> LeaseSpec {
    let creation = spec.actor_creation_task_spec.unwrap_or_default();
    LeaseSpec {
        lease_id: lease.bytes(),
        job_id: spec.job_id,
        caller_address: spec.caller_address,
        r#type: spec.r#type,
        actor_id: creation.actor_id,
        is_detached_actor: creation.is_detached,
        root_detached_actor_id: spec.root_detached_actor_id,
        max_actor_restarts: creation.max_actor_restarts,
        required_resources: spec.required_resources,
        required_placement_resources: spec.required_placement_resources,
        scheduling_strategy: spec.scheduling_strategy,
        label_selector: spec.label_selector,
        depth: spec.depth,
        runtime_env_info: spec.runtime_env_info,
        dependencies: spec
            .args
            .into_iter()
            .filter(|argument| !argument.is_inlined)
            .filter_map(|argument| argument.object_ref)
            .collect(),
        parent_task_id: spec.parent_task_id,
        language: spec.language,
        function_descriptor: spec.function_descriptor,
        dynamic_worker_options: creation.dynamic_worker_options,
        max_retries: spec.max_retries,
        attempt_number: attempt as u64,
        task_name: spec.name,
        fallback_strategy: spec.fallback_strategy,
    }
}

pub(super) fn changing_part(record: &ActorTableData) -> ActorTableData {
    ActorTableData {
        state: record.state,
        address: record.address.clone(),
        death_cause: record.death_cause.clone(),
        num_restarts: record.num_restarts,
        num_restarts_due_to_lineage_reconstruction: record.num_restarts_due_to_lineage_reconstruction,
        num_restarts_due_to_node_preemption: record.num_restarts_due_to_node_preemption,
        max_restarts: record.max_restarts,
        timestamp: record.timestamp,
        start_time: record.start_time,
        end_time: record.end_time,
        pid: record.pid,
        name: record.name.clone(),
        ray_namespace: record.ray_namespace.clone(),
        repr_name: record.repr_name.clone(),
        preempted: record.preempted,
        ..ActorTableData::default()
    }
}

/// Restarts that a preemption forced are free.
pub(super) fn has_restarts_left(record: &ActorTableData) -> bool {
    let used = record.num_restarts - record.num_restarts_due_to_node_preemption as i64;
    record.max_restarts == -1 || used < record.max_restarts || (record.max_restarts > 0 && record.preempted)
}

/// An actor that merely went out of scope comes back if one of its results is lost. Clients work this out for
/// themselves from the same fields.
pub(super) fn may_restart_for_lineage(record: &ActorTableData) -> bool {
    let cause = record.death_cause.as_ref().and_then(|cause| cause.context.as_ref());
    record.state() == ActorState::Dead && cause.is_some_and(causes::is_out_of_scope) && has_restarts_left(record)
}
