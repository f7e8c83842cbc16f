//! From Ray's newer events to the task events that the store keeps.

use bytes::Bytes;
use muster_proto::ray::events::{
    ActorTaskDefinitionEvent, RayEvent, RayEventsData, TaskDefinitionEvent, TaskLifecycleEvent,
};
use muster_proto::ray::*;
use prost::Message;

use crate::wire::{class_and_function, encoded};

pub fn from_ray_events(data: RayEventsData) -> TaskEventData {
    TaskEventData {
        events_by_task: data.events.into_iter().flat_map(parts).collect(),
        dropped_task_attempts: data.task_events_metadata.unwrap_or_default().dropped_task_attempts,
        ..TaskEventData::default()
    }
}

fn parts(event: RayEvent) -> impl Iterator<Item = TaskEvents> {
    let profile = event.task_profile_events.map(|profile| TaskEvents {
        task_id: profile.task_id,
        attempt_number: profile.attempt_number,
        job_id: profile.job_id,
        profile_events: profile.profile_events,
        ..TaskEvents::default()
    });
    let task = event.task_definition_event.map(|task| definition(task, None));
    [task, event.actor_task_definition_event.map(actor_definition), event.task_lifecycle_event.map(lifecycle), profile]
        .into_iter()
        .flatten()
}

fn actor_definition(event: ActorTaskDefinitionEvent) -> TaskEvents {
    let task = TaskDefinitionEvent {
        task_id: event.task_id,
        task_attempt: event.task_attempt,
        task_type: TaskType::ActorTask.into(),
        language: event.language,
        task_func: event.actor_func,
        task_name: event.actor_task_name,
        required_resources: event.required_resources,
        job_id: event.job_id,
        parent_task_id: event.parent_task_id,
        placement_group_id: event.placement_group_id,
        ref_ids: event.ref_ids,
        serialized_runtime_env: event.serialized_runtime_env,
        call_site: event.call_site,
        label_selector: event.label_selector,
        fallback_strategy: event.fallback_strategy,
        is_detached_actor: event.is_detached_actor,
    };
    definition(task, present(event.actor_id))
}

fn definition(event: TaskDefinitionEvent, actor_id: Option<Bytes>) -> TaskEvents {
    // The id of a creation task ends in its actor's.
    let created = (event.task_type == TaskType::ActorCreationTask as i32)
        .then(|| event.task_id.slice(event.task_id.len().saturating_sub(16)..));
    let info = TaskInfoEntry {
        r#type: event.task_type,
        name: event.task_name,
        language: event.language,
        func_or_class_name: short_name(event.task_func.as_ref()),
        job_id: event.job_id.clone(),
        task_id: event.task_id.clone(),
        parent_task_id: event.parent_task_id,
        required_resources: event.required_resources,
        runtime_env_info: Some(RuntimeEnvInfo {
            serialized_runtime_env: event.serialized_runtime_env,
            ..Default::default()
        }),
        actor_id: actor_id.or(created),
        placement_group_id: present(event.placement_group_id),
        call_site: event.call_site,
        label_selector: event.label_selector,
        fallback_strategy: event.fallback_strategy,
        is_detached_actor: event.is_detached_actor,
        ..TaskInfoEntry::default()
    };
    TaskEvents {
        task_id: event.task_id,
        attempt_number: event.task_attempt,
        job_id: event.job_id,
        task_info: Some(encoded(&info)),
        ..Default::default()
    }
}

/// As a worker that reports directly words it: each of Python's qualified names is cut to what follows its last dot.
fn short_name(descriptor: Option<&FunctionDescriptor>) -> String {
    let is_python = matches!(
        descriptor.and_then(|descriptor| descriptor.function_descriptor.as_ref()),
        Some(function_descriptor::FunctionDescriptor::PythonFunctionDescriptor(_))
    );
    let names = <[&str; 2]>::from(class_and_function(descriptor));
    match names.map(|name| name.rsplit_once('.').filter(|_| is_python).map_or(name, |(_, last)| last)) {
        ["", function] => function.into(),
        [class, function] => format!("{class}.{function}"),
    }
}

fn lifecycle(event: TaskLifecycleEvent) -> TaskEvents {
    let nanoseconds =
        |time: events::Timestamp| time.seconds.saturating_mul(1_000_000_000).saturating_add(time.nanos.into());
    let update = TaskStateUpdate {
        node_id: present(event.node_id),
        worker_id: present(event.worker_id),
        error_info: event.ray_error_info,
        // The two messages of this name are the same on the wire.
        task_log_info: event.task_log_info.and_then(|info| TaskLogInfo::decode(info).ok()),
        actor_repr_name: event.actor_repr_name,
        worker_pid: Some(event.worker_pid).filter(|pid| *pid != 0),
        is_debugger_paused: event.is_debugger_paused,
        state_ts_ns: event
            .state_transitions
            .iter()
            .map(|change| (change.state, change.timestamp.map_or(0, nanoseconds)))
            .collect(),
    };
    TaskEvents {
        task_id: event.task_id,
        attempt_number: event.task_attempt,
        job_id: event.job_id,
        state_updates: Some(encoded(&update)),
        ..Default::default()
    }
}

fn present(id: Bytes) -> Option<Bytes> {
    (!id.is_empty()).then_some(id)
}
