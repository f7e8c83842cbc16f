//! Records as Ray's events: a definition when an entity first appears, and a lifecycle event for each change.

use bytes::Bytes;
use muster_common::Time;
use muster_common::id::Id;
use muster_proto::ray::actor_table_data::ActorState;
use muster_proto::ray::events::actor_lifecycle_event::RestartReason;
use muster_proto::ray::events::node_lifecycle_event::AliveSubState;
use muster_proto::ray::events::ray_event::{EventType, Severity, SourceType};
use muster_proto::ray::events::*;
use muster_proto::ray::gcs_node_info::GcsNodeState;
use muster_proto::ray::{ActorTableData, GcsNodeInfo, JobTableData, WorkerTableData};

use super::Record;

pub struct Origin {
    pub session_name: String,
    pub node: Bytes,
}

impl Origin {
    pub fn events_of(&self, record: Record, time: Time) -> impl Iterator<Item = RayEvent> {
        let now = timestamp(time.unix_us());
        let (definition, change) = match &record {
            Record::Node(node) => (
                (node.state() == GcsNodeState::Alive).then(|| node_definition(node)),
                node_change(node, AliveSubState::Unspecified, now),
            ),
            Record::NodeDraining(node) => (None, node_change(node, AliveSubState::Draining, now)),
            Record::Job(job) => ((!job.is_dead).then(|| job_definition(job)), job_change(job, now)),
            Record::Actor { record, was } => {
                (was.is_none().then(|| actor_definition(record)), actor_change(record, *was, now))
            }
            Record::Worker(worker) => (worker.is_alive.then(|| worker_definition(worker)), worker_change(worker, now)),
        };
        definition.into_iter().chain([change]).map(move |event| RayEvent {
            event_id: Id::<28, 'e'>::random().bytes(),
            source_type: SourceType::Gcs.into(),
            timestamp: now,
            severity: Severity::Info.into(),
            session_name: self.session_name.clone(),
            node_id: self.node.clone(),
            ..event
        })
    }
}

fn timestamp(unix_us: u64) -> Option<Timestamp> {
    Some(Timestamp { seconds: (unix_us / 1_000_000) as i64, nanos: (unix_us % 1_000_000 * 1000) as i32 })
}

fn of_type(kind: EventType) -> RayEvent {
    RayEvent { event_type: kind.into(), ..RayEvent::default() }
}

fn node_definition(node: &GcsNodeInfo) -> RayEvent {
    let definition = NodeDefinitionEvent {
        node_id: node.node_id.clone(),
        node_ip_address: node.node_manager_address.clone(),
        labels: node.labels.clone(),
        start_timestamp: timestamp(node.start_time_ms.saturating_mul(1000)),
        hostname: node.node_manager_hostname.clone(),
        node_name: node.node_name.clone(),
        instance_id: node.instance_id.clone(),
        instance_type_name: node.instance_type_name.clone(),
    };
    RayEvent { node_definition_event: Some(definition), ..of_type(EventType::NodeDefinitionEvent) }
}

fn node_change(node: &GcsNodeInfo, sub_state: AliveSubState, timestamp: Option<Timestamp>) -> RayEvent {
    let transition = node_lifecycle_event::StateTransition {
        state: node.state,
        timestamp,
        resources: if node.state() == GcsNodeState::Alive { node.resources_total.clone() } else { Default::default() },
        death_info: node.death_info.clone(),
        alive_sub_state: sub_state.into(),
    };
    let change = NodeLifecycleEvent { node_id: node.node_id.clone(), state_transitions: vec![transition] };
    RayEvent { node_lifecycle_event: Some(change), ..of_type(EventType::NodeLifecycleEvent) }
}

fn job_definition(job: &JobTableData) -> RayEvent {
    let config = job.config.clone().unwrap_or_default();
    let definition = DriverJobDefinitionEvent {
        job_id: job.job_id.clone(),
        driver_pid: job.driver_pid,
        driver_node_id: job.driver_address.clone().unwrap_or_default().node_id,
        entrypoint: job.entrypoint.clone(),
        config: Some(driver_job_definition_event::Config {
            serialized_runtime_env: config.runtime_env_info.unwrap_or_default().serialized_runtime_env,
            metadata: config.metadata,
        }),
    };
    RayEvent { driver_job_definition_event: Some(definition), ..of_type(EventType::DriverJobDefinitionEvent) }
}

fn job_change(job: &JobTableData, timestamp: Option<Timestamp>) -> RayEvent {
    use driver_job_lifecycle_event::{State, StateTransition};
    let state = if job.is_dead { State::Finished } else { State::Created }.into();
    let change = DriverJobLifecycleEvent {
        job_id: job.job_id.clone(),
        state_transitions: vec![StateTransition { state, timestamp }],
    };
    RayEvent { driver_job_lifecycle_event: Some(change), ..of_type(EventType::DriverJobLifecycleEvent) }
}

fn actor_definition(actor: &ActorTableData) -> RayEvent {
    let definition = ActorDefinitionEvent {
        actor_id: actor.actor_id.clone(),
        job_id: actor.job_id.clone(),
        is_detached: actor.is_detached,
        name: actor.name.clone(),
        ray_namespace: actor.ray_namespace.clone(),
        serialized_runtime_env: actor.serialized_runtime_env.clone(),
        class_name: actor.class_name.clone(),
        required_resources: actor.required_resources.clone(),
        placement_group_id: actor.placement_group_id.clone().unwrap_or_default(),
        label_selector: actor.label_selector.clone(),
        call_site: actor.call_site.clone().unwrap_or_default(),
        parent_id: actor.parent_id.clone(),
    };
    RayEvent { actor_definition_event: Some(definition), ..of_type(EventType::ActorDefinitionEvent) }
}

fn actor_change(actor: &ActorTableData, was: Option<ActorState>, timestamp: Option<Timestamp>) -> RayEvent {
    let mut transition = actor_lifecycle_event::StateTransition { state: actor.state, timestamp, ..Default::default() };
    match actor.state() {
        ActorState::Alive => {
            let address = actor.address.clone().unwrap_or_default();
            (transition.node_id, transition.worker_id, transition.port) =
                (address.node_id, address.worker_id, address.port);
            (transition.pid, transition.repr_name) = (actor.pid, actor.repr_name.clone());
        }
        ActorState::Restarting if was == Some(ActorState::Dead) => {
            transition.set_restart_reason(RestartReason::LineageReconstruction);
        }
        ActorState::Restarting if actor.preempted => transition.set_restart_reason(RestartReason::NodePreemption),
        ActorState::Dead => transition.death_cause = actor.death_cause.clone(),
        _ => {}
    }
    let change = ActorLifecycleEvent { actor_id: actor.actor_id.clone(), state_transitions: vec![transition] };
    RayEvent { actor_lifecycle_event: Some(change), ..of_type(EventType::ActorLifecycleEvent) }
}

fn worker_definition(worker: &WorkerTableData) -> RayEvent {
    let address = worker.worker_address.clone().unwrap_or_default();
    let definition = WorkerDefinitionEvent {
        worker_id: address.worker_id,
        node_id: address.node_id,
        worker_type: worker.worker_type,
        pid: worker.pid,
    };
    RayEvent { worker_definition_event: Some(definition), ..of_type(EventType::WorkerDefinitionEvent) }
}

fn worker_change(worker: &WorkerTableData, timestamp: Option<Timestamp>) -> RayEvent {
    use worker_lifecycle_event::{DeathInfo, State, StateTransition};
    let transition = if worker.is_alive {
        StateTransition {
            state: State::Alive.into(),
            worker_launch_time_ms: worker.worker_launch_time_ms,
            worker_launched_time_ms: worker.worker_launched_time_ms,
            start_time_ms: worker.start_time_ms,
            ..StateTransition::default()
        }
    } else {
        let death_info = Some(DeathInfo {
            exit_type: worker.exit_type().into(),
            exit_detail: worker.exit_detail().into(),
            memory_used_bytes: worker.memory_used_bytes_at_death,
        });
        StateTransition { state: State::Dead.into(), end_time_ms: worker.end_time_ms, death_info, ..Default::default() }
    };
    let change = WorkerLifecycleEvent {
        worker_id: worker.worker_address.clone().unwrap_or_default().worker_id,
        job_id: worker.job_id.clone(),
        state_transitions: vec![StateTransition { timestamp, ..transition }],
    };
    RayEvent { worker_lifecycle_event: Some(change), ..of_type(EventType::WorkerLifecycleEvent) }
}
